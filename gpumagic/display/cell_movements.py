"""The line under each cell, and the list of cells by what they added."""

from collections.abc import Sequence

from gpumagic.display import html, text
from gpumagic.display.outline import shortened
from gpumagic.display.shown import Shown
from gpumagic.record.live import CellMovement, Movement
from gpumagic.record.units import signed, size


class CellSummary(Shown):
    def __init__(self, movements: Sequence[Movement]) -> None:
        self._words = " · ".join(map(_in_words, movements))

    def _text(self) -> str:
        return self._words

    def _repr_html_(self) -> str:
        return html.render("cell_line.html", words=self._words)


class CellList(Shown):
    """GPUs count before the host."""

    def __init__(self, cells: Sequence[CellMovement], is_on: bool) -> None:
        def added(cell: CellMovement) -> tuple[int, int]:
            return sum(movement.change for movement in cell.movements if movement.peak is not None), sum(
                movement.change for movement in cell.movements
            )

        ranked = sorted(cells, key=added, reverse=True)
        self.rows = [
            (f"[{cell.number or ' '}]", " · ".join(map(_in_words, cell.movements)), shortened(cell.first_line, 80))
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
