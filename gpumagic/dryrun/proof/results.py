"""What a cell leaves behind and what it read on the way, in a form that two trials can compare."""

import builtins
import itertools
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import Subset

from gpumagic.dryrun.gpu.tensor import Simulated
from gpumagic.dryrun.job import Results, Value, ValueKind
from gpumagic.dryrun.proof import numbering
from gpumagic.dryrun.world import world
from gpumagic.internals import modules, tensors, user_code
from gpumagic.internals.on_import import wrap_on_import
from gpumagic.internals.patches import replace
from gpumagic.retention import object_layout, roots

_PLAIN = (int, float, bool, str, bytes, complex, type(None))
_BOOKKEEPING = frozenset(vars(nn.Module()))
_WAYS_TO_STEP = ("foreach", "fused", "params")
_NO_RESULT = re.compile(r"0x[0-9a-f]{6,}|, grad_fn=<\w+>|, requires_grad=True|Namespace\(.*\)")
_DEEPEST, _LARGEST_ARRAY = 12, 64 << 20
_marks, _shapes = itertools.count(), object_layout.ClassShapes()


def watch() -> None:
    """From now on every tensor has a number. What differs between two runs of one cell is made the same."""
    world.is_numbered = True
    replace(Simulated, note_read=lambda self: numbering.note_read(numbering.number_of(self), "a tensor that is read"))
    replace(builtins, print=_for_the_user(_note_print, builtins.print))
    register_optimizer_step_pre_hook(_note_gradients)
    ticks = itertools.count(1.7e9)
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        setattr(time, name, _for_the_user(lambda: next(ticks), getattr(time, name)))
    for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        setattr(torch.cuda, name, _for_the_user(lambda *_, **__: 1 << 20, getattr(torch.cuda, name)))
    wrap_on_import("numpy.random", "default_rng", lambda make: lambda seed=None: make(0 if seed is None else seed))


