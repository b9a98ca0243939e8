"""Simulated weights must never overwrite a real file. Writes go to a scratch folder, and deletions are skipped."""

import builtins
import functools
import importlib.abc
import importlib.util
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from typing import Any

from gpumagic.dryrun.world import world
from gpumagic.internals.patches import replace

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = {"rename": (0, 1), "replace": (0, 1), "link": (0, 1), "symlink": (1,), "move": (0, 1), "copytree": (1,)}
"""With the positions of the paths that each one changes. For the rest it is the first."""
_CHANGES_IN_OS = "remove unlink rename replace rmdir mkdir truncate link symlink chmod chown utime"
_FOLLOW_LINKS = ("truncate", "link", "chmod", "chown", "utime", "copytree")
_AUDITED = {"os.remove": (1,), "os.rmdir": (1,), "os.rename": (2, 3), "shutil.rmtree": (1,)}
"""With the position of each path's folder descriptor."""
_WATCHED = frozenset([*_AUDITED, "os.truncate", "open"])
_LOOKS_IN_OS = ("stat", "listdir", "scandir")
_LARGEST_COPY = 64 << 20


def install(scratch: pathlib.Path) -> None:
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    guard = _Guard(scratch, [*filter(None, caches), home / "huggingface", home / "torch"])
    opener = guard.redirected(builtins.open, lambda mode="r", *_, **__: _flags_of(mode))
    replace(builtins, open=opener)
    replace(io, open=opener)
    replace(os, open=guard.redirected(os.open, lambda flags, *_, **__: flags))
    replace(os, **{name: guard.skipped(getattr(os, name)) for name in _CHANGES_IN_OS.split() if hasattr(os, name)})
    replace(os, **{name: guard.informed(getattr(os, name)) for name in _LOOKS_IN_OS})
    replace(shutil, **{name: guard.skipped(getattr(shutil, name)) for name in ("rmtree", "move", "copytree")})
    replace(os, system=_skip_command)
    _guard_pathlib()
    sys.meta_path.insert(0, _SafetensorsGuard())
    sys.addaudithook(guard.audit)


def _guard_pathlib() -> None:
    """Python 3.10's took its own references to these functions when it was imported."""
    if accessor := getattr(pathlib, "_normal_accessor", None):
        names = (name for name in (*_CHANGES_IN_OS.split(), *_LOOKS_IN_OS) if hasattr(accessor, name))
        replace(accessor, open=io.open, **{name: getattr(os, name) for name in names})


def name_of(file: Any) -> str:
    return f"`{os.fsdecode(file)}`" if isinstance(file, str | bytes | os.PathLike) else "an open file"


class _Guard:
    """Downloads may still fill the model caches: they write what they fetched, not what was simulated."""

    def __init__(self, scratch: pathlib.Path, caches: list[Any]) -> None:
        self._scratch = scratch
        self._free = (*(os.path.realpath(each) + os.sep for each in (scratch, *caches)), os.devnull)
        self._copies: dict[str, str] = {}

    def _is_precious(self, file: Any, folder: int | None = None, follows: bool = True) -> bool:
        """`folder` is a descriptor that a relative path starts from. Deleting a link does not follow it."""
        if not isinstance(file, str | bytes | os.PathLike):
            return False
        path = os.path.join(f"/proc/self/fd/{folder}" if folder and folder > 0 else "", os.fsdecode(file))
        above, name = os.path.split(path.rstrip(os.sep))
        real = (
            os.path.realpath(path)
            if follows or name in ("", ".", "..")
            else os.path.join(os.path.realpath(above), name)
        )
        return not real.startswith(self._free) and "__pycache__" not in real.split(os.sep)[-2:]

    def redirected(self, function: Callable[..., Any], flags_of: Callable[..., int]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(file: Any, *args: Any, **kwargs: Any) -> Any:
            flags = flags_of(*args, **kwargs)
            if (self._copies or flags & _WRITING) and self._is_precious(file, kwargs.get("dir_fd")):
                real = os.path.realpath(os.fsdecode(file))
                if flags & _WRITING:
                    world.note(f"Skipped writing {name_of(file)}")
                    self._make_copy(real, keeps_contents=not flags & os.O_TRUNC)
                file = self._copies.get(real, file)
            return function(file, *args, **kwargs)

        return guarded

    def informed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The cell finds the files and folders that it believes it has made."""

        @functools.wraps(function)
        def guarded(path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            if self._copies and isinstance(path, str | os.PathLike) and kwargs.get("dir_fd") is None:
                path = self._copies.get(os.path.realpath(path), path)
            return function(path, *args, **kwargs)

        return guarded

    def _stand_in(self, real: str) -> pathlib.Path:
        """Each trial has a tree of its own, in which names stay as they are."""
        path = self._scratch.joinpath(f"written-{os.getpid()}", *pathlib.Path(real).parts[1:])
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _make_copy(self, real: str, keeps_contents: bool) -> None:
        if real not in self._copies:
            copy = self._stand_in(real)
            if keeps_contents and os.path.isfile(real) and os.path.getsize(real) <= _LARGEST_COPY:
                shutil.copyfile(real, copy)
            self._copies[real] = str(copy)

    def _make_folder(self, real: str) -> None:
        for folder in map(str, (pathlib.Path(real), *pathlib.Path(real).parents)):
            if not os.path.exists(folder):
                (made := self._stand_in(folder)).mkdir(exist_ok=True)
                self._copies[folder] = str(made)

    def skipped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            paths = [args[position] for position in _CHANGES.get(name, (0,)) if position < len(args)]
            folder, follows = kwargs.get("dir_fd"), name in _FOLLOW_LINKS
            precious = [each for each in (*paths, *kwargs.values()) if self._is_precious(each, folder, follows)]
            if not precious:
                return function(*args, **kwargs)
            if name == "mkdir":
                return self._make_folder(os.path.realpath(os.fsdecode(precious[0])))
            return world.note(f"Skipped `{name}` of {name_of(precious[0])}")

        return guarded

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """For code that got hold of the real functions."""
        if event not in _WATCHED:
            return
        if event in _AUDITED:
            folders = (args[position] if position < len(args) else None for position in _AUDITED[event])
            is_refused = any(self._is_precious(*pair, follows=False) for pair in zip(args, folders, strict=False))
        else:
            is_refused = (event == "os.truncate" or args[2] & _WRITING) and self._is_precious(args[0])
        if is_refused:
            raise PermissionError(f"a simulation may not change {name_of(args[0])}")


def _flags_of(mode: str) -> int:
    return os.O_WRONLY | os.O_TRUNC if "w" in mode else 0 if set(mode).isdisjoint("ax+") else os.O_RDWR


class _SafetensorsGuard(importlib.abc.MetaPathFinder):
    """It writes from Rust, which no audit hook sees. Importing it here would cost time, so wait until the cell does."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "safetensors.torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            run = spec.loader.exec_module

            def run_and_guard(module: Any) -> None:
                run(module)
                replace(module, save_file=_skip, save_model=_skip)

            spec.loader.exec_module = run_and_guard
        return spec


def _skip_command(command: str) -> int:
    world.note("Skipped a shell command")
    return 0


def _skip(value: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
    world.note(f"Skipped writing safetensors to {name_of(filename)}")
