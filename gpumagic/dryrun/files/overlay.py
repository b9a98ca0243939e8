"""The files as the simulated cell sees them: the user's, with the cell's own changes laid over them."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LARGEST_COPY = 64 << 20


class _Thread(threading.local):
    is_direct = False
    made: list[str] | None = None


class Overlay:
    """A changed file has a stand-in under the scratch folder. Its methods expect to run inside `direct`.

    A `real` path is absolute, and has no links in its folders.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = os.path.realpath(scratch) + os.sep
        self.thread = _Thread()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Each trial has a tree of its own."""
        self._root = os.path.join(self._scratch, f"written-{os.getpid()}")
        self._removed: set[str] = set()
        self.links: dict[str, str] = {}
        """The links that the cell made, and what each says."""

    @property
    def is_empty(self) -> bool:
        """Asked of the disk, since a process that the cell forked may have written."""
        return not self._removed and not os.access(self._root, os.F_OK)

    @contextmanager
    def direct(self) -> Iterator[None]:
        """In this block, this thread's calls reach the real file system."""
        before, self.thread.is_direct = self.thread.is_direct, True
        try:
            yield
        finally:
            self.thread.is_direct = before

    def real(self, file: Any, folder: int | None = None, follow: bool = True) -> str | None:
        """None for what is not the user's: a descriptor, a device, or a file in the scratch folder."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.join(f"/proc/self/fd/{folder}" if folder and folder > 0 else "", os.fsdecode(file))
        for _ in range(40):
            above, name = os.path.split(path.rstrip(os.sep) or path)
            path = self._outside(os.path.normpath(os.path.join(os.path.realpath(above), name)))
            is_link = os.path.islink(path) and not os.path.lexists(self.stand_in(path)) and not self._is_removed(path)
            if not follow or not (target := self.links.get(path) or (is_link and os.readlink(path))):
                break
            path = os.path.join(os.path.dirname(path), target)
        is_device = path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")
        return None if (path + os.sep).startswith(self._scratch) or is_device or file == os.devnull else path

    def stand_in(self, real: str) -> str:
        drive, rest = os.path.splitdrive(real)
        return os.path.join(self._root, drive.strip(":\\"), rest.lstrip(os.sep))

    def _outside(self, path: str) -> str:
        """A stand-in's name gets out, as an open file's `name` or as the working folder."""
        return path[len(self._root) :] if os.sep == "/" and path.startswith(self._root + os.sep) else path

    def _is_removed(self, real: str) -> bool:
        return bool(self._removed) and not self._removed.isdisjoint(map(str, (real, *Path(real).parents)))

    def for_reading(self, real: str) -> str:
        stand_in = self.stand_in(real)
        is_same_folder = os.path.isdir(stand_in) and os.path.isdir(real)
        return stand_in if self._is_removed(real) or (os.path.lexists(stand_in) and not is_same_folder) else real

    def for_writing(self, real: str, keeps_contents: bool = True) -> str:
        """A file that is too large to copy has only its size there."""
        source, stand_in = os.path.realpath(self.for_reading(real)), self._for_making(real)
        if os.path.isdir(source):
            os.makedirs(stand_in, exist_ok=True)
        elif source != stand_in and os.path.isfile(source):
            Path(stand_in).unlink(missing_ok=True)  # It may be a link to one of the user's files.
            if keeps_contents and os.path.getsize(source) <= LARGEST_COPY:
                shutil.copyfile(source, stand_in)
            else:
                with open(stand_in, "wb") as file:
                    file.truncate(os.path.getsize(source) * keeps_contents)
        return stand_in

    def _for_making(self, real: str) -> str:
        if not os.path.isdir(self.for_reading(os.path.dirname(real))):
            raise _error(errno.ENOENT, real)
        os.makedirs(os.path.dirname(stand_in := self.stand_in(real)), exist_ok=True)
        if self.thread.made is not None:
            self.thread.made.append(real)
        return stand_in

    def for_creating(self, real: str) -> str:
        if os.path.lexists(self.for_reading(real)):
            raise _error(errno.EEXIST, real)
        return self._for_making(real)

    def entries(self, real: str) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in os.scandir(self.for_reading(real))}
        found = {name: entry for name, entry in found.items() if not self._is_removed(os.path.join(real, name))}
        if os.path.isdir(self.stand_in(real)):
            for entry in os.scandir(self.stand_in(real)):
                if entry.name not in found or not entry.is_dir():
                    found[entry.name] = entry
        return list(found.values())

    def remove(self, real: str) -> None:
        """With all that is in it."""
        if not os.path.lexists(self.for_reading(real)):
            raise _error(errno.ENOENT, real)
        self.drop_stand_in(real)
        if os.path.lexists(real):
            self._removed.add(real)

    def drop_stand_in(self, real: str) -> None:
        stand_in = Path(self.stand_in(real))
        if stand_in.is_dir() and not stand_in.is_symlink():
            shutil.rmtree(stand_in)
        else:
            stand_in.unlink(missing_ok=True)
        self.links.pop(real, None)

    def symlink(self, target: str, real: str) -> None:
        leads_to = self.real(path := os.path.join(os.path.dirname(real), target))
        os.symlink(self.for_reading(leads_to) if leads_to else path, self.for_creating(real))
        self.links[real] = target

    def move(self, source: str, destination: str) -> None:
        """Either may be in the scratch folder. The user's own files are not copied, but linked to."""
        origin, goal = self.real(source, follow=False), self.real(destination, follow=False)
        found = self.for_reading(origin) if origin else source
        if not os.path.lexists(found):
            raise _error(errno.ENOENT, source)
        if origin and origin == goal:
            return
        if goal and os.path.lexists(self.for_reading(goal)):
            self.remove(goal)
        place = self._for_making(goal) if goal else destination
        if found != origin:
            rename(found, place)
        elif os.path.isdir(found) and not os.path.islink(found):
            os.mkdir(place)
            for entry in self.entries(origin):
                self.move(os.path.join(origin, entry.name), os.path.join(goal or destination, entry.name))
        else:
            os.symlink(found, place)
        if origin and goal and origin in self.links:
            self.links[goal] = self.links.pop(origin)
        if origin and os.path.lexists(self.for_reading(origin)):
            self.remove(origin)


def rename(source: str, destination: str) -> None:
    """Before Linux 5.19, Landlock refuses every move between two folders as if they were on two disks."""
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if os.path.lexists(destination):
            if os.path.isdir(destination):
                os.rmdir(destination)
            else:
                os.remove(destination)
        shutil.move(source, destination)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
