"""What counts as a step: an optimizer step, or else a backward pass, or else a call of the outermost module."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict

from gpumagic.record.report import StepKind
from gpumagic.record.trace import Call, Trace


class Steps:
    def __init__(self, trace: Trace) -> None:
        activity = trace.activity
        self._failed = trace.error is not None
        self._reopenings = list(zip((each.end for each in activity.pauses), activity.steps_at_reopening, strict=True))
        self.kind: StepKind | None = None
        self.times: list[int] = []
        """When each step ended, or for module calls, began."""
        if trace.optimizer_steps or (trace.error_site and trace.error_site.phase == "optimizer"):
            self.kind, self.times = "optimizer", list(activity.optimizer_steps)
        elif activity.backwards:
            self.kind, self.times = "backward", [backward.end for backward in activity.backwards]
        elif activity.calls:
            self.kind, self.times = "module", [call.start for call in _main_calls(trace)]
        is_whole = trace.detail_ended is None and activity.traced
        self.count = trace.optimizer_steps if self.kind == "optimizer" else len(self.times) if is_whole else None

    def at(self, time: int) -> int | None:
        """For a time in the detailed window. None after the last step."""
        if reopening := bisect_right(self._reopenings, (time, math.inf)):
            since, complete = self._reopenings[reopening - 1]
            return self.after(complete + bisect_left(self.times, time) - bisect_left(self.times, since))
        if self.kind == "module":
            return max(1, bisect_right(self.times, time))
        return self._numbered(bisect_left(self.times, time)) if self.kind else None

    def after(self, optimizer_steps: int | None) -> int | None:
        """For a moment after the window, where only optimizer steps are counted."""
        return self._numbered(optimizer_steps) if self.kind == "optimizer" and optimizer_steps is not None else None

    def _numbered(self, complete: int) -> int | None:
        return complete + 1 if self.count is None or complete < self.count or self._failed else None


def _main_calls(trace: Trace) -> list[Call]:
    """A loop may call a loss or a transform too. Slices of a Sequential are new objects each time, so go by kind."""
    alike: defaultdict[tuple[int, str], list[Call]] = defaultdict(list)
    for call in trace.activity.calls:
        alike[call.weight, trace.activity.modules[call.module].kind].append(call)
    return max(alike.items(), key=lambda entry: (entry[0][0], len(entry[1])))[1]
