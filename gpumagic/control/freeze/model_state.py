"""A model's tree, with the state of each parameter, in columns. It holds no module strongly."""

import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from gpumagic.control.freeze import running_stats
from gpumagic.control.module_tree import count, size_of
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
    """A module at one place in the tree. Those under it, and all their parameters, are numbered consecutively."""

    reference: weakref.ref[nn.Module]
    step: str
    parent: int | None
    children: list[int]
    first_weight: int
    own_weights: int
    end_weight: int
    end_part: int


class ModelState:
    """A row's number is that of a part. The numbers after those are the parameters'."""

    def __init__(self, model: nn.Module, path: str) -> None:
        self.path = path
        self.sizes: list[int] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._build(model)

    @property
    def model(self) -> nn.Module | None:
        return self.parts[0].reference()

    def _build(self, model: nn.Module) -> None:
        """A shared module has a part at each of its places, since each of its parents freezes it."""
        self.parts: list[Part] = []
        self.owners: list[int] = []
        """The part of each parameter."""
        self.holdable: list[int] = []
        pending: list[tuple[int | None, str, nn.Module]] = [(None, "", model)]
        seen: dict[int, None] = {}
        while pending:
            above, step, module = pending.pop()
            if id(module) in seen and any(self.parts[at].reference() is module for at in self.lineage(above)):
                continue
            index, first = len(self.parts), len(self.owners)
            seen[id(module)] = None
            own = sum(weight is not None for weight in modules.parameters(module).values())
            self.parts.append(Part(weakref.ref(module), step, above, [], first, own, first + own, index + 1))
            self.owners += [index] * own
            if running_stats.can_hold(module):
                self.holdable.append(index)
            if above is not None:
                self.parts[above].children.append(index)
            if modules.children(module):
                pending += [(index, key, child) for key, child in reversed(modules.members(module, "_modules"))]
        for part in reversed(self.parts):
            if part.children:
                last = self.parts[part.children[-1]]
                part.end_weight, part.end_part = last.end_weight, last.end_part
        self._members, self.sizes = list(seen), []

    def read(self, optimizers: Iterable[Optimizer] | None = None, members: Sequence[nn.Module] | None = None) -> None:
        """Look at the flags again. With `optimizers` also at the sizes, and with `members` at the structure."""
        if (model := self.model) is None:
            return
        if members is not None and list(map(id, members)) != self._members:
            self._build(model)
        weights = self.weights()
        if len(weights) != len(self.owners):
            self._build(model)
            weights = self.weights()
        if optimizers is not None:
            self._optimizers = list(map(weakref.ref, optimizers))
        if optimizers is not None or not self.sizes:
            self._measure(weights)
        self.flags = [weight.requires_grad for weight in weights]
        self.held = {
            index
            for index in self.holdable
            if (module := self.module(index)) is not None and running_stats.is_held(module)
        }
        for released in [gradient for gradient in self.gradients if weights[gradient].grad is None]:
            del self.gradients[released]
        self._trainable_tensors = [0, *accumulate(self.flags)]

    def weights(self, row: int = 0) -> list[Any]:
        if row >= len(self.parts):
            return [self.target(row).value]
        found = (part.reference() for part in self.parts[row : self.parts[row].end_part])
        tables = (modules.parameters(module) for module in found if module is not None)
        return [weight for table in tables for weight in table.values() if weight is not None]

    def _measure(self, weights: list[Any]) -> None:
        first = {id(weight): index for index, weight in reversed(list(enumerate(weights)))}
        self.first_use = [first[id(weight)] for weight in weights]
        self.counts = list(map(count, weights))
        self.sizes = [
            size_of(weight) if type(weight) is not nn.Parameter else number * weight.element_size()
            for weight, number in zip(weights, self.counts, strict=True)
        ]
        self.devices = [weight.device for weight in weights]
        self.gradients = {
            at: self.sizes[at] for at in first.values() if weights[at].is_leaf and weights[at].grad is not None
        }
        self.held_state: dict[int, int] = {}
        self.needed_state: dict[int, int] = {}
        """For each parameter that an optimizer has: the state that it has, or will make."""
        optimizers = list(filter(None, (reference() for reference in self._optimizers)))
        self.knows_optimizers = bool(optimizers)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                expected = _STATE_PER_GRADIENT.get(type(optimizer).__name__, 0)
                expected += sum(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered"))
                for weight in group["params"]:
                    if id(weight) not in first:
                        continue
                    index, state = first[id(weight)], optimizer.state.get(weight)
                    held = sum(map(size_of, state.values())) if isinstance(state, dict) else 0
                    self.held_state[index] = self.held_state.get(index, 0) + held
                    self.needed_state[index] = self.held_state[index] or expected * self.sizes[index]

    def module(self, part: int) -> nn.Module | None:
        return self.parts[part].reference()

    def parent(self, row: int) -> int | None:
        return self.parts[row].parent if row < len(self.parts) else self.owners[row - len(self.parts)]

    def lineage(self, row: int | None) -> Iterator[int]:
        """The row, and then those above it."""
        while row is not None:
            yield row
            row = self.parent(row)

    def children(self, row: int) -> list[int]:
        """A module's own parameters come first."""
        if row >= len(self.parts):
            return []
        part, start = self.parts[row], len(self.parts) + self.parts[row].first_weight
        return [*range(start, start + part.own_weights), *part.children]

    def span(self, row: int) -> range:
        """Its parameters."""
        if row >= len(self.parts):
            return range(row - len(self.parts), row - len(self.parts) + 1)
        return range(self.parts[row].first_weight, self.parts[row].end_weight)

    def parts_in(self, row: int) -> range:
        return range(row, self.parts[row].end_part) if row < len(self.parts) else range(0)

    def member(self, row: int) -> tuple[str, Any]:
        """The step from its parent, and the module or parameter."""
        if row < len(self.parts):
            return self.parts[row].step, self.module(row)
        owner = self.parts[self.owners[row - len(self.parts)]]
        own = modules.members(module, "_parameters") if (module := owner.reference()) is not None else []
        return next(iter(own[row - len(self.parts) - owner.first_weight :]), ("", None))

    def path_of(self, row: int) -> str:
        return self.path + "".join(self.member(above)[0] for above in list(self.lineage(row))[::-1])

    def target(self, row: int) -> Target:
        (step, value), above = self.member(row), self.parent(row)
        parent = None if above is None else self.target(above)
        return Target(parent.path + step if parent else self.path, value, parent)

    def state(self, row: int) -> State:
        span = self.span(row)
        trainable = self._trainable_tensors[span.stop] - self._trainable_tensors[span.start]
        if not span:
            return "empty"
        if trainable == len(span):
            return "trainable"
        return "mixed" if trainable else "frozen"

    def state_around(self, part: int) -> State:
        """A layer without parameters goes with the nearest part that has some."""
        return next((state for above in self.lineage(part) if (state := self.state(above)) != "empty"), "empty")

    def matching(self, text: str) -> list[int]:
        """The outermost rows whose path contains `text`, and the parts whose class does."""
        paths: list[str] = []
        found, text = [], _dotted(text)
        for index, part in enumerate(self.parts):
            above = "" if part.parent is None else paths[part.parent]
            module = part.reference()
            paths.append(path := above + _dotted(part.step) if above else _dotted(self.path))
            if (text in path and text not in above) or text in type(module).__name__.lower():
                found.append(index)
            if text not in path and part.own_weights and module is not None:
                own = enumerate(modules.members(module, "_parameters"), len(self.parts) + part.first_weight)
                found += [row for row, (step, _) in own if text in path + _dotted(step)]
        return found


def _dotted(path: str) -> str:
    """As in a `state_dict`, so that `decoder.12` finds `decoder[12]`."""
    return re.sub(r"\['?", ".", re.sub(r"'?\]", "", path.lower()))
