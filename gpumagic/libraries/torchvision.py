"""torchvision's detectors in a simulation. Their sizes depend on values, so each gets the most that it can be."""

from collections.abc import Callable
from typing import Any

import torch

from gpumagic.dryrun.world import world
from gpumagic.internals.on_import import wrap_on_import


def prepare_simulation() -> None:
    wrap_on_import("torchvision.ops.boxes", "_batched_nms_vanilla", lambda _: _keep_all)
    wrap_on_import("torchvision.ops.poolers", "_multiscale_roi_align", _on_one_level)
    wrap_on_import("torchvision.models.detection.roi_heads", "RoIHeads.subsample", _as_many_as_sampled)
    wrap_on_import("torchvision.models.detection.roi_heads", "RoIHeads.select_training_samples", _with_most_positives)


def _keep_all(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
    """It goes through the classes, and there would seem to be one for each box."""
    world.note("Guessed the largest possible result for `nms`")
    return torch.arange(len(boxes), device=boxes.device)


def _on_one_level(align: Callable[..., Any]) -> Callable[..., Any]:
    """Each box is on one level of the pyramid, and would seem to be on all."""

    def call(features: list[torch.Tensor], boxes: Any, size: Any, ratio: int, scales: Any, mapper: Any) -> Any:
        count = sum(map(len, boxes))
        levels = (torch.arange(count) % len(features)).to(features[0].device)
        return align(features, boxes, size, ratio, scales, lambda _: levels)

    return call


def _as_many_as_sampled(subsample: Callable[..., Any]) -> Callable[..., Any]:
    return lambda heads, labels: [
        sampled[: heads.fg_bg_sampler.batch_size_per_image] for sampled in subsample(heads, labels)
    ]


def _with_most_positives(select: Callable[..., Any]) -> Callable[..., Any]:
    """Only positive boxes go on to the heads for masks and keypoints."""

    def call(heads: Any, *args: Any, **kwargs: Any) -> Any:
        proposals, matches, labels, targets = select(heads, *args, **kwargs)
        most = heads.fg_bg_sampler.batch_size_per_image * heads.fg_bg_sampler.positive_fraction
        known = [(torch.arange(len(label)) < most).to(label.device, label.dtype) for label in labels]
        return proposals, matches, known, targets

    return call
