"""Signals and shared memory stay among the simulation's own processes, and `multiprocessing` still works."""

import ctypes
import importlib
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from gpumagic.dryrun.outside import confinement
from gpumagic.dryrun.world import world
from gpumagic.internals.on_import import after_import
from gpumagic.internals.patches import replace

_semaphores: list[mmap.mmap] = []


def install(is_confined: bool) -> None:
    family, kill = os.getpid(), os.kill

    def signal_own(pid: int, number: int) -> None:
        if number and not _descends_from(pid, family):
            world.hold_back("a signal to another process")
        elif is_confined and confinement.calls:
            confinement.checked_call(confinement.calls.kill, pid, number)
        else:
            kill(pid, number)

    def signal_group(group: int, number: int) -> None:
        """A program that the cell started in a session of its own leads its group."""
        signal_own(-1 if group == family else group, number)

    replace(os, kill=signal_own, killpg=signal_group)
    replace(torch.Tensor, share_memory_=lambda self: self)
    after_import("multiprocessing.shared_memory", _map_copies)
    if sys.platform == "linux":
        _keep_out_of_shared_memory()


def _descends_from(pid: int, ancestor: int) -> bool:
    with suppress(psutil.Error, ValueError):
        return pid == ancestor or ancestor in (process.pid for process in psutil.Process(pid).parents())
    return False


def _map_copies(module: Any) -> None:
    """A block of shared memory is the kernel's. Here it can be read, and what is written goes to private pages."""

    def open_block(name: str, flags: int, mode: int = 0o600) -> int:
        if flags & os.O_CREAT or os.path.exists(_own_block(name)):
            return os.open(_own_block(name), flags, mode)
        return int(posix.shm_open(name, os.O_RDONLY))

    def map_block(descriptor: int, size: int, **options: Any) -> mmap.mmap:
        with suppress(PermissionError):  # Only the simulation's own blocks are open for writing.
            if not options:
                return mmap.mmap(descriptor, size)
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, **options)

    posix: Any = getattr(module, "_posixshmem", None)
    nothing: Callable[..., None] = lambda *_: None  # noqa: E731
    replace(module, mmap=SimpleNamespace(**vars(mmap) | {"mmap": map_block}))
    replace(module, _posixshmem=SimpleNamespace(shm_open=open_block, shm_unlink=nothing))
    replace(module, resource_tracker=SimpleNamespace(register=nothing, unregister=nothing))


def _own_block(name: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"shared-{name.strip('/')}")


def _keep_out_of_shared_memory() -> None:
    """Locks and tensors that `multiprocessing` shares have files in /dev/shm, where nothing may be written now."""
    native = importlib.import_module("_multiprocessing")
    rebuild = native.SemLock._rebuild

    def unnamed_lock(kind: int, value: int, most: int, *_: Any, **__: Any) -> Any:
        _semaphores.append(memory := mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), 1, value)
        return rebuild(address, kind, most, None)

    vars(unnamed_lock)["SEM_VALUE_MAX"] = native.SemLock.SEM_VALUE_MAX
    replace(native, SemLock=unnamed_lock)
    contexts = vars(multiprocessing.context)["_concrete_contexts"]
    contexts.update(dict.fromkeys(contexts, contexts["fork"]))  # Only a fork inherits such a lock, and the simulation.
    replace(vars(multiprocessing.context)["_default_context"], _default_context=contexts["fork"])
    reducers = vars(multiprocessing.reduction.ForkingPickler)["_extra_reducers"]
    for kind in [reducer for reducer in reducers if reducer.__module__.startswith("torch")]:
        del reducers[kind]
