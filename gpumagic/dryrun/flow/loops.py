"""The user's loops. A round is given up as soon as it is seen to repeat an earlier one: when it calls the model."""

import inspect
import operator
import sys
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.flow import expressions
from gpumagic.dryrun.flow.branches import Body, Outlook, evaluated
from gpumagic.dryrun.flow.repeats import Repeats, Shapes, mode_of, shapes_of, trainable
from gpumagic.dryrun.gpu.allocator import Allocator
from gpumagic.dryrun.world import world
from gpumagic.internals import call_stack
from gpumagic.internals.patches import replace

_FEWEST_ROUNDS, _MOST_ENTRIES, _ENOUGH_STARTS = 3, 8, 20
_NO_SHAPES = Shapes((), ())


class Repeated(BaseException):
    """Ends a round."""


@dataclass
class _Values:
    """Those that one variable has had. One that changes in most rounds is a counter, and sets no round apart."""

    seen: set[Hashable] = field(default_factory=set)
    rounds: int = 0
    is_counter: bool = False

    def is_new(self, value: Hashable) -> bool:
        self.rounds += 1
        if self.is_counter or value in self.seen:
            return False
        self.seen.add(value)
        self.is_counter = self.rounds > _FEWEST_ROUNDS and 2 * len(self.seen) > self.rounds + 1
        return True


@dataclass
class LoopStatement:
    """One `for` or `while` statement."""

    body: Body
    repeats: Repeats
    starts: int = 0
    calls_a_model: bool = False
    is_outer: bool = False
    """Whether another loop calls the model for it."""
    values: defaultdict[Hashable, _Values] = field(default_factory=lambda: defaultdict(_Values))
    added: dict[tuple[Hashable, int], int] = field(default_factory=dict)
    """By the kind of round and the list: how many items it got."""


sites: list[LoopStatement] = []
_running: list["Loop"] = []
_undecided: list["Loop"] = []


