"""Tell whether a tensor's values have changed, without keeping a copy of them."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn

from gpumagic.internals import tensors

_COLUMNS, _SAMPLES, _WORD = 61, 61, 8
"""A prime, so that rows which swap places land in other columns."""


class Fingerprint(NamedTuple):
    form: tuple[object, ...]
    sums: tuple[int, ...]
    """Of its bytes as 64-bit words, by column, and then the bytes that are left over."""
    sample: tuple[float, ...]

    def differs_from(self, other: "Fingerprint") -> bool:
        is_sample_equal = repr(self.sample) == repr(other.sample)  # NaN is not equal to itself.
        return self.form != other.form or self.sums != other.sums or not is_sample_equal

    def distance_from(self, start: "Fingerprint") -> float | None:
        """As a share of the size of the values at the start."""
        length = math.hypot(*start.sample)
        if self.form != start.form or not length:
            return None
        distance = math.dist(self.sample, start.sample) / length
        return distance if math.isfinite(distance) else None


def flat_view(tensor: Any) -> torch.Tensor | None:
    """None where the values cannot be read. It must run `undisturbed`, as must the rest."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if tensor.is_meta or tensor.is_quantized or tensor.is_complex() or not tensors.places(tensor):
        return None
    dense = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return dense.view(-1) if dense.is_contiguous() else None


def scratch_bytes(tensor: Any) -> int:
    """What a GPU may take while it adds the tensor up."""
    return min(2 << 20, tensors.element_bytes(tensor) // _WORD) + 2048


def fingerprint(tensor: Any) -> Fingerprint | None:
    if (flat := flat_view(tensor)) is None:
        return None
    raw = flat.view(torch.uint8)
    whole = len(raw) - len(raw) % (_WORD * _COLUMNS)
    words = raw[:whole].to("cpu", copy=True) if raw.storage_offset() % _WORD else raw[:whole]
    sums = words.view(torch.int64).view(-1, _COLUMNS).sum(0).tolist() if whole else []
    sample = flat[:: len(flat) // _SAMPLES | 1].tolist()
    return Fingerprint((tensor.shape, tensor.dtype), (*sums, *raw[whole:].tolist()), tuple(map(float, sample)))


def first_values(tensor: Any) -> list[float]:
    """They reach the host without any memory on the GPU."""
    flat = flat_view(tensor)
    return [] if flat is None else flat[:_SAMPLES].tolist()
