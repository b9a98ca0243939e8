"""Note the time of every line, module call and backward pass, so that allocations can be joined to them by time."""

import functools
import sys
import threading
import time
import weakref
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from gpumagic.capture.budget import LINES_PER_FUNCTION, Budget
from gpumagic.capture.calls.call_log import CallLog
from gpumagic.capture.calls.sites import Sites
from gpumagic.capture.weights.flag_lines import FlagLines, may_set_flags
from gpumagic.capture.weights.untrained import UnregisteredModule
from gpumagic.internals import autograd, call_stack, clock, dynamo, modules, tracing
from gpumagic.record.report import Phase
from gpumagic.record.trace import NEVER, NO_MODULE, Boundary, LibraryState, Line, LossGraph, Site, TorchAction

_NOWHERE = Site()
_REPEATS, _MANY_MODULE_CALLS = 12, 800
_WORK_OF_A_MODEL_CALL = 4
"""Over that of a call of a submodule, since its arguments are read."""
_SLOW_MODULE_CALL = 2_000_000
"""In nanoseconds, with our own work, which takes a quarter of this on a slow machine."""
_LINES_IN_OTHER_THREADS = 10_000


class Listeners(NamedTuple):
    before_backward: Callable[[], None]
    after_backward: Callable[[], None]
    on_boundary: Callable[[Boundary], None]
    on_fault: Callable[[Exception], None]
    read_graph: Callable[[Sequence[Any]], LossGraph | None]
    read_settings: Callable[[FrameType], LibraryState]
    after_line: Callable[[Site], None] | None


class _Track:
    """Sites over time. None means that the thread was idle."""

    def __init__(self) -> None:
        self.times = array("q")
        self.sites: list[Site | None] = []

    def at(self, time: int) -> Site | None:
        position = bisect_right(self.times, time)
        return self.sites[position - 1] if position else None


class _Level:
    """A followed frame that is running."""

    __slots__ = ("code", "entered", "finish", "lines", "site")

    def __init__(self, code: CodeType | None, site: Site) -> None:
        self.code, self.entered, self.site = code, site, site
        self.lines: dict[int, Site] = {}
        self.finish: Callable[[Any], None] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.levels = [_Level(None, _NOWHERE)]
        self.track: _Track | None = None


