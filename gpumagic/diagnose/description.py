"""What the large tensors of an instant are: their shapes, what made them, what holds them, and when they are read.

All of it was seen, so it is true whether or not any finder knows the cause.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gpumagic.diagnose.categories import span_at
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import calls_in
from gpumagic.diagnose.shares import lineage
from gpumagic.diagnose.timeline import Instant
from gpumagic.record.census import Holding
from gpumagic.record.report import WEIGHTS, Category, Group, NextRead, Shaped
from gpumagic.record.trace import BEFORE, NEVER, NO_MODULE, Block, Site

_MOST_GROUPS, _MOST_SHAPES, _MOST_BLOCKS = 8, 5, 5000
_READS: dict[NextRead | None, str] = {
    "now": "in use by the running operator",
    "backward": "saved for backward",
    "never": "never read again in this cell",
}


class _Survivor(NamedTuple):
    """What the census at the end of the cell says of a block."""

    form: Shaped | None
    holding: Holding
    is_saved: bool


class Description:
    def __init__(self, evidence: Evidence, device: str, instant: Instant | None) -> None:
        self._evidence, self._device, self._instant = evidence, device, instant
        self._names = evidence.modules
        self._blocks = sorted(instant.blocks if instant else [], key=lambda pair: -pair[0].size)[:_MOST_BLOCKS]

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """Without the weights, their gradients and the optimizer's state, unless they are copies."""
        alike: defaultdict[object, list[tuple[Block, Category]]] = defaultdict(list)
        for block, category in self._blocks:
            form, place, holding = self.form_of(block), block.site and block.site.lines_only, self._holding_of(block)
            if self._is_copy(block):
                alike[place].append((block, category))
            elif category not in WEIGHTS and not block.label:
                operator = block.origin and block.origin.operator
                maker = place or (holding and holding.path)
                alike[maker, operator, form and form.shape, category].append((block, category))
        largest = sorted(alike.values(), key=lambda pairs: -sum(block.size for block, _ in pairs))[:_MOST_GROUPS]
        groups = map(self._group, largest)
        return tuple(group for group in groups if self._instant and 50 * group.bytes >= self._instant.bytes)

    @cached_property
    def shapes(self) -> tuple[Shaped, ...]:
        """By shape and dtype alone. After a failure outside the window, the failed frames still have the tensors."""
        found = [(self.form_of(block), self._name_of(block, category)) for block, category in self._blocks]
        if self._instant is None and self._evidence.ran_out(self._device):
            found = [(form, self._in_words(*owner)) for form, *owner in self._alive_at_the_end.values()]  # type: ignore[arg-type]
        alike: defaultdict[Shaped, Counter[str]] = defaultdict(Counter)
        for form, name in found:
            if form:
                alike[replace(form, name="")][name] += 1
        merged = (replace(form, count=names.total(), name=names.most_common(1)[0][0]) for form, names in alike.items())
        return tuple(sorted(merged, key=lambda form: -form.bytes * form.count)[:_MOST_SHAPES])

    def form_of(self, block: Block) -> Shaped | None:
        if block.origin and block.origin.form.bytes * 2 > block.size:
            return block.origin.form
        at_the_end = self._at_the_end(block)
        return (at_the_end and at_the_end[0]) or self._sighted.get((block.site or block.address, block.size))

    def maker_of(self, form: Shaped) -> Site | None:
        """Where the latest tensor of this shape was made."""
        made = (block for block, _ in self._blocks if (own := self.form_of(block)) and own.shape == form.shape)
        latest = max(made, key=lambda block: block.born, default=None)
        return latest.site if latest else None

    @cached_property
    def _sighted(self) -> dict[tuple[object, int], Shaped]:
        """A graph is read in the first step only. A later block from the same place and of that size is its like."""
        history, at_address = self._evidence.histories.get(self._device), defaultdict[int | None, list[Block]](list)
        if history:
            for block in history.blocks:
                at_address[block.address].append(block)
        found: dict[tuple[object, int], set[Shaped]] = defaultdict(set)
        for seen in self._evidence.activity.sightings:
            if seen.device != self._device:
                continue
            blocks = at_address[seen.address]
            position = bisect_right(blocks, seen.time, key=lambda block: block.born)
            if position and (block := blocks[position - 1]).freed >= seen.time and block.size >= seen.form.bytes:
                found[block.site or block.address, block.size].add(seen.form)
        return {key: max(forms, key=lambda form: (len(form.shape), form.shape)) for key, forms in found.items()}

    @cached_property
    def _alive_at_the_end(self) -> dict[int, _Survivor]:
        storages = self._evidence.census.storages
        return {
            storages[number].address: _Survivor(
                storages[number].form, holding, through_graph and not storages[number].role
            )
            for number, (holding, through_graph) in self._evidence.owners.items()
            if storages[number].device == self._device
        }

    def _at_the_end(self, block: Block) -> _Survivor | None:
        is_same_block = block.freed == NEVER and (self._evidence.ran_out(self._device) or self._is_all_seen)
        found = self._alive_at_the_end.get(block.address or 0) if is_same_block or block.born == BEFORE else None
        return found if found and (found.form is None or found.form.bytes <= block.size) else None

    @property
    def _is_all_seen(self) -> bool:
        return self._evidence.trace.detail_ended is None

    def _holding_of(self, block: Block) -> Holding | None:
        found = self._at_the_end(block)
        return found.holding if found and not found.is_saved and not found.holding.path.startswith("(") else None

    def _is_copy(self, block: Block) -> bool:
        site, activity = block.site, self._evidence.activity
        if site is None or site.phase is not None:
            return False
        if site.source_line in self._deep_copies:
            return True
        if block.origin:
            return block.origin.operator == "clone" and site.module == NO_MODULE
        statement = self._evidence.program.at_site(site) if activity.traced else None
        value = getattr(statement.node, "value", None) if statement else None
        return value is not None and value in calls_in(value, "clone")

    @cached_property
    def _deep_copies(self) -> set[tuple[object, ...]]:
        return {site.source_line for site in self._evidence.activity.sites_where("copies")}

    def _next_read(self, block: Block, category: Category) -> NextRead | None:
        evidence, instant = self._evidence, self._instant
        if block.reads is None or instant is None or evidence.shortage:
            at_the_end = self._at_the_end(block)
            is_saved = at_the_end.is_saved if at_the_end and evidence.shortage else category == "activations"
            return "backward" if is_saved else None
        position = bisect_right(block.reads, instant.time)
        if position == len(block.reads):
            was_followed = block.freed != NEVER or self._is_all_seen
            if block.born == instant.time:
                return "now"
            return "never" if was_followed else None
        times = evidence.histories[self._device].times
        is_before_next_event = bisect_right(times, block.reads[position]) <= bisect_right(times, instant.time)
        if block.born == instant.time or is_before_next_event:
            return "now"
        if category == "activations" and span_at(evidence.activity.backwards, block.reads[-1]):
            return "backward"
        return "later"

    def _group(self, pairs: list[tuple[Block, Category]]) -> Group:
        blocks, (first, category) = [block for block, _ in pairs], pairs[0]
        forms = set(map(self.form_of, blocks))
        form = forms.pop() if len(forms) == 1 else None
        holders = Counter(holding.path if holding else None for holding in map(self._holding_of, blocks))
        reads = Counter(self._next_read(*pair) for pair in pairs)
        is_deep_copy = first.site is not None and first.site.source_line in self._deep_copies
        group = Group(
            bytes=sum(block.size for block in blocks),
            count=len(blocks),
            shape=form.shape if form else None,
            dtype=form.dtype if form else None,
            category=category,
            line=first.site.line if first.site else None,
            source=self._evidence.source(first.site),
            operator="deepcopy" if is_deep_copy else (first.origin and first.origin.operator) or None,
            module=self._module_of(blocks),
            holder=holders.most_common(1)[0][0],
            next_read=reads.most_common(1)[0][0],
            is_copy=self._is_copy(first),
        )
        return replace(group, words=self._phrase(group, first.site))

    def _module_of(self, blocks: list[Block]) -> str | None:
        modules = {block.site.module if block.site else NO_MODULE for block in blocks}
        if NO_MODULE in modules:
            return None
        kinds = {self._names[part].kind for part in modules}
        if len(modules) > 1 and len(kinds) == 1:
            return kinds.pop()
        lines = [list(lineage(self._names, part)) for part in modules]
        return next((self._names[above].path for above in lines[0] if all(above in line for line in lines)), None)

    def _phrase(self, group: Group, site: Site | None) -> str:
        statement = self._evidence.program.at_site(site)
        function = statement.function.name if statement and statement.function and not group.module else None
        makers = [f"`{maker}`" for maker in (group.operator, group.module or function) if maker]
        place = self._evidence.place(site)
        origin = " on ".join(filter(None, [" in ".join(makers), place]))
        if not origin and site is None:
            origin = "before the cell"
        parts = [
            f"from {origin}" if origin else "",
            f"held by `{group.holder}`" if group.holder else "",
            _READS.get(group.next_read, ""),
        ]
        return ", ".join(filter(None, parts))

    def _name_of(self, block: Block, category: Category) -> str:
        if at_the_end := self._at_the_end(block):
            return self._in_words(*at_the_end[1:])
        has_module = block.site is not None and block.site.module != NO_MODULE
        return f"from {self._names[block.site.module].path}" if block.site and has_module else category

    @staticmethod
    def _in_words(holding: Holding, is_saved: bool) -> str:
        return "saved for backward" if is_saved else holding.path


def describe(evidence: Evidence, device: str) -> Description:
    """Of the instant that matters."""
    if device not in evidence.descriptions:
        evidence.descriptions[device] = Description(evidence, device, evidence.critical(device))
    found: Description = evidence.descriptions[device]
    return found
