"""PyTorch's two profilers, stripped down to reporting host allocations. The public ones cost 2 to 20 times the cell."""

import ctypes
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gpumagic.internals import clock, cuda
from gpumagic.internals.patches import surround

_C: Any = torch._C
_ERRORS_ONLY = 2
_references_without_instances: dict[type, int] = {}
_execution_trace: list[bool] = [False]
"""Whether the user's execution trace is running. It sees operators only while the profiler does too."""
_REPORTER, _REPORT_NEW = (
    (
        "?profiledCPUMemoryReporter@c10@@YAAEAVProfiledCPUMemoryReporter@1@XZ",
        "?New@ProfiledCPUMemoryReporter@c10@@QEAAXPEAX_K@Z",
    )
    if sys.platform == "win32"
    else ("_ZN3c1025profiledCPUMemoryReporterEv", "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm")
)


class _Thread(threading.local):
    session: clock.Session


_thread = _Thread()


def clocks_agreed() -> bool:
    """During the last recording of this thread."""
    return _thread.session.agrees


def _config(state: str) -> Any:
    profiler = _C._profiler
    memory_only = (False, True, False, False, False)
    return profiler.ProfilerConfig(getattr(profiler.ProfilerState, state), *memory_only, profiler._ExperimentalConfig())


def start_with_addresses() -> None:
    """Start Kineto in this thread. On a machine with GPUs, this fixes which of them are visible."""
    with ExitStack() as restore:
        if "KINETO_LOG_LEVEL" not in os.environ:  # Read at first use. Without it Kineto prints into the notebook.
            os.environ["KINETO_LOG_LEVEL"] = "6"
            restore.callback(os.environ.pop, "KINETO_LOG_LEVEL")
        _initialise_kineto()
        prepare_trace()
        _thread.session = clock.Session()
        _enable_kineto()


def prepare_trace() -> None:
    """Kineto has one trace for all threads. Up to PyTorch 2.13, a session crashes when it stops and finds none."""
    _C._autograd._prepare_profiler(_config("KINETO"), {_C._profiler.ProfilerActivity.CPU})


def _enable_kineto() -> None:
    scope = _C._profiler.RecordScope.STATIC_RUNTIME_MODEL  # No operator runs in it, so only allocations are recorded.
    _C._autograd._enable_profiler(_config("KINETO"), {_C._profiler.ProfilerActivity.CPU}, {scope})


def let_trace_be_cancelled() -> None:
    """Before PyTorch 2.12, a thread that prepares a trace stops the one under way as if it were its own."""
    if torch.__version__ < "2.12":
        _enable_kineto()


@functools.cache
def _initialise_kineto() -> None:
    """Kineto is set up once in a process, for the devices of its first session. Ours has none, and the user's may."""
    if cuda.has_driver() and torch.cuda.is_available():
        config, kinds = _config("KINETO"), _C._profiler.ProfilerActivity
        try:  # A C function of two flags. Unlike a session with the GPU, it does not slow later kernel launches.
            ctypes.CDLL(_library("torch_cpu")).libkineto_init(ctypes.c_bool(False), ctypes.c_bool(True))
        except (OSError, AttributeError):
            _C._autograd._prepare_profiler(config, {kinds.CPU, kinds.CUDA})
            _C._autograd._enable_profiler(config, {kinds.CPU, kinds.CUDA})
            _C._autograd._disable_profiler()


def stop_with_addresses() -> list[tuple[int, int, int]]:
    """Stop Kineto. Returns (time, signed size, address) for the host, in order."""
    allocation = _C._profiler._EventType.Allocation
    ours = _thread.session.converter(is_straight=True)
    result = _C._autograd._disable_profiler()
    pending, found = result.experimental_event_tree(), []
    for event in pending:
        if event.tag != allocation:
            pending += event.children
        elif (fields := event.extra_fields).device.type == "cpu":
            found.append((ours(event.start_time_ns), fields.alloc_size, fields.ptr))
    found.sort(key=lambda event: event[0])
    if found:
        _thread.session.check(found[0][0], found[-1][0])
    return found


def start_sizes_only() -> None:
    """Start the legacy profiler in this thread: much cheaper, and it leaves CUDA alone, but it has no addresses."""
    _thread.session = clock.Session(clock.legacy_offset)
    _C._autograd._enable_profiler_legacy(_config("CPU"))
    _C._autograd._enable_record_function(_execution_trace[0])


