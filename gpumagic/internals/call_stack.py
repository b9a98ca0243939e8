"""Frames and their variables, read without keeping anything alive."""

import ctypes
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
TRACING_TAKES_SNAPSHOTS = sys.version_info < (3, 11)
_SNAPSHOT_OFFSET = 7 * ctypes.sizeof(ctypes.c_void_p)
"""Of `f_locals`, in 3.10's frameobject.h."""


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
