"""Have Linux keep this process, and all that it starts, from changing files, connecting and sending signals.

It guards against a program's ordinary work, and not against code that is written to get out.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILES, NETWORK, SIGNALS = "files", "the network", "other processes"
CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_SCOPE_SIGNALS, _SCOPES_SINCE = 1 << 1, 6
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_STREAM_MASK = 0xB
"""Leaves out a socket type's flags, and the bit in which a stream of packets differs from one of bytes."""
_CHECKED = 0x6770756D
"""As a call's unused fourth argument, it says that Python has seen that the call stays inside the simulation."""


class _Calls(NamedTuple):
    """A processor's number in seccomp, and the numbers of its system calls."""

    processor: int
    socket: int
    socketpair: int
    connect: int
    kill: int
    tgkill: int
    truncate: int
    attribute_changes: tuple[int, ...]
    """Landlock does not cover a file's mode, owner, times and attributes."""
    other_ways_out: tuple[int, ...]
    """The rarer ways to send a signal, System V's shared memory and queues, and io_uring."""


_PROCESSORS = {
    "x86_64": _Calls(
        *(0xC000003E, 41, 53, 42, 62, 234, 76),
        (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, 452),
        (129, 200, 297, 424, 30, 31, 69, 240, 425),
    ),
    "aarch64": _Calls(
        *(0xC00000B7, 198, 199, 203, 129, 131, 45),
        (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, 452),
        (130, 138, 240, 424, 195, 196, 189, 180, 425),
    ),
}
calls = _PROCESSORS.get(platform.machine()) if sys.platform == "linux" else None
Instruction = tuple[int, int, int, int]


def confine(scratch: Path) -> list[str]:
    """Returns what is still within reach. It binds only this thread and later ones, so call it before any starts."""
    if calls is None:
        return [FILES, NETWORK, SIGNALS]
    version = landlock_version()
    with suppress(OSError):
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _allow_writes_only_in(scratch, version)
    with suppress(OSError):
        install_filter(_rules(calls, version))
    return [what for what, attempts in _probes(scratch).items() if not all(map(_is_refused, attempts))]


def landlock_version() -> int:
    with suppress(OSError):
        return _call("syscall", CREATE_RULESET, None, 0, 1)
    return 0


def checked_call(number: int, *arguments: int | bytes) -> None:
    """`connect` or `kill`, for a target that belongs to the simulation."""
    _call("syscall", number, *(*arguments, 0)[:3], _CHECKED)


def _probes(scratch: Path) -> dict[str, list[Callable[[], object]]]:
    """None of them does harm where it gets through."""
    beside = scratch.with_name(f"{scratch.name}-probe")

    def write() -> None:
        beside.write_bytes(b"")
        beside.unlink()

    def connect() -> None:
        with socket.socket(socket.AF_UNIX) as end:
            end.connect(str(scratch / "nobody"))

    return {
        FILES: [write],
        NETWORK: [connect, lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM).close()],
        SIGNALS: [lambda: os.kill(os.getppid(), 0)],
    }


def _is_refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _allow_writes_only_in(scratch: Path, version: int) -> None:
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _MAKE_AND_REMOVE | (_MOVE_BETWEEN_FOLDERS if version >= 2 else 0)
    handled = struct.pack("=3Q", on_folders, 0, _SCOPE_SIGNALS if version >= _SCOPES_SINCE else 0)
    rules = _call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for path, rights in ((scratch, on_folders), (os.devnull, on_files)):
        opened = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def _rules(numbers: _Calls, version: int) -> list[Instruction]:
    """A local stream is the only socket allowed, and such a socket can send nothing until it is connected."""
    ignored = [*numbers.attribute_changes, *([numbers.truncate] if version < 3 else [])]
    refused = [*numbers.other_ways_out, *([numbers.tgkill] if version < _SCOPES_SINCE else [])]
    rules = _answering(ignored, 0) + _answering(refused, errno.EPERM)
    for call in (numbers.socket, numbers.socketpair):
        rules += _refusing_unless(call, 0, socket.AF_UNIX) + _refusing_unless(call, 1, socket.SOCK_STREAM, _STREAM_MASK)
    return rules + _refusing_unless(numbers.connect, 3, _CHECKED) + _refusing_unless(numbers.kill, 3, _CHECKED)


def _answering(numbers: Iterable[int], error_number: int) -> list[Instruction]:
    """These system calls do nothing. With an error number of 0 they seem to succeed."""
    rules = [(_LOAD, 0, 0, 0)]
    for number in numbers:
        rules += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | error_number)]
    return rules


def _refusing_unless(call: int, argument: int, value: int, mask: int = 0xFFFFFFFF) -> list[Instruction]:
    check = [(_LOAD, 0, 0, 16 + 8 * argument), (_AND, 0, 0, mask), (_JUMP_IF_EQUAL, 1, 0, value)]
    return [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 4, call), *check, (_RETURN, 0, 0, _FAIL | errno.EPERM)]


def install_filter(rules: list[Instruction]) -> None:
    assert calls
    is_native = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, calls.processor), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    steps = [*is_native, *rules, (_RETURN, 0, 0, _ALLOW)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


def _call(function: str, *arguments: int | bytes | None) -> int:
    library = ctypes.CDLL(None, use_errno=True)
    result: int = library[function](
        *(ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
