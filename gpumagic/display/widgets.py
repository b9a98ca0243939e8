"""What the panels share, across ipywidgets 7 and 8."""

import weakref
from typing import Any, ClassVar

import ipywidgets

from gpumagic.display.shown import Shown

_VIEW = "application/vnd.jupyter.widget-view+json"


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    """A widget that also carries text and HTML, for terminals and for viewers without a kernel."""

    open_panels: ClassVar[weakref.WeakSet["Panel"]] = weakref.WeakSet()

    def __init__(self, static: Shown) -> None:
        super().__init__()
        self._static = static
        self.add_class("gpumagic-panel")
        self.open_panels.add(self)

    def after_cell(self) -> None:
        """Follow whatever the cell did."""

    def close(self) -> None:
        self.open_panels.discard(self)
        super().close()

    def _ipython_display_(self, **_: Any) -> None:
        from IPython.display import display

        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"text/plain": repr(self._static), "text/html": self._static._repr_html_(), _VIEW: view}, raw=True)


def button(description: str, on_click: Any, *classes: str, **traits: Any) -> Any:
    made = ipywidgets.Button(description=description, **traits)
    made.on_click(lambda _: on_click())
    for name in classes:
        made.add_class(name)
    return made
