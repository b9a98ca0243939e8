"""Let go of memory."""

import difflib
import functools
import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil
import torch

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.display.message import Message
from gpumagic.internals import accelerator, cuda, other_threads, tensors
from gpumagic.record.census import UNREACHABLE, Census
from gpumagic.record.report import HOST
from gpumagic.record.units import MiB, listing, quoted, size
from gpumagic.retention import heap, releasing
from gpumagic.retention.releasing import Release
from gpumagic.retention.roots import Root
from gpumagic.retention.take_census import quick_census, take_census
from gpumagic.retention.walk import Walk
from gpumagic.workspace import Workspace

_LEAST_HOST = 8 * MiB


@dataclass(frozen=True, repr=False)
class Freed(Message):
    tensors: dict[str, int] = field(default_factory=dict)
    """The bytes of tensors that were freed, by device."""
    cache: dict[str, int] = field(default_factory=dict)
    """The bytes that went back to the driver, by GPU."""


@keeps_nothing_on_failure
def free(*names: str) -> Freed:
    """Release what IPython holds and the named variables or holders, collect garbage, and empty CUDA's cache."""
    return free_in(Workspace.of_caller(), names)


def free_in(workspace: Workspace, names: Sequence[str]) -> Freed:
    releases = {name: _release(workspace, name) for name in dict.fromkeys(names)}
    held = {name: _storages_of(list(release.values)) for name, release in releases.items()}
    remarks = [release.remark for release in releases.values() if release.remark]
    named = [n for n in releases if releases[n].actions]
    before, reserved, resident = _allocated(), _reserved(), psutil.Process().memory_info().rss
    released = ["the last traceback"] if _holds_tensors(workspace.last_errors()) else []
    workspace.forget_errors()
    workspace.forget_script_variables()
    released += [f"`{name}`" for name in (*workspace.forget_outputs(_holds_tensors), *named)]
    with other_threads.held_back():
        _carry_out(releases)
    gc.collect()
    releasing.break_graph_cycles(workspace.roots())
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    freed, returned = dict(before - _allocated()), dict(reserved - _reserved()) | accelerator.empty_cache()
    host = resident - psutil.Process().memory_info().rss - freed.get(HOST, 0)
    amounts = [f"{size(count)} on {device}" for device, count in sorted(freed.items(), key=lambda pair: -pair[1])]
    if host >= _LEAST_HOST and named:
        amounts.append(f"{size(host)} of host memory outside tensors")
    caches = [f"{size(count)} of cache on {device}" for device, count in returned.items()]
    sentences = [f"Freed {listing(amounts, 18)}."] if amounts else []
    if caches:
        sentences.append(f"{listing(caches, 16)} went back to the driver.")
    if sum(returned.values()) > 2 * sum(freed.values()) + max(host, 0):
        sentences.reverse()
    hint = (
        [] if sentences or names else ["`%gpuwho` lists who holds the memory, and `%gpufree NAME` releases a holder."]
    )
    headline, *details = sentences or ["No tensors were freed."]
    if released:
        details.append(f"Released {listing(released, 6)}.")
    warnings = _still_held(workspace, held, sum(freed.values()))
    return Freed(headline, (*details, *remarks, *hint), tuple(warnings), freed, returned)


def _carry_out(releases: dict[str, Release]) -> None:
    """A function of its own, so that no variable is left that refers to what was released."""
    while releases:
        for action in releases.popitem()[1].actions:
            action()


def _release(workspace: Workspace, name: str) -> Release:
    if not isinstance(name, str):
        raise TypeError('free() takes the names of variables, as in free("model"). Nothing was released.')
    known = [root.path for root in workspace.variables()]
    if name in known:
        return Release([functools.partial(workspace.namespace.pop, name, None)], [workspace.namespace[name]])
    try:
        found = releasing.plan(name, [*workspace.variables(), *workspace.imported()])
    except ValueError as error:
        raise ValueError(f"{error} Nothing was released.") from None
    if found is None:
        near = difflib.get_close_matches(name, known) if name.isidentifier() else []
        hint = (
            f"Did you mean {' or '.join(f'`{close}`' for close in near)}?" if near else "`%gpuwho` lists the holders."
        )
        raise NameError(
            f"There is no {'variable' if name.isidentifier() else 'holder'} `{name}`, so nothing was released. {hint}"
        )
    return found


def _holds_tensors(value: object) -> bool:
    with other_threads.held_back(), tensors.undisturbed():
        return bool(Walk().run([Root("", value, "output")], with_hooks=False).leaves)


def _storages_of(value: object) -> dict[tuple[str, int], int]:
    """With what their graphs have saved, as `%gpuwho` counts it."""
    return {storage.identity: storage.size for storage in quick_census([Root("held", value)]).storages}


def _allocated() -> Counter[str]:
    sizes = Counter({f"cuda:{gpu}": cuda.counters(gpu).allocated for gpu in range(cuda.gpu_count())})
    for storage in heap.survey():
        if not storage.device.startswith("cuda"):
            sizes[storage.device] += storage.size
    return sizes


def _reserved() -> Counter[str]:
    return Counter({f"cuda:{gpu}": cuda.counters(gpu).reserved for gpu in range(cuda.gpu_count())})


def _still_held(workspace: Workspace, held: dict[str, dict[tuple[str, int], int]], freed: int) -> list[str]:
    """A variable may share a little with others, as an optimizer does its weights. That is no news."""
    census = take_census(workspace.roots(), cuda.live_blocks()) if any(held.values()) else Census()
    warnings = []
    for name, places in held.items():
        alive = {number for number, storage in enumerate(census.storages) if storage.identity in places}
        count = sum(census.storages[number].size for number in alive)
        plain = sum(census.storages[number].size for number in alive if not census.storages[number].role)
        if count > min(freed, 0.9 * sum(places.values())) or plain >= max(MiB, 0.1 * sum(places.values())):
            others = [holding for holding in census.holdings if not alive.isdisjoint(holding.reach)]
            paths = list(dict.fromkeys(path for holding in others for path in (holding.path, *sorted(holding.aliases))))
            named = list(
                dict.fromkeys(path.removesuffix(".param_groups") for path in paths if path not in (UNREACHABLE, name))
            )
            remedy = f" Run `%gpufree {' '.join(named)}` too." if named else ""
            warnings.append(f"{size(count)} of `{name}` is still held by {quoted(paths)}.{remedy}")
    return warnings
