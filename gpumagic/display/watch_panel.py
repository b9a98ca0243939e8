"""The live panel, and the line under each cell."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import ipywidgets

from gpumagic.display import html, text
from gpumagic.display.outline import card_parts
from gpumagic.display.shown import Shown
from gpumagic.display.widgets import Panel, button
from gpumagic.record.live import CellMovement, Dial, Movement
from gpumagic.record.report import HOST
from gpumagic.record.units import signed, size

_SECONDS = 0.5
_HISTORY = 120


class WatchPanel(Panel):
    """A thread redraws it, so it goes on while a cell is busy."""

    def __init__(self, read: Callable[[], list[Dial]], on_close: Callable[[], None], free: Callable[[], Shown]) -> None:
        super().__init__()
        self._read, self._on_close = read, on_close
        self._history: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._dials: list[Dial] = []
        self._stopped, self._is_paused = threading.Event(), False
        self._view, self._note = ipywidgets.HTML(), ipywidgets.HTML()
        self._pause = button("Pause", self._toggle_pause, "gm-undo")
        self._free = button(
            "Free", lambda: setattr(self._note, "value", free()._repr_html_()), "gm-undo", tooltip="Run %gpufree"
        )
        tools = ipywidgets.HBox([self._pause, self._free, button("Close", self.close, "gm-undo")])
        self.children = [ipywidgets.HTML(html.render("panel_style.html")), self._view, tools, self._note]
        self._update()
        self._thread = threading.Thread(target=self._run, name="gpumagic-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if hasattr(self, "_thread") and not self._stopped.is_set():
            self._stopped.set()
            self._thread.join()
            self._on_close()
        super().close()

    def as_text(self) -> str:
        rows = [
            (dial.name, ", ".join(f"{name} {size(count)}" for _, name, count in _parts(dial))) for dial in self._dials
        ]
        return text.joined([text.table(rows)])

    def as_html(self) -> str:
        return html.render("panel_style.html") + str(self._view.value)

    def _toggle_pause(self) -> None:
        self._is_paused = not self._is_paused
        self._pause.description = "Resume" if self._is_paused else "Pause"

    def _run(self) -> None:
        while not self._stopped.wait(_SECONDS):
            if not self._is_paused:
                with suppress(Exception):  # The next reading may work, and a thread's traceback would land in any cell.
                    self._update()

    def _update(self) -> None:
        self._dials, rows = self._read(), []
        for dial in self._dials:
            card = dial.card
            (history := self._history[card.uuid]).append(
                card.used if card.used is not None else (card.tensors or 0) + (card.cache or 0)
            )
            top, left = max(*history, 1) * 1.15, _HISTORY - len(history)
            points = " ".join(f"{left + x + 1},{100 - 100 * used / top:.0f}" for x, used in enumerate(history))
            rows.append((dial, _parts(dial), f"{left},100 {points} {_HISTORY},100"))
        self._view.value = html.render("watch.html", rows=rows, width=_HISTORY)


def _parts(dial: Dial) -> list[tuple[str, str, int | None]]:
    card = dial.card
    if dial.name != HOST:
        return card_parts(card)
    return [
        ("tensors", "this process", card.this_process),
        ("others", "other processes", card.other_processes),
        ("free", "free", card.free),
    ]


class CellLine(Shown):
    def __init__(self, movements: Sequence[Movement]) -> None:
        self._words = " · ".join(map(_in_words, movements))

    def _text(self) -> str:
        return self._words

    def _repr_html_(self) -> str:
        return html.render("cell_line.html", words=self._words)


class CellList(Shown):
    """Cards count before the host."""

    def __init__(self, cells: Sequence[CellMovement], is_on: bool) -> None:
        def added(cell: CellMovement) -> tuple[int, int]:
            return sum(each.change for each in cell.movements if each.peak is not None), sum(
                each.change for each in cell.movements
            )

        ranked = sorted(cells, key=added, reverse=True)
        self.rows = [
            (f"[{cell.number or ' '}]", " · ".join(map(_in_words, cell.movements)), cell.first_line[:60])
            for cell in ranked
        ]
        self._empty = (
            "No cell has moved memory yet." if is_on else "No cells were watched. `%gpuwatch --cells on` starts."
        )

    def _text(self) -> str:
        return text.joined([text.table(self.rows) if self.rows else [self._empty]])

    def _repr_html_(self) -> str:
        return html.render("cell_list.html", rows=self.rows, empty=self._empty)


def _in_words(movement: Movement) -> str:
    return f"{movement.device} {signed(movement.change)}" + (
        "" if movement.peak is None else f", peak {size(movement.peak)}"
    )
