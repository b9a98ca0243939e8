"""Everything that the findings reason from, with the questions that several of them ask."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from gpumagic.diagnose import earlier_cells, thresholds
from gpumagic.diagnose.categories import Categories, span_at
from gpumagic.diagnose.growth import Grown, growing_holders
from gpumagic.diagnose.program import Program, Statement
from gpumagic.diagnose.shares import source_of
from gpumagic.diagnose.step_numbers import StepNumbers
from gpumagic.diagnose.timeline import Instant, MemoryHistory
from gpumagic.record.census import OUTSIDE_TENSORS, Census, Holding, held_by_path, owners
from gpumagic.record.report import HOST, Finding, Severity, Source
from gpumagic.record.trace import BEFORE, NEVER, NO_MODULE, Block, Call, LibraryState, Line, Site, Trace
from gpumagic.record.units import size


class Growth(NamedTuple):
    per_step: int | None
    full_at: int | None
    sentence: str


class Evidence:
    def __init__(self, trace: Trace, census: Census) -> None:
        self.trace, self.census = trace, census
        self.shortage, self.activity, self.modules = trace.shortage, trace.activity, trace.activity.modules
        self.steps = StepNumbers(trace)
        self.program = Program(trace)
        self.descriptions: dict[str, Any] = {}
        categories = Categories(trace.activity, trace.shortage.time if trace.shortage else None, self._waiting_graphs())
        details = {name: device.detail for name, device in trace.devices.items() if device.detail}
        self.replays = {name: MemoryHistory(detail, categories, self.steps) for name, detail in details.items()}
        self.histories = {
            name: history for name, history in self.replays.items() if history.reconciles and trace.activity.traced
        }

    def _waiting_graphs(self) -> set[int]:
        """After a failure: the addresses of what graphs have saved for a backward pass that is still to come."""
        graphs = (holding.graphs for holding in self.census.holdings if self.shortage and holding.graphs)
        saved = (
            self.census.storages[number] for graph in graphs if not graph.ran_backward for number in graph.storages
        )
        return {storage.address for storage in saved if storage.role is None}

    @cached_property
    def owners(self) -> dict[int, tuple[Holding, bool]]:
        return owners(self.census)

    @cached_property
    def layer_widths(self) -> set[int]:
        """Only large weights have their shapes recorded, so the outputs of linear layers count too."""
        weights = (storage.form for storage in self.census.storages if storage.role == "parameters" and storage.form)
        activity = self.activity
        outputs = (form for at, form in activity.forms if at != NO_MODULE and activity.modules[at].kind == "Linear")
        return {size for form in weights for size in form.shape} | {form.shape[-1] for form in outputs}

    @cached_property
    def _reached_by(self) -> Counter[int]:
        return Counter(storage for holding in self.census.holdings for storage in holding.reach)

    def freed_by(self, holdings: Collection[Holding]) -> set[int]:
        """The storages that nothing else holds."""
        ours = Counter(storage for holding in holdings for storage in holding.reach)
        paths = {holding.path for holding in holdings}
        also = self.census.also_held
        return {
            number
            for number, count in ours.items()
            if count == self._reached_by[number] and also.get(number, paths) <= paths
        }

    @cached_property
    def lost(self) -> set[int]:
        """The storages that nothing reaches, but for the libraries' workspaces and those that others lie in."""
        storages = self.census.storages
        unreached = self.freed_by([holding for holding in self.census.holdings if holding.kind == "unreachable"])
        return {number for number in unreached if storages[number].role != "other" and not storages[number].lent}

    def bytes_by_device(self, storages: Iterable[int]) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for storage in map(self.census.storages.__getitem__, storages):
            sizes[storage.device] += storage.size
        return sizes

    def main_device(self, storages: Iterable[int]) -> tuple[str, int]:
        """Where most of these bytes are, or the device that ran out if it has any, and how many are there."""
        sizes = self.bytes_by_device(storages)
        if self.shortage and sizes[self.shortage.device] >= thresholds.LEFTOVER_BYTES:
            return self.shortage.device, sizes[self.shortage.device]
        return next(iter(sizes.most_common(1)), (HOST, 0))

    def block_of(self, number: int) -> Block | None:
        """The block behind a storage, if it was alive when the window closed."""
        storage = self.census.storages[number]
        history = self.histories.get(storage.device)
        block = history.survivors.get(storage.address) if history else None
        return block if block and block.size == storage.size else None

    def made_here(self, storages: Iterable[int]) -> set[int]:
        """Those that the cell made."""
        return {number for number in storages if not self.is_older(number)}

    def is_older(self, number: int) -> bool:
        storage = self.census.storages[number]
        if storage.device in self.histories:
            return (block := self.block_of(number)) is not None and block.born == BEFORE
        return storage.device not in self.trace.devices or storage.address in self.trace.devices[storage.device].older

    def origin(self, storages: Iterable[int]) -> Site | None:
        return busiest_site(filter(None, map(self.block_of, storages)))

    def place(self, site: Site | None) -> str:
        return self.program.place(site.line, self.source(site)) if site else ""

    def made_on(self, site: Site | None) -> str:
        return f", made on {place}" if (place := self.place(site)) else ""

    def source(self, site: Site | None) -> Source | None:
        return source_of(self.trace, site)

    def room(self, device: str) -> int | None:
        """How much higher the peak could have been."""
        figures = self.trace.devices.get(device)
        if figures is None or figures.peak is None or figures.end is None:
            return None
        if device in self.trace.goal:  # The simulated GPU has no limit.
            return max(0, self.trace.goal[device] - figures.peak)
        if figures.rss:
            return max(0, figures.rss.available - (figures.peak - figures.end))
        if figures.whole_gpu and figures.whole_gpu.free is not None:
            return max(0, figures.whole_gpu.free + (figures.whole_gpu.cache or 0) - (figures.peak - figures.end))
        return None if figures.capacity is None else max(0, figures.capacity - figures.peak)

    def capacity(self, device: str) -> int | None:
        """What this process's tensors can have of it."""
        figures, shortage = self.trace.devices.get(device), self.shortage
        if shortage and shortage.device == device and shortage.reserved is not None and shortage.free is not None:
            return min(shortage.reserved + shortage.free, shortage.limited_to or NEVER)
        room = self.room(device)
        return self.trace.goal.get(device) or (None if figures is None or room is None else (figures.peak or 0) + room)

    def growth(self, device: str, total: int, count: int | None, unit: str = "step") -> Growth | None:
        """`total` bytes came in over `count` steps, or passes."""
        if not count or count < 2 or total < count:
            return None
        rate, room = total // count, self.room(device)
        sentence = f" It grows by {size(rate)} a {unit}"
        if room is None or self.ran_out(device):
            return Growth(rate, None, sentence + ".")
        full_at = count + math.floor(room / rate) + 1
        where = "host memory" if device == HOST else device
        return Growth(
            rate,
            full_at if unit == "step" else None,
            f"{sentence}, and would fill {where} at {unit.split()[0]} {full_at:,}.",
        )

    @cached_property
    def grown(self) -> list[Grown]:
        return [grown for grown in self._all_grown if grown.device != OUTSIDE_TENSORS]

    @cached_property
    def grown_outside_tensors(self) -> list[Grown]:
        return [grown for grown in self._all_grown if grown.device == OUTSIDE_TENSORS]

    @cached_property
    def _all_grown(self) -> list[Grown]:
        if not self.trace.rounds:
            return []
        new: Counter[tuple[str, str]] = Counter()
        for number in self.made_here(self.owners):
            new[self.owners[number][0].path, self.census.storages[number].device] += self.census.storages[number].size
        found = growing_holders(list(self.trace.rounds), held_by_path(self.census), new, self.shortage is not None)
        return sorted(found, key=lambda grown: -grown.held.bytes)

    def growth_of(self, grown: Grown) -> Growth | None:
        kind, rounds = grown.loop.boundary.kind, grown.loop.total
        is_step = kind == "step" or (self.steps.kind != "optimizer" and abs((self.steps.count or -9) - rounds) <= 1)
        if is_step:
            unit = "step"
        elif kind == "call":
            unit = "call of the model"
        else:
            unit = "round of the loop"
        return self.growth(HOST if grown.device == OUTSIDE_TENSORS else grown.device, grown.rate * rounds, rounds, unit)

    def was_building_data(self, time: int) -> bool:
        """Whether a model ran, but only after that time."""
        calls = [call.start for call in self.activity.calls if call.weight]
        return bool(calls) and calls[0] >= time

    def grown_at(self, path: str) -> Grown | None:
        return next((grown for grown in self.grown if grown.held.holding.path == path), None)

    @cached_property
    def earlier(self) -> list[Statement]:
        return earlier_cells.statements_of(self.trace.earlier)

    def library_objects_at(self, device: str) -> tuple[Any, ...]:
        """The libraries' settings at the critical instant. A failure outside the model has no frames of the model."""
        call = self.call_at(device)
        failed = self.trace.scene.libraries if self.ran_out(device) else LibraryState()
        is_same_work = call and (not failed.stage or failed.stage == call.stage)
        kinds = set(map(type, failed.library_objects))
        if call and is_same_work:
            return (
                *failed.library_objects,
                *(library for library in call.library_objects if type(library) not in kinds),
            )
        return failed.library_objects

    @cached_property
    def library_objects(self) -> list[Any]:
        """One for each object and stage: that of a critical instant, or else the latest."""
        critical = (
            library
            for name in sorted(self.trace.devices, key=lambda name: (self.is_short(name), name != HOST))
            for library in self.library_objects_at(name)
        )
        seen = [
            *(library for call in self.activity.calls for library in call.library_objects),
            *self.trace.libraries.library_objects,
            *critical,
        ]
        return list(
            {(type(library), library.name, getattr(library, "stage", None)): library for library in seen}.values()
        )

    def holding_at(self, path: str) -> Holding | None:
        return next((holding for holding in self.census.holdings if holding.path == path), None)

    def largest_graph_holder(self, device: str) -> str | None:
        """Of all that were seen while the cell ran, and at its end."""
        readings = [reading.held or {} for loop in self.trace.rounds for reading in loop.readings]
        held = [pair for look in (*readings, held_by_path(self.census)) for pair in look.items()]
        named = ((seen.graph_bytes, path) for (path, where), seen in held if where == device and path[0] != "(")
        count, path = max(named, default=(0, ""))
        return path if count else None

    @cached_property
    def unused_calls(self) -> dict[tuple[int, tuple[Line, ...], bool], list[Call]]:
        """By module, place and mode: the calls that made graphs, where no backward pass used any of them."""
        activity, groups = self.activity, defaultdict[tuple[int, tuple[Line, ...], bool], list[Call]](list)
        for call in activity.calls:
            if call.with_grad and call.nodes and call.weight:
                groups[call.module, call.stack, call.training].append(call)
        return {key: calls for key, calls in groups.items() if not any(call.start in activity.used for call in calls)}

    def was_interrupted(self, call: Call, time: int) -> bool:
        """Whether the failure came during the call, and before `time`."""
        return self.shortage is not None and call.start <= self.shortage.time <= min(call.end, time)

    def was_seen_freed(self, block: Block) -> bool:
        """By the program itself, and not while the window was closed or an error unwound."""
        is_after_failure = self.shortage is not None and block.freed >= self.shortage.time
        return block.freed != NEVER and not is_after_failure and not span_at(self.activity.pauses, block.freed)

    def call_at(self, device: str) -> Call | None:
        """The heaviest model's largest call in the step of the critical instant, and of equal ones the latest."""
        instant, activity = self.critical(device), self.activity
        time = self.shortage.time if self.shortage and instant and self.ran_out(device) else instant and instant.time
        calls = [call for call in activity.calls if time and call.weight and call.start <= time]
        if calls and time and time <= calls[-1].end:
            return calls[-1]
        since = max((end for end in activity.optimizer_steps if time and end < time), default=0)
        in_the_step = (call for call in calls[::-1] if call.start > since)
        return max(in_the_step, key=lambda call: (call.weight, sum(form.bytes for form in call.inputs)), default=None)

    @cached_property
    def short_device(self) -> str | None:
        """The device that ran out of memory, or in a simulation without a limit, that would have."""
        if self.shortage:
            return self.shortage.device
        over = {
            name: (figures.peak or 0) - self.trace.goal.get(name, NEVER) for name, figures in self.trace.devices.items()
        }
        worst = max(over, key=over.__getitem__, default=None)
        return worst if worst and over[worst] > 0 else None

    def is_short(self, device: str) -> bool:
        return device == self.short_device

    def ran_out(self, device: str) -> bool:
        return self.shortage is not None and self.shortage.device == device

    def severity(self, device: str, count: int) -> Severity:
        """For memory that may well be wanted: a problem only when it crowds the device."""
        figures = self.trace.devices.get(device)
        if figures and self.is_short(device) and count >= thresholds.CULPRIT_SHARE * self.demand:
            return "problem"
        is_crowding = figures and figures.capacity and count >= thresholds.CROWDING_SHARE * figures.capacity
        return "problem" if is_crowding else "note"

    def severity_on_the_host(self, count: int) -> Severity:
        """For memory outside tensors, which the tensors' own demand says nothing about."""
        limit = self.trace.devices[HOST].capacity if HOST in self.trace.devices else None
        share = thresholds.CULPRIT_SHARE if self.ran_out(HOST) else thresholds.CROWDING_SHARE
        return "problem" if limit and count >= share * limit else "note"

    @cached_property
    def refused(self) -> Instant | None:
        """The device when the allocation failed, if that was during the window."""
        shortage = self.shortage
        if shortage is None or shortage.device not in self.histories:
            return None
        if shortage.time > self.histories[shortage.device].end:
            return None
        return self.histories[shortage.device].when_refused(shortage.time, shortage.site)

    @cached_property
    def in_use(self) -> int:
        """The bytes allocated on the device that ran out, at that instant."""
        if self.shortage is None:
            return self.trace.devices[self.short_device].peak or 0 if self.short_device else 0
        if self.shortage.allocated is not None:
            return self.shortage.allocated
        return self.refused.bytes if self.refused else self.census.total(self.shortage.device)

    @property
    def demand(self) -> int:
        return self.in_use + ((self.shortage and self.shortage.requested) or 0)

    @property
    def shortfall(self) -> int:
        """The least that must be freed for the failed allocation to succeed."""
        if self.shortage is None:
            return self.in_use - self.trace.goal[self.short_device] if self.short_device else 0
        return max(0, (self.shortage.requested or 0) - (self.shortage.free or 0))

    @property
    def failed_step(self) -> int | None:
        if self.shortage is None:
            return None
        if self.steps.kind == "optimizer":
            return self.shortage.after_steps + 1
        is_seen = self.trace.detail_ended is None or self.shortage.time <= self.activity.end
        return self.steps.at(min(self.shortage.time, self.activity.end)) if is_seen else None

    def critical(self, device: str) -> Instant | None:
        """The instant that matters: the failure, or else the fullest seen."""
        if self.ran_out(device):
            return self.refused
        return self.histories[device].fullest if device in self.histories else None

    def finding(
        self,
        code: str,
        severity: Severity,
        message: str,
        *,
        device: str | None = None,
        site: Site | None = None,
        step: int | None = None,
        holder: str | None = None,
        count: int | None = None,
        growth: Growth | None = None,
    ) -> Finding:
        line, (per_step, full_at, sentence) = site.line if site else None, growth or Growth(None, None, "")
        finding = Finding(code, severity, device, line, self.source(site), step, holder, count, message + sentence, "")
        return replace(finding, growth_per_step=per_step, full_at_step=full_at)


def busiest_site(blocks: Iterable[Block]) -> Site | None:
    """The line that made most of these bytes."""
    made: Counter[Site] = Counter()
    for block in blocks:
        if block.site and block.site.file:
            made[block.site.lines_only] += block.size
    return made.most_common(1)[0][0] if made else None
