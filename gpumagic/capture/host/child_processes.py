"""The memory of the processes that descend from this one, by kind."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from gpumagic.capture.gpu import nvml
from gpumagic.capture.host.resident_memory import figures_of, highest_resident
from gpumagic.record.python_commands import without_arguments
from gpumagic.record.report import Children
from gpumagic.record.trace import ChildTrace, DataObjects, Site

_HELPERS = re.compile(r"gpumagic\.dryrun|resource_tracker|torch_shm_manager")
_POOL = re.compile(r"from multiprocessing\.|loky\.backend")
_LONGEST_NAME = 120
_SECONDS_BETWEEN_GPU_READS = 1


class Kind(NamedTuple):
    kind: Any
    name: str
    site: Site | None = None
    """Tells one loader from another."""


class Usage(NamedTuple):
    own: int
    highest: int = 0
    anonymous: int | None = None
    """With what it shares. None where the system does not say."""


@dataclass
class _Group:
    site: Site
    command: tuple[str, ...] = ()
    data: DataObjects | None = None
    count: int = 0
    start: int = 0
    peak: int = 0
    end: int = 0
    copied: int | None = None
    gpu_peak: int | None = None


@dataclass
class _Child:
    process: psutil.Process
    parent: int
    kind: Kind | None = None
    is_worker: bool = False
    inherited: int | None = None
    """The anonymous memory that it was forked with."""
    start: int | None = None
    """What it owned when the cell began. None until it is first read."""
    counted_in: _Group | None = None
    command: list[str] = field(default_factory=list)


class ChildProcesses:
    """Call it from one thread at a time."""

    def __init__(self) -> None:
        self._own = _Child(psutil.Process(), 0)
        self._own.command = self._own.process.cmdline()
        self._older = set(psutil.pids())
        self._strangers: set[int] = set()
        self._children: dict[int, _Child] = {}
        self._groups: dict[Kind, _Group] = {}
        self._gpus_read_at, self._open = 0.0, ExitStack()

    def note_workers(self, pids: Iterable[int], site: Site, data: DataObjects | None, inherited: int | None) -> None:
        """`inherited` is this process's anonymous memory, if they have just been forked from it."""
        kind = Kind("loader", "DataLoader worker", site)
        self._groups.setdefault(kind, _Group(site)).data = data
        for pid in pids:
            with suppress(psutil.Error):
                child = self._children.setdefault(pid, _Child(psutil.Process(pid), os.getpid()))
                if child.kind and not child.is_worker:  # It was seen before its loader was.
                    self._groups.pop(child.kind, None)
                if not child.is_worker:
                    child.kind = kind
                child.is_worker, child.inherited = True, inherited or child.inherited

    def read(self, where: Callable[[], Site]) -> None:
        self._discover()
        members: defaultdict[Kind, list[tuple[_Child, Usage]]] = defaultdict(list)
        for pid, child in list(self._children.items()):
            try:
                if (usage := self._read(child)) and child.kind:
                    members[child.kind].append((child, usage))
            except (psutil.Error, OSError):
                del self._children[pid]
        on_gpus = self._on_gpus() if members else {}
        for group in self._groups.values():
            group.end = 0
        for kind, found in members.items():
            if kind not in self._groups:
                command = without_arguments(found[0][0].command) if kind.kind == "command" else ()
                self._groups[kind] = _Group(where(), command)
            self._update(self._groups[kind], found, on_gpus)

    def _update(self, group: _Group, found: list[tuple[_Child, Usage]], on_gpus: dict[int, int]) -> None:
        group.count, group.end = max(group.count, len(found)), sum(usage.own for _, usage in found)
        for child, usage in found:
            if child.start is None:
                child.start = usage.own if child.process.pid in self._older else 0
            if child.counted_in is not group:
                child.counted_in, group.start = group, group.start + child.start
        if group.end > group.peak:
            group.copied = _copied(found)
        group.peak = max(group.peak, group.end, *(usage.highest for _, usage in found))
        if listed := [on_gpus[child.process.pid] for child, _ in found if child.process.pid in on_gpus]:
            group.gpu_peak = max(group.gpu_peak or 0, sum(listed))

    def traces(self) -> list[ChildTrace]:
        found = []
        for kind, group in self._groups.items():
            peak = max(group.peak, group.start)
            children = Children(
                kind.kind, kind.name, group.count, group.start, peak, group.end, group.gpu_peak, group.site.line
            )
            is_idle = group.start and 10 * children.rise < group.start and kind.kind != "loader"
            if group.count and not is_idle:
                found.append(ChildTrace(children, group.site, group.command, group.copied, group.data))
        return sorted(found, key=lambda child: -child.children.peak)

    def close(self) -> None:
        self._open.close()

    def _discover(self) -> None:
        """Only new pids are asked for their parent, since a machine may have thousands."""
        pids, parents = set(psutil.pids()), {}
        self._strangers &= pids
        for pid in pids - self._strangers - self._children.keys():
            with suppress(psutil.Error):
                parents[pid] = (process := psutil.Process(pid)), process.ppid()
        while ours := [
            pid for pid, (_, parent) in parents.items() if parent == os.getpid() or parent in self._children
        ]:
            self._children |= {pid: _Child(*parents.pop(pid)) for pid in ours}
        self._strangers |= parents.keys()

    def _read(self, child: _Child) -> Usage | None:
        if child.is_worker:
            return _unshared(child.process)
        parent = self._children.get(child.parent, self._own)
        before, child.command = child.command, child.process.cmdline()
        text = " ".join(child.command)
        if not text or _HELPERS.search(text) or (parent is not self._own and parent.kind is None):
            return None
        if child.command != parent.command and not _POOL.search(text):
            child.kind = Kind("command", _name_of(without_arguments(child.command)))
            return Usage(child.process.memory_info().rss, highest_resident(child.process.pid))
        # Between `vfork` and `exec`, a command seems to own all of its parent's memory.
        if not before and child.process.pid not in self._older:
            return None
        child.kind = parent.kind or Kind("pool", "worker process")
        return _unshared(child.process)

    def _on_gpus(self) -> dict[int, int]:
        if time.monotonic() - self._gpus_read_at < _SECONDS_BETWEEN_GPU_READS:
            return {}
        if not self._gpus_read_at:
            nvml.keep_open(self._open)
        self._gpus_read_at, found = time.monotonic(), defaultdict[int, int](int)
        for gpu in nvml.read_all():
            for process in gpu.processes or ():
                if process.bytes is not None:
                    found[process.pid] += process.bytes
        return found


def _copied(found: list[tuple[_Child, Usage]]) -> int | None:
    """A copied page becomes a process's own without adding to its total, and a new one adds to both."""
    total = 0
    for child, usage in found:
        if child.inherited is None or usage.anonymous is None:
            return None
        total += max(0, usage.own - max(0, usage.anonymous - child.inherited))
    return total


def _unshared(process: psutil.Process) -> Usage:
    if sizes := figures_of(process.pid, "smaps_rollup"):
        return Usage(sizes["Private_Dirty"], anonymous=sizes["Anonymous"])
    return Usage(process.memory_full_info().uss)


def _name_of(command: tuple[str, ...]) -> str:
    name = " ".join(" ".join(command).replace("`", "'").split())
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 2]} …"
