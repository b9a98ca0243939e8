"""Have Linux refuse every change outside the scratch folder, to this process and to all that it starts."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Collection
from pathlib import Path

CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_SHARED_MEMORY = Path("/dev/shm")
# Landlock does not cover a file's mode, owner, times and attributes, nor, before Linux 6.2, truncating it by name.
# For each processor: its number in seccomp, `truncate`, and the calls that change those.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 76, (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, 452)),
    "aarch64": (0xC00000B7, 45, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, 452)),
}


def confine(scratch: Path) -> bool:
    """False where this system cannot. It binds only the calling thread and later ones, so call it before any starts."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return False
    try:
        version = _call("syscall", CREATE_RULESET, None, 0, 1)
        _, truncate, attribute_changes = _SYSTEM_CALLS[platform.machine()]
        answer_with(0, [*attribute_changes, *([truncate] if version < 3 else [])])
        _allow_only(scratch, version)
    except OSError:
        return False
    return True


def _allow_only(scratch: Path, version: int) -> None:
    on_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    on_folders = on_files | _MAKE_AND_REMOVE | _MOVE_BETWEEN_FOLDERS * (version >= 2)
    allowed = {scratch: on_folders, Path(os.devnull): on_files}
    # The locks of `multiprocessing` live there.
    if _SHARED_MEMORY.is_dir() and not Path.cwd().is_relative_to(_SHARED_MEMORY):
        allowed[_SHARED_MEMORY] = on_folders
    rules = _call("syscall", CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)
    for path, rights in allowed.items():
        opened = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def answer_with(error_number: int, calls: Collection[int]) -> None:
    """From now on these system calls do nothing. With an error number of 0 they seem to succeed."""
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [(load, 0, 0, 4), (jump_if_equal, 0, len(calls) + 1, _SYSTEM_CALLS[platform.machine()][0]), (load, 0, 0, 0)]
    steps += [(jump_if_equal, len(calls) - position, 0, call) for position, call in enumerate(calls)]
    steps += [(answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050000 | error_number)]  # Allow, and refuse.
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


def _call(function: str, *arguments: int | bytes | None) -> int:
    library = ctypes.CDLL(None, use_errno=True)
    result: int = library[function](*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} failed")
    return result
