"""Find out whether the rows of a batch affect each other, from the operators that a module runs.

The module runs on two rows and on three. A tensor's row dimension is the one whose size differs between the two runs.
No values are needed, so the answer is the same in a simulation.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from gpumagic.internals import dispatch
from gpumagic.record.changes import ROWS_REHEARSED

FEW, MORE = ROWS_REHEARSED - 1, ROWS_REHEARSED
_ROWS_COME_FIRST = re.compile("conv|pool|upsample|grid_sampler|_pad|attention|im2col|col2im|fft")
_HAS_SCRATCH_RESULTS = re.compile("batch_norm|rnn|attention|embedding_bag|ctc")
_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_DIMENSIONS = ("dim", "dims")
_ALONG_THE_FIRST = ("cat", "roll", "slice", "split", "unsafe_split")
"""Where no dimension is named."""
_FAR = 2**60
"""A slice's bound that lies beyond any tensor."""


class Mixing(Exception):
    """It says how the rows affect each other."""


class Pairing(Mixing):
    """Two tensors' rows meet. It may still be that one of them can be cut."""


class _Tensor(NamedTuple):
    key: int
    shape: tuple[int, ...]
    is_float: bool

    @property
    def identity(self) -> tuple[int, tuple[int, ...]]:
        return self.key, self.shape


class _Operation(NamedTuple):
    name: str
    is_view: bool
    arguments: dict[str, Any]
    """With a `_Tensor` in place of each tensor."""
    numbers: list[Any]
    """The arguments that are values, as opposed to sizes."""
    inputs: list[_Tensor]
    outputs: list[_Tensor]


@dataclass(frozen=True)
class _Rows:
    """Along `dimension`, entry `i` belongs to row `i // run % rows`. A blank tensor has no `run`."""

    dimension: int
    run: int | None = None
    are_numbered: bool = False
    """Whether it holds the rows' own numbers, as from `arange`."""


class Recorder(dispatch.Mode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Operation] = []
        self.storages: list[tuple[int, StorageWeakRef]] = []
        """Of each result that is no view, by its step."""
        self._protected: set[StorageWeakRef] = set()

    def protect(self, tensors: list[torch.Tensor]) -> None:
        """A write to one of them is refused before it happens."""
        self._protected = _storages_of(tensors)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        given = dispatch.by_name(operator, args, kwargs)
        arguments = {name: dispatch.map_tensors(described, value) for name, value in given.items()}
        inputs = list(map(described, dispatch.tensors_in(list(given.values()))))
        written = dispatch.tensors_in([given.get(name) for _, name in dispatch.written_arguments(operator)])
        if not self._protected.isdisjoint(_storages_of(written)):
            raise Mixing("it changes an input or a variable in place")
        results = operator(*args, **kwargs)
        made = dispatch.tensors_in(results)
        if not operator.is_view and not dispatch.written_arguments(operator):
            self.storages += [(len(self.steps), StorageWeakRef(tensor.untyped_storage())) for tensor in made[:1]]
        numbers = [given[name] for name in dispatch.value_arguments(operator) if type(given.get(name)) in (int, float)]
        name = operator.overloadpacket.__name__
        self.steps.append(_Operation(name, operator.is_view, arguments, numbers, inputs, list(map(described, made))))
        return results


def _storages_of(tensors: list[torch.Tensor]) -> set[StorageWeakRef]:
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}


class EverySlice(TorchFunctionMode):
    """PyTorch runs no operator for a slice that takes all there is, as `x[:5, 0]` does of three rows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and type(args[1]) is tuple:
            args = (args[0], tuple(map(_from_far_before, args[1])), *args[2:])
        return function(*args, **kwargs or {})


def _from_far_before(index: Any) -> Any:
    if type(index) is slice and index.stop is not None and not index.start:
        return slice(-_FAR, index.stop, index.step)
    return index


def is_recording() -> bool:
    """A remedy inside the module then stands aside, so that only the module's own operators are seen."""
    return any(isinstance(mode, Recorder) for mode in dispatch.active_modes())


def described(tensor: torch.Tensor) -> _Tensor:
    return _Tensor(id(tensor), tuple(tensor.shape), tensor.is_floating_point())


def row_dimension(few: tuple[int, ...], more: tuple[int, ...], what: str) -> int | None:
    changed = [at for at, (one, other) in enumerate(zip(few, more, strict=False)) if one != other]
    if len(few) != len(more) or len(changed) > 1:
        raise Pairing(f"{what} pairs every row with every other")
    if changed and few[changed[0]] * MORE != more[changed[0]] * FEW:
        raise Mixing(f"the size of what {what} makes is no multiple of the rows")
    return changed[0] if changed else None


def check(few: Recorder, more: Recorder) -> "Follower":
    """Raises `Mixing`."""
    if [step.name for step in few.steps] != [step.name for step in more.steps]:
        raise Mixing("it runs other operators for another number of rows")
    follower = Follower()
    for one, other in zip(few.steps, more.steps, strict=True):
        follower.follow(one, other)
    return follower


def kept_rows(few: Recorder, more: Recorder) -> str | None:
    """The operator of a result with rows that is still alive."""
    for at, storage in more.storages:
        if not storage.expired() and few.steps[at].outputs[0].shape != more.steps[at].outputs[0].shape:
            return more.steps[at].name
    return None