class SizeEvents:
    """The legacy profiler's host events, in order. Times are read on demand: reading each costs as much as its size."""

    def __init__(self, threads: list[tuple[list[int], Callable[[int], int]]], ours: Callable[[int], int]) -> None:
        busy = [thread for thread in threads if any(thread[0])]
        self.sizes, self._time = busy[0] if busy else ([], int)
        self._ours = ours
        if busy[1:]:
            merged = [(time(index), count) for sizes, time in busy for index, count in enumerate(sizes) if count]
            merged.sort(key=lambda event: event[0])
            self.sizes = [count for _, count in merged]
            self._time = lambda index: merged[index][0]

    def time(self, index: int) -> int:
        return self._ours(self._time(index))

    def timed(self) -> list[tuple[int, int, int]]:
        """The same shape as `stop_with_addresses`, with 0 for every address."""
        return [(self.time(index), count, 0) for index, count in enumerate(self.sizes) if count]


def stop_sizes_only() -> SizeEvents:
    _C._autograd._enable_record_function(True)
    threads = list(map(_columns, _C._autograd._disable_profiler_legacy()))
    ours = _thread.session.converter(is_straight=False)
    events = SizeEvents(threads, ours)
    if events.sizes:
        _thread.session.check(events.time(0), events.time(len(events.sizes) - 1))
    return events


def _columns(events: list[Any]) -> tuple[list[int], Callable[[int], int]]:
    sizes = list(map(_C._autograd.ProfilerEvent.cpu_memory_usage, events))
    return sizes, lambda index: int(events[index].start_us() * 1000)


def is_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


def is_in_use() -> bool:
    """Whether the user's profiler is running or warming up. Starting Kineto during a warm-up crashes the process."""
    sessions = _states_of(torch.autograd.profiler.profile)
    return is_running() or any(state.get("entered") and state.get("kineto_results") is None for state in sessions)


def _states_of(kind: type) -> list[dict[str, Any]]:
    """Each instance refers to its class, so the slow search is needed only when that count has changed."""
    if (references := sys.getrefcount(kind)) == _references_without_instances.get(kind):
        return []
    states = [vars(found) for found in gc.get_referrers(kind) if type(found) is kind]
    if not states:  # The table's own key is one more reference.
        _references_without_instances[kind] = references + (kind not in _references_without_instances)
    return states


def watch_execution_traces() -> Iterator[Callable[[], None]]:
    """Let operators be seen for as long as the user's execution trace runs. Yields the undo of each patch."""
    owner = sys.modules["torch.profiler.profiler"]
    _execution_trace[0] = any(
        state.get("_execution_trace_running") for state in _states_of(owner.ExecutionTraceObserver)
    )

    def began() -> None:
        _execution_trace[0] = True
        _C._autograd._enable_record_function(True)

    yield surround(owner, "_enable_execution_trace_observer", after=began)
    yield surround(owner, "_disable_execution_trace_observer", after=lambda: _execution_trace.__setitem__(0, False))


def watch_other_profilers(
    preparing: Callable[[], None], starting: Callable[[], None], stopped: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """A thread has one profiler, so ours must make way for the user's. Yields the undo of each patch."""
    import torch.autograd.profiler_legacy as legacy

    def before(*_: Any, **__: Any) -> None:
        starting()

    yield surround(torch.autograd.profiler, "_prepare_profiler", lambda *_, **__: preparing())
    yield surround(torch.autograd.profiler, "_enable_profiler", before)
    yield surround(torch.autograd.profiler, "_disable_profiler", after=stopped)
    yield surround(legacy, "_enable_profiler_legacy", before)
    yield surround(legacy, "_disable_profiler_legacy", after=stopped)


@functools.cache
def _c10() -> ctypes.CDLL:
    return ctypes.CDLL(_library("c10"))


def _library(name: str) -> str:
    form = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
    return str(Path(torch.__file__).parent / "lib" / form.format(name))


def silence_unknown_frees() -> Callable[[], None]:
    """The allocator logs a warning when it frees a block that no profiler saw born. Returns the undo."""
    try:
        level = ctypes.c_int.in_dll(_c10(), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return lambda: None
    before, level.value = level.value, max(level.value, _ERRORS_ONLY)
    return lambda: setattr(level, "value", before)


def announce_blocks(blocks: Iterable[tuple[int, int]]) -> bool:
    """Enter older blocks (address, size) in the allocator's table, so that their frees are reported truly.

    False where the C++ symbols are not found. They spell out the signature, so a changed one is never called.
    """
    try:
        reporter, new = _c10()[_REPORTER], _c10()[_REPORT_NEW]
    except (OSError, AttributeError):
        return False
    reporter.restype = ctypes.c_void_p
    new.restype, new.argtypes = None, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    table = reporter()
    start_sizes_only()  # The table takes entries only while a profiler runs.
    try:
        for address, count in blocks:
            new(table, address, count)
    finally:
        stop_sizes_only()
    return True
