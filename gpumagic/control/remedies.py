"""Pickled models name this module. The code is in `offload_recompute.class_swap`."""

from gpumagic.control.offload_recompute.class_swap import Remedies, _blank

__all__ = ["Remedies", "_blank"]
