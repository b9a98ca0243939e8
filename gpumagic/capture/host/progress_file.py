"""The small private file that a measurement keeps up to date, and that only a killed process leaves behind."""

import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from gpumagic.record.codec import decode, encode
from gpumagic.record.progress import Progress, ProgressFile

_SILENT_SECONDS = 600
"""Another machine's process cannot be asked whether it lives. It is taken for dead after this long."""
_KEPT_SECONDS = 30 * 86400
_LARGEST = 1 << 20
_folders: list[str] = []
"""Where this process was when it looked for earlier runs. After a restart it will look from there again."""


def state_folder() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".local/state"
    return Path(base, "gpumagic")


class ProgressWriter:
    """A disk that is full or read-only only means that there is no file."""

    def __init__(self) -> None:
        self._pid, self._path = os.getpid(), None
        self._folders = tuple(dict.fromkeys([*_folders, *_here()]))
        with suppress(RuntimeError):  # There is no home folder.
            self._path = state_folder() / f"{self._pid}-{uuid.uuid4().hex}.json"
        self._has_written = False

    def write(self, progress: Progress) -> None:
        if self._path is None:
            return
        content = ProgressFile(socket.gethostname(), self._pid, psutil.Process().create_time(), self._folders, progress)
        draft, self._has_written = self._path.with_suffix(".draft"), True
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump(encode(content), file)
            draft.replace(self._path)
        except OSError:
            self.remove()  # Old figures would mislead.

    def remove(self) -> None:
        if self._path and self._has_written and os.getpid() == self._pid:
            for path in (self._path, self._path.with_suffix(".draft")):
                with suppress(OSError):
                    path.unlink()


def take_killed_here() -> list[Progress]:
    """Those of the dead processes that ran in the current folder. Each is given once."""
    here = _here()
    _folders.extend(folder for folder in here if folder not in _folders)
    return _take(lambda found, age: not set(here).isdisjoint(found.folders) and _is_dead(found, age))


def take_of(pid: int, born: float) -> list[Progress]:
    """For a process on this machine that is known to have ended."""
    return _take(
        lambda found, _: (found.machine, found.pid) == (socket.gethostname(), pid) and abs(found.born - born) < 2
    )


def _here() -> list[str]:
    with suppress(OSError):
        return [os.path.realpath(os.getcwd())]
    return []


def _take(is_wanted: Callable[[ProgressFile, float], bool]) -> list[Progress]:
    taken: dict[tuple[str, int, float], Progress] = {}
    for path in _files():
        with suppress(OSError, ValueError, RecursionError):  # It is damaged, or another process was first.
            age = time.time() - path.stat().st_mtime
            if age > _KEPT_SECONDS:
                path.unlink()
            elif path.suffix == ".json" and path.stat().st_size <= _LARGEST:
                found = decode(ProgressFile, json.loads(path.read_bytes()))
                if is_wanted(found, age):
                    path.unlink()
                    taken[found.machine, found.pid, found.born] = found.progress  # Nested measurements leave two.
    return list(taken.values())


def _files() -> Iterable[Path]:
    with suppress(OSError, RuntimeError):
        return sorted(path for path in state_folder().iterdir() if path.suffix in (".json", ".draft"))
    return []


def _is_dead(found: ProgressFile, age: float) -> bool:
    if found.machine != socket.gethostname():
        return age > _SILENT_SECONDS
    return has_ended(found.pid, found.born)


def has_ended(pid: int, born: float) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - born) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False
