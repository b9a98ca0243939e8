"""Pickled models name this module. The code is in `freeze.running_stats`."""

from gpumagic.control.freeze.running_stats import _renormalise

__all__ = ["_renormalise"]
