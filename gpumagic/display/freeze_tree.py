"""A model's tree as far as it is opened: what the freeze panel shows, as text and static HTML."""

from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple, Protocol

from torch import nn

from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze import panel_actions, schedules
from gpumagic.control.freeze.model_state import ModelState
from gpumagic.control.freeze.panel_rows import Row, row_of
from gpumagic.control.freeze.reproduce import recipe
from gpumagic.control.module_tree import descendants
from gpumagic.control.paths import model_at
from gpumagic.display import html, text
from gpumagic.display.message import Message
from gpumagic.display.shown import Shown
from gpumagic.record.units import amount, percent, size

STATE_LABELS = {"trainable": "● trainable", "frozen": "❄ frozen", "mixed": "◐ mixed", "empty": "–"}  # noqa: RUF001
_PAGE, _NEAR_THE_TOP = 24, 12
_MATCHES = -1
"""The parent under which the filter's matches are paged."""


class Run(Protocol):
    """The last measured cell that ran a model."""

    name: str
    can_simulate: bool

    def activations(self) -> dict[int, int]: ...
    def outcome(self, part: object) -> str: ...
    def simulate(self) -> Message: ...


class More(NamedTuple):
    """Stands for siblings that are not shown, from this position on."""

    parent: int
    position: int
    hidden: int


