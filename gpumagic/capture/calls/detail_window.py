"""The detailed window: the first steps of a cell, and a few later ones, in which every line and call is followed."""

import gc
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType

from gpumagic.capture.budget import LINES_PER_FUNCTION, MOST_REOPENINGS, Budget
from gpumagic.capture.calls.sites import Sites
from gpumagic.capture.calls.tracer import Listeners, Tracer
from gpumagic.internals import call_stack, clock, collector, other_threads, tracing
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import NEVER, Activity, FreezeFault, ModuleName, Span

SUBJECT = "lines, modules and backward passes"
REPEATS = "when a model had been called many times in the same way"
_DISPLACED = "when a debugger took over, or a signal interrupted the tracing"


class Window:
    def __init__(self, sites: Sites, budget: Budget, gaps: Gaps, listeners: Listeners) -> None:
        self.tracer = Tracer(sites, budget, listeners)
        self.is_open = True
        self.is_dozing = False
        self.ended: str | None = None
        self.end = NEVER
        self.cut_short = False
        """Whether `end` is earlier than the meters' last event, because the tracer was lost without notice."""
        self.step_times: list[int] = []
        self._sites, self._budget, self._gaps = sites, budget, gaps
        self._following: tracing.Following | None = None
        self._is_following = False
        self._collections: list[int] = []
        self._calls = self._calls_seen = self._reopenings = 0
        self._undo = ExitStack()
        self._pauses: list[Span] = []
        self._steps_at_reopening: list[int] = []
        self._steps_before = self._events_before = self._marks_before = 0
        """The steps, events and lines when it last opened."""

    def open(self, running: Sequence[FrameType]) -> None:
        gc.callbacks.append(
            timer := collector.collection_callback(map(self._collections.append, iter(clock.now, None)))
        )
        self._undo.callback(gc.callbacks.remove, timer)
        self._undo.callback(self._stop_following)
        self._follow(running)

    def _follow(self, running: Sequence[FrameType]) -> None:
        with self._gaps.guard(SUBJECT):
            try:
                self._following, self._calls_seen = tracing.follow(self.tracer, running), 0
                self._is_following = True
            except tracing.TakenError:
                self._gaps.add(f"Missing from this report: {SUBJECT}. A debugger or a coverage tool is tracing.")

    def _stop_following(self) -> None:
        if self._following and self._is_following:
            self._following.stop()
        self.is_dozing = self._is_following = False

    def doze(self, quiet_since: int) -> bool:
        """Stop following lines and calls until `wake`. False where that cannot be done just now.

        Nothing was allocated after the line numbered `quiet_since`.
        """
        is_sound = self._following and self._is_following and not self._following.was_displaced()
        if not is_sound or not self.tracer.is_outside_pytorch or other_threads.are_working():
            return False
        self._stop_following()
        self.tracer.finish()
        self.tracer.muted = [mark for mark in self.tracer.muted if mark < quiet_since]
        self.is_dozing = True
        return True

    def wake(self) -> None:
        if self.is_dozing:
            self._stop_following()
            self.tracer.resume(frames := self._running_frames())
            self._follow(frames)

    def note_pause(self, start: int, steps_so_far: int) -> None:
        """From `start` until now, PyTorch was at work and its calls were not followed."""
        self._pauses.append(Span(start, clock.now()))
        self._steps_at_reopening.append(steps_so_far)

    def calls_seen(self) -> int:
        return self._following.calls_seen() if self._following else 0

    def _running_frames(self) -> list[FrameType]:
        """Those of the measured code that the tracer follows, outermost first."""
        frames = [frame for frame in call_stack.stack(sys._getframe()) if self.tracer.wants(frame.f_code)][::-1]
        is_measured = (self._sites.code.shift_of(frame.f_code) is not None for frame in frames)
        return frames[next((at for at, is_ours in enumerate(is_measured) if is_ours), 0) :]

    @property
    def can_reopen(self) -> bool:
        is_sound = self._following is not None and not self.cut_short and not self.tracer.has_failed
        return not self.is_open and is_sound and self._reopenings < MOST_REOPENINGS and sys.gettrace() is None

    def reopen(self, time: int, steps_so_far: int, events: int, budget: Budget) -> None:
        self._reopenings += 1
        self._pauses.append(Span(self.end, time))
        self._steps_at_reopening.append(steps_so_far)
        self._budget = budget
        self._steps_before, self._events_before, self._marks_before = len(self.step_times), events, self.tracer.marks
        self.is_open, self.end, self._calls, self._calls_seen = True, NEVER, 0, 0
        frames = self._running_frames()
        self.tracer.resume(frames)
        self.open(frames)

    def reason_to_close(self, events: int) -> str | None:
        if len(self.step_times) - self._steps_before >= self._budget.steps:
            return f"after step {len(self.step_times)}"
        if self.tracer.has_failed:
            return "at a fault in gpumagic"
        if self.tracer.is_repeating():
            return REPEATS
        if self._following and not self.is_dozing:
            if self._following.was_displaced():
                return _DISPLACED
            seen, self._calls_seen = self._calls_seen, self._following.calls_seen()
            if not call_stack.is_importing_or_compiling(sys._getframe()):  # That should not use up the window.
                self._calls += self._calls_seen - seen
        return self._budget.spent(events - self._events_before, self.tracer.marks - self._marks_before, self._calls)

    def close(self, reason: str | None, interrupted: bool = False) -> None:
        self.is_open, self.ended, self.end = False, self.ended or reason, clock.now()
        # An interrupt that lands in the tracer removes it too, but then the cell is over.
        if self._following and self._is_following and self._following.was_displaced() and not interrupted:
            self.ended, self.end, self.cut_short = _DISPLACED, self.tracer.last_mark, True
        self._undo.close()
        with self._gaps.guard(SUBJECT):
            self.tracer.finish()
        if self.tracer.muted:
            self._gaps.add(
                f"A loop ran over {LINES_PER_FUNCTION:,} lines, and the rest count as the line that began it."
            )

    def abandon(self) -> None:
        self.is_open = False
        self._undo.close()

    def activity(self, modules: list[ModuleName], freeze_faults: Sequence[FreezeFault]) -> Activity:
        tracer, times = self.tracer, self._collections
        return Activity(
            optimizer_steps=[time for time in self.step_times if time <= self.end],
            backwards=sorted(tracer.calls.backwards, key=lambda backward: backward.start),
            calls=sorted(tracer.calls.calls, key=lambda call: call.start),
            collections=[Span(*pair) for pair in zip(times[::4], times[3::4], strict=False)],
            epochs=sorted(tracer.epochs),
            modules=modules,
            sites=tracer.sites(),
            listings=frozenset(tracer.listings),
            end=self.end,
            traced=self._following is not None and not tracer.has_failed,
            pauses=self._pauses,
            steps_at_reopening=self._steps_at_reopening,
            used=frozenset(tracer.calls.used),
            forms=frozenset(tracer.calls.forms),
            time_first=frozenset(tracer.calls.time_first),
            sightings=tracer.calls.sightings,
            actions=frozenset(tracer.actions),
            freeze_faults=freeze_faults,
        )
