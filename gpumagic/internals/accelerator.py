"""The counters of accelerators other than CUDA. Untested on real hardware."""

import torch

from gpumagic.internals.cuda import Counters


def kind() -> str | None:
    """The accelerator that PyTorch was built for, unless that is CUDA. Asking does not initialise it."""
    device = None if torch.version.cuda or torch.version.hip else torch.accelerator.current_accelerator()
    return device.type if device and device.type != "cuda" else None


def device_count() -> int:
    return torch.accelerator.device_count() if torch._C._accelerator_isAllocatorInitialized() else 0


def counters(index: int) -> Counters:
    stats = torch.accelerator.memory_stats(index)
    return Counters(
        *(stats[f"{kind}_bytes.all.{figure}"] for kind in ("allocated", "reserved") for figure in ("current", "peak"))
    )
