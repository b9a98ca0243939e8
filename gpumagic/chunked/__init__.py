"""Tensor operations in pieces, for tensors that fit only once. The operands may be on different devices."""

from gpumagic.chunked.by_rows import rows
from gpumagic.chunked.distances import cdist, nearest
from gpumagic.chunked.elementwise import add_, apply_

__all__ = ["add_", "apply_", "cdist", "nearest", "rows"]
