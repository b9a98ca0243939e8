"""Frames and their variables, read without keeping anything alive."""

import ctypes
import dis
import gc
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ONE_OFF_WORK = ("<frozen importlib", "_dynamo", "_inductor")
_HAS_SNAPSHOTS = sys.version_info < (3, 13)
TRACING_TAKES_SNAPSHOTS = sys.version_info < (3, 11)
_SNAPSHOT_OFFSET = 7 * ctypes.sizeof(ctypes.c_void_p)
"""Of `f_locals`, in 3.10's frameobject.h. It is read within the frame's own bytes, and checked before a write."""


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_importing_or_compiling(frame: FrameType) -> bool:
    """Both make millions of calls, once, and leave objects half made for a while."""
    return any(part in caller.f_code.co_filename for caller in stack(frame) for part in _ONE_OFF_WORK)


def when_statement_ends(callback: Callable[[], object]) -> None:
    """Without tracing: IPython sets a new `excepthook` for each statement of a cell, and drops it afterwards.

    The end of the statement's frame would not do, since any traceback that an import has kept delays that.
    """
    if inspect.ismethod(sys.excepthook):
        weakref.finalize(sys.excepthook, callback).atexit = False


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


def clear_frames(error: BaseException, is_wanted: Callable[[str], bool] = bool, until_kept: bool = False) -> None:
    """Drop the variables of an error's finished frames, in the files that are wanted. The traceback still prints."""
    for frame, _ in frames_of(error):
        if is_wanted(frame.f_code.co_filename):
            # Clearing a suspended generator's frame would close the generator.
            if not frame.f_code.co_flags & RESUMABLE or not _is_suspended(frame):
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()
                    read_locals(frame)  # Before Python 3.13, a snapshot of them stays until it is read again.
        elif until_kept:
            return


def _is_suspended(frame: FrameType) -> bool:
    """From Python 3.11 the collector tracks a frame only once it has ended."""
    if sys.version_info >= (3, 11):
        return not gc.is_tracked(frame)
    return "YIELD" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def read_locals(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables, without keeping them alive."""
    variables = dict(frame.f_locals)
    if _HAS_SNAPSHOTS:
        drop_snapshot(frame)
    return variables


def loop_heads(code: CodeType) -> dict[int, set[int]]:
    """By line: the offsets that a loop jumps back to."""
    instructions = list(dis.get_instructions(code))
    targets = {
        instruction.argval
        for instruction in instructions
        if "JUMP" in instruction.opname and instruction.argval <= instruction.offset
    }
    heads: dict[int, set[int]] = {}
    for start, end, line in code.co_lines():
        if line and (here := {offset for offset in targets if start <= offset < end}):
            heads.setdefault(line, set()).update(here | {offset + 2 for offset in here})  # Past an EXTENDED_ARG.
    return heads


def drop_snapshot(frame: FrameType) -> None:
    """Before 3.13 a function's `f_locals` is a copy, which keeps what it saw alive for as long as the frame."""
    code, snapshot = frame.f_code, frame.f_locals
    # Three references are the frame's, ours and the argument's. More means a debugger or the user is using it.
    if not code.co_flags & inspect.CO_OPTIMIZED or sys.getrefcount(snapshot) > 3:
        return
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if TRACING_TAKES_SNAPSHOTS:
        # 3.10 writes a snapshot back after each trace event, so an empty one would delete the variables.
        if sys.implementation.name != "cpython" or FrameType.__basicsize__ <= _SNAPSHOT_OFFSET:
            return
        slot = ctypes.c_void_p.from_address(id(frame) + _SNAPSHOT_OFFSET)
        if slot.value == id(snapshot) and not snapshot.keys() - names:
            slot.value = None
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(snapshot))
        return
    # This clears the flag that would make the next trace event write the emptied snapshot back.
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    for name in names:
        snapshot.pop(name, None)
