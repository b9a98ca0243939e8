"""Pickled models name this module. The code is in `offload_recompute.offloading`."""

from gpumagic.control.offload_recompute.offloading import Offload

__all__ = ["Offload"]
