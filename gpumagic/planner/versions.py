"""How a changed cell, function or script is made, and how it reaches a simulation."""

import dataclasses
from collections.abc import Sequence

from gpumagic.dryrun.job import FUNCTION, Cell, SimulationSetup, Trial
from gpumagic.fixes import patching
from gpumagic.fixes.patching import RELEASES, Patched
from gpumagic.fixes.script_options import COMMAND_LINE
from gpumagic.planner.setup import cell_of
from gpumagic.record.changes import Edit
from gpumagic.record.report import CellText
from gpumagic.record.trace import SourceFile
from gpumagic.workspace import Workspace


class OfCell:
    def __init__(self, workspace: Workspace, setup: SimulationSetup) -> None:
        self._workspace, self._text = workspace, setup.cells[-1].text
        self._texts = {cell.text.file: cell.text for cell in setup.cells[:-1]}
        self._by_lines: dict[tuple[str, ...], CellText] = {}
        self.defined = {root.path for root in workspace.variables()}
        """The variables that exist before it runs."""

    @property
    def original(self) -> Patched:
        return patching.patched(self._text, [], self.read) or Patched(self._text.lines)

    def read(self, file: str) -> SourceFile:
        return SourceFile(0, self._texts[file].lines) if file in self._texts else self._workspace.read(file)

    def patched(self, before: Patched, edits: Sequence[Edit]) -> Patched | None:
        return patching.patched(self._text_of(before), edits, self.read, self.defined, before.files)

    def trial(self, version: Patched, base: Trial) -> Trial:
        """What a cell lets go of in its first lines is no part of its peak, so those run before it."""
        text = self._text_of(version)
        count = next((at for at, line in enumerate(text.lines) if not RELEASES.fullmatch(line)), len(text.lines))
        rest = dataclasses.replace(text, lines=("",) * count + text.lines[count:])
        texts = [CellText("<releases>", 1, text.lines[:count]), rest] if count else [rest]
        cells = tuple(cell_of(self._workspace, text, None) for text in texts)
        return dataclasses.replace(base, cells=cells, files=version.files)

    def _text_of(self, version: Patched) -> CellText:
        if version.lines not in self._by_lines:
            text = CellText(f"<ipython-input-0-fix{len(self._texts)}>", 1, version.lines)
            self._texts[text.file] = self._by_lines[version.lines] = text
        return self._by_lines[version.lines]


class OfFunction(OfCell):
    """It has no text to edit, so a version is the lines to run once its model exists."""

    @property
    def original(self) -> Patched:
        return Patched(())

    def patched(self, before: Patched, edits: Sequence[Edit]) -> Patched | None:
        can_wait = all(edit.code.startswith(("gpumagic.", "with torch.autocast")) for edit in edits)
        return Patched((*before.lines, *(edit.code for edit in edits))) if can_wait else None

    def trial(self, version: Patched, base: Trial) -> Trial:
        return dataclasses.replace(base, at_first_call=version.lines)


class OfScript(OfCell):
    """The script is one of the version's files."""

    @property
    def original(self) -> Patched:
        return Patched((), {self._text.file: self._text.lines})

    def read(self, file: str) -> SourceFile:
        return SourceFile(None, self._text.lines) if file == self._text.file else super().read(file)

    def patched(self, before: Patched, edits: Sequence[Edit]) -> Patched | None:
        added = [edit.code for edit in edits if edit.file == COMMAND_LINE]
        latest = {code.split()[0]: code for code in (*before.arguments, *added)}
        in_files = [edit for edit in edits if edit.file != COMMAND_LINE]
        version = patching.patched(CellText(), in_files, self.read, files=before.files)
        return version and Patched((), version.files, tuple(latest.values()))

    def trial(self, version: Patched, base: Trial) -> Trial:
        text = dataclasses.replace(self._text, lines=version.files[self._text.file])
        cells = (Cell(text, "\n".join(text.lines) + "\n"),)
        return dataclasses.replace(base, cells=cells, files=version.files, arguments=version.words)


def versions_of(workspace: Workspace, setup: SimulationSetup) -> OfCell:
    last = setup.cells[-1]
    if FUNCTION in last.python:
        return OfFunction(workspace, setup)
    return OfScript(workspace, setup) if last.text.is_script else OfCell(workspace, setup)
