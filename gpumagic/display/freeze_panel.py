"""The panel that toggles submodules."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets

from gpumagic.control.find_models import Surroundings
from gpumagic.control.freeze import actions, flags, schedules
from gpumagic.control.freeze.panel_rows import Row
from gpumagic.control.module_tree import ControlError, between_backward_passes
from gpumagic.control.selection import Selection
from gpumagic.display import html
from gpumagic.display.freeze_tree import LOOKS, FreezeTree, More, saving
from gpumagic.display.widgets import Panel, button

_MOST_UNDOS = 50
_SECONDS_BETWEEN_UPDATES = 0.2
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


class FreezePanel(Panel):
    """`surroundings` gives the notebook's optimizers."""

    def __init__(self, tree: FreezeTree, surroundings: Callable[[], Surroundings]) -> None:
        super().__init__(tree)
        self._view, self._tree, self._surroundings = tree, tree.layout, surroundings
        self._lines: dict[int, _Line] = {}
        self._more: dict[int, Any] = {}
        self._undos: list[flags.Snapshot] = []
        self._updated_at, self._is_clicking = 0.0, False
        self._layouts = {name: ipywidgets.Layout() for name in ("line", "opener", "toggle", "label")}
        self._header, self._notes = ipywidgets.HTML(), ipywidgets.HTML()
        self._filter = ipywidgets.Text(placeholder="Filter by name or class")
        self._filter.observe(lambda _: self._on_filter(), "value")
        self._undo = button("Undo", self._on_undo, "gm-tool", disabled=True, tooltip="Take back the last click")
        self._rows = ipywidgets.VBox()
        self._rows.add_class("gm-tree")
        style, tools = ipywidgets.HTML(html.render("panel_style.html")), ipywidgets.HBox([self._filter, self._undo])
        self.children = [style, self._header, tools, self._notes, self._rows]
        self._listener = self._on_change
        flags.listeners.add(self._listener)
        self._draw()

    def after_cell(self) -> None:
        if self._view.follow(self._surroundings().optimizers.values()):
            self._lines = {}
        self._draw()

    def close(self) -> None:
        flags.listeners.discard(self._listener)
        super().close()

    def _draw(self, warnings: tuple[str, ...] | None = None) -> None:
        if not self._tree.is_alive:
            self._header.value = html.render("freeze_header.html", gone=self._tree.path)
            self.children = self.children[:2]
            self._undos.clear()
            self.open_panels.discard(self)
            flags.listeners.discard(self._listener)
            return
        self._header.value = html.render("freeze_header.html", gone=None, **self._view.header())
        if warnings is not None or not self._notes.value:
            self._notes.value = html.render("freeze_notes.html", warnings=warnings or ())
        self._undo.disabled = not self._undos
        entries = self._view.visible()
        self._rows.children = [
            self._line(each) if isinstance(each, Row) else self._more_button(each) for each in entries
        ]
        self._updated_at = time.monotonic()

    def _line(self, row: Row) -> Any:
        if (line := self._lines.get(row.index)) is None:
            layouts = self._layouts
            opener = button("", lambda: self._on_open(row.index), "gm-opener", layout=layouts["opener"])
            toggle = button("", lambda: self._on_toggle(row.index), layout=layouts["toggle"])
            label = ipywidgets.HTML(layout=layouts["label"])
            box = ipywidgets.HBox([toggle, opener, label], layout=layouts["line"])
            line = self._lines[row.index] = _Line(box, opener, toggle, label)
        is_open, is_flat = row.index in self._view.opened, bool(self._view.wanted)
        if line.shown != (row, is_open, is_flat):
            line.shown = (row, is_open, is_flat)
            with line.toggle.hold_sync(), line.opener.hold_sync():
                line.toggle.description, line.toggle.disabled = LOOKS[row.state], row.state == "empty"
                line.toggle.tooltip = f"{_TIPS[row.state]}: {row.path}"
                line.toggle._dom_classes = ("gm-toggle", f"gm-{row.state}")
                line.opener.description = ("▾" if is_open else "▸") if row.has_children else ""
                line.opener.disabled = not row.has_children
                line.opener._dom_classes = ("gm-opener", f"gm-depth-{0 if is_flat else min(row.depth, 9)}")
            name = row.path if is_flat else row.name
            line.label.value = html.render("freeze_row.html", row=row, name=name, saving=saving)
        return line.box

    def _more_button(self, more: More) -> Any:
        if more.parent not in self._more:
            self._more[more.parent] = button("", lambda: self._on_more(more.parent), "gm-more")
        self._more[more.parent].description = f"{more.hidden:,} more…"
        return self._more[more.parent]

    def _on_open(self, index: int) -> None:
        self._view.opened ^= {index}
        self._draw()

    def _on_more(self, parent: int) -> None:
        self._view.show_more(parent)
        self._draw()

    def _on_filter(self) -> None:
        self._view.filter(self._filter.value)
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
            with between_backward_passes():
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
        context = actions.Context(around.optimizers, around.wrappers_of(target.model.value))
        if any(weight.requires_grad for weight in selection.weights.values()):
            outcome = actions.freeze(selection, context)
        else:  # A click on a frozen row must do something, whoever froze it.
            was_ours = any(flags.note_of(weight) == "was trainable" for weight in selection.weights.values())
            outcome = actions.unfreeze(selection, context, everything=not was_ours)
        self._undos = [*self._undos[1 - _MOST_UNDOS :], before]
        return outcome.warnings
