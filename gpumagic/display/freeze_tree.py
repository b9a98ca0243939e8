"""A model's tree as far as it is opened: what the freeze panel shows, as text and static HTML."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from gpumagic.control.freeze.panel_rows import Layout, Row
from gpumagic.control.freeze.reproduce import recipe
from gpumagic.control.module_tree import descendants
from gpumagic.display import html, text
from gpumagic.display.shown import Shown
from gpumagic.record.units import amount, size

LOOKS = {"trainable": "● trainable", "frozen": "❄ frozen", "mixed": "◐ mixed", "empty": "–"}  # noqa: RUF001
_PAGE = 24
_MATCHES = -1
"""The parent under which the filter's matches are paged."""


class More(NamedTuple):
    """Follows a page of siblings."""

    parent: int
    hidden: int


class FreezeTree(Shown):
    """`reveal` has the ids of the modules whose rows should be in view."""

    def __init__(self, model: nn.Module, path: str, optimizers: Iterable[Optimizer], reveal: set[int]) -> None:
        self.layout = Layout(model, path)
        self.layout.read(optimizers)
        self.wanted = ""
        self._recipe_for: tuple[object, str] = (None, "")
        self._start_over(reveal)

    def follow(self, optimizers: Iterable[Optimizer]) -> bool:
        """Look at the whole model again. True if it has a new shape, so that the rows have new numbers."""
        parts = self.layout.parts
        if (model := parts[0].reference()) is not None:
            self.layout.read(optimizers, descendants([model]))
        if self.layout.parts is not parts:
            self._start_over(set())
        return self.layout.parts is not parts

    def filter(self, wanted: str) -> None:
        self.wanted = wanted.strip().lower()
        self._pages.pop(_MATCHES, None)

    def show_more(self, parent: int) -> None:
        self._pages[parent] = self._pages.get(parent, _PAGE) + 2 * _PAGE

    def visible(self) -> Iterator[Row | More]:
        pending: list[int | More] = self._page(_MATCHES, self.layout.matching(self.wanted)) if self.wanted else [0]
        listed = set()
        while pending:
            entry = pending.pop()
            if isinstance(entry, More):
                yield entry
            elif entry not in listed:
                listed.add(entry)
                yield self.layout.row(entry)
                pending += self._page(entry, self.layout.parts[entry].children) if entry in self.opened else []

    def header(self) -> dict[str, Any]:
        """The values for the header's template."""
        if self._recipe_for[0] != self.layout.flags:
            self._recipe_for = (self.layout.flags, recipe(self.layout))
        root = self.layout.row(0)
        return {"root": root, "totals": _totals(root), "recipe": self._recipe_for[1]}

    def _start_over(self, reveal: set[int]) -> None:
        self.opened, self._pages = {0}, dict[int, int]()
        parts, index = self.layout.parts, 0
        while len(parts[index].children) == 1:  # Wrappers.
            self.opened.add(index := parts[index].children[0])
        for index in [index for index, part in enumerate(parts) if id(part.reference()) in reveal][:2]:
            while (above := parts[index].parent) is not None:
                self.opened.add(index := above)

    def _page(self, parent: int, members: list[int]) -> list[int | More]:
        """In reverse, for a stack."""
        most = self._pages.get(parent, _PAGE)
        return [*([More(parent, len(members) - most)] if len(members) > most else []), *members[:most][::-1]]

    def _text(self) -> str:
        header = self.header()
        headings = ("", "", "", "parameters", "device", "gradients + optimizer", "")
        table = text.table([headings, *map(_cells, self.visible())], right=[3, 5])
        return text.joined([[header["totals"]], table, [header["recipe"]]])

    def _repr_html_(self) -> str:
        return html.render("freeze_static.html", rows=self.visible(), looks=LOOKS, saving=saving, **self.header())


def saving(row: Row) -> str:
    state = f" + {size(row.optimizer_bytes)}" if row.optimizer_bytes else ""
    return f"{size(row.gradient_bytes)}{state}{' saved' if row.state == 'frozen' else ''}" if row.parameters else ""


def _cells(row: Row | More) -> tuple[str, ...]:
    if isinstance(row, More):
        return "", f"{row.hidden:,} more…", *[""] * 5
    state, name = row.state if row.parameters else "", "  " * row.depth + row.name
    return state, name, row.kind, amount(row.parameters), row.devices, saving(row), ", ".join(row.marks)


def _totals(root: Row) -> str:
    decimals = 2 if 0 < root.trainable * 100 < root.parameters else 0
    share = f" ({root.trainable / root.parameters:.{decimals}%})" if root.parameters else ""
    return f"{root.path}: {root.trainable:,} of {root.parameters:,} parameters train{share}"
