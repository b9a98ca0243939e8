"""The answer to "will it fit?"."""

from dataclasses import dataclass

from gpumagic.display import html, text
from gpumagic.display.shown import Shown
from gpumagic.record.units import size


@dataclass(frozen=True)
class Option:
    """One way to run the cell. `peak` is None where it runs out of memory."""

    name: str
    line: str
    peak: int | None
    largest: int | None
    changes_numbers: str = "no"
    obstacle: str | None = None

    @property
    def peak_in_words(self) -> str:
        return "unknown" if self.obstacle else "runs out" if self.peak is None else size(self.peak)


@dataclass(frozen=True, repr=False)
class Fit(Shown):
    """`largest` is 0 if not even 1 fits, and None if it could not be found."""

    variable: str | None
    value: int
    largest: int | None
    cards: str
    options: tuple[Option, ...]
    notices: tuple[str, ...]
    is_complete: bool

    @property
    def verdict(self) -> str:
        fits = "fits" if self.is_complete else "fits so far"
        if not self.options:
            return "No prediction"
        if self.variable is None:
            return f"Predicted: it {'does not fit' if self.options[0].peak is None else fits} on {self.cards}"
        if self.largest is None:
            return f"Predicted: `{self.variable}` does not limit the memory that this cell needs"
        if self.largest == 0:
            return f"Predicted: not even `{self.variable} = 1` fits on {self.cards}"
        return f"Predicted: `{self.variable} = {self.largest}` is the largest that {fits} on {self.cards}"

    @property
    def headings(self) -> tuple[str, ...]:
        return "", f"peak at {self.value:,}" if self.variable else "peak", "largest", "changes numbers", "line to paste"

    @property
    def notes(self) -> list[str]:
        return [
            *(f"{each.name.capitalize()}: {each.obstacle}" for each in self.options if each.obstacle),
            *self.notices,
        ]

    def _text(self) -> str:
        rows = [
            (
                each.name,
                each.peak_in_words,
                "" if each.largest is None else f"{each.largest:,}",
                each.changes_numbers,
                each.line,
            )
            for each in self.options
        ]
        table = text.table([self.headings, *rows], right=[1, 2]) if rows else []
        return text.joined([[self.verdict], table, [line for note in self.notes for line in text.paragraph(note)]])

    def _repr_html_(self) -> str:
        return html.render("fit.html", fit=self)
