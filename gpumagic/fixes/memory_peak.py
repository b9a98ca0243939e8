"""The state of a device that is too small, as the remedies' preconditions need it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpumagic.diagnose import devices, shapes
from gpumagic.diagnose.description import describe
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.module_loads import blocks_wanted
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.diagnose.sizes import Sizes, sizes_at
from gpumagic.diagnose.timeline import Instant, parts_of
from gpumagic.fixes.edits import Editor
from gpumagic.record.report import HOST, Category, Group, Parts, Shaped
from gpumagic.record.trace import Block, Call, ModuleName, Site

_TRAINING_CALLS = ("backward", "grad", "step", "fit", "train")


@dataclass(frozen=True)
class MemoryPeak:
    evidence: Evidence
    device: str
    site: Site
    instant: Instant | None
    parts: Parts
    requested: int
    call: Call | None

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.evidence)

    @cached_property
    def statement(self) -> Statement | None:
        return self.evidence.program.at_site(self.site)

    @property
    def modules(self) -> Sequence[ModuleName]:
        return self.evidence.modules

    @property
    def blocks(self) -> list[tuple[Block, Category]]:
        return self.instant.blocks if self.instant else []

    @property
    def wanted_blocks(self) -> list[tuple[Block, Category]]:
        """With the one that was refused."""
        return blocks_wanted(self.evidence, self.device, self.instant) if self.instant else []

    @property
    def on_gpu(self) -> bool:
        return self.device != HOST

    @property
    def host_room(self) -> float:
        host = self.evidence.trace.devices.get(HOST)
        return host.rss.available if host and host.rss else math.inf

    @property
    def demand(self) -> int:
        return self.parts.total + self.requested

    @property
    def weights(self) -> int:
        """With their gradients and optimizer state."""
        held = self.parts.parameters + self.parts.gradients + self.parts.optimizer
        return held + self.requested if self.site.phase == "optimizer" or self.is_building else held

    @property
    def is_building(self) -> bool:
        """A trainer's one line moves the model too, before it runs it."""
        here = self.site.source_line
        has_run = self.site.phase is not None or (self.call is not None and self.call.site.source_line == here)
        building = self.evidence.activity.sites_where("builds", "moves")
        return not has_run and any(site.source_line == here for site in building)

    @property
    def is_hopeless(self) -> bool:
        figures = self.evidence.trace.devices.get(self.device)
        return bool(figures and figures.capacity and self.requested > figures.capacity)

    @cached_property
    def tensors(self) -> tuple[Shaped, ...]:
        return describe(self.evidence, self.device).shapes

    @cached_property
    def request(self) -> Shaped | None:
        return shapes.request(self.evidence)

    @cached_property
    def inputs(self) -> tuple[Shaped, ...]:
        return shapes.inputs_at(self.evidence, self.device)[0]

    @property
    def groups(self) -> tuple[Group, ...]:
        return describe(self.evidence, self.device).groups

    @cached_property
    def sizes(self) -> Sizes:
        return sizes_at(self.evidence, self.device)

    @property
    def batch(self) -> int | None:
        return self.sizes.batch

    @property
    def per_batch(self) -> int:
        """The bytes that a smaller batch would shrink."""
        if self.site.phase == "optimizer" or self.is_building or not self.inputs:
            return 0
        if self.instant is None:
            return self.parts.activations + self.parts.temporaries + self.requested
        blocks = self.wanted_blocks
        # Without a graph, what one layer hands to the next is neither saved nor brief.
        since = self.call.start if self.call else math.inf
        passing = (block for block, kind in blocks if kind == "other" and block.born >= since)
        in_the_model = sum(block.size for block in passing if block.site and block.site.phase == "forward")
        return in_the_model + sum(block.size for block, kind in blocks if kind in ("activations", "temporaries"))

    @cached_property
    def is_training(self) -> bool | None:
        """Whether the model's graph is, or will be, used by backward. None where that cannot be told yet."""
        evidence, call = self.evidence, self.call
        activity = evidence.activity
        if call and not (call.with_grad and call.nodes):
            return False
        was_used = call and any(other.start in activity.used for other in activity.calls if other.stack == call.stack)
        if was_used or (call and call.stage == "training") or self.site.phase in ("backward", "optimizer"):
            return True
        if call is None:
            return True if evidence.trace.optimizer_steps or activity.backwards else None
        if evidence.shortage is None:
            return False
        # The first forward pass failed. Only the code that was still to run can tell.
        return any(calls_in(statement.node, *_TRAINING_CALLS) for statement in evidence.program.statements) or None

    @cached_property
    def weight_shapes(self) -> set[tuple[int, ...]]:
        return {
            storage.form.shape
            for storage in self.evidence.census.storages
            if storage.role == "parameters" and storage.form
        }

    @cached_property
    def weight_dtypes(self) -> Counter[str]:
        """The bytes of the large weights, wherever they are."""
        found: Counter[str] = Counter()
        for storage in self.evidence.census.storages:
            if storage.role == "parameters" and storage.form:
                found[storage.form.dtype] += storage.form.bytes
        return found or Counter({self.evidence.trace.scene.dtype: self.weights} if self.is_building else {})


def peak_of(evidence: Evidence, device: str | None = None) -> MemoryPeak | None:
    """By default, of the device that is short of memory."""
    device = device or evidence.short_device
    if device is None:
        return None
    instant, call, shortage = evidence.critical(device), evidence.call_at(device), evidence.shortage
    if shortage and shortage.device == device:
        parts = devices.parts_at_failure(evidence, shortage)
        return MemoryPeak(evidence, device, shortage.site, instant, parts, shortage.requested or 0, call)
    if instant is None:
        return None
    parts = parts_of((block.size, category) for block, category in instant.blocks)
    return MemoryPeak(evidence, device, instant.site or Site(), instant, parts, 0, call)
