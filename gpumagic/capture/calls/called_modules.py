"""The modules that a cell calls, and which storages are their weights, gradients and optimizer state."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from gpumagic.capture.ledger import UNKNOWN
from gpumagic.internals import call_stack, clock, dispatch, distributed, modules, other_threads, tensors, user_code
from gpumagic.record.census import ModuleNames
from gpumagic.record.gaps import UnavailableError
from gpumagic.record.report import Category
from gpumagic.record.trace import NO_MODULE, Label, ModuleName

_SECONDS_FOR_OTHER_THREADS = 0.5


class Tag(NamedTuple):
    time: int
    device: str
    address: int
    size: int
    label: Label


class _Seen(NamedTuple):
    identity: weakref.ref[Any]
    kind: str
    parent: int
    step: str
    """From its parent, or its own name if it has none."""


class Models:
    """Holds modules weakly and tensors not at all: a weak reference makes `swap_tensors` refuse a tensor."""

    def __init__(self) -> None:
        self.tags: list[Tag] = []
        self.had_gradients: set[int] = set()
        """The parameters that had one when the latest backward pass ended."""
        self.ever_had_gradients: set[int] = set()
        self.on_first_call: Callable[[nn.Module], None] = lambda model: None
        self.owners: dict[int, int] = {}
        """Each parameter's module."""
        self._patience = _SECONDS_FOR_OTHER_THREADS
        self._registering = threading.RLock()
        self._seen: list[_Seen] = []
        self._indices: dict[int, int] = {}
        self._roots: dict[int, tuple[weakref.ref[nn.Module], int]] = {}

    def index(self, module: nn.Module, frame: FrameType | None = None) -> int:
        """`frame` is the caller's, whose variables may name a module that will be gone by the end of the cell."""
        found = self._known(module)
        if found is not None:
            return found
        with self._registering:
            return self._register(module, frame)

    def is_root(self, index: int) -> bool:
        """Whether it is no submodule of any model that was called."""
        return self._seen[index].parent == NO_MODULE

    def weight(self, module: nn.Module, index: int) -> int:
        """The bytes of an outermost module's parameters. The first call labels them."""
        known = self._roots.get(index)
        if known is None:
            known = self._roots[index] = (weakref.ref(module), self.label_weights(module))
            self.on_first_call(module)
        return known[1]

    def label_weights(self, root: nn.Module) -> int:
        total = 0
        with tensors.undisturbed():
            for module, index in self._members(root):
                for weight in modules.weights(module):
                    if not modules.is_replica(module):
                        self.owners.setdefault(id(weight), index)
                    total += self._tag(weight, "parameters", index)
                for _, buffer in modules.table(module, "_buffers"):
                    self._tag(buffer, "parameters", index)
        return total

    def label_gradients(self) -> None:
        self.had_gradients = set()
        with self.alone() as is_alone, tensors.undisturbed():
            if not is_alone:
                return
            for module, index in self.members():
                if distributed.is_wrapper(module):
                    self._label_buckets(module, index)
                for weight in modules.weights(module):
                    if (gradient := tensors.gradient(weight)) is not None:
                        self.had_gradients.add(id(weight))
                        self.ever_had_gradients.add(id(weight))
                        self._tag(gradient, "gradients", index)

    def _label_buckets(self, wrapper: nn.Module, index: int) -> None:
        device, sizes, _ = distributed.buckets(wrapper)
        self.tags = [tag for tag in self.tags if tag.address != UNKNOWN or tag.label.module != index]
        self.tags += (Tag(clock.now(), device, UNKNOWN, size, Label("gradients", index)) for size in sizes)

    def label_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        with self.alone() as is_alone, tensors.undisturbed():
            for weight in modules.parameters_of(optimizer):
                index = self.owners.get(id(weight), NO_MODULE)
                self._tag(weight, "parameters", index)
                self._tag(tensors.gradient(weight) if is_alone else None, "gradients", index)
            for weight, state in list(dict.items(vars(optimizer).get("state", {}))):
                for value in dispatch.tensors_in(state):
                    self._tag(value, "optimizer", self.owners.get(id(weight), NO_MODULE))

    def label_all(self) -> None:
        """Lazy and moved weights are not where they were at the first call."""
        for root in self.live_roots():
            self.label_weights(root)
        self.label_gradients()

    def names(self, named: ModuleNames) -> list[ModuleName]:
        """`named` has the modules that variables reach. The rest are named from how they were called."""
        table: list[Any] = [None] * len(self._seen)
        rows = {id(seen.identity()): row for row, seen in enumerate(self._seen) if seen.identity() is not None}

        def from_variables(identity: int) -> int:
            path, kind, parent = named[identity]
            if (row := rows.setdefault(identity, len(table))) == len(table):
                table.append(None)
            if table[row] is None:
                above = NO_MODULE if parent is None else from_variables(parent)
                was_called = row < len(self._seen) and self.is_root(row)
                table[row] = ModuleName(path, kind, above, self._seen[row].step if was_called else "")
            return row

        def from_calls(row: int) -> ModuleName:
            seen = self._seen[row]
            if table[row] is None:
                prefix = "" if seen.parent == NO_MODULE else from_calls(seen.parent).path
                table[row] = ModuleName(prefix + seen.step, seen.kind, seen.parent)
            name: ModuleName = table[row]
            return name

        for identity in [identity for identity in rows if identity in named]:
            from_variables(identity)
        return [from_calls(row) for row in range(len(self._seen))] + table[len(self._seen) :]

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Whether gradients may be read. Waiting for other threads slows the cell, so there is only so much of it."""
        with ExitStack() as holding:
            began, is_alone = time.monotonic(), False
            with suppress(UnavailableError):
                holding.enter_context(other_threads.held_back(self._patience))
                is_alone = True
            self._patience = max(0, self._patience - (time.monotonic() - began))
            yield is_alone

    def _known(self, module: nn.Module) -> int | None:
        identity = modules.identity(module)
        found = self._indices.get(id(identity))
        return found if found is not None and self._seen[found].identity() is identity else None

    def _register(self, root: nn.Module, frame: FrameType | None) -> int:
        for parent, step, module in modules.tree(root):
            above = NO_MODULE if parent is None else self.index(parent)
            identity = modules.identity(module)
            seen = _Seen(weakref.ref(identity), type(module).__name__, above, step or _variable_for(root, frame))
            if (found := self._known(module)) is None:
                self._indices[id(identity)] = len(self._seen)
                self._seen.append(seen)
            elif self._seen[found].parent == NO_MODULE:
                self._seen[found] = seen
        return self.index(root)

    def _members(self, root: nn.Module) -> Iterator[tuple[nn.Module, int]]:
        return ((module, self.index(module)) for _, _, module in modules.tree(root))

    def members(self) -> Iterator[tuple[nn.Module, int]]:
        """Of every model that was called."""
        return (pair for root in self.live_roots() for pair in self._members(root))

    def weighted_roots(self) -> list[tuple[int, nn.Module]]:
        """The heaviest first."""
        roots = sorted(self._roots.items(), key=lambda pair: -pair[1][1])
        return [(index, root) for index, (reference, weight) in roots if weight and (root := reference()) is not None]

    def live_roots(self) -> list[nn.Module]:
        return [root for reference, _ in list(self._roots.values()) if (root := reference()) is not None]

    def _tag(self, tensor: Any, category: Category, module: int) -> int:
        places = tensors.places(tensor) if tensors.is_tensor(tensor) else ()
        self.tags += (Tag(clock.now(), *place, Label(category, module)) for place in places)
        return sum(size for _, _, size in places)


def _variable_for(module: nn.Module, frame: FrameType | None) -> str:
    for caller in call_stack.stack(frame):
        if user_code.is_user_file(caller.f_code.co_filename):
            for name, value in call_stack.read_locals(caller).items():
                if value is module and name != "self" and not name.startswith("_"):
                    return name
    return f"{type(module).__name__}()"
