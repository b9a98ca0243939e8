"""The panel that toggles submodules."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets

from gpumagic.control.freeze import flags, panel_actions, schedules
from gpumagic.control.freeze.panel_rows import NO_OPTIMIZER, Row
from gpumagic.control.module_tree import ControlError, between_backward_passes
from gpumagic.display import html
from gpumagic.display.freeze_tree import STATE_LABELS, FreezeTree, More
from gpumagic.display.message import Message
from gpumagic.display.widgets import Panel, button
from gpumagic.record.gaps import faults_ignored
from gpumagic.record.units import size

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
    add: Any = None
    shown: tuple[Row, bool, str, str | None, str] | None = None


class FreezePanel(Panel):
    """What can change its height is below the rows, so that a click never moves them."""

    def __init__(self, view: FreezeTree) -> None:
        for other in [panel for panel in self.open_panels if isinstance(panel, FreezePanel) and panel._shows(view)]:
            other.give_way(f"A newer panel of {view.model.path} has replaced this one.")
        self._listener = self._on_change
        super().__init__(view)
        self._view = view
        self._lines: dict[int, _Line] = {}
        self._more: dict[tuple[int, int], Any] = {}
        self._undos: list[Callable[[], None]] = []
        self._updated_at, self._is_clicking = 0.0, False
        self._layouts = {name: ipywidgets.Layout() for name in ("line", "opener", "toggle", "label")}
        self._header, self._headings, self._result, self._notes = (ipywidgets.HTML() for _ in range(4))
        self._filter = ipywidgets.Text(placeholder="Filter by name or class")
        self._filter.observe(lambda _: self._on_filter(), "value")
        self._undo = self._tool("Undo", self._take_back, "Take back the last toggle")
        self._release = self._tool(
            "Release", self._release_frozen, "Drop their gradients and optimizer state, for good"
        )
        self._simulate = self._tool("Simulate", self._simulate_run, "Compare its peak before and after your toggles")
        self._rows, self._offers = ipywidgets.VBox(), ipywidgets.HBox()
        self._rows.add_class("gm-tree")
        self._offers.add_class("gm-tools")
        tools = ipywidgets.HBox([self._filter, self._undo])
        self._body = [tools, self.status, self._headings, self._rows, self._offers, self._result, self._notes]
        flags.listeners.add(self._listener)
        self._draw()

    def follow_cell(self) -> None:
        before, run, state = self._view.model, self._view.run, self._view.state
        if self._view.follow() or self._view.absence:
            self._lines, self._undos = {}, []
            is_new = self._view.model is not before
            self._tell(
                Message(f"`{before.path}` is a new model now, and this panel shows that one.") if is_new else None
            )
        elif run is not self._view.run or state != self._view.state:
            self._tell(None)
        self._draw()

    def close(self) -> None:
        flags.listeners.discard(self._listener)
        super().close()

    def _shows(self, view: FreezeTree) -> bool:
        return self._view.model.path == view.model.path or self._view.model.model is view.model.model

    def _tool(self, name: str, action: Callable[[], Message | None], tip: str) -> Any:
        return button(name, self.between_cells(lambda: self._click(action)), "gm-tool", tooltip=tip)

    def _tell(self, message: Message | None) -> None:
        self._result.value = message._repr_html_() if message else ""

    def _draw(self) -> None:
        view = self._view
        self._header.value = html.render("freeze_header.html", view=view)
        self.children = [self.style_sheet, self._header, *([] if view.absence else self._body), self.stamp]
        if view.absence:
            return
        self._headings.value = html.render("freeze_headings.html", view=view)
        self._notes.value = html.render("freeze_notes.html", view=view)
        self._undo.disabled = not self._undos
        self._release.description = f"Release {size(view.root.held_bytes)} that frozen parts hold"
        self._simulate.description = f"Simulate {view.run.name} in this state" if view.run else ""
        offers = ((self._simulate, view.run and view.run.can_simulate), (self._release, view.root.held_bytes))
        self._offers.children = [offer for offer, is_offered in offers if is_offered]
        self._rows.children = [
            self._line(more) if isinstance(more, Row) else self._more_button(more) for more in view.visible()
        ]
        self._updated_at = time.monotonic()

    def _line(self, row: Row) -> Any:
        view, index = self._view, row.index
        line = self._lines.get(index) or self._lines.setdefault(index, self._new_line(index))
        is_open, name, activations = index in view.opened, view.name(row), view.activations(row)
        can_add = NO_OPTIMIZER in row.alerts and bool(view.model.needed_state)
        if can_add and line.add is None:
            line.add = button("Add", lambda: self._on_add(line), "gm-add", tooltip=f"Add to the optimizer: {row.path}")
        line.box.children = [line.toggle, line.opener, line.label, *([line.add] if can_add else [])]
        if line.shown != (shown := (row, is_open, name, activations, view.outcome(row))):
            line.shown = shown
            with line.toggle.hold_sync(), line.opener.hold_sync():
                line.toggle.description, line.toggle.disabled = STATE_LABELS[row.state], row.state == "empty"
                line.toggle.tooltip = f"{_TIPS[row.state]}: {row.path}"
                line.toggle._dom_classes = ("gm-toggle", f"gm-{row.state}")
                line.opener.description = ("▾" if is_open else "▸") if row.has_children else ""
                line.opener.disabled = not row.has_children
                line.opener._dom_classes = ("gm-opener", f"gm-depth-{view.indent(row)}")
            line.label.value = html.render(
                "freeze_row.html", row=row, name=name, cost=view.cost(row), activations=activations, outcome=shown[-1]
            )
        return line.box

    def _new_line(self, index: int) -> _Line:
        layouts = self._layouts
        line: _Line = _Line(
            ipywidgets.HBox(layout=layouts["line"]),
            button("", lambda: self._on_open(index), "gm-opener", layout=layouts["opener"]),
            button("", lambda: self._on_toggle(line), layout=layouts["toggle"]),
            ipywidgets.HTML(layout=layouts["label"]),
        )
        return line

    def _more_button(self, more: More) -> Any:
        key = more.parent, more.position
        if key not in self._more:
            self._more[key] = button("", lambda: self._on_more(more), "gm-more")
        self._more[key].description = f"{more.hidden:,} more…"
        return self._more[key]

    def _on_open(self, index: int) -> None:
        self._view.opened ^= {index}
        self._draw()

    def _on_more(self, more: More) -> None:
        self._view.show_more(more)
        self._draw()

    def _on_filter(self) -> None:
        self._view.filter(self._filter.value)
        self._draw()

    def _on_change(self) -> None:
        """A schedule may switch at every step. The end of the cell catches up with whatever is skipped here."""
        is_due = not schedules.running or time.monotonic() - self._updated_at >= _SECONDS_BETWEEN_UPDATES
        if is_due and not self._is_clicking and not self._view.absence and self._view.model.model is not None:
            with faults_ignored():
                self._tell(None)
                self._view.read()
                self._draw()

    def _on_toggle(self, line: _Line) -> None:
        """A click means what its button showed, even if it has to wait for a cell that changes that."""
        to_frozen = line.shown is not None and line.shown[0].state != "frozen"

        def toggle(row: int) -> None:
            undo = panel_actions.switch(self._view.model, row, to_frozen, self._view.surroundings())
            self._undos = [*self._undos[1 - _MOST_UNDOS :], undo]

        self._act_on(line, toggle)

    def _on_add(self, line: _Line) -> None:
        view = self._view
        self._act_on(
            line, lambda row: self._measured(panel_actions.add_to_optimizer(view.model, row, view.surroundings()))
        )

    def _act_on(self, line: _Line, action: Callable[[int], Message | None]) -> None:
        def act() -> Message | None:
            if line.shown is None or self._lines.get(line.shown[0].index) is not line:
                raise ControlError(
                    "The model has been replaced or changed since that click, so the click was not used."
                )
            return action(line.shown[0].index)

        self.between_cells(lambda: self._click(act))()

    def _take_back(self) -> None:
        with between_backward_passes():
            if self._undos:
                self._undos.pop()()

    def _release_frozen(self) -> Message:
        return self._measured(panel_actions.release_frozen(self._view.model, self._view.surroundings()))

    def _measured(self, words: str) -> Message:
        self._view.model.read(self._view.surroundings().optimizers.values())
        return Message(words)

    def _simulate_run(self) -> Message | None:
        self._tell(Message("Simulating…"))
        return self._view.run.simulate() if self._view.run else None

    def _click(self, action: Callable[[], Message | None]) -> None:
        if self._view.is_out_of_date():  # Something other than a cell has given the name to another model.
            self.follow_cell()
        if self._view.absence:
            return
        self._is_clicking = True
        try:
            self._tell(action())
        except ValueError as error:
            self._tell(Message("Nothing was changed.", warnings=(str(error),)))
        finally:
            self._is_clicking = False
        self._view.read()
        self._draw()
        for panel in list(self.open_panels):
            panel.update_copy()
