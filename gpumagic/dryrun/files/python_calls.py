"""Send Python's own file functions to the overlay."""

import builtins
import errno
import functools
import gc
import os
import pathlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpumagic.dryrun import audit
from gpumagic.dryrun.files.overlay import Overlay, rename
from gpumagic.dryrun.world import world
from gpumagic.internals.patches import replace
from gpumagic.record.python_commands import without_arguments

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_PATH_KEYWORDS = ("file", "path", "src")
_AUDITED = {"os.remove": (1,), "os.rmdir": (1,), "os.rename": (2, 3), "os.truncate": (9,), "open": (9,)}
"""With the position of each path's folder descriptor."""
_STARTS_PROGRAM = {"subprocess.Popen": 1, "os.exec": 1, "os.spawn": 2, "os.posix_spawn": 1, "os.startfile": 0}
"""With the position of the command."""


def name_of(file: Any) -> str:
    return f"`{os.fsdecode(file)}`" if isinstance(file, str | bytes | os.PathLike) else "an open file"


def note_skipped(overlay: Overlay, what: str, file: Any) -> None:
    """Locks, and what a download writes, are nothing that the user would miss."""
    if overlay.thread.made is None and not name_of(file).endswith(".lock`") and "models--" not in name_of(file):
        world.skip_writing(f"{what} {name_of(file)}")


