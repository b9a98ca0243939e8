"""Give a module or a function a few rows at a time, and join the results. A loss then still sees the whole batch."""

import functools
import gc
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from gpumagic.control.offload_recompute import containers, recomputing, row_mixing
from gpumagic.control.offload_recompute.row_mixing import FEW, MORE, Mixing
from gpumagic.control.offload_recompute.starting_point import StartingPoint

Call = Callable[..., Any]
_Candidates = list[tuple[int, torch.Tensor]]
"""Dimensions of tensors that may be the rows."""
_MOST_LAYOUTS = 4


class _Layout(NamedTuple):
    """The row dimension of each tensor that goes in and comes out. None for one that is the same for all rows."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]

    def rows_in(self, given: list[torch.Tensor]) -> int:
        return next(each.shape[at] for each, at in zip(given, self.inputs, strict=True) if at is not None)


_layouts: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Layout | None]] = weakref.WeakKeyDictionary()
"""By the kind of call. None where that kind must be run whole."""


def in_pieces(name: str, module: nn.Module, rows: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, PackedSequence) for each in (*args, *kwargs.values())):
        raise RuntimeError("A packed sequence cannot be taken in pieces. Give `--rows` to the module that packs it.")
    given = _tensors_in((args, kwargs))
    sizes = [size for each in _leading(given) for size in each.shape[:2]]
    is_too_large = max(sizes, default=0) > rows and not row_mixing.is_recording()
    layout = _layout(name, module, call, args, kwargs) if is_too_large else None
    if layout is None or layout.rows_in(given) <= rows:
        return recomputing.recomputed(name, module, call, *args, **kwargs)
    return _piece_by_piece(functools.partial(recomputing.recomputed, name, module, call), args, kwargs, layout, rows)


def function_in_pieces(function: Call, args: tuple[Any, ...], pieces: int) -> Any:
    """Each call is rehearsed, since nothing tells whether the models that it reaches are still in the same mode."""
    if row_mixing.is_recording():
        return function(*args)
    given = _tensors_in(args)
    # The longest first. With a short one cut, such as the width of a product, the rehearsal is as large as the whole.
    candidates = sorted(_first_dimensions(given), key=lambda pair: -pair[1].shape[pair[0]])
    try:
        layout = _observed(function, function, args, {}, candidates)
    except Mixing as reason:
        warnings.warn(f"This call gets all rows at once, because {reason}.", stacklevel=3)
    else:
        run = functools.partial(recomputing.recomputed, "the function of `chunked.rows`", function, function)
        return _piece_by_piece(run, args, {}, layout, math.ceil(layout.rows_in(given) / pieces))
    return function(*args)


def _piece_by_piece(run: Call, args: Any, kwargs: Any, layout: _Layout, rows: int) -> Any:
    given = _tensors_in((args, kwargs))
    count = layout.rows_in(given)
    # One split for each tensor, since the gradient of each slice would be as large as the whole.
    splits = [None if at is None else each.split(rows, at) for each, at in zip(given, layout.inputs, strict=True)]

    def result_of(piece: int) -> Any:
        parts = [each if split is None else split[piece] for each, split in zip(given, splits, strict=True)]
        own_args, own_kwargs = _with_tensors((args, kwargs), _as_shared(given, parts))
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


def _with_room(result: Any, layout: _Layout, factor: float) -> Any:
    """Like the result of one piece, with `factor` times its rows, and not yet filled."""
    empty = []
    for tensor, at in zip(_tensors_in(result), layout.outputs, strict=True):
        shape = [round(size * factor) if dimension == at else size for dimension, size in enumerate(tensor.shape)]
        empty.append(tensor if at is None else tensor.new_empty(shape))
    return _with_tensors(result, iter(empty))


def _fill(whole: Any, result: Any, layout: _Layout, share_before: float) -> None:
    for target, part, at in zip(_tensors_in(whole), _tensors_in(result), layout.outputs, strict=True):
        if at is not None:
            target.narrow(at, round(share_before * target.shape[at]), part.shape[at]).copy_(part)


def _as_shared(given: list[torch.Tensor], parts: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Attention checks whether its query is its key."""
    first: dict[int, torch.Tensor] = {}
    return (first.setdefault(id(whole), part) for whole, part in zip(given, parts, strict=True))


def _joined(results: list[Any], layout: _Layout) -> Any:
    columns = zip(*map(_tensors_in, results), layout.outputs, strict=True)
    return _with_tensors(results[0], (parts[0] if at is None else torch.cat(parts, at) for *parts, at in columns))


def _layout(name: str, module: nn.Module, call: Call, args: Any, kwargs: Any) -> _Layout | None:
    """Once some call has been split, a later kind that cannot be is run whole, so that no later cell fails."""
    shapes = [each.shape for each in _tensors_in((args, kwargs))]
    alike = tuple(tuple(size in shapes[0][:2] and shapes[0].index(size) + 1 for size in shape) for shape in shapes)
    switches = tuple(each for each in (*args, *kwargs.values()) if type(each) in (bool, str, type(None)))
    kind = (alike, tuple(kwargs), switches, tuple(each.training for each in module.modules()))
    known = _layouts.setdefault(module, {})
    if kind not in known:
        try:
            known[kind] = _observed(
                module, call, args, kwargs, _first_dimensions(_leading(_tensors_in((args, kwargs))))
            )
        except Mixing as reason:
            words = f"{name} cannot take its rows in pieces, because {reason}."
            if not any(known.values()):
                advice = "Undo that with `%recompute --undo`, and name a part of it, or leave out `--rows`."
                raise RuntimeError(f"{words} The results would be wrong. {advice}") from None
            warnings.warn(f"{words} This call gets the whole batch.", stacklevel=2)
            known[kind] = None
    return known[kind]


