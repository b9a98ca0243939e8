"""Host allocations in the threads that a cell starts. A profiler sees, and obeys, only its own thread."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from itertools import repeat
from operator import methodcaller
from types import FrameType
from typing import Any

from gpumagic.internals import autograd, call_stack, collector, profiler
from gpumagic.internals.dynamo import hide_from_compiler
from gpumagic.internals.patches import surround
from gpumagic.record.gaps import faults_ignored

Event = tuple[int, int, int]
"""Time, signed size and address."""

_CALLS_BETWEEN_READS = 20_000
# Queues, futures and events all pass through these, so a result's allocations are handed in before the result is.
_HAND_OVERS = (threading.Condition.notify.__code__, threading.Condition.wait.__code__)


_END = vars(threading.Thread)["_delete"].__code__


class ThreadRecorders:
    def __init__(self) -> None:
        self._batches: deque[list[Event]] = deque()
        self._active = True
        self._recording = threading.local()
        self._collection_calls, self._records_collection = 0, False

    def watch(self) -> Callable[[], None]:
        """Returns the undo."""
        begin = self._begin
        if threading.getprofile() is None:
            threading.setprofile(begin)
        # Any thread can set off the collector, and so free the cell's tensors. In the cell's own, do nothing.
        actions = map(
            {threading.get_ident(): bool}.get, iter(threading.get_ident, None), repeat(self._around_collection)
        )
        gc.callbacks.append(callback := collector.collection_callback(map(methodcaller("__call__"), actions)))

        def undo() -> None:
            gc.callbacks.remove(callback)
            self._active = False
            if threading.getprofile() is begin:
                threading.setprofile(None)

        return undo

    def _around_collection(self) -> None:
        """Called twice before a collection and twice after it."""
        self._collection_calls += 1
        with faults_ignored():
            if self._collection_calls % 4 == 1 and not profiler.is_running():
                profiler.start_sizes_only()
                self._records_collection = True
            elif self._collection_calls % 4 == 0 and self._records_collection:
                self._records_collection = False
                self._batches.append(profiler.stop_sizes_only().timed())

    def make_way(self) -> None:
        """Stop this thread's recorder, since the user is starting a profiler in it."""
        if getattr(self._recording, "is_on", False):
            self._hand_in(last=True)

    def take(self) -> list[Event]:
        return [event for _ in range(len(self._batches)) for event in self._batches.popleft()]

    @hide_from_compiler
    def _begin(self, frame: FrameType, event: str, argument: Any) -> None:
        sys.setprofile(None)
        target = getattr(threading.current_thread(), "_target", None)
        # DataParallel starts threads for every batch, and they work on GPUs.
        if self._active and not str(getattr(target, "__module__", "")).startswith(("torch.nn.parallel", "gpumagic")):
            with faults_ignored():
                profiler.start_sizes_only()
                self._recording.is_on = True
                sys.setprofile(self._recorder(id(frame)))

    def _recorder(self, outermost: int) -> Callable[[FrameType, str, Any], None]:
        calls = 0

        @hide_from_compiler
        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal calls
            calls += 1
            last = not self._active or (event == "return" and id(frame) == outermost) or frame.f_code is _END
            hands_over = event == "call" and (frame.f_code is _HAND_OVERS[0] or frame.f_code is _HAND_OVERS[1])
            if (last or hands_over or calls >= _CALLS_BETWEEN_READS) and not autograd.is_in_backward():
                calls = 0
                try:
                    if not self._hand_in(last) and not (last or hands_over) and _is_outside_pytorch(frame):
                        _doze(on_event)
                except Exception:
                    sys.setprofile(None)

        return on_event

    def _hand_in(self, last: bool) -> bool:
        """Whether there was anything."""
        if events := profiler.stop_sizes_only().timed():
            self._batches.append(events)
        if last:
            self._recording.is_on = False
            sys.setprofile(None)
        else:
            profiler.start_sizes_only()
        return bool(events)


def _is_outside_pytorch(frame: FrameType) -> bool:
    return not any(str(caller.f_globals.get("__name__")).startswith("torch.") for caller in call_stack.stack(frame))


_dozing: dict[int, Callable[[], None]] = {}
_unwatch: list[Callable[[], None]] = []
_lock = threading.RLock()


def _doze(on_event: Callable[[FrameType, str, Any], None]) -> None:
    """A thread of plain Python drops its hooks until it hands something over, or ends.

    Its profiler keeps running, so no allocation is lost.
    """
    tracer = sys.gettrace() if sys.gettrace() is threading.gettrace() else None

    def wake() -> None:
        with _lock:
            del _dozing[threading.get_ident()]
            while _unwatch and not _dozing:
                _unwatch.pop()()
        if tracer and tracer is threading.gettrace() and sys.gettrace() is None:
            sys.settrace(tracer)
        if sys.getprofile() is None:
            sys.setprofile(on_event)

    with _lock:
        _dozing[threading.get_ident()] = wake
        if not _unwatch:
            _unwatch.extend(surround(threading.Condition, name, _wake) for name in ("notify", "wait"))
            _unwatch.append(surround(threading.Thread, "_delete", _wake))
    sys.setprofile(None)
    if tracer:
        sys.settrace(None)


def _wake(*_: Any, **__: Any) -> None:
    if wake := _dozing.get(threading.get_ident()):
        wake()