def _for_the_user(theirs: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (theirs if user_code.is_user_file(sys._getframe(1).f_code.co_filename) else original)(*args, **kwargs)

    return call


def _note_print(*values: Any, sep: str | None = None, end: str | None = None, file: Any = None, **_: Any) -> None:
    text = (" " if sep is None else sep).join(map(str, values))
    numbering.note_read(hash(_NO_RESULT.sub("", text)), "what is printed")
    if file is not None:
        file.write(text + ("\n" if end is None else end))


def _note_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    world.work.steps += 1
    gradients = (weight.grad for weight in modules.parameters_of(optimizer))
    numbers = tuple(0 if gradient is None else numbering.number_of(gradient) for gradient in gradients)
    numbering.note_read(hash(numbers), "the gradients of the step")


def identities(namespace: Mapping[str, Any]) -> dict[str, int]:
    """Of the variables that may hold the user's work. Each object is marked, since an id may be used again."""
    found = {root.path: root.value for root in roots.variables(dict(namespace))}
    kinds = (nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset, torch.utils.data.DataLoader)
    work = {name: value for name, value in found.items() if issubclass(type(value), kinds) or _has_model(value)}
    return {name: vars(value).setdefault("_gpumagic_identity", next(_marks)) for name, value in work.items()}


def _has_model(value: Any) -> bool:
    own = None if issubclass(type(value), type) else getattr(value, "__dict__", None)
    return type(own) is dict and "__name__" not in own and any(map(modules.is_module, own.values()))


def collect(namespace: dict[str, Any], finished: Iterable[roots.Root], at_start: dict[str, int]) -> Results:
    """`finished` are the variables of a script's `main`."""
    reader = _Reader()
    with tensors.undisturbed():
        for root in sorted([*roots.variables(namespace), *finished], key=lambda root: root.path):
            if not root.path.startswith("__"):
                reader.read_variable(root.path, root.value)
    reads = {f"read {at}": Value("read", words, number) for at, (number, words) in enumerate(world.reads.items())}
    reads["reads"] = Value("read", "the number of values that are read, printed or saved", len(world.reads))
    kept = frozenset(name for name, mark in identities(namespace).items() if at_start.get(name) == mark)
    return Results(reader.values | reads, kept, frozenset(world.freed), frozenset(reader.with_graphs))


class _Reader:
    """Plain values count where they are the user's. Of a library's objects, only the tensors and the schedules do."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.with_graphs: set[str] = set()
        self._seen: set[int] = set()
        self._variable = ""

    def read_variable(self, name: str, value: Any) -> None:
        self._variable = name
        self._read(name, value, "plain", 0)
        self.values.setdefault(name, Value("plain", "an object", 0))

    def _read(self, path: str, value: Any, plain: ValueKind | None, depth: int) -> None:
        """`plain` is what a plain value here counts as."""
        kind = type(value)
        if tensors.is_tensor(value):
            self._read_tensor(path, value)
        elif kind in _PLAIN or (kind.__module__ == "numpy" and not getattr(value, "ndim", 0)):
            if plain:
                self.values[path] = Value(plain, kind.__name__, hash(repr(value)), repr(value)[:20])
        elif kind.__module__ == "numpy" and hasattr(value, "dtype"):
            is_read = value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject
            self.values[path] = Value("tensor", f"{value.shape}", numbering.of_bytes(value.tobytes()) if is_read else 0)
        elif depth < _DEEPEST and id(value) not in self._seen:
            self._seen.add(id(value))
            self._read_parts(path, value, plain, depth + 1)

    def _read_tensor(self, path: str, tensor: Any) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        is_weight = tensors.is_parameter(tensor)
        form = f"{tuple(tensor.shape)} {tensor.dtype}"
        self.values[path] = Value("weight" if is_weight else "tensor", form, numbering.number_of(tensor))
        if tensors.has_graph(tensor):
            self.with_graphs.add(self._variable)
        elif is_weight or tensor.requires_grad:
            self.values[f"{path}.requires_grad"] = Value(
                "flag", "bool", tensor.requires_grad, str(tensor.requires_grad)
            )
            self._read(f"{path}.grad", tensor.grad, "plain", 0)

    def _read_parts(self, path: str, value: Any, plain: ValueKind | None, depth: int) -> None:
        kind = type(value)  # A proxy would answer `isinstance` for what it stands for.
        if issubclass(kind, torch.optim.Optimizer):
            self._read_optimizer(path, value, depth)
            return
        if issubclass(kind, dict | list | tuple | deque):
            self._read_container(path, value, plain, depth)
            return
        if issubclass(kind, type | type(sys)) or object_layout.package_of(kind) in object_layout.PLUMBING:
            return
        own = object_layout.attributes(value, _shapes.of(kind))
        inside: ValueKind | None = "plain" if object_layout.is_users_class(kind) else None
        if issubclass(kind, torch.optim.lr_scheduler.LRScheduler | Subset):
            inside = "setting"
        if issubclass(kind, nn.Module):
            self.values[f"{path}.training"] = Value("setting", "bool", value.training, str(value.training))
            for table in modules.TABLES:
                for step, part in modules.members(value, table):
                    self._read(path + step, part, None, depth - 1)
        for name, part in own:
            if type(name) is str and name not in _BOOKKEEPING and not name.startswith(("_gpumagic", "_hf_hook")):
                self._read(f"{path}.{name}", part, inside, depth)

    def _read_container(self, path: str, value: Any, plain: ValueKind | None, depth: int) -> None:
        entries = list(dict.items(value)) if isinstance(value, dict) else list(enumerate(value))
        if plain:
            self.values[path] = Value(plain, f"{len(entries):,} entries", 0)
        if len(entries) > 64 and all(type(item) in _PLAIN for _, item in entries):
            if plain:
                self.values[f"{path}[:]"] = Value(plain, "entries", hash(repr(entries)))
            return
        for at, (key, item) in enumerate(entries):
            self._read(f"{path}[{key!r}]" if type(key) in _PLAIN else f"{path}[{at}]", item, plain, depth)

    def _read_optimizer(self, path: str, optimizer: Any, depth: int) -> None:
        for at, group in enumerate(optimizer.param_groups):
            settings = {name: value for name, value in group.items() if name not in _WAYS_TO_STEP}
            for name, value in settings.items():
                self._seen.discard(id(value))  # A change's own loop over the groups leaves one in a variable.
                self._read(f"{path}.param_groups[{at}][{name!r}]", value, "setting", depth)
        for at, weight in enumerate(modules.parameters_of(optimizer)):
            self._read(f"{path}.params[{at}]", weight, None, depth)
            self._read(f"{path}.state[{at}]", optimizer.state.get(weight, {}) or None, "plain", depth)
