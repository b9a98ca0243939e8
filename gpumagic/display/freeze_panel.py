"""The panel that toggles submodules."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ipywidgets
from torch import nn

from gpumagic.control import flags, freezing, schedules
from gpumagic.control.layout import Layout, Row
from gpumagic.control.recipe import recipe
from gpumagic.control.selection import Selection
from gpumagic.control.surroundings import Surroundings
from gpumagic.control.tree import ControlError, descendants
from gpumagic.display import html, text
from gpumagic.display.widgets import Panel, button
from gpumagic.record.units import amount, size

_PAGE = 24
_MOST_UNDOS = 50
_SECONDS_BETWEEN_UPDATES = 0.2
_LOOKS = {"trainable": "● trainable", "frozen": "❄ frozen", "mixed": "◐ mixed", "empty": "–"}  # noqa: RUF001
_TIPS = {
    "trainable": "Click to freeze",
    "frozen": "Click to unfreeze",
    "mixed": "Click to freeze the rest",
    "empty": "No parameters",
}


@dataclass
class _Line:
    """One row's widgets, made when it is first seen."""

    box: Any
    opener: Any
    toggle: Any
    label: Any
    shown: tuple[Row, bool, bool] | None = None


@dataclass
class _View:
    opened: set[int] = field(default_factory=set)
    pages: dict[int, int] = field(default_factory=dict)
    """How many children are listed, by parent. The filter's matches are under -1."""


