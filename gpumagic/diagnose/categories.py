"""What each block is for, judged by when it was made and freed."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import TypeVar

from gpumagic.record.report import Category
from gpumagic.record.trace import BEFORE, NEVER, Activity, Backward, Block, Call, Span

S = TypeVar("S", Span, Backward, Call)


def span_at(spans: Sequence[S], time: int) -> S | None:
    position = bisect_right(spans, time, key=lambda span: span.start)
    return spans[position - 1] if position and time <= spans[position - 1].end else None


class Categories:
    """`failed_at` is when an allocation failed. Unwinding frees what a forward pass had saved."""

    def __init__(self, activity: Activity, failed_at: int | None, waiting: Collection[int] = ()) -> None:
        self._activity, self._failed_at, self._waiting = activity, failed_at, waiting
        self._building = set(activity.sites_where("builds"))
        self._releasing = [backward for backward in activity.backwards if not backward.keeps_graph]

    def of(self, block: Block) -> Category:
        if block.label:
            return block.label.category
        if block.site in self._building and block.freed > (self._failed_at or NEVER):
            return "parameters"  # Of a model that was never finished, and so never called.
        activity = self._activity
        born_in = span_at(activity.backwards, block.born)
        freed_in = span_at(activity.backwards, block.freed) if block.freed != NEVER else None
        # A backward pass that makes a graph saves tensors too, as for a gradient penalty.
        if freed_in and (born_in is None or (born_in.keeps_graph and born_in != freed_in)):
            return "activations"
        if block.born == BEFORE:
            return "other"
        is_waiting = block.freed == NEVER and block.address in self._waiting
        if born_in is None and (is_waiting or self._awaits_backward(block)):
            return "activations"
        return "temporaries" if self._is_brief(block) or (born_in and born_in == freed_in) else "other"

    def _is_brief(self, block: Block) -> bool:
        epochs = self._activity.epochs
        return block.freed != NEVER and bisect_right(epochs, block.born) == bisect_right(epochs, block.freed)

    def _awaits_backward(self, block: Block) -> bool:
        """It came out of a module that recorded a graph, and no backward pass has shown it to be something else."""
        call = span_at(self._activity.calls, block.born)
        if call is None or not call.with_grad or not call.nodes:
            return False
        interrupted = self._failed_at is not None and call.start <= self._failed_at <= call.end
        if interrupted and self._failed_at:
            return block.freed > self._failed_at
        if block.freed <= call.end:
            return False
        position = bisect_right(self._releasing, block.born, key=lambda backward: backward.start)
        if position == len(self._releasing):
            return True
        following = self._releasing[position]
        return following.start > block.freed or following.start <= (self._failed_at or 0) <= following.end