class _Redirected:
    """A class, so that it does not turn into a method where the built-in function did not."""

    def __init__(self, overlay: Overlay, original: Any, handle: Callable[..., Any], follow: bool, reads: bool) -> None:
        functools.update_wrapper(self, original)
        self._parts = (overlay, original, handle, follow, reads)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overlay, original, handle, follow, reads = self._parts
        if overlay.thread.is_direct:
            return original(*args, **kwargs)
        file, *rest = args or [next((kwargs.pop(name) for name in _PATH_KEYWORDS if name in kwargs), ".")]
        with overlay.direct():
            is_plain = reads and overlay.is_empty
            follow = follow and kwargs.get("follow_symlinks", True)
            real = None if is_plain else overlay.real(file, kwargs.get("dir_fd"), follow)
            if real is not None:
                return handle(original, file, real, *rest, **kwargs)
        return original(file, *rest, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (builtins if self._parts[1].__module__.endswith("io") else os, self._parts[1].__name__)


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


class _Calls:
    """Each handler gets the real function, the path as it was given, and the real path."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _place(self, file: Any, real: str, flags: int) -> Any:
        if not flags & _WRITING:
            return file if (found := self._overlay.for_reading(real)) == real else found
        note_skipped(self._overlay, "writing", file)
        return self._overlay.for_writing(real, keeps_contents=not flags & os.O_TRUNC)

    def open(self, original: Any, file: Any, real: str, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opener = kwargs.get("opener")
        if opener:  # It opens the file itself, and that call is redirected.
            self._overlay.thread.is_direct = False
            return original(file, mode, *args, **kwargs)
        if "w" in mode:
            flags = os.O_TRUNC
        elif set(mode).isdisjoint("ax+"):
            flags = 0
        else:
            flags = os.O_RDWR
        return original(self._place(file, real, flags), mode, *args, **kwargs)

    def os_open(self, original: Any, file: Any, real: str, flags: int, *args: Any, **kwargs: Any) -> Any:
        return original(self._place(file, real, flags), flags, *args, **kwargs)

    def look(self, original: Any, file: Any, real: str, *args: Any, **kwargs: Any) -> Any:
        return original(self._place(file, real, 0), *args, **kwargs)

    def readlink(self, original: Any, file: Any, real: str, **kwargs: Any) -> Any:
        return self._overlay.links.get(real) or self.look(original, file, real, **kwargs)

    def listing(self, original: Any, file: Any, real: str) -> Any:
        entries = self._overlay.entries(real)
        if isinstance(file, bytes):
            return original(file)
        given = {entry.name: entry for entry in os.scandir(file)} if os.path.isdir(file) else {}  # As it was spelt.
        entries = [given.get(entry.name, entry) if os.path.dirname(entry.path) == real else entry for entry in entries]
        return [entry.name for entry in entries] if original.__name__ == "listdir" else _Entries(entries)

    def mkdir(self, original: Any, file: Any, real: str, *_: Any, **__: Any) -> None:
        original(self._overlay.for_creating(real))

    def remove(self, original: Any, file: Any, real: str, *args: Any, **kwargs: Any) -> None:
        name, found = original.__name__, self._overlay.for_reading(real)
        if name == "rmdir" and self._overlay.entries(real):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), file)
        if name == "rmtree" and not os.path.lexists(found) and (kwargs.get("ignore_errors") or any(args[:1])):
            return
        if real == os.getcwd():  # The cell can go on in its working folder.
            for entry in self._overlay.entries(real):
                self._overlay.remove(os.path.join(real, entry.name))
        else:
            self._overlay.remove(real)
        if found == real:
            note_skipped(self._overlay, f"`{name}` of", file)

    def truncate(self, original: Any, file: Any, real: str, length: int) -> None:
        original(self._place(file, real, os.O_RDWR), length)

    def ignore(self, original: Any, file: Any, real: str, *_: Any, **__: Any) -> None:
        """A file's mode, owner and times make no difference to memory."""
        os.lstat(self._overlay.for_reading(real))

    def with_two_paths(self, original: Any) -> Callable[..., None]:
        overlay, name = self._overlay, original.__name__

        @functools.wraps(original)
        def call(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            if overlay.thread.is_direct:
                return original(src, dst, *args, **kwargs)  # type: ignore[no-any-return]
            with overlay.direct():
                source = overlay.real(src, kwargs.get("src_dir_fd"), follow=False)
                goal = overlay.real(dst, kwargs.get("dst_dir_fd") or kwargs.get("dir_fd"), follow=False)
                if goal is None and source is None and name in ("rename", "replace") and not kwargs:
                    return rename(os.fsdecode(src), os.fsdecode(dst))
                if goal is None and (source is None or name == "symlink"):
                    return original(src, dst, *args, **kwargs)  # type: ignore[no-any-return]
                note_skipped(overlay, f"`{name}` to", dst)
                if name == "symlink":
                    overlay.symlink(os.fsdecode(src), goal or "")
                elif name == "link":
                    shutil.copyfile(
                        overlay.for_reading(source) if source else src, overlay.for_creating(goal) if goal else dst
                    )
                else:
                    overlay.move(source or os.fsdecode(src), goal or os.fsdecode(dst))
            return None

        return call


def install(overlay: Overlay, may_start_programs: bool) -> None:
    calls, new = _Calls(overlay), dict[Any, Any]()
    table: list[tuple[Any, str, Callable[..., Any], bool, bool]] = [
        # The owner, the functions, their handler, whether they follow a link, and whether they only read.
        (builtins, "open", calls.open, True, False),
        (os, "open", calls.os_open, True, False),
        (os, "stat access chdir statvfs listxattr", calls.look, True, True),
        (os.path, "exists isfile isdir" if sys.platform == "win32" else "", calls.look, True, True),
        (os, "lstat", calls.look, False, True),
        (os, "readlink", calls.readlink, False, True),
        (os, "listdir scandir", calls.listing, True, True),
        (os, "mkdir", calls.mkdir, False, False),
        (os, "remove unlink rmdir", calls.remove, False, False),
        (shutil, "rmtree", calls.remove, False, False),
        (os, "truncate", calls.truncate, True, False),
        (os, "chmod chown utime setxattr", calls.ignore, True, False),
    ]
    for owner, names, *how in table:
        for original in filter(None, (getattr(owner, name, None) for name in names.split())):
            new[original] = _Redirected(overlay, original, *how)  # type: ignore[arg-type]
    new |= {original: calls.with_two_paths(original) for original in (os.rename, os.replace, os.link, os.symlink)}
    new[os.system] = _skip_command
    _replace_everywhere(new)
    audit.listen([*_STARTS_PROGRAM, *_AUDITED], functools.partial(_audit, overlay, may_start_programs))


def _replace_everywhere(new: dict[Any, Any]) -> None:
    """Libraries that are already imported have their own references, as NumPy does to `open`."""
    by_id = {id(original): replacement for original, replacement in new.items()}
    tables = [referrer for referrer in gc.get_referrers(*new) if type(referrer) is dict and referrer is not new]
    for table in tables:
        # The import system uses `posix` itself. The other two are classes, and our own wrappers.
        if table.get("__name__") not in ("posix", "nt") and "__module__" not in table and "__wrapped__" not in table:
            table.update({key: by_id[id(value)] for key, value in table.items() if id(value) in by_id})
    for ability in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        ability.update([new[function] for function in ability if function in new])
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's is a class.
        replace(
            accessor,
            **{name: by_id[id(function)] for name, function in vars(type(accessor)).items() if id(function) in by_id},
        )


def _audit(overlay: Overlay, may_start_programs: bool, event: str, args: tuple[Any, ...]) -> None:
    if event in _STARTS_PROGRAM:
        command = args[_STARTS_PROGRAM[event]]
        words = list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else [os.fsdecode(command)]
        if words[:2] == ["/bin/sh", "-c"]:
            words = words[2].split()
        name = " ".join(without_arguments(words or ["sh"])).replace("`", "'")[:60]
        if not may_start_programs:
            world.note(f"Refused to start `{name}`")
            raise PermissionError("on this system a simulation may not start programs, since they could change files")
        world.note(f"Blocked every write and connection of the program `{name}`")
    elif not overlay.thread.is_direct and (event != "open" or args[2] & _WRITING):
        _refuse_if_users(overlay, event, args)


def _refuse_if_users(overlay: Overlay, event: str, args: tuple[Any, ...]) -> None:
    """For code that got hold of the real functions."""
    if event == "open" and sys._getframe(3).f_code.co_filename == __file__:
        return
    folders = (args[position] if position < len(args) else None for position in _AUDITED[event])
    with overlay.direct():
        users = [path for pair in zip(args, folders, strict=False) if (path := overlay.real(*pair, event == "open"))]
    if users:
        if "__pycache__" not in users[0]:
            world.note(f"Blocked a change to {name_of(args[0])}")
        raise PermissionError(f"a simulation may not change {name_of(args[0])}")


def _skip_command(command: str) -> int:
    world.note("Skipped a shell command")
    return 0
