"""A corrected cell: what was changed, why, and whether it fits."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

from gpumagic.display import html, text
from gpumagic.display.shown import Shown
from gpumagic.record.changes import Change
from gpumagic.record.report import Finding
from gpumagic.record.units import assuming, size, sizes_apart

_PROOFS = {
    "same": "same results",
    "rounding": "same results, apart from rounding and dropout's masks",
    "differs": "changes the numbers",
    None: "not checked",
}


class ShownChange(NamedTuple):
    change: Change
    lines: tuple[str, ...]
    """The lines that go and come, each with its sign."""

    @property
    def effect(self) -> str:
        saves = f"saves {size(self.change.saves)}" if self.change.saves else ""
        return " · ".join(
            filter(None, [saves, _PROOFS[self.change.proof], "slower" if self.change.cost == "slower" else ""])
        )


@dataclass(frozen=True, repr=False)
class Fix(Shown):
    """`cell` is the corrected source. `fits` is None where that could not be checked, and then `peak` may be too."""

    cell: str
    fits: bool | None
    peak: int | None
    steps: tuple[ShownChange, ...] = ()
    gpus: str = ""
    room: int | None = None
    peak_before: int | None = None
    diffs: tuple[str, ...] = ()
    """For the user's files, which are never edited."""
    advice: tuple[Finding, ...] = ()
    """What is left for the user to do."""
    notes: tuple[str, ...] = ()
    obstacle: str = ""
    assumptions: tuple[str, ...] = ()
    is_proved: bool = False
    """Whether a simulation showed that it fits, or that it ends the fault. Only then is it inserted."""
    where: str = ""
    """Where the notebook has the cell, if it does."""
    first_line: str = ""
    """What the inserted cell needs on a machine without a GPU, where it can only be simulated."""
    is_script: bool = False
    arguments: tuple[str, ...] = ()
    """To add to the script's command line."""

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(step.change for step in self.steps)

    @property
    def warnings(self) -> tuple[str, ...]:
        return (self.verdict,) if self.fits is False or self.obstacle else ()

    @property
    def _opening(self) -> str:
        if not self.steps:
            is_fine = not self.advice and not self.obstacle and self.fits is not False
            subject = "script" if self.is_script else "cell"
            return "There is nothing to fix." if is_fine else f"gpumagic has no edit for this {subject}."
        if not self.is_proved:
            outcome = "There is no diff" if self.is_script else "No cell was inserted"
            return f"{outcome}, because these changes were not shown to be enough."
        if not self.is_script:
            return f"The fixed cell is {self.where or 'in `.cell`'}."
        added = f"add `{shlex.join(self.arguments)}` to the script's arguments"
        if not any(step.lines for step in self.steps):
            return f"No file needs to change: {added}."
        return f"Apply the diff, and {added}." if self.arguments else "Apply the diff."

    @property
    def verdict(self) -> str:
        opening = self._opening
        if self.peak is None:
            return f"{opening} Not checked: {self.obstacle}" if self.obstacle else opening
        peak, room = sizes_apart(self.peak, self.room) if self.room else (size(self.peak), size(self.room))
        figures = f"a peak of {peak}, where there is room for {room}"
        if self.steps:
            figures += f" (it needed {size(self.peak_before)})"
        if self.assumptions:
            why = assuming(self.assumptions)
            return f"{opening} Simulated on {self.gpus}: unknown whether it fits, with {figures}. {why}."
        outcomes = {
            True: f"it fits, with {figures}",
            False: f"it does not fit, with {figures}",
            None: (
                f"the part that there was time for has {figures}. The rest is not checked, "
                "and `--time-limit` gives it longer"
            ),
        }
        return f"{opening} Simulated on {self.gpus}: {outcomes[self.fits]}."

    @property
    def file_note(self) -> str:
        return "The cell also needs this change to your file. Make it yourself, and reload the module."

    def _text(self) -> str:
        steps = [
            [
                *text.paragraph(f"{number}. {step.change.reason} ({step.effect}) {step.change.caveat}".strip()),
                *(f"     {line}" for line in step.lines),
            ]
            for number, step in enumerate(self.steps, 1)
        ]
        diffs = [[self.file_note, *diff.split("\n")] for diff in self.diffs]
        notes = [line for note in self.notes for line in text.paragraph(note)]
        return text.joined([text.paragraph(self.verdict), *steps, *diffs, *map(text.finding_lines, self.advice), notes])

    def _repr_html_(self) -> str:
        return html.render("fixed_cell.html", fix=self)
