"""Simulated weights must never overwrite a real file. Writes go to a scratch folder, and deletions are skipped."""

import builtins
import functools
import hashlib
import importlib.abc
import importlib.util
import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gpumagic.dryrun.world import world
from gpumagic.internals.patches import replace

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = "remove unlink rename replace rmdir mkdir truncate link symlink chmod chown utime"
_AUDITED = {"os.remove": 1, "os.rename": 2, "os.rmdir": 1, "os.truncate": 1, "shutil.rmtree": 1}
"""With how many of the arguments are paths."""


def install(scratch: Path) -> None:
    home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    guard = _Guard(scratch, [*filter(None, caches), home / "huggingface", home / "torch"])
    opener = guard.redirected(builtins.open, lambda mode="r", *_, **__: not set(mode).isdisjoint("wax+"))
    replace(builtins, open=opener)
    replace(io, open=opener)
    replace(os, open=guard.redirected(os.open, lambda flags, *_, **__: bool(flags & _WRITING)))
    replace(os, **{name: guard.skipped(getattr(os, name)) for name in _CHANGES.split() if hasattr(os, name)})
    replace(shutil, **{name: guard.skipped(getattr(shutil, name)) for name in ("rmtree", "move", "copytree")})
    replace(os, system=_skip_command)
    for owner in (torch, torch.serialization):
        replace(owner, save=lambda value, f, *_, **__: world.note(f"Skipped `torch.save` to {_name(f)}"))
    sys.meta_path.insert(0, _SafetensorsGuard())
    sys.addaudithook(guard.audit)


def _name(file: Any) -> str:
    return f"`{os.fsdecode(file)}`" if isinstance(file, str | bytes | os.PathLike) else "an open file"


class _Guard:
    """Downloads may still fill the model caches: they write what they fetched, not what was simulated."""

    def __init__(self, scratch: Path, caches: list[Any]) -> None:
        self._scratch = scratch
        self._free = (*(os.path.realpath(each) + os.sep for each in (scratch, *caches)), os.devnull)
        self._copies: dict[str, str] = {}

    def _is_precious(self, file: Any) -> bool:
        return isinstance(file, str | bytes | os.PathLike) and not os.path.realpath(os.fsdecode(file)).startswith(
            self._free
        )

    def redirected(self, function: Callable[..., Any], writes: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(file: Any, *args: Any, **kwargs: Any) -> Any:
            if (self._copies or writes(*args, **kwargs)) and self._is_precious(file):
                real = os.path.realpath(os.fsdecode(file))
                if writes(*args, **kwargs):
                    world.note(f"Skipped writing {_name(file)}")
                    self._copies[real] = str(self._scratch / hashlib.sha256(os.fsencode(real)).hexdigest())
                file = self._copies.get(real, file)
            return function(file, *args, **kwargs)

        return guarded

    def skipped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            precious = list(filter(self._is_precious, (*args[:2], *kwargs.values())))
            if not precious:
                return function(*args, **kwargs)
            return (
                None
                if function.__name__ == "mkdir"
                else world.note(f"Skipped `{function.__name__}` of {_name(precious[0])}")
            )

        return guarded

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """For code that got hold of the real functions."""
        paths = (
            args[: bool(args[2] & _WRITING)]
            if event == "open"
            else args[: _AUDITED[event]]
            if event in _AUDITED
            else ()
        )
        if any(map(self._is_precious, paths)):
            raise PermissionError(f"a simulation may not change {_name(paths[-1])}")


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
    world.note(f"Skipped writing safetensors to {_name(filename)}")
