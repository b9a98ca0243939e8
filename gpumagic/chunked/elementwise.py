"""In-place elementwise operations."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from gpumagic.chunked.pieces import allowance, check_plain, check_writable, with_progress

Piece = tuple[slice, ...]


def add_(
    a: torch.Tensor, b: torch.Tensor | complex, *, alpha: complex = 1, max_bytes: int | None = None
) -> torch.Tensor:
    """`a.add_(b, alpha=alpha)`, with `b` on any device. Returns `a`."""
    return apply_(lambda piece, other: piece.add_(other, alpha=alpha), a, b, max_bytes=max_bytes)


def apply_(operation: Callable[..., Any], a: torch.Tensor, *others: Any, max_bytes: int | None = None) -> torch.Tensor:
    """Call `operation(piece of a, *pieces of others)` until all of `a` is done. Returns `a`.

    `operation` is elementwise and changes its first argument, like `torch.Tensor.mul_`. Tensors among `others` are
    broadcast to `a`, and copied to its device a piece at a time. A piece takes at most `max_bytes` of extra memory.
    """
    if not callable(operation):
        raise TypeError("The operation comes first, as in `apply_(torch.Tensor.mul_, a, b)`.")
    tensors = [other for other in others if isinstance(other, torch.Tensor)]
    check_plain(a=a, **{"b" if index == 0 else f"operand{index + 2}": tensor for index, tensor in enumerate(tensors)})
    for other in tensors:
        pairs = zip(other.shape[::-1], a.shape[::-1], strict=False)
        if other.dim() > a.dim() or any(theirs not in (1, ours) for theirs, ours in pairs):
            raise ValueError(
                f"A shape of {tuple(other.shape)} does not broadcast to {tuple(a.shape)}. Reshape that operand."
            )
    check_writable("a", a, [other for other in tensors if not _is_same_view(a, other)])
    # A strided piece is made compact before it is sent, and a piece of another type may be converted.
    widest = max(tensor.element_size() for tensor in (a, *tensors))
    copies = sum(1 + (other.dtype != a.dtype or not other.is_contiguous()) for other in tensors)
    room = min(allowance(device, max_bytes) for device in {tensor.device for tensor in (a, *tensors)})
    for piece in with_progress(_pieces(a, room // (widest * max(1, copies))), "apply_"):
        target = a[piece]
        result = operation(
            target, *(_part(other, piece, a) if isinstance(other, torch.Tensor) else other for other in others)
        )
        if isinstance(result, torch.Tensor) and result.numel() and result.data_ptr() != target.data_ptr():
            raise ValueError("The operation returned a new tensor. Use its in-place form, such as `mul_` for `mul`.")
    return a


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    facts = [(tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in (one, other)]
    return facts[0] == facts[1]


def _pieces(tensor: torch.Tensor, most: int) -> list[Piece]:
    """Cut the dimensions with the longest strides first, so that each piece is a run of memory."""
    cuts: list[list[slice]] = [[slice(None)] for _ in tensor.shape]
    inner, most = tensor.numel(), max(1, most)
    for dimension in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if inner <= most:
            break
        inner //= (length := tensor.shape[dimension])
        width = max(1, most // inner)
        cuts[dimension] = [slice(start, start + width) for start in range(0, length, width)]
    return list(itertools.product(*cuts))


def _part(other: torch.Tensor, piece: Piece, target: torch.Tensor) -> torch.Tensor:
    own = piece[len(piece) - other.dim() :]
    return other[tuple(slice(None) if length == 1 else cut for cut, length in zip(own, other.shape, strict=True))].to(
        target.device
    )
