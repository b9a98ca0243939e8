"""A model's tree with each part's state and cost, for the panel. It holds no module strongly."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from gpumagic.control.freeze import running_stats, schedules
from gpumagic.control.freeze.flags import note_of
from gpumagic.control.module_tree import count, size_of
from gpumagic.control.offload_recompute import class_swap
from gpumagic.control.paths import Target
from gpumagic.internals import modules

State = Literal["trainable", "frozen", "mixed", "empty"]
_STATE_PER_GRADIENT = {
    "Adam": 2,
    "AdamW": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Adamax": 2,
    "Adadelta": 2,
    "Adagrad": 1,
    "RMSprop": 1,
}


@dataclass(slots=True)
class Part:
    """A module. Those under it, and all their parameters, are numbered consecutively."""

    reference: weakref.ref[nn.Module]
    step: str
    parent: int | None
    children: list[int]
    first_weight: int
    own_weights: int
    end_weight: int = 0


@dataclass(frozen=True)
class Row:
    index: int
    name: str
    path: str
    kind: str
    depth: int
    has_children: bool
    state: State
    parameters: int
    trainable: int
    devices: str
    gradient_bytes: int
    optimizer_bytes: int
    """What the trainable parameters cost, or if there are none, what freezing them saves."""
    marks: tuple[str, ...]


class Layout:
    def __init__(self, model: nn.Module, path: str) -> None:
        self.path = path
        self.parts: list[Part] = []
        self._members: list[int] = []
        self._sizes: list[int] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._build(model)

    @property
    def is_alive(self) -> bool:
        return self.parts[0].reference() is not None

    def _build(self, model: nn.Module) -> None:
        self.parts, rows, weights = [], {}, 0
        for parent, step, module in modules.tree(model):
            rows[id(module)] = len(self.parts)
            own = sum(weight is not None for weight in modules.parameters(module).values())
            above = None if parent is None else rows[id(parent)]
            self.parts.append(Part(weakref.ref(module), step, above, [], weights, own, weights + own))
            weights += own
            if above is not None:
                self.parts[above].children.append(len(self.parts) - 1)
        for part in reversed(self.parts):
            if part.children:
                part.end_weight = self.parts[part.children[-1]].end_weight
        self._members, self._sizes = list(rows), []

    def read(self, optimizers: Iterable[Optimizer] | None = None, members: Sequence[nn.Module] | None = None) -> None:
        """Look at the flags again. With `members`, the model's modules now, also at its structure and sizes."""
        if (model := self.parts[0].reference()) is None:
            return
        if members is not None and list(map(id, members)) != self._members:
            self._build(model)
        weights = self._weights()
        if len(weights) != self.parts[0].end_weight:
            self._build(model)
            weights = self._weights()
        if members is not None or not self._sizes:
            self._optimizers = self._optimizers if optimizers is None else list(map(weakref.ref, optimizers))
            self._measure(weights)
        self.has_thawed = "thawed" in map(note_of, weights)
        self.flags = [weight.requires_grad for weight in weights]
        self._trainable_tensors = [0, *accumulate(self.flags)]

    def _weights(self) -> list[Any]:
        tables = (modules.parameters(module) for part in self.parts if (module := part.reference()) is not None)
        return [weight for table in tables for weight in table.values() if weight is not None]

    def _measure(self, weights: list[Any]) -> None:
        first = {id(weight): index for index, weight in reversed(list(enumerate(weights)))}
        self._first_use = [first[id(weight)] for weight in weights]
        self._counts = list(map(count, weights))
        self._sizes = [
            size_of(weight) if type(weight) is not nn.Parameter else number * weight.element_size()
            for weight, number in zip(weights, self._counts, strict=True)
        ]
        self._devices = [weight.device for weight in weights]
        self._state = [0] * len(weights)
        for optimizer in filter(None, (reference() for reference in self._optimizers)):
            for group in optimizer.param_groups:
                expected = _STATE_PER_GRADIENT.get(type(optimizer).__name__, 0) + bool(group.get("momentum"))
                for weight in (weight for weight in group["params"] if id(weight) in first):
                    index, state = first[id(weight)], optimizer.state.get(weight)
                    self._state[index] = sum(map(size_of, state.values())) if state else expected * self._sizes[index]

    def path_of(self, index: int) -> str:
        part = self.parts[index]
        return self.path if part.parent is None else self.path_of(part.parent) + part.step

    def target(self, index: int) -> Target:
        part = self.parts[index]
        parent = None if part.parent is None else self.target(part.parent)
        return Target(parent.path + part.step if parent else self.path, part.reference(), parent)

    def state(self, index: int) -> State:
        part = self.parts[index]
        trainable = self._trainable_tensors[part.end_weight] - self._trainable_tensors[part.first_weight]
        total = part.end_weight - part.first_weight
        return "empty" if not total else "trainable" if trainable == total else "mixed" if trainable else "frozen"

    def row(self, index: int) -> Row:
        part, target = self.parts[index], self.target(index)
        span = slice(part.first_weight, part.end_weight)
        distinct = list(dict.fromkeys(self._first_use[span]))  # A tied weight counts once.
        trainable = [each for each in distinct if self.flags[each]]

        def total(values: list[int], over: list[int]) -> int:
            return sum(map(values.__getitem__, over))

        return Row(
            index,
            part.step.removeprefix(".") or self.path,
            target.path,
            type(target.value).__name__,
            len(target.modules_above()) - 1,
            bool(part.children),
            self.state(index),
            total(self._counts, distinct),
            total(self._counts, trainable),
            ", ".join(sorted(map(str, set(self._devices[span])))),
            total(self._sizes, trainable or distinct),
            total(self._state, trainable or distinct),
            _marks(target.value) if target.value is not None else (),
        )

    def matching(self, text: str) -> list[int]:
        """The outermost parts whose path, and the parts whose class, contains `text`."""
        paths: list[str] = []
        found = []
        for index, part in enumerate(self.parts):
            above = "" if part.parent is None else paths[part.parent]
            paths.append((above + part.step if above else self.path).lower())
            if (text in paths[-1] and text not in above) or text in type(part.reference()).__name__.lower():
                found.append(index)
        return found


def _marks(module: nn.Module) -> tuple[str, ...]:
    marks = class_swap.describe(module) + ["statistics held"] * running_stats.would_move(module)
    marks += [
        f"{each.rhythm.frozen}:{each.rhythm.trained} schedule" if each.rhythm.trained else "scheduled"
        for each in schedules.running
        if id(module) in each.ids
    ]
    return tuple(marks)