class Follower:
    def __init__(self) -> None:
        self._known: dict[tuple[int, tuple[int, ...]], _Rows | None] = {}
        """None for an answer about all rows, such as whether any is padded. It may only decide a branch."""

    def is_summary(self, tensor: _Tensor) -> bool:
        return self._known.get(tensor.identity, True) is None

    def are_rows_in_order(self, tensor: _Tensor) -> bool:
        """Whether joining the pieces' results puts each entry where it would have been."""
        rows = self._known.get(tensor.identity)
        return rows is None or rows.run is None or rows.run * MORE == tensor.shape[rows.dimension]

    def follow(self, few: _Operation, more: _Operation) -> None:
        what = f"`{more.name}`"
        inputs = [self._rows_of(*pair, what) for pair in zip(few.inputs, more.inputs, strict=False)]
        if more.name.startswith("new_"):  # It takes only the type and the device of its input.
            inputs = []
        with_rows = [(tensor, rows) for tensor, rows in zip(more.inputs, inputs, strict=False) if rows]
        reads_summary = any(map(self.is_summary, more.inputs))
        if with_rows:
            self._check_operator(few, more, inputs, what)
        pairs = list(zip(few.outputs, more.outputs, strict=False))
        is_training = more.arguments.get("training") is True
        real_results = 1 if _HAS_SCRATCH_RESULTS.search(more.name) and not is_training else 3
        for one, other in pairs[:real_results]:
            dimension = row_dimension(one.shape, other.shape, what)
            if dimension is not None:
                if reads_summary:
                    raise Mixing(f"{what} uses something that was worked out from all rows")
                self._known[other.identity] = self._result(more, other, dimension, with_rows)
            elif with_rows and other.is_float and 0 not in other.shape:
                raise Mixing(f"{what} combines the rows")
            elif with_rows or reads_summary:
                self._known[other.identity] = None
            else:
                self._known.pop(other.identity, None)

    def _rows_of(self, few: _Tensor, more: _Tensor, what: str) -> _Rows | None:
        dimension = row_dimension(few.shape, more.shape, what)
        if dimension is None:
            return None
        known = self._known.get(more.identity)
        return known or _Rows(dimension, 1 if more.shape[dimension] == MORE else None)

    def _check_operator(self, few: _Operation, more: _Operation, inputs: list[_Rows | None], what: str) -> None:
        first, rank = inputs[0], len(more.inputs[0].shape)
        if few.numbers != more.numbers:
            raise Mixing(f"{what} uses the number of rows")
        last_batch_dimension = 1 if "attention" in more.name else 0  # There the heads are as independent as the rows.
        if first and first.dimension > last_batch_dimension and _ROWS_COME_FIRST.search(more.name):
            raise Mixing(f"{what} works along the rows")
        is_batch_first = "cudnn" in more.name and more.arguments.get("batch_first", False)
        if "rnn" in more.name and first and first.dimension == int(is_batch_first):
            raise Mixing(f"{what} takes the rows for steps in time")
        numbered = [tensor for tensor, rows in zip(more.inputs, inputs, strict=False) if rows and rows.are_numbered]
        if more.name in _INDEXING:
            index = [*more.arguments["indices"], *[None] * rank][first.dimension] if first else None
            if index is not None and index not in numbered:
                raise Mixing(f"{what} picks rows by their numbers")
            numbered = [tensor for tensor in numbered if tensor != index]
        if numbered and not more.is_view and more.name != "_to_copy":
            raise Mixing(f"{what} uses each row's place in the batch")
        named = [more.arguments[name] for name in _DIMENSIONS if more.arguments.get(name) is not None]
        dimensions = [
            dimension % max(1, rank) for value in named for dimension in (value if isinstance(value, list) else [value])
        ]
        dimensions = dimensions or ([0] if more.name in _ALONG_THE_FIRST else [])
        is_along_rows = first is not None and first.dimension in dimensions and more.name != "stack"
        is_summary = not any(tensor.is_float or MORE in tensor.shape for tensor in more.outputs)
        if is_along_rows and not more.is_view and not is_summary:
            raise Mixing(f"{what} works along the rows")
        if is_along_rows and ("split" in more.name or (more.name == "slice" and not _takes_all(few, more))):
            raise Mixing(f"{what} picks rows by their numbers")

    def _result(self, step: _Operation, tensor: _Tensor, dimension: int, sources: list[tuple[_Tensor, _Rows]]) -> _Rows:
        size = tensor.shape[dimension]
        if not sources:
            if step.is_view and step.name != "expand":
                raise Mixing(f"`{step.name}` uses each row's place in the batch")
            if step.name in ("linspace", "randperm") or (step.name == "arange" and step.arguments.get("start")):
                raise Mixing(f"`{step.name}` gives each row a number that depends on the others")
            return _Rows(dimension, 1 if size == MORE else None, step.name == "arange")
        (source, rows), what = sources[0], f"`{step.name}`"
        if step.name in _RESHAPES and rows.run:
            inside = rows.run * math.prod(source.shape[rows.dimension + 1 :])
            after = math.prod(tensor.shape[dimension + 1 :])
            if not after or inside % after or size % (inside // after * MORE):
                raise Mixing(f"{what} cuts across the rows")
            return _Rows(dimension, inside // after, rows.are_numbered)
        runs = {its.run for source, its in sources if its.run and source.shape[its.dimension] == size}
        if len(runs) > 1:
            raise Mixing(f"{what} lines different rows up with each other")
        if not runs and any(its.run for _, its in sources) and (step.is_view or size != MORE):
            raise Mixing(f"{what} rearranges the rows")
        return _Rows(dimension, min(runs, default=1 if size == MORE else None), rows.are_numbered and len(sources) == 1)


def _takes_all(few: _Operation, more: _Operation) -> bool:
    """Whether a slice would leave out nothing, however many rows there were."""
    start, end = more.arguments.get("start") or 0, more.arguments.get("end")
    return start in (0, -_FAR) and (end is None or end >= _FAR or end != few.arguments["end"])
