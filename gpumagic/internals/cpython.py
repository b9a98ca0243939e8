"""Corners of the interpreter: frame snapshots, pending calls, and what counts as the user's code."""

import ctypes
import functools
import gc
import inspect
import os
import signal
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
TRACING_TAKES_SNAPSHOTS = sys.version_info < (3, 11)
_SNAPSHOT_OFFSET = 7 * ctypes.sizeof(ctypes.c_void_p)
"""Of `f_locals`, in 3.10's frameobject.h."""
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it was raised from or during."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Outermost first."""
    return list(traceback.walk_tb(error.__traceback__))


def read_locals(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables, without keeping them alive."""
    variables = dict(frame.f_locals)
    if _HAS_SNAPSHOTS:
        drop_snapshot(frame)
    return variables


def drop_snapshot(frame: FrameType) -> None:
    """Before 3.13 a function's `f_locals` is a copy, which keeps what it saw alive for as long as the frame."""
    code, snapshot = frame.f_code, frame.f_locals
    # Three references are the frame's, ours and the argument's. More means a debugger or the user is using it.
    if not code.co_flags & inspect.CO_OPTIMIZED or sys.getrefcount(snapshot) > 3:
        return
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if TRACING_TAKES_SNAPSHOTS:
        # 3.10 writes a snapshot back after each trace event, so an empty one would delete the variables.
        slot = ctypes.c_void_p.from_address(id(frame) + _SNAPSHOT_OFFSET)
        if slot.value == id(snapshot) and not snapshot.keys() - names:
            slot.value = None
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(snapshot))
        return
    # This clears the flag that would make the next trace event write the emptied snapshot back.
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    for name in names:
        snapshot.pop(name, None)


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Deliver Ctrl-C after the block, so that it cannot leave a recorder half started or half stopped."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    arrived: list[tuple[int, FrameType | None]] = []
    handler: Any = signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived.pop())


class _MainThreadCalls:
    """Runs `functions` in the main thread, between two bytecodes, at another thread's request.

    The C callback is `PyObject_IsTrue` on this object. Unlike a ctypes callback it lets KeyboardInterrupt through.
    There is one for the process: under a tracer, Python 3.11 spins for ever if a second call waits while one runs.
    """

    def __init__(self) -> None:
        self.functions: list[Callable[[], None]] = []
        self._in_flight = threading.Lock()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # The interpreter's queue holds no reference.

    def request(self) -> None:
        api = ctypes.pythonapi
        if self._in_flight.acquire(blocking=False) and api.Py_AddPendingCall(
            api.PyObject_IsTrue, ctypes.py_object(self)
        ):
            self._in_flight.release()

    def __bool__(self) -> bool:
        try:
            for function in self.functions[:]:
                function()
        finally:
            self._in_flight.release()
        return False


main_thread_calls = _MainThreadCalls()


def collection_callback(calls: Iterator[object]) -> Callable[[str, Any], object]:
    """A callback for `gc.callbacks` that advances `calls` twice, so four times per collection.

    It is made of built-ins alone, because a KeyboardInterrupt that lands in a Python callback there is swallowed.
    """
    return functools.partial(max, key=functools.partial(next, map(bool, calls)))


def is_own_file(filename: str, *subpackages: str) -> bool:
    return filename.startswith(_OWN_FOLDER) and filename.startswith(subpackages or "", len(_OWN_FOLDER))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [site.getusersitepackages(), str(Path(__file__).parents[1])]
    folders += getattr(sys.modules.get("torch"), "__path__", [])
    return tuple({form + os.sep for folder in folders for form in (folder, os.path.realpath(folder))})


@functools.lru_cache(maxsize=8192)
def is_user_file(filename: str) -> bool:
    """True for notebook cells and the user's own modules; false for installed libraries and generated code."""
    if filename.startswith("<"):
        return filename.startswith("<ipython-input-")
    elsewhere = ("site-packages", "dist-packages", "torchinductor_")
    return not filename.startswith(_library_folders()) and not any(part in filename for part in elsewhere)


def speed_up_imports() -> None:
    """For good, so only in the simulation's child. Tracing and collecting double a large import's time."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load

    def load_quickly(*args: Any) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with collector_paused():
                return load(*args)
        finally:
            sys.settrace(tracer)

    machinery._find_and_load = load_quickly
