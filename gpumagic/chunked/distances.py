"""Pairwise distances, a block at a time."""

import itertools
import math
from collections.abc import Iterator

import torch

from gpumagic.chunked.pieces import allowance, check_plain, check_writable, with_progress

_FEWEST_FOR_PRODUCTS = 26
"""PyTorch's own rule for using a matrix product. Each block must choose as the whole would."""


def cdist(
    x: torch.Tensor,
    y: torch.Tensor | None = None,
    *,
    p: float = 2.0,
    out: torch.Tensor | None = None,
    device: str | torch.device | None = None,
    upper: float = 0.0,
    lower: float = 0.0,
    diagonal: int = 0,
    max_bytes: int | None = None,
) -> torch.Tensor:
    """`torch.cdist(x, y)`, computed on `x`'s device and written into `out`, or into a new tensor on `device`.

    `upper` is added where `torch.triu(..., diagonal)` would keep a value, and `lower` where `torch.tril` would.
    """
    y = _checked(x, y, p)
    if out is None:
        out = torch.empty(len(x), len(y), dtype=x.dtype, device=x.device if device is None else device)
    else:
        check_plain(out=out)
        if out.shape != (len(x), len(y)) or not out.is_floating_point() or device is not None:
            raise ValueError(
                f"out should be a floating-point tensor of shape {(len(x), len(y))}, and given without `device`."
            )
        check_writable("out", out, [x, y])
    is_direct = (out.device, out.dtype) == (x.device, x.dtype) and out.stride(1) == 1
    for rows, columns, block in _blocks(x, y, p, max_bytes, "cdist", out if is_direct else None, bool(upper or lower)):
        offset = diagonal + rows.start - columns.start
        if upper and offset < block.shape[1]:
            block += upper if offset <= 1 - len(block) else torch.full_like(block, upper).triu_(offset)
        if lower and offset > -len(block):
            block += lower if offset >= block.shape[1] - 1 else torch.full_like(block, lower).tril_(offset)
        if block.data_ptr() != out[rows, columns].data_ptr():
            out[rows, columns] = block
        del block
    return out


def nearest(
    x: torch.Tensor,
    y: torch.Tensor | None = None,
    k: int = 1,
    *,
    p: float = 2.0,
    exclude_self: bool = False,
    max_bytes: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of `x`, the distances to its `k` nearest rows of `y` and their indices, nearest first.

    This is `torch.cdist(x, y).topk(k, largest=False)` without the matrix. `exclude_self` skips its diagonal.
    """
    y = _checked(x, y, p)
    if type(k) is not int or not 1 <= k <= len(y) - exclude_self:
        raise ValueError(f"k should be from 1 to {len(y) - exclude_self}, the number of candidates, not {k!r}.")
    distances = torch.empty(len(x), k, dtype=x.dtype, device=x.device)
    indices = torch.empty(len(x), k, dtype=torch.long, device=x.device)
    for rows, columns, block in _blocks(x, y, p, max_bytes, "nearest"):
        if exclude_self:
            block.diagonal(rows.start - columns.start).fill_(math.inf)
        best, where = block.topk(min(k, block.shape[1]), largest=False)
        del block
        where += columns.start
        if known := min(k, columns.start):
            best, order = torch.cat([distances[rows, :known], best], 1).topk(
                min(k, known + best.shape[1]), largest=False
            )
            where = torch.cat([indices[rows, :known], where], 1).gather(1, order)
        distances[rows, : best.shape[1]], indices[rows, : best.shape[1]] = best, where
    return distances, indices


def _checked(x: torch.Tensor, y: torch.Tensor | None, p: float) -> torch.Tensor:
    if y is None:
        y = x
    check_plain(x=x, y=y)
    if x.dim() != 2 or y.dim() != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(
            f"x and y should be (points, features) with equal features, not {tuple(x.shape)} and {tuple(y.shape)}."
        )
    if not x.is_floating_point() or x.dtype != y.dtype:
        raise ValueError(f"x and y should have one floating-point type, not {x.dtype} and {y.dtype}. Convert them.")
    if not p >= 0:
        raise ValueError(f"p should be 0 or more, not {p!r}.")
    return y


def _blocks(
    x: torch.Tensor,
    y: torch.Tensor,
    p: float,
    max_bytes: int | None,
    name: str,
    out: torch.Tensor | None = None,
    is_masked: bool = False,
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """A block may be a view of `out`, already filled."""
    # Half is for the block, its mask and a copy in transit. The rest is for the points, which PyTorch pads and scales.
    elements = allowance(x.device, max_bytes) // x.element_size() // 2
    most_points = max(1, elements // (8 * (x.shape[1] + 2)))
    uses_products = p == 2 and max(len(x), len(y)) >= _FEWEST_FOR_PRODUCTS
    if out is not None and uses_products and not is_masked:
        # Such a block takes no memory of its own, and long rows are the quickest to write.
        width = max(1, min(len(y), 3 * most_points))
        height = max(1, min(most_points, 2 * elements // width))
    else:
        width = max(1, min(len(y), most_points, 4 * math.isqrt(elements // 2)))
        height = max(1, min(most_points, elements // 2 // width))
    for left, top in with_progress(list(itertools.product(range(0, len(y), width), range(0, len(x), height))), name):
        rows, columns = slice(top, top + height), slice(left, left + width)
        if top == 0:
            others = y[columns].to(x.device)
            if uses_products:
                others = _extended(others, is_left=False)
        if uses_products:
            into = None if out is None else out[rows, columns]
            yield rows, columns, _roots(_extended(x[rows], is_left=True), others, into)
        else:
            yield rows, columns, torch.cdist(x[rows], others, p, "donot_use_mm_for_euclid_dist")


def _roots(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Autocast leaves an operation with `out` alone, as it does `torch.cdist`."""
    if out is None:
        out = left.new_empty(len(left), len(right))
    return torch.mm(left, right.T, out=out).clamp_min_(0).sqrt_()


def _extended(points: torch.Tensor, is_left: bool) -> torch.Tensor:
    """As in PyTorch: the product of a left and a right is the squared distances."""
    squares = points.square().sum(1, keepdim=True)
    ones = torch.ones_like(squares)
    return torch.cat([points * -2, squares, ones] if is_left else [points, ones, squares], 1)
