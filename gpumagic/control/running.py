"""Pickled models name this module. The code is in `offload_recompute.forwards`."""

from gpumagic.control.offload_recompute.forwards import Offload

__all__ = ["Offload"]
