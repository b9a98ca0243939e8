"""The live panel."""

import threading
from collections.abc import Callable

import ipywidgets

from gpumagic.display import html
from gpumagic.display.dials import Dials
from gpumagic.display.shown import Shown
from gpumagic.display.widgets import Panel, button
from gpumagic.record.gaps import faults_ignored
from gpumagic.record.live import Dial

_SECONDS = 0.5


class WatchPanel(Panel):
    """A thread redraws it, so it goes on while a cell is busy."""

    def __init__(self, read: Callable[[], list[Dial]], on_close: Callable[[], None], free: Callable[[], Shown]) -> None:
        super().__init__(dials := Dials(read()))
        self._dials, self._read, self._on_close = dials, read, on_close
        self._stopped, self._is_paused = threading.Event(), False
        self._view, note = ipywidgets.HTML(dials.body()), ipywidgets.HTML()
        self._pause = button("Pause", self._toggle_pause, "gm-tool")
        release = button(
            "Free", lambda: setattr(note, "value", free()._repr_html_()), "gm-tool", tooltip="Run %gpufree"
        )
        tools = ipywidgets.HBox([self._pause, release, button("Close", self.close, "gm-tool")])
        self.children = [ipywidgets.HTML(html.render("panel_style.html")), self._view, tools, note]
        self._thread = threading.Thread(target=self._run, name="gpumagic-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if hasattr(self, "_thread") and not self._stopped.is_set():
            self._stopped.set()
            self._thread.join()
            self._on_close()
        super().close()

    def _toggle_pause(self) -> None:
        self._is_paused = not self._is_paused
        self._pause.description = "Resume" if self._is_paused else "Pause"

    def _run(self) -> None:
        while not self._stopped.wait(_SECONDS):
            if not self._is_paused:
                with faults_ignored():  # The next reading may work, and a thread's traceback would land in any cell.
                    self._dials.update(self._read())
                    self._view.value = self._dials.body()
