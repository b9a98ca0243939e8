"""The detailed window: the first steps of a cell, in which every line and module call is followed."""

import functools
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from time import time_ns
from types import FrameType

from gpumagic.capture.budget import LINES_PER_FUNCTION, Budget
from gpumagic.capture.sites import Sites
from gpumagic.capture.tracer import Tracer
from gpumagic.internals import call_stack, collector, tracing
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import NEVER, Activity, ModuleName, Span

_SUBJECT = "lines, modules and backward passes"
_DISPLACED = "when a debugger took over, or a signal interrupted the tracing"
_ONE_OFF_WORK = ("<frozen importlib", "_dynamo", "_inductor")


class Window:
    def __init__(self, sites: Sites, budget: Budget, gaps: Gaps, before_backward: Callable[[], None]) -> None:
        self.tracer = Tracer(sites, budget, before_backward, functools.partial(gaps.fault, _SUBJECT))
        self.is_open = True
        self.ended: str | None = None
        self.end = NEVER
        self.cut_short = False
        """Whether `end` is earlier than the meters' last event, because the tracer was lost without notice."""
        self.step_times: list[int] = []
        self._budget, self._gaps = budget, gaps
        self._following: tracing.Following | None = None
        self._collections: list[int] = []
        self._calls = self._calls_seen = 0
        self._undo = ExitStack()

    def open(self, running: FrameType | None) -> None:
        gc.callbacks.append(clock := collector.collection_callback(map(self._collections.append, iter(time_ns, None))))
        self._undo.callback(gc.callbacks.remove, clock)
        with self._gaps.guard(_SUBJECT):
            try:
                self._following = tracing.follow(self.tracer, running)
                self._undo.callback(self._following.stop)
            except tracing.TakenError:
                self._gaps.add(f"Missing from this report: {_SUBJECT}. A debugger or a coverage tool is tracing.")

    def reason_to_close(self, events: int) -> str | None:
        if len(self.step_times) >= self._budget.steps:
            return f"after step {len(self.step_times)}"
        if self.tracer.has_failed:
            return "at a fault in gpumagic"
        if self._following:
            if self._following.was_displaced():
                return _DISPLACED
            seen, self._calls_seen = self._calls_seen, self._following.calls_seen()
            files = (frame.f_code.co_filename for frame in call_stack.stack(sys._getframe()))
            # Importing and compiling make millions of calls, once. They should not use up the window.
            if not any(part in file for file in files for part in _ONE_OFF_WORK):
                self._calls += self._calls_seen - seen
        return self._budget.spent(events, self.tracer.marks, self._calls)

    def close(self, reason: str | None, interrupted: bool = False) -> None:
        self.is_open, self.ended, self.end = False, reason, time_ns()
        # An interrupt that lands in the tracer removes it too, but then the cell is over.
        if self._following and self._following.was_displaced() and not interrupted:
            self.ended, self.end, self.cut_short = _DISPLACED, self.tracer.last_mark, True
        self._undo.close()
        with self._gaps.guard(_SUBJECT):
            self.tracer.finish()
        if self.tracer.muted:
            self._gaps.add(
                f"A loop ran over {LINES_PER_FUNCTION:,} lines, and the rest count as the line that began it."
            )

    def abandon(self) -> None:
        self.is_open = False
        self._undo.close()

    def activity(self, modules: list[ModuleName]) -> Activity:
        tracer, times = self.tracer, self._collections
        return Activity(
            optimizer_steps=[time for time in self.step_times if time <= self.end],
            backwards=sorted(tracer.backwards),
            calls=sorted(tracer.calls, key=lambda call: call.start),
            collections=[Span(*pair) for pair in zip(times[::4], times[3::4], strict=False)],
            epochs=sorted(tracer.epochs),
            modules=modules,
            sites=tracer.sites(),
            listings=frozenset(tracer.listings),
            end=self.end,
            traced=self._following is not None and not tracer.has_failed,
        )
