"""Where a search for tensors begins."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from gpumagic.internals import call_stack, user_code
from gpumagic.record.census import FAILED_FRAMES, Kind
from gpumagic.retention import object_layout

_PLUMBING = object_layout.PLUMBING | {"torch", "traitlets", "pytest", "xdist", "execnet"} | sys.stdlib_module_names


class Root(NamedTuple):
    """A root with a `kind` is listed whole, and only for what no plain variable explains."""

    path: str
    value: object
    kind: Kind | None = None
    where: str = ""
    """Follows the path of a local variable."""


def variables(namespace: Mapping[str, object]) -> list[Root]:
    return [
        Root(name, value) for name, value in list(namespace.items()) if type(name) is str and not name.startswith("__")
    ]


def users_modules() -> list[Root]:
    """Their globals hold things too, even where only a function was imported from them."""
    return [Root(name, module) for name, module in list(sys.modules.items()) if _is_imported(name, module)]


def _is_imported(name: object, module: object) -> bool:
    return type(name) is str and not name.startswith(("__", "gpumagic")) and object_layout.is_users_module(module)


def running_from(frame: FrameType, known: list[Root], namespace: Mapping[str, object]) -> list[Root]:
    """`known`, which are the variables of `namespace`, with those of a running frame and of the user's callers."""
    callers = [caller for caller in call_stack.stack(frame.f_back) if _is_users(caller)]
    roots = (variables(call_stack.read_locals(frame)) if _is_function(frame) else []) + known
    for other in {id(caller.f_globals): caller.f_globals for caller in (frame, *callers)}.values():
        if other is not namespace:
            roots += variables(other)
    return roots + [root for caller in callers for root in _locals(caller, None)]


def of_error(error: BaseException | None, running: FrameType | None) -> list[Root]:
    """The variables of the frames that an error has just unwound. `running` is one that it has not."""
    frames = [
        frame for cause in call_stack.causes(error) for frame, _ in call_stack.frames_of(cause) if frame is not running
    ]
    users = [root for frame in frames if _is_users(frame) for root in _locals(frame, "fresh")]
    return [*users, *_of_libraries(frames), Root(FAILED_FRAMES, error, "fresh")] if error else []


def of_finished(frames: Iterable[FrameType | None]) -> list[Root]:
    """The variables of the user's functions with which a script ended."""
    return [root for frame in dict.fromkeys(frames) if frame and _is_users(frame) for root in _locals(frame, None)]


def while_running(frame: FrameType, known: list[Root]) -> list[Root]:
    """`known`, with the variables of every running function: the user's, and those of a trainer or another library."""
    frames = list(call_stack.stack(frame))[::-1]
    first = next((at for at, caller in enumerate(frames) if _is_users(caller)), len(frames))
    users = [root for caller in frames[first:] if _is_users(caller) for root in _locals(caller, None)]
    return [*known, *users, *_of_libraries(frames[first:])]


def _of_libraries(frames: list[FrameType]) -> list[Root]:
    """PyTorch's own functions, and wrappers, only pass on what their callers have better names for."""
    theirs = (frame for frame in frames if not _is_users(frame) and _package(frame) not in _PLUMBING)
    found = (root for frame in theirs for root in _locals(frame, "fresh") if root.path not in ("args", "kwargs"))
    return [
        root._replace(path=object_layout.name_of(type(root.value))) if root.path == "self" else root for root in found
    ]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _locals(frame: FrameType, kind: Kind | None) -> Iterator[Root]:
    if _is_function(frame):
        for root in variables(call_stack.read_locals(frame)):
            yield root._replace(kind=kind, where=f" (in {frame.f_code.co_name})")


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _is_users(frame: FrameType) -> bool:
    return user_code.is_user_file(frame.f_code.co_filename)
