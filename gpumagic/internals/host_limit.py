"""How much more of the host's memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# Limit, usage, and the statistic for the page cache that the kernel would drop before it kills anything.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_room(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> tuple[int, int]:
    """The limit and what is left of it: the container's where that is tighter than the machine's."""
    memory = psutil.virtual_memory()
    rooms = [(memory.total, memory.available)]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _FILES:
                own = Path(group.lstrip("/"))
                rooms += filter(None, (_room(cgroups / controller / up, controller) for up in (own, *own.parents)))
    return min(limit for limit, _ in rooms), max(0, min(left for _, left in rooms))


def _room(folder: Path, controller: str) -> tuple[int, int] | None:
    limit_file, usage_file, reclaimable = _FILES[controller]
    try:
        limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # No such group here, or its limit is "max".
        return None
    return limit, limit - usage + int(statistics.get(reclaimable, 0))