def _observed(owner: Call, call: Call, args: Any, kwargs: Any, candidates: _Candidates) -> _Layout:
    reasons: list[Mixing] = []
    given, hopeless = _tensors_in((args, kwargs)), set[tuple[int, int]]()
    for dimensions in dict.fromkeys(_possible_dimensions(given, candidates)):
        axis = next((at, each.shape[at]) for each, at in zip(given, dimensions, strict=True) if at is not None)
        if axis in hopeless:  # With fewer tensors cut it would mix as well, and the rehearsal could be huge.
            continue
        try:
            return _Layout(dimensions, _output_dimensions(owner, call, args, kwargs, dimensions))
        except Mixing as reason:
            reasons.append(Mixing(str(reason)))  # Without its frames.
            if not isinstance(reason, row_mixing.Pairing):
                hopeless.add(axis)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue  # The tensors do not go together when they are cut that way.
    raise reasons[0] if reasons else Mixing("no dimension of its inputs could be cut")


def _leading(given: list[torch.Tensor]) -> list[torch.Tensor]:
    """The batch is in the largest tensor, even if a table or a mask comes before it, or else in the first."""
    shaped = [each for each in given if each.dim()]
    if not shaped:
        return []
    largest = max(shaped, key=torch.Tensor.numel)
    return [largest] if largest is shaped[0] else [largest, shaped[0]]


def _first_dimensions(given: list[torch.Tensor]) -> _Candidates:
    return [
        (at, tensor) for at, tensor in itertools.product((0, 1), given) if at < tensor.dim() and tensor.size(at) > 1
    ]


def _possible_dimensions(given: list[torch.Tensor], candidates: _Candidates) -> Iterator[tuple[int | None, ...]]:
    """Beside a candidate, any other tensor may have as many rows, or be shared."""
    for at, first in candidates:
        count = first.shape[at]
        own = [[n for n in dict.fromkeys([at, 0, 1]) if each.shape[n : n + 1] == (count,)] for each in given]
        choices = ([at] if each is first else [*found, None] for each, found in zip(given, own, strict=True))
        yield from itertools.islice(itertools.product(*choices), _MOST_LAYOUTS)


def _output_dimensions(owner: Call, call: Call, args: Any, kwargs: Any, dimensions: Any) -> tuple[int | None, ...]:
    few, more = row_mixing.Recorder(), row_mixing.Recorder()
    with _rehearsal(owner, (args, kwargs), dimensions, FEW, few) as (own_args, own_kwargs):
        smaller = [each.shape for each in _tensors_in(call(*own_args, **own_kwargs))]
    with _rehearsal(owner, (args, kwargs), dimensions, MORE, more) as (own_args, own_kwargs):
        results = list(map(row_mixing.described, _tensors_in(call(*own_args, **own_kwargs))))
        follower = row_mixing.check(few, more)
        if row_mixing.kept_rows(few, more):
            gc.collect()
        if operator := row_mixing.kept_rows(few, more):
            raise Mixing(f"it or a hook keeps the result of `{operator}`, and would have only a piece of that")
    found = tuple(row_mixing.row_dimension(one, other.shape, "it") for one, other in zip(smaller, results, strict=True))
    if any(map(follower.is_summary, results)):
        raise Mixing("it returns something that was worked out from all rows")
    if not all(at is None or follower.are_rows_in_order(result) for at, result in zip(found, results, strict=True)):
        raise Mixing("its result has the rows merged with another dimension")
    if not any(at is not None for at in found):
        raise Mixing("its result has no rows")
    return found


@contextmanager
def _rehearsal(owner: Call, inputs: Any, dimensions: Any, rows: int, recorder: row_mixing.Recorder) -> Iterator[Any]:
    """On copies of a few rows. It leaves no trace, saves nothing for backward, and takes no fast path for inference."""
    given, is_inference = _tensors_in(inputs), torch.is_inference_mode_enabled()
    with torch.inference_mode(False):
        cut = [each if at is None else _rows_of(each, at, rows) for each, at in zip(given, dimensions, strict=True)]
        args, kwargs = _with_tensors(inputs, _as_shared(given, cut))
        start = StartingPoint(owner, args, kwargs, copies_inputs=False)  # One that is not cut may be huge.
        start.assume_changed()
        recorder.protect(start.uncopied())
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with start.again() as arguments, dropping, row_mixing.EverySlice(), torch.set_grad_enabled(not is_inference):
            torch.set_autocast_cache_enabled(False)  # Or only the first rehearsal would cast the weights.
            with recorder:
                yield arguments


def _rows_of(tensor: torch.Tensor, dimension: int, count: int) -> torch.Tensor:
    return torch.cat([tensor.detach().narrow(dimension, 0, 1)] * count, dimension)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    containers.map_tensors(note, value, in_objects=True)
    return found


def _with_tensors(value: Any, new: Iterator[torch.Tensor]) -> Any:
    return containers.map_tensors(lambda _: next(new), value, in_objects=True)
