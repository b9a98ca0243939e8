"""The answer to "will it fit?"."""

from dataclasses import dataclass

from gpumagic.display import html, text
from gpumagic.display.gpu_table import HEADINGS, Enough
from gpumagic.display.shown import Shown
from gpumagic.record.units import assuming, size


@dataclass(frozen=True)
class Option:
    """One way to run the cell. `peak` is None where it runs out of memory."""

    name: str
    line: str
    peak: int | None
    largest: int | None
    changes_numbers: str = "no"
    obstacle: str | None = None
    where: str = ""
    """Where the line goes."""
    caveat: str = ""

    @property
    def peak_in_words(self) -> str:
        if self.obstacle:
            return "unknown"
        return "runs out" if self.peak is None else size(self.peak)


@dataclass(frozen=True, repr=False)
class Fit(Shown):
    """`largest` is 0 if not even 1 fits, and None if it could not be found."""

    variable: str | None
    value: int
    largest: int | None
    gpus: str
    options: tuple[Option, ...]
    notices: tuple[str, ...]
    is_complete: bool
    rows: int | None = None
    """The size of the data set, where all of it fits in one batch."""
    assumptions: tuple[str, ...] = ()
    enough: Enough | None = None
    """Without a variable: which GPUs are enough."""
    peak: int | None = None
    """With the largest value, or without a variable as the code is."""

    @property
    def can_fit(self) -> bool | None:
        """With some value of the variable, or where no GPUs were named, on a known one."""
        if self.enough and not self.options:
            return self.enough.fits
        if self.variable is None or not self.is_complete:
            return self.fits
        if self.largest == 0:
            return False
        return None if self.assumptions else True

    @property
    def fits(self) -> bool | None:
        """With the variable's own value. None if that is not known."""
        if not self.options or not self.is_complete:
            return None
        if self.options[0].peak is None:
            return False
        return None if self.assumptions else True

    @property
    def verdict(self) -> str:
        if self.enough and not self.options:
            return self.enough.verdict
        return f"{self._answer}. {assuming(self.assumptions)}" if self.assumptions else self._answer

    @property
    def _answer(self) -> str:
        if not self.options:
            return "No prediction: it is unknown whether it fits"
        if not self.is_complete:
            return "No prediction: the cell puts nothing on a GPU"
        if self.variable is None:
            return f"Predicted: it {'does not fit' if self.fits is False else 'fits'} on {self.gpus}"
        if self.largest is None and self.rows:
            return f"Predicted: the data set has only {self.rows:,} rows, and they all fit in one batch on {self.gpus}"
        if self.largest is None:
            return (
                f"Predicted: it fits on {self.gpus}, but a larger `{self.variable}` took no more memory. It may not "
                "reach what the cell runs, or the data may be smaller than the batch"
            )
        if self.largest == 0:
            return f"Predicted: not even `{self.variable} = 1` fits on {self.gpus}"
        return f"Predicted: `{self.variable} = {self.largest}` is the largest that fits on {self.gpus}"

    @property
    def headings(self) -> tuple[str, ...]:
        return "", f"peak at {self.value:,}" if self.variable else "peak", "largest", "changes numbers", "line to paste"

    @property
    def notes(self) -> list[str]:
        return [
            *(f"{option.name.capitalize()}: {option.obstacle}" for option in self.options if option.obstacle),
            *(f"{option.name.capitalize()}: {option.caveat}" for option in self.options if option.caveat),
            *(self.notices or (self.enough.notes if self.enough else ())),
        ]

    def _text(self) -> str:
        rows = [
            (
                option.name,
                option.peak_in_words,
                "" if option.largest is None else f"{option.largest:,}",
                option.changes_numbers,
            )
            for option in self.options
        ]
        table = text.table([self.headings[:4], *rows], right=[1, 2]) if rows else []
        lines = [
            line
            for option in self.options[1:]
            for line in (f"For {option.name}, {option.where}:", *(f"    {code}" for code in option.line.split("\n")))
        ]
        notes = [line for note in self.notes for line in text.paragraph(note)]
        return text.joined([text.paragraph(self.verdict), table, lines, *self._gpus_as_text(), notes])

    def _gpus_as_text(self) -> list[list[str]]:
        if self.enough is None:
            return []
        rows = [(memory, outcome, peak, names) for names, memory, outcome, peak, _ in (HEADINGS, *self.enough.rows)]
        table = text.table(rows, right=[0, 2]) if self.enough.rows else []
        remedies = {words: memory for _, memory, _, _, words in reversed(self.enough.rows) if words}
        lines = [line for words, memory in remedies.items() for line in text.paragraph(f"From {memory} up: {words}")]
        return [text.paragraph(self.enough.verdict) if self.options else [], table, lines]

    def _repr_html_(self) -> str:
        return html.render("fit.html", fit=self)