class Loop:
    """Not a generator, which would keep each item alive while the next is made."""

    def __init__(self, items: Iterable[Any], site: int) -> None:
        self._left = operator.length_hint(items, -1) if type(items) is range else -1
        self._items, self._site, self._rounds = iter(items), sites[site], 0
        self._frees, self._trainable = Allocator.frees, 0
        self._is_ignored = False
        """Whether this round is of a loop over a model's layers, or of one that does not touch a GPU."""
        self._site.starts += 1
        world.check_time()
        self._outlook, self._item, self._is_number = Outlook(), _NO_SHAPES, False
        self._key: Hashable = None
        self._frame: FrameType | None = None
        self._counters: dict[str, int | None] = {}
        self._ahead: dict[str, Any] = {}
        self._early: dict[expressions.Expression, Hashable] = {}
        """What this round worked out before it called the model, with the outcomes of the tests among that."""
        self._lengths: dict[int, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """It runs for each word of a corpus too, so a loop that does not touch a GPU makes no further calls."""
        item = next(self._items)
        has_freed = Allocator.frees != self._frees
        if has_freed and self._should_end():
            world.is_complete = False
            raise StopIteration
        self._rounds, self._left, site = self._rounds + 1, self._left - 1, self._site
        is_known = self._rounds > 2 or site.starts > _ENOUGH_STARTS
        self._is_ignored = world.depth > 0 or (is_known and not has_freed and not site.calls_a_model)
        if not self._is_ignored or self._rounds % 1024 == 0:
            world.check_time()
        self._is_number = type(item) is int
        self._item = _NO_SHAPES if self._is_number or self._is_ignored else shapes_of(item)
        return item

    def _should_end(self) -> bool:
        if world.depth or self._rounds < _FEWEST_ROUNDS:
            return False
        return world.decide(f"end {self._site.repeats.name}", world.is_enough() and self._is_at_work())

    def _is_at_work(self) -> bool:
        """A loop that only builds, and frees next to nothing on a GPU, must finish: what follows needs its layers."""
        return Allocator.frees > self._frees + 4 * self._rounds

    def _variables(self) -> Mapping[str, Any]:
        frame = self._frame
        assert frame
        own = call_stack.read_locals(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}
        return ChainMap(own, frame.f_globals)

    def _lists(self) -> dict[int, list[Any]]:
        variables = self._variables() if self._site.body.lists else {}
        found = {part: evaluated(code, variables) for part, code in self._site.body.lists.items()}
        return {part: items for part, items in found.items() if type(items) is list}

    def begin(self) -> None:
        if self._is_ignored:
            return
        self._frame, self._key, self._early = sys._getframe(1), None, {}
        self._look_ahead()
        self._lengths = {part: (id(items), len(items)) for part, items in self._lists().items()}
        self._level = world.level() + world.host_bytes
        _running.append(self)
        _undecided.append(self)
        expressions.listeners.append(self)
        if not self._site.calls_a_model and self._rounds > 1:
            self._decide((), self._item)

    def _look_ahead(self) -> None:
        """An inner loop moves a counter on by as much in a skipped round as in the round before."""
        variables = self._variables()
        self._outlook = self._site.body.outlook(variables)
        self._ahead = dict(self._outlook.values)
        for name in self._site.body.inner_counters:
            now, before = variables.get(name), self._counters.get(name)
            if type(now) is int and type(before) is int:
                self._ahead.setdefault(name, 2 * now - before)
            self._counters[name] = now if type(now) is int else None

    def see(self, expression: expressions.Expression, operands: tuple[Any, ...], result: Hashable) -> None:
        self._early.setdefault(expression, result if expression.outcomes else None)

    def see_call(self, model: nn.Module, inputs: Shapes) -> None:
        site = self._site
        site.calls_a_model = True
        if site.is_outer or self._early or self._rounds % 32 == 1:
            self._trainable = trainable(model)
        key = (id(model), mode_of(model), self._trainable)
        self._decide(key, Shapes(self._item.kinds + inputs.kinds, self._item.sizes + inputs.sizes))

    def _decide(self, call: Hashable, shapes: Shapes) -> None:
        site = self._site
        self._stop_listening()
        self._key = (call, self._outlook.branches, tuple(self._early.items()))
        is_unlike = self._has_new_values() or (site.is_outer and not (self._is_number or self._item.sizes))
        is_needed = is_unlike or self._left == 0 or not (site.calls_a_model or self._is_at_work())
        is_needed |= not site.body.will_end(self._outlook)
        foreseen = self._outlook.parts | self._lengths.keys()
        if site.repeats.can_skip(self._key, shapes, is_needed, foreseen, is_whole=not site.is_outer):
            raise Repeated(self)

    def _stop_listening(self) -> None:
        if self in _undecided:
            _undecided.remove(self)
        if self in expressions.listeners:
            expressions.listeners.remove(self)

    def _has_new_values(self) -> bool:
        """Any variable of the loop may set a size after the model's call."""
        variables = self._variables()
        now = {name: evaluated(code, variables) for name, code in self._site.body.targets.items()}
        leaves = [*_leaves(("now",), now, 3), *_leaves(("ahead",), dict(self._outlook.values), 1)]
        return any([self._site.values[path].is_new(value) for path, value in leaves])  # noqa: C419

    def give_up(self, error: Repeated) -> None:
        """The lists get as many items as in a simulated round, since what is made of them has a size."""
        if error.args[0] is not self:  # It is for a loop further out.
            raise error
        for part, items in self._lists().items():
            before, added = self._lengths.get(part), self._site.added.get((self._key, part), 0)
            if before and before[0] == id(items) and (missing := before[1] + added - len(items)) > 0:
                items += items[-missing:]
        self._key = None

    def counter(self, name: str, value: Any) -> Any:
        return self._ahead.get(name, value)

    def end(self) -> None:
        if self not in _running:
            return
        _running.remove(self)
        self._stop_listening()
        site = self._site
        if site.repeats.is_open:
            site.repeats.finish(world.level() + world.host_bytes - self._level)
            for part, items in self._lists().items():
                if (before := self._lengths.get(part)) and before[0] == id(items):
                    site.added[self._key, part] = len(items) - before[1]
            for outer in _running:
                outer._site.is_outer |= site.calls_a_model
        self._frame = None


def _leaves(path: tuple[Hashable, ...], value: Any, depth: int) -> Iterator[tuple[Hashable, Hashable]]:
    """The plain values and the shapes in a variable."""
    kind = type(value)
    if kind in (int, float, bool, str) or (kind.__module__ == "numpy" and getattr(value, "ndim", 1) == 0):
        yield path, repr(value)
    elif isinstance(value, torch.Tensor) or kind.__name__ == "ndarray":
        yield path, tuple(value.shape)
    elif depth and not isinstance(value, nn.Module | type):
        own = value if kind is dict else getattr(value, "__dict__", None)
        entries = list(own.items()) if type(own) is dict else []
        if kind in (list, tuple) and len(value) <= _MOST_ENTRIES:
            entries = list(enumerate(value))
        for key, item in entries if len(path) == 1 else entries[: 4 * _MOST_ENTRIES]:
            yield from _leaves((*path, str(key)), item, depth - 1)


def install() -> None:
    call = nn.Module.__call__

    def watched(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _undecided and not world.depth and next(self.parameters(), None) is not None:
            inputs = shapes_of((args, kwargs))
            for loop in list(_undecided):
                loop.see_call(self, inputs)
        world.depth += 1
        try:
            return call(self, *args, **kwargs)
        finally:
            world.depth -= 1

    replace(nn.Module, __call__=watched)