class FreezePanel(Panel):
    """`surroundings` gives the notebook's optimizers. `reveal` has modules whose rows should be in view."""

    def __init__(self, model: nn.Module, path: str, surroundings: Callable[[], Surroundings], reveal: set[int]) -> None:
        super().__init__()
        self._tree, self._surroundings = Layout(model, path), surroundings
        self._tree.read(surroundings().optimizers.values())
        self._view, self._lines = _View(), dict[int, _Line]()
        self._undos: list[flags.Snapshot] = []
        self._updated_at, self._is_clicking = 0.0, False
        self._recipe_for: tuple[object, str] = (None, "")
        self._open_towards(reveal)
        self._layouts = {name: ipywidgets.Layout() for name in ("line", "opener", "toggle", "label")}
        self._header, self._footer = ipywidgets.HTML(), ipywidgets.HTML()
        self._filter = ipywidgets.Text(placeholder="Filter by name or class")
        self._filter.observe(lambda _: self._on_filter(), "value")
        self._undo = button("Undo", self._on_undo, "gm-undo", disabled=True, tooltip="Take back the last click")
        self._rows = ipywidgets.VBox()
        self._rows.add_class("gm-tree")
        self._more: dict[int, Any] = {}
        tools = ipywidgets.HBox([self._filter, self._undo])
        self.children = [
            ipywidgets.HTML(html.render("panel_style.html")),
            self._header,
            tools,
            self._footer,
            self._rows,
        ]
        self._listener = self._on_change
        flags.listeners.add(self._listener)
        self._draw()

    def after_cell(self) -> None:
        model = self._tree.parts[0].reference()
        if model is not None:
            parts = self._tree.parts
            self._tree.read(self._surroundings().optimizers.values(), descendants([model]))
            if self._tree.parts is not parts:  # The model has a new shape, so the rows have new numbers.
                self._view, self._lines = _View(), {}
                self._open_towards(set())
        self._draw()

    def close(self) -> None:
        flags.listeners.discard(self._listener)
        super().close()

    def as_text(self) -> str:
        rows = [row for row in self._visible() if isinstance(row, Row)]
        cells = [
            (
                row.state if row.parameters else "",
                "  " * row.depth + row.name,
                row.kind,
                amount(row.parameters),
                row.devices,
                saving(row),
                ", ".join(row.marks),
            )
            for row in rows
        ]
        table = text.table([("", "", "", "parameters", "device", "gradients + optimizer", ""), *cells], right=[3, 5])
        return text.joined([[totals(self._tree.row(0))], table, [self._recipe()]])

    def as_html(self) -> str:
        rows = [row for row in self._visible() if isinstance(row, Row)]
        return html.render("freeze_static.html", rows=rows, looks=_LOOKS, **self._header_values())

    def _header_values(self) -> dict[str, Any]:
        root = self._tree.row(0)
        return {"root": root, "totals": totals(root), "recipe": self._recipe(), "saving": saving}

    def _recipe(self) -> str:
        if self._recipe_for[0] != self._tree.flags:
            self._recipe_for = (self._tree.flags, recipe(self._tree))
        return self._recipe_for[1]

    def _open_towards(self, reveal: set[int]) -> None:
        parts, index = self._tree.parts, 0
        self._view.opened.add(0)
        while len(parts[index].children) == 1:  # Wrappers.
            self._view.opened.add(index := parts[index].children[0])
        for index in [index for index, part in enumerate(parts) if id(part.reference()) in reveal][:2]:
            while (above := parts[index].parent) is not None:
                self._view.opened.add(index := above)

    def _visible(self) -> Iterator[Row | tuple[int, int]]:
        """Rows, and after a page of siblings, their parent and how many more there are."""
        wanted = self._filter.value.strip().lower()
        pending: list[int | tuple[int, int]] = self._page(-1, self._tree.matching(wanted)) if wanted else [0]
        listed = set()
        while pending:
            entry = pending.pop()
            if isinstance(entry, tuple):
                yield entry
            elif entry not in listed:
                listed.add(entry)
                yield self._tree.row(entry)
                pending += self._page(entry, self._tree.parts[entry].children) if entry in self._view.opened else []

    def _page(self, parent: int, members: list[int]) -> list[int | tuple[int, int]]:
        most = self._view.pages.get(parent, _PAGE)
        return [*([(parent, len(members) - most)] if len(members) > most else []), *members[:most][::-1]]

    def _draw(self, warnings: tuple[str, ...] | None = None) -> None:
        if not self._tree.is_alive:
            self._header.value = html.render("freeze_header.html", gone=self._tree.path)
            self.children = self.children[:2]
            self._undos.clear()
            self.open_panels.discard(self)
            flags.listeners.discard(self._listener)
            return
        self._header.value = html.render("freeze_header.html", gone=None, **self._header_values())
        if warnings is not None or not self._footer.value:
            self._footer.value = html.render("freeze_notes.html", warnings=warnings or ())
        self._undo.disabled = not self._undos
        self._rows.children = [
            self._line(each) if isinstance(each, Row) else self._more_button(*each) for each in self._visible()
        ]
        self._updated_at = time.monotonic()

    def show_warnings(self, warnings: tuple[str, ...]) -> None:
        self._draw(warnings)

    def _line(self, row: Row) -> Any:
        if (line := self._lines.get(row.index)) is None:
            layouts = self._layouts
            opener = button("", lambda: self._on_open(row.index), "gm-opener", layout=layouts["opener"])
            toggle = button("", lambda: self._on_toggle(row.index), layout=layouts["toggle"])
            label = ipywidgets.HTML(layout=layouts["label"])
            line = self._lines[row.index] = _Line(
                ipywidgets.HBox([toggle, opener, label], layout=layouts["line"]), opener, toggle, label
            )
        is_open, is_flat = row.index in self._view.opened, bool(self._filter.value.strip())
        if line.shown != (row, is_open, is_flat):
            line.shown = (row, is_open, is_flat)
            with line.toggle.hold_sync(), line.opener.hold_sync():
                line.toggle.description, line.toggle.disabled = _LOOKS[row.state], row.state == "empty"
                line.toggle.tooltip = f"{_TIPS[row.state]}: {row.path}"
                line.toggle._dom_classes = ("gm-toggle", f"gm-{row.state}")
                line.opener.description = ("▾" if is_open else "▸") if row.has_children else ""
                line.opener.disabled = not row.has_children
                line.opener._dom_classes = ("gm-opener", f"gm-depth-{0 if is_flat else min(row.depth, 9)}")
            line.label.value = html.render(
                "freeze_row.html", row=row, name=row.path if is_flat else row.name, saving=saving
            )
        return line.box

    def _more_button(self, parent: int, hidden: int) -> Any:
        if parent not in self._more:
            self._more[parent] = button("", lambda: self._on_more(parent), "gm-more")
        self._more[parent].description = f"{hidden:,} more…"
        return self._more[parent]

    def _on_open(self, index: int) -> None:
        self._view.opened ^= {index}
        self._draw()

    def _on_more(self, parent: int) -> None:
        self._view.pages[parent] = self._view.pages.get(parent, _PAGE) + 2 * _PAGE
        self._draw()

    def _on_filter(self) -> None:
        self._view.pages.pop(-1, None)
        self._draw()

    def _on_change(self) -> None:
        """A schedule may switch at every step. The end of the cell catches up with whatever is skipped here."""
        is_scheduled = bool(schedules.running)
        if not self._is_clicking and (
            not is_scheduled or time.monotonic() - self._updated_at >= _SECONDS_BETWEEN_UPDATES
        ):
            self._tree.read()
            self._draw(())

    def _on_toggle(self, index: int) -> None:
        self._click(lambda: self._toggle(index))

    def _on_undo(self) -> None:
        def undo() -> tuple[str, ...]:
            self._undos.pop().restore()
            flags.notify()
            return ()

        if self._undos:
            self._click(undo)

    def _click(self, action: Callable[[], tuple[str, ...]]) -> None:
        self._is_clicking = True
        try:
            warnings = action() if self._tree.is_alive else ()
        except ControlError as error:
            warnings = (str(error),)
        finally:
            self._is_clicking = False
        self._tree.read()
        self._draw(warnings)

    def _toggle(self, index: int) -> tuple[str, ...]:
        target = self._tree.target(index)
        selection, around = Selection.of([target]), self._surroundings()
        before = flags.Snapshot(selection.members)
        context = freezing.Context(around.optimizers, around.wrappers_of(target.model.value))
        if any(weight.requires_grad for weight in selection.weights.values()):
            outcome = freezing.freeze(selection, context)
        else:  # A click on a frozen row must do something, whoever froze it.
            outcome = freezing.unfreeze(
                selection, context, everything=not flags.to_thaw(selection.weights.values(), False)
            )
        self._undos = [*self._undos[1 - _MOST_UNDOS :], before]
        return outcome.warnings


def saving(row: Row) -> str:
    state = f" + {size(row.optimizer_bytes)}" if row.optimizer_bytes else ""
    return f"{size(row.gradient_bytes)}{state}{' saved' if row.state == 'frozen' else ''}" if row.parameters else ""


def totals(root: Row) -> str:
    share = (
        f" ({root.trainable / root.parameters:.{0 if root.trainable * 100 >= root.parameters else 2}%})"
        if root.parameters
        else ""
    )
    return f"{root.path}: {root.trainable:,} of {root.parameters:,} parameters train{share}"
