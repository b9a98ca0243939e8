"""What the panels share, across ipywidgets 7 and 8."""

import sys
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import ipywidgets
from markupsafe import Markup

from gpumagic.display import html, running_cell
from gpumagic.display.shown import Shown

_VIEW = "application/vnd.jupyter.widget-view+json"


_RUNNING = "A cell is running. A click is kept waiting until it ends."
_WAITING = "Your click is waiting for the running cell to end."


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    """A widget with a static copy, for terminals and for a notebook that is read without its kernel."""

    open_panels: ClassVar[weakref.WeakSet["Panel"]] = weakref.WeakSet()

    def __init__(self, static: Shown) -> None:
        super().__init__()
        self._static, self._name = static, f"gm-copy-{uuid.uuid4().hex[:12]}"
        self._outputs: list[tuple[Any, Any]] = []
        """For each time that it was displayed: the widget's output, and the copy's."""
        self._shown = ("", "")
        self._waiting: list[Callable[[], None]] = []
        self.style_sheet = ipywidgets.HTML(html.render("panel_style.html", hidden_copy=self._name))
        self.stamp = ipywidgets.HTML()
        """Its style shows it only once the kernel is gone."""
        self.stamp.add_class("gm-stamp")
        self.status = ipywidgets.HTML(_RUNNING if running_cell.is_running() else "")
        self.status.add_class("gm-status")
        self.add_class("gpumagic-panel")
        self.open_panels.add(self)

    def before_cell(self) -> None:
        """Most kernels hear of a click only after the cell, so the panel says now that it will wait."""
        self.status.value = _RUNNING

    def after_cell(self) -> None:
        waiting, self._waiting, self.status.value = self._waiting, [], ""
        self.follow_cell()
        for action in waiting:
            action()
        self.update_copy()

    def follow_cell(self) -> None:
        """Catch up with whatever the cell did."""

    def between_cells(self, action: Callable[[], None]) -> Callable[[], None]:
        """For a button that changes the user's objects."""

        def on_click() -> None:
            with running_cell.lock:
                if running_cell.must_wait():
                    self._waiting.append(action)
                    self.status.value = _WAITING
                else:
                    action()

        return on_click

    def update_copy(self) -> None:
        if self._outputs and (content := self._content()) != self._shown:
            self._shown, copy = content, self._static_copy(content)
            for _, handle in self._outputs:
                handle.update(copy, raw=True)

    def give_way(self, words: str) -> None:
        """Close, and leave these words. A copy would go on showing an old state."""
        for _, handle in self._outputs:
            handle.update({"text/plain": words, "text/html": html.render("cell_line.html", words=words)}, raw=True)
        self.close()

    def close(self) -> None:
        self.open_panels.discard(self)
        outputs, self._outputs = getattr(self, "_outputs", []), []
        if not sys.is_finalizing():
            for handle, _ in outputs:
                handle.update({}, raw=True)
        super().close()

    def _content(self) -> tuple[str, str]:
        return repr(self._static), self._static._repr_html_()

    def _static_copy(self, content: tuple[str, str]) -> dict[str, str]:
        """A page that is reloaded no longer hears of updates, so a copy says when it was made."""
        stamp = self.stamp.value = f"This is a copy from {time.strftime('%Y-%m-%d %H:%M:%S')}. It is not updated."
        page = html.render("saved_panel.html", name=self._name, stamp=stamp, body=Markup(content[1]))
        return {"text/plain": f"{stamp}\n{content[0]}" if self._has_kernel else content[0], "text/html": page}

    @property
    def _has_kernel(self) -> bool:
        from IPython.core.getipython import get_ipython

        return hasattr(get_ipython(), "kernel")

    def _ipython_display_(self, **_: Any) -> None:
        """Two outputs, since an update would draw the widget anew. Styles show only one of them at a time."""
        from IPython.display import display

        view = {_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}
        self._shown = self._content()
        copy = self._static_copy(self._shown)
        if self._has_kernel:
            bundles = ({"text/plain": "", **view}, copy)
            self._outputs.append(tuple(display(bundle, raw=True, display_id=True) for bundle in bundles))
        else:
            display(copy | view, raw=True)


def button(description: str, on_click: Any, *classes: str, **traits: Any) -> Any:
    made = ipywidgets.Button(description=description, **traits)
    made.on_click(lambda _: on_click())
    for name in classes:
        made.add_class(name)
    return made
