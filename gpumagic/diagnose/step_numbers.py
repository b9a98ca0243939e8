"""What counts as a step: an optimizer step, or else a backward pass, or else a call of the outermost module."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict

from gpumagic.diagnose.categories import span_at
from gpumagic.record.report import Stage, StepKind
from gpumagic.record.trace import Call, Site, Trace


class StepNumbers:
    def __init__(self, trace: Trace) -> None:
        activity = trace.activity
        self._activity = activity
        self._failed = trace.error is not None
        self._reopenings = list(zip((span.end for span in activity.pauses), activity.steps_at_reopening, strict=True))
        self.kind: StepKind | None = None
        self.times: list[int] = []
        """When each step ended, or for module calls, began."""
        self.are_parts_of_a_round = False
        """Whether a loop calls the model from several places, so that the second call repeats nothing."""
        if trace.optimizer_steps or (trace.error_site and trace.error_site.phase == "optimizer"):
            self.kind, self.times = "optimizer", list(activity.optimizer_steps)
        elif activity.backwards:
            self.kind = "backward"
            self.times = [backward.end for backward in activity.backwards]
        elif activity.calls:
            self.kind, calls = "module", _main_calls(trace)
            self.times = [call.start for call in calls]
            places = [(call.stack, call.column) for call in calls]
            self.are_parts_of_a_round = places[0] in places[2:] and places[0] != places[1]
        steps_later = any(".step(" in line for source in trace.sources.values() for line in source.lines)
        self.are_micro_batches = self.kind == "backward" and self._failed and steps_later
        """Whether the cell failed while it added gradients up for its first step."""
        is_whole = trace.detail_ended is None and activity.traced and not activity.pauses
        counted = len(self.times) if is_whole else None
        self.count = trace.optimizer_steps if self.kind == "optimizer" else counted

    def at(self, time: int) -> int | None:
        """For a time in the detailed window. None after the last step."""
        if bisect_right(self._reopenings, (time, math.inf)):
            return self.after(self.taken_by(time))
        if self.kind == "module":
            return max(1, bisect_right(self.times, time))
        return self._numbered(bisect_left(self.times, time)) if self.kind else None

    def after(self, optimizer_steps: int | None) -> int | None:
        """For a moment after the window, where only optimizer steps are counted."""
        return self._numbered(optimizer_steps) if self.kind == "optimizer" and optimizer_steps is not None else None

    def stage_at(self, time: int, site: Site | None) -> Stage | None:
        """That of the latest call, if that is still running, or its line is, or another like it follows."""
        calls = [call for call in self._activity.calls if call.weight]
        position = bisect_right(calls, time, key=lambda call: call.start)
        if not position or site is None or span_at(self._activity.pauses, time):
            return None
        if site.phase in ("backward", "optimizer"):
            return "training"
        last, following = calls[position - 1], calls[position : position + 1]
        goes_on = time <= last.end or site.line == last.site.line or any(call.stack == last.stack for call in following)
        return self._stage_of(last) if goes_on else None

    def _stage_of(self, call: Call) -> Stage | None:
        """Without a library to ask, evaluation is a call in eval mode of a model that the cell also trains."""
        used = self._activity.used
        if call.stage or call.start in used:
            return call.stage or "training"
        trained = (other for other in self._activity.calls if other.start in used and other.training)
        return "evaluation" if not call.training and any(other.module == call.module for other in trained) else None

    def taken_by(self, time: int) -> int:
        """The steps that were complete."""
        if reopening := bisect_right(self._reopenings, (time, math.inf)):
            since, complete = self._reopenings[reopening - 1]
            return complete + bisect_left(self.times, time) - bisect_left(self.times, since)
        return bisect_left(self.times, time)

    def _numbered(self, complete: int) -> int | None:
        return complete + 1 if self.count is None or complete < self.count or self._failed else None


def _main_calls(trace: Trace) -> list[Call]:
    """A loop may call a loss or a transform too. Slices of a Sequential are new objects each time, so go by kind."""
    alike: defaultdict[tuple[int, str], list[Call]] = defaultdict(list)
    training = [call for call in trace.activity.calls if call.stage == "training"]
    for call in training or trace.activity.calls:  # A trainer may evaluate before its first step.
        alike[call.weight, trace.activity.modules[call.module].kind].append(call)
    return max(alike.items(), key=lambda entry: (entry[0][0], len(entry[1])))[1]