class FreezeTree(Shown):
    """It shows whatever model `path` names. `reveal` has the ids of the modules and parameters to bring into view."""

    def __init__(
        self,
        model: nn.Module,
        path: str,
        surroundings: Callable[[], Surroundings],
        last_run: Callable[[nn.Module], Run | None],
        reveal: set[int],
    ) -> None:
        self.surroundings, self._last_run = surroundings, last_run
        self.model = ModelState(model, path)
        self.wanted = self.absence = self._common = ""
        self._matches: list[int] = []
        self._state: object = None
        self.run: Run | None = None
        self._is_named = model_at(path, surroundings().namespace) is model
        self._catch_up(model, None)
        self._start_over(reveal)

    def _named(self) -> nn.Module | None:
        return model_at(self.model.path, self.surroundings().namespace) if self._is_named else self.model.model

    def is_out_of_date(self) -> bool:
        return (model := self._named()) is None or model is not self.model.model

    def follow(self) -> bool:
        """Look at the name and the whole model again. True if the rows have new numbers."""
        path, parts = self.model.path, self.model.parts
        model = self._named()
        self.absence = (
            "" if model is not None else f"The model `{path}` is gone. This panel shows the next one of that name."
        )
        if model is None:
            self.run = None
            return False
        if model is not self.model.model:
            self.model, self._state = ModelState(model, path), None
        self._catch_up(model, descendants([model]))
        if self.model.parts is not parts:
            self._start_over(set())
            self.filter(self.wanted)
        return self.model.parts is not parts

    def _catch_up(self, model: nn.Module, members: list[nn.Module] | None) -> None:
        self.run = self._last_run(model)
        self._activations = self.run.activations() if self.run else None
        self.model.read(self.surroundings().optimizers.values(), members)
        self.read()

    def read(self) -> None:
        """After a change of flags."""
        model = self.model
        model.read()
        if self._state != (state := (model.parts, model.flags, model.held)):
            self._state, self.recipe = state, recipe(model)
        self.root = row_of(model, 0, self._activations)
        self.warnings = list(panel_actions.standing_warnings(model, self.surroundings()))

    @property
    def state(self) -> object:
        """It is equal for as long as the flags and the holds are."""
        return self._state

    @property
    def totals(self) -> str:
        root = self.root
        share = f" ({percent(root.trainable, root.parameters)})" if root.parameters else ""
        return f"{root.path}: {root.trainable:,} of {root.parameters:,} parameters train{share}"

    @property
    def remarks(self) -> list[str]:
        found = []
        if held := self.root.held_bytes:
            found.append(f"Frozen parameters still hold {size(held)} of gradients and optimizer state.")
        if self.run:
            if self.run.can_simulate:
                again = ""
            else:
                again = " It used no GPU, so it cannot be simulated. Run it with `%%gpumem --vs` instead."
            found.append(
                f"The activations, and what trained, are those of {self.run.name}, in the state that it ran in.{again}"
            )
        parts = self.model.parts
        if any(id(part.reference()) in schedule.ids for schedule in schedules.running for part in parts):
            found.append("A schedule is running. The lines below give the present state, without the schedule.")
        return found

    @property
    def no_match(self) -> str:
        return f"No name or class contains “{self.wanted}”." if self.wanted and not self._matches else ""

    def filter(self, wanted: str) -> None:
        self.wanted = wanted.strip().lower()
        self._shown.pop(_MATCHES, None)
        self._matches = self.model.matching(self.wanted) if self.wanted else []
        ends = [self.model.path_of(match).split(".")[:-1] for match in (*self._matches[:1], *self._matches[-1:])]
        self._common = ".".join(
            step for step, *_ in takewhile(lambda pair: len(set(pair)) == 1, zip(*ends, strict=False))
        )

    def show_more(self, more: More) -> None:
        self._shown[more.parent].update(range(more.position, more.position + 2 * _PAGE))

    def visible(self) -> Iterator[Row | More]:
        pending: list[int | More] = self._page(_MATCHES, self._matches) if self.wanted else [0]
        listed = set()
        while pending:
            entry = pending.pop()
            if isinstance(entry, More):
                yield entry
            elif entry not in listed:
                listed.add(entry)
                yield row_of(self.model, entry, self._activations) if entry else self.root
                if entry in self.opened:
                    pending += self._page(entry, self.model.children(entry))

    def name(self, row: Row) -> str:
        """Filtered rows leave out the start that they all share, if that is long."""
        if not self.wanted:
            return row.name
        is_long = len(self._common) > len(self.model.path) and row.path.startswith(self._common)
        return f"…{row.path[len(self._common) + 1 :]}" if is_long else row.path

    def indent(self, row: Row) -> int:
        return 0 if self.wanted else min(row.depth, 9)

    def cost(self, row: Row) -> str:
        if row.state == "frozen":
            return f"{size(row.saved_bytes)} saved" + (f", {size(row.held_bytes)} held" if row.held_bytes else "")
        if not row.parameters:
            return ""
        return size(row.gradient_bytes) + (f" + {size(row.optimizer_bytes)}" if row.optimizer_bytes else "")

    def outcome(self, row: Row) -> str:
        """What the last measured cell did to its weights."""
        return self.run.outcome(self.model.member(row.index)[1]) if self.run else ""

    def activations(self, row: Row) -> str | None:
        if self.run is None:
            return None
        return "" if row.activation_bytes is None else size(row.activation_bytes)

    def _start_over(self, reveal: set[int]) -> None:
        model, index = self.model, 0
        self.opened, self._shown = {0}, dict[int, set[int]]()
        while len(model.children(index)) == 1 and model.parts[index].children:  # Wrappers.
            index = model.parts[index].children[0]
            self.opened |= {index} if model.parts[index].children else set()
        values = [*(part.reference() for part in model.parts), *model.weights()] if reveal else []
        rows = [row for row, value in enumerate(values) if id(value) in reveal]
        for row in rows[:2]:
            self.opened.update(list(model.lineage(row))[1:])
        for row in dict.fromkeys(above for one in rows[:_PAGE] for above in model.lineage(one)):
            if (above := model.parent(row)) is not None:
                position = model.children(above).index(row)
                first = set(range(_PAGE if position < _NEAR_THE_TOP else 2))
                self._shown.setdefault(above, first).update(range(position - 1, position + 2))

    def _page(self, parent: int, members: list[int]) -> list[int | More]:
        """In reverse, for a stack."""
        shown, entries = self._shown.setdefault(parent, set(range(_PAGE))), list[int | More]()
        for is_shown, run in groupby(range(len(members)), shown.__contains__):
            positions = list(run)
            is_worth_hiding = not is_shown and len(positions) > 1
            entries += (
                [More(parent, positions[0], len(positions))]
                if is_worth_hiding
                else [members[position] for position in positions]
            )
        return entries[::-1]

    def _text(self) -> str:
        if self.absence:
            return self.absence
        headings = ("", "", "", "parameters", "device", "gradients + optimizer", "activations" if self.run else "", "")
        table = text.table([headings, *map(self._cells, self.visible())], right=[3, 5, 6])
        notes = [*(f"Warning: {warning}" for warning in self.warnings), *self.remarks]
        return text.joined(
            [[self.totals], table, [line for note in notes for line in text.paragraph(note)], [self.recipe]]
        )

    def _cells(self, row: Row | More) -> tuple[str, ...]:
        if isinstance(row, More):
            return "", f"{row.hidden:,} more…", *[""] * 6
        state = row.state if row.parameters else ""
        name = "  " * self.indent(row) + self.name(row)
        figures = (amount(row.parameters), row.devices, self.cost(row), self.activations(row) or "")
        return state, name, row.kind, *figures, ", ".join(filter(None, (*row.alerts, *row.marks, self.outcome(row))))

    def _repr_html_(self) -> str:
        return html.render("freeze_static.html", view=self, labels=STATE_LABELS)
