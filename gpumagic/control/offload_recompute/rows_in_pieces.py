"""Give a module or a function a few rows at a time, and join the results. A loss then still sees the whole batch."""

import functools
import math
import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from gpumagic.control.offload_recompute import recomputing, row_layouts, row_mixing
from gpumagic.control.offload_recompute.containers import tensors_in, with_tensors
from gpumagic.control.offload_recompute.row_layouts import Call, Layout, as_shared
from gpumagic.control.offload_recompute.row_mixing import Mixing

_layouts: weakref.WeakKeyDictionary[nn.Module, dict[Any, Layout | None]] = weakref.WeakKeyDictionary()
"""By the kind of call. None where that kind must be run whole."""


def in_pieces(name: str, module: nn.Module, rows: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(argument, PackedSequence) for argument in (*args, *kwargs.values())):
        raise RuntimeError("A packed sequence cannot be taken in pieces. Give `--rows` to the module that packs it.")
    given = tensors_in((args, kwargs))
    sizes = [size for tensor in row_layouts.leading(given) for size in tensor.shape[:2]]
    is_too_large = max(sizes, default=0) > rows and not row_mixing.is_recording()
    layout = _layout(name, module, call, args, kwargs) if is_too_large else None
    if layout is None or layout.rows_in(given) <= rows:
        return recomputing.recomputed(name, module, call, *args, **kwargs)
    return _piece_by_piece(functools.partial(recomputing.recomputed, name, module, call), args, kwargs, layout, rows)


def function_in_pieces(function: Call, args: tuple[Any, ...], pieces: int) -> Any:
    """Each call is rehearsed, since nothing tells whether the models that it reaches are still in the same mode."""
    if row_mixing.is_recording():
        return function(*args)
    given = tensors_in(args)
    # The longest first. With a short one cut, such as the width of a product, the rehearsal is as large as the whole.
    candidates = sorted(row_layouts.first_dimensions(given), key=lambda pair: -pair[1].shape[pair[0]])
    try:
        layout = row_layouts.observed(function, function, args, {}, candidates)
    except Mixing as reason:
        warnings.warn(f"This call gets all rows at once, because {reason}.", stacklevel=3)
    else:
        run = functools.partial(recomputing.recomputed, "the function of `chunked.rows`", function, function)
        return _piece_by_piece(run, args, {}, layout, math.ceil(layout.rows_in(given) / pieces))
    return function(*args)


def _piece_by_piece(run: Call, args: Any, kwargs: Any, layout: Layout, rows: int) -> Any:
    given = tensors_in((args, kwargs))
    count = layout.rows_in(given)
    # One split for each tensor, since the gradient of each slice would be as large as the whole.
    splits = [None if at is None else tensor.split(rows, at) for tensor, at in zip(given, layout.inputs, strict=True)]

    def result_of(piece: int) -> Any:
        parts = [tensor if split is None else split[piece] for tensor, split in zip(given, splits, strict=True)]
        own_args, own_kwargs = with_tensors((args, kwargs), as_shared(given, parts))
        return run(*own_args, **own_kwargs)

    pieces = range(math.ceil(count / rows))
    if torch.is_grad_enabled():
        return _joined([result_of(piece) for piece in pieces], layout)
    # Without a graph, each piece can go to its place at once, so that the result never exists twice.
    whole = _with_room(first := result_of(0), layout, count / min(rows, count))
    _fill(whole, first, layout, 0)
    del first
    for piece in pieces[1:]:
        _fill(whole, result_of(piece), layout, piece * rows / count)
    return whole


def _with_room(result: Any, layout: Layout, factor: float) -> Any:
    """Like the result of one piece, with `factor` times its rows, and not yet filled."""
    empty = []
    for tensor, at in zip(tensors_in(result), layout.outputs, strict=True):
        shape = [round(size * factor) if dimension == at else size for dimension, size in enumerate(tensor.shape)]
        empty.append(tensor if at is None else tensor.new_empty(shape))
    return with_tensors(result, iter(empty))


def _fill(whole: Any, result: Any, layout: Layout, share_before: float) -> None:
    for target, part, at in zip(tensors_in(whole), tensors_in(result), layout.outputs, strict=True):
        if at is not None:
            target.narrow(at, round(share_before * target.shape[at]), part.shape[at]).copy_(part)


def _joined(results: list[Any], layout: Layout) -> Any:
    columns = zip(*map(tensors_in, results), layout.outputs, strict=True)
    return with_tensors(results[0], (parts[0] if at is None else torch.cat(parts, at) for *parts, at in columns))


def _layout(name: str, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Layout | None:
    """Once some call has been split, a later kind that cannot be is run whole, so that no later cell fails."""
    shapes = [tensor.shape for tensor in tensors_in((args, kwargs))]
    alike = tuple(tuple(size in shapes[0][:2] and shapes[0].index(size) + 1 for size in shape) for shape in shapes)
    switches = tuple(argument for argument in (*args, *kwargs.values()) if type(argument) in (bool, str, type(None)))
    kind = (alike, tuple(kwargs), switches, tuple(part.training for part in module.modules()))
    known = _layouts.setdefault(module, {})
    if kind not in known:
        try:
            candidates = row_layouts.first_dimensions(row_layouts.leading(tensors_in((args, kwargs))))
            known[kind] = row_layouts.observed(module, call, args, kwargs, candidates)
        except Mixing as reason:
            words = f"{name} cannot take its rows in pieces, because {reason}."
            if not any(known.values()):
                advice = "Undo that with `%recompute --undo`, and name a part of it, or leave out `--rows`."
                raise RuntimeError(f"{words} The results would be wrong. {advice}") from None
            warnings.warn(f"{words} This call gets the whole batch.", stacklevel=2)
            known[kind] = None
    return known[kind]