class Tracer:
    """Lines are followed in the cell's thread and in DataParallel's; backward passes and module calls in all."""

    def __init__(self, sites: Sites, budget: Budget, listeners: Listeners) -> None:
        self.calls = CallLog(sites.models, listeners.read_graph, listeners.read_settings)
        self.actions: set[tuple[TorchAction, Site]] = set()
        self.flags = FlagLines(sites.text_of)
        self._flag_codes: set[int] = set()
        self.unregistered: dict[int, UnregisteredModule] = {}
        self.interest: dict[int, int] = {}
        self.listings: set[tuple[Site, int]] = set()
        self.epochs = array("q")
        self.has_failed = False
        self.muted: list[int] = []
        """How many lines had been noted whenever a loop was given up."""
        self.landmarks = 0
        """How many module calls, backward passes and optimizer steps have begun."""
        self._opened = (time.thread_time_ns(), 0, 0)
        self._stopped_at: int | None = None
        self._sites, self._models, self._listeners = sites, sites.models, listeners
        self._action_codes = autograd.action_codes()
        self._loop_heads: dict[int, dict[int, set[int]]] = {}
        self._kept: list[CodeType] = []
        self._lines_left: dict[int, float] = {}
        self._scale, self._lines_allowed = budget.scale, LINES_PER_FUNCTION * budget.scale
        self._lines_elsewhere: Counter[int] = Counter()
        self._known: dict[tuple[Site, int], dict[int, Site]] = {}
        self._main, self._gpus = _Track(), dict[str, _Track]()
        self._thread = _Thread()
        self._thread.track = self._main
        self._main_levels = self._thread.levels

    @property
    def marks(self) -> int:
        return len(self._main.times)

    @property
    def last_mark(self) -> int:
        return self._main.times[-1] if self._main.times else 0

    @property
    def is_outside_pytorch(self) -> bool:
        return self._main_levels[-1].site.phase is None

    def is_repeating(self) -> bool:
        """Whether it only follows the same quick call again and again, which is costly and tells nothing new."""
        (since, landmarks, calls), log = self._opened, self.calls
        count, latest = self.landmarks - landmarks, log.calls[max(calls, len(log.calls) - _REPEATS) :]
        work = count + _WORK_OF_A_MODEL_CALL * (len(log.calls) - calls)
        is_costly = (
            work >= _MANY_MODULE_CALLS * self._scale and count * _SLOW_MODULE_CALL > time.thread_time_ns() - since
        )
        is_training = bool(log.backwards and latest) and log.backwards[-1].end > latest[0].start
        is_same = len(latest) == _REPEATS and len({(call.module, call.stack) for call in latest}) <= 2
        return is_costly and is_same and not is_training and not any(call.nodes for call in latest)

    def site_at(self, device: str, time: int) -> Site:
        replica = self._gpus.get(device)
        return (replica and replica.at(time)) or self._main.at(time) or _NOWHERE

    def sites(self) -> frozenset[Site]:
        return frozenset(site for track in (self._main, *self._gpus.values()) for site in set(track.sites) if site)

    def finish(self) -> None:
        """Calls that the end of the window interrupts have no end."""
        self._end_line()
        self._stopped_at = NEVER
        for level in self._main_levels:
            if level.finish:
                level.finish(None)
        del self._main_levels[1:]
        self._main.sites.append(None)
        self._main.times.append(clock.now())

    def resume(self, frames: Sequence[FrameType]) -> None:
        """Pick up in the middle of these running frames, outermost first."""
        self._stopped_at = None
        self._lines_left.clear()
        self.interest.clear()
        self._opened = (time.thread_time_ns(), self.landmarks, len(self.calls.calls))
        for frame in frames:
            if (wanted := self.wants(frame.f_code)) == tracing.LINES:
                level = self._enter_function(frame.f_code)
                level.site = self._sites.at_line(level.entered, frame.f_code, frame.f_lineno)
                self._mark(level.site)
            elif wanted:
                self.enter(frame)
        self._new_epoch()

    def wants(self, code: CodeType) -> int:
        known = self.interest.get(id(code))
        return self.classify(code) if known is None else known

    def classify(self, code: CodeType) -> int:
        sites = self._sites
        is_landmark = any(
            code is landmark for landmark in (sites.module_call, sites.backward, sites.optimizer_step, sites.listing)
        )
        if is_landmark or id(code) in self._action_codes:
            wanted = tracing.CALLS
        elif sites.is_users(code):
            wanted = tracing.LINES
        else:
            wanted = tracing.IGNORE
        self._kept.append(code)  # So that no other code takes its id.
        self.interest[id(code)] = wanted
        if wanted == tracing.LINES and id(code) not in self._loop_heads:
            self._loop_heads[id(code)] = call_stack.loop_heads(code)
            self._flag_codes.update([id(code)] if may_set_flags(code) else [])
        return wanted

    def enter(self, frame: FrameType) -> None:
        code, sites = frame.f_code, self._sites
        self.landmarks += code is sites.module_call or code is sites.backward or code is sites.optimizer_step
        if code is sites.module_call:
            self._enter_module(frame)
        elif code is sites.backward:
            self._enter_backward(frame)
        elif code is sites.optimizer_step:
            self._push(code, self._thread.levels[-1].site._replace(phase="optimizer")).finish = self._new_epoch
            self._new_epoch()
        elif action := self._action_codes.get(id(code)):
            self.actions.add((action, self._thread.levels[-1].site))
        elif code is not sites.listing:
            self._enter_function(code)
        elif (site := self._thread.levels[-1].site).in_replica:
            self.listings.add((site, self._models.index(call_stack.read_locals(frame)["self"])))

    def line(self, code: CodeType, number: int) -> bool:
        thread = self._thread
        if (track := thread.track) is None:
            return self._count_elsewhere(code)
        level = thread.levels[-1]
        if level.code is not code:  # It was running before the window opened.
            level = self._enter_function(code)
        left = self._lines_left[id(code)] = self._lines_left.get(id(code), self._lines_allowed) - 1
        if left < 0:
            self.flags.end_line()
            return self._mute(level, code)
        if (site := level.lines.get(number)) is None:
            site = level.lines[number] = self._sites.at_line(level.entered, code, number)
        if site.phase is None and track is self._main and number in self._loop_heads.get(id(code), ()):
            self._at_loop_head(code, number, site)
        if id(code) in self._flag_codes and track is self._main and site.phase is None:
            self.flags.end_line()
            frame = next(frame for frame in call_stack.stack(sys._getframe()) if frame.f_code is code)
            self.flags.begin_line(frame, site, len(self.calls.backwards))
        if self._listeners.after_line:
            self._end_line()
        now = clock.now()
        if site.line != level.site.line and site.module == NO_MODULE:
            self.epochs.append(now)
        level.site = site
        track.sites.append(site)
        track.times.append(now)
        return True

    def leave(self, code: CodeType, value: Any = None) -> None:
        thread = self._thread
        if self.flags.running and self.flags.running[0].f_code is code:
            self.flags.end_line()
        while self._lines_elsewhere and self.interest.get(id(thread.levels[-1].code)) == tracing.IGNORE:
            thread.levels.pop()  # Its own end is no longer reported.
        if thread.levels[-1].code is code:
            level = thread.levels.pop()
            # A cell's statements run one by one, and what IPython does between two of them belongs to the first.
            if len(thread.levels) > 1 or thread.track is not self._main:
                self._mark(thread.levels[-1].site if len(thread.levels) > 1 else None)
            if level.finish:
                level.finish(value)

    def fail(self, error: Exception) -> None:
        self._listeners.on_fault(error)  # It raises what is not ours to swallow.
        self.has_failed = True

    def _end_line(self) -> None:
        if self._listeners.after_line and self._main.sites and (site := self._main.sites[-1]):
            self._listeners.after_line(site)

    def _count_elsewhere(self, code: CodeType) -> bool:
        """Another thread's lines are not noted. From Python 3.12, they can only be switched off for all threads."""
        self._lines_elsewhere[id(code)] += 1
        if self._lines_elsewhere[id(code)] < _LINES_IN_OTHER_THREADS or not tracing.IS_FOR_ALL_THREADS:
            return tracing.IS_FOR_ALL_THREADS
        self.interest[id(code)] = tracing.IGNORE
        return False

    def _at_loop_head(self, code: CodeType, number: int, site: Site) -> None:
        """A statement of several lines comes back to its first one too, but at another offset."""
        frame = next(frame for frame in call_stack.stack(sys._getframe(2)) if frame.f_code is code)
        if frame.f_lasti in self._loop_heads[id(code)][number]:
            self._listeners.on_boundary(Boundary("loop", site))

    def _stack(self) -> tuple[Line, ...]:
        sites = (level.site for level in self._thread.levels)
        return tuple(dict.fromkeys((site.file, site.file_line) for site in sites if site.file))

    def _mute(self, level: _Level, code: CodeType) -> bool:
        """Tracing a busy Python loop costs more than the loop. Its lines count as the line that began it."""
        self.muted.append(self.marks)
        first = min(level.lines, default=None)
        level.site = level.lines[first] if level.entered.line is None and first is not None else level.entered
        self.interest[id(code)] = tracing.CALLS
        self._mark(level.site)
        return False

    def _mark(self, site: Site | None) -> None:
        if (track := self._thread.track) is not None:
            track.sites.append(site)
            track.times.append(clock.now())

    def _new_epoch(self, _: Any = None) -> None:
        self.epochs.append(clock.now())

    def _push(self, code: CodeType, site: Site) -> _Level:
        self._thread.levels.append(level := _Level(code, site))
        self._mark(site)
        return level

    def _enter_function(self, code: CodeType) -> _Level:
        levels = self._thread.levels
        levels.append(level := _Level(code, levels[-1].site))
        level.lines = self._known.setdefault((level.entered, id(code)), level.lines)
        return level

    def _enter_module(self, frame: FrameType) -> None:
        thread, variables = self._thread, call_stack.read_locals(frame)
        module = variables["self"]
        around, is_replica = thread.levels[-1].site, modules.is_replica(module)
        if dynamo.is_generated(module):
            self._push(frame.f_code, around)
            return
        if is_replica and not around.in_replica:
            self._models.label_weights(module)
            if thread.track is None:
                around = self._main_levels[-1].site
                thread.track = self._gpus.setdefault(f"cuda:{torch.cuda.current_device()}", _Track())
        index = self._models.index(module, frame)
        phase: Phase = "backward" if around.phase == "backward" else "forward"
        is_outermost = around.module == NO_MODULE and not autograd.is_in_backward()
        if is_outermost and thread.track is self._main and self._models.weight(module, index):
            self._listeners.on_boundary(Boundary("call", Site(module=index)))
        level = self._push(frame.f_code, Site(around.line, around.file, around.file_line, index, phase, is_replica))
        is_stranger = around.module != NO_MODULE and self._models.is_root(index)
        if is_stranger and phase == "forward" and index not in self.unregistered:
            self.unregistered[index] = UnregisteredModule(weakref.ref(module), around, modules.trainable_ids(module))
        if is_outermost:
            end = self.calls.begin_call(frame, variables, index, around, self._stack())
            level.finish = lambda output: end(output, self._stopped_at or clock.now())
        else:
            self.calls.note_input(module, variables["args"])
            level.finish = functools.partial(self.calls.note_output, index)

    def _enter_backward(self, frame: FrameType) -> None:
        if autograd.is_in_backward():  # Reentrant checkpointing runs one inside another.
            self._push(frame.f_code, self._thread.levels[-1].site)
            return
        self._listeners.before_backward()
        end = self.calls.begin_backward(frame, self._stack())
        self._new_epoch()

        def finish(_: Any) -> None:
            self._new_epoch()
            end(self._stopped_at or clock.now())
            self._models.label_gradients()
            self._listeners.after_backward()

        self._push(frame.f_code, self._thread.levels[-1].site._replace(phase="backward")).finish = finish
