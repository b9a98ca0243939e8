"""Find out which dimensions of a call's tensors are its rows, by rehearsing the call on a few of them."""

import gc
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gpumagic.control.offload_recompute import row_mixing
from gpumagic.control.offload_recompute.containers import tensors_in, with_tensors
from gpumagic.control.offload_recompute.row_mixing import FEW, MORE, Mixing
from gpumagic.control.offload_recompute.starting_point import StartingPoint
from gpumagic.internals import dispatch

Call = Callable[..., Any]
_Candidates = list[tuple[int, torch.Tensor]]
"""Dimensions of tensors that may be the rows."""
_MOST_LAYOUTS = 4


class _Axis(NamedTuple):
    dimension: int
    size: int


class Layout(NamedTuple):
    """The row dimension of each tensor that goes in and comes out. None for one that is the same for all rows."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]

    def rows_in(self, given: list[torch.Tensor]) -> int:
        return _axis(given, self.inputs).size


def observed(owner: Call, call: Call, args: Any, kwargs: Any, candidates: _Candidates) -> Layout:
    reasons: list[Mixing] = []
    given, hopeless = tensors_in((args, kwargs)), set[_Axis]()
    pending = list(dict.fromkeys(_possible_dimensions(given, candidates)))
    while pending:
        axis = _axis(given, dimensions := pending.pop(0))
        if axis in hopeless:  # With fewer tensors cut it would mix as well, and the rehearsal could be huge.
            continue
        try:
            return Layout(dimensions, _output_dimensions(owner, call, args, kwargs, dimensions))
        except Mixing as reason:
            reasons.append(Mixing(str(reason)))  # Without its frames.
            if not isinstance(reason, row_mixing.Pairing):
                hopeless.add(axis)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError, AssertionError):
            # They do not go together when cut that way. Other sizes come first, for the same reason as above.
            postponed = [other for other in pending if _axis(given, other).size == axis.size]
            pending = [other for other in pending if other not in postponed] + postponed
    raise reasons[0] if reasons else Mixing("no dimension of its inputs could be cut")


def _axis(given: list[torch.Tensor], dimensions: tuple[int | None, ...]) -> _Axis:
    """The first that is cut."""
    return next(_Axis(at, tensor.shape[at]) for tensor, at in zip(given, dimensions, strict=True) if at is not None)


def leading(given: list[torch.Tensor]) -> list[torch.Tensor]:
    """The batch is in the largest tensor, even if a table or a mask comes before it, or else in the first."""
    shaped = [tensor for tensor in given if tensor.dim()]
    if not shaped:
        return []
    largest = max(shaped, key=torch.Tensor.numel)
    return [largest] if largest is shaped[0] else [largest, shaped[0]]


def first_dimensions(given: list[torch.Tensor]) -> _Candidates:
    return [
        (at, tensor) for at, tensor in itertools.product((0, 1), given) if at < tensor.dim() and tensor.size(at) > 1
    ]


def _possible_dimensions(given: list[torch.Tensor], candidates: _Candidates) -> Iterator[tuple[int | None, ...]]:
    """Beside a candidate, any other tensor may have as many rows, or be shared."""
    for at, first in candidates:
        count = first.shape[at]
        own = [[n for n in dict.fromkeys([at, 0, 1]) if tensor.shape[n : n + 1] == (count,)] for tensor in given]
        choices = ([at] if tensor is first else [*found, None] for tensor, found in zip(given, own, strict=True))
        yield from itertools.islice(itertools.product(*choices), _MOST_LAYOUTS)


def _output_dimensions(owner: Call, call: Call, args: Any, kwargs: Any, dimensions: Any) -> tuple[int | None, ...]:
    few, more = row_mixing.Recorder(), row_mixing.Recorder()
    with _rehearsal(owner, (args, kwargs), dimensions, FEW, few) as (own_args, own_kwargs):
        smaller, plain_parts = _described(call(*own_args, **own_kwargs))
    with _rehearsal(owner, (args, kwargs), dimensions, MORE, more) as (own_args, own_kwargs):
        results, more_plain_parts = _described(call(*own_args, **own_kwargs))
        follower = row_mixing.check(few, more)
        if row_mixing.kept_rows(few, more):
            gc.collect()
        if operator := row_mixing.kept_rows(few, more):
            raise Mixing(f"it or a hook keeps the result of `{operator}`, and would have only a piece of that")
    if plain_parts != more_plain_parts:
        raise Mixing("its result has a list, an array or a count that depends on the rows")
    found = tuple(
        row_mixing.row_dimension(one.shape, other.shape, "it") for one, other in zip(smaller, results, strict=True)
    )
    if any(map(follower.is_summary, results)):
        raise Mixing("it returns something that was worked out from all rows")
    if not all(at is None or follower.are_rows_in_order(result) for at, result in zip(found, results, strict=True)):
        raise Mixing("its result has the rows merged with another dimension")
    if not any(at is not None for at in found):
        raise Mixing("its result has no rows")
    return found


def _described(result: Any) -> tuple[list[Any], list[Any]]:
    """Its tensors, and the sizes of whatever else it has. Only tensors can be joined."""
    others = (leaf for leaf in dispatch.leaves_of(result) if not isinstance(leaf, torch.Tensor))
    sizes = [leaf if isinstance(leaf, int | torch.Size) else getattr(leaf, "shape", None) for leaf in others]
    return list(map(row_mixing.described, tensors_in(result))), sizes


@contextmanager
def _rehearsal(owner: Call, inputs: Any, dimensions: Any, rows: int, recorder: row_mixing.Recorder) -> Iterator[Any]:
    """On copies of a few rows. It leaves no trace, saves nothing for backward, and takes no fast path for inference."""
    given, is_inference = tensors_in(inputs), torch.is_inference_mode_enabled()
    with torch.inference_mode(False):
        cut = [
            tensor if at is None else _rows_of(tensor, at, rows) for tensor, at in zip(given, dimensions, strict=True)
        ]
        args, kwargs = with_tensors(inputs, as_shared(given, cut))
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


def as_shared(given: list[torch.Tensor], parts: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Attention checks whether its query is its key."""
    first: dict[int, torch.Tensor] = {}
    return (first.setdefault(id(whole), part) for whole, part in zip(given, parts, strict=True))
