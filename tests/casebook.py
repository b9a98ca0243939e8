"""Read the files in `cases/`, and carry out a report's suggestion as a user would."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "cases"
RETENTION = {"graph-retained", "tensors-retained", "garbage-cycles", "unused-gradients"}


@dataclass
class Case:
    name: str
    header: dict
    cells: list

    def of(self, variant):
        """The last is the one to measure."""
        for library in self.header.get("needs", "").split():
            pytest.importorskip(library)
        return [code.strip("\n") for name, code in self.cells if name in ("setup", variant)]

    def param(self):
        marks = [pytest.mark.slow] if "needs" in self.header else []
        if "cards" in self.header:
            marks.append(pytest.mark.cards(self.header["cards"], foreign=self.header.get("foreign", "0")))
        return pytest.param(self, id=self.name, marks=marks)


def cases(folder):
    found = []
    for path in sorted((FOLDER / folder).glob("*.py")):
        head, *rest = re.split(r"^# %% (\w+)\n", path.read_text(), flags=re.M)
        header = dict(re.findall(r"^# (\w+): (.*)$", head, flags=re.M))
        found.append(Case(path.stem, header, list(zip(rest[::2], rest[1::2], strict=True))))
    return found


def measure(nb, cells, flags="", raises=None):
    for code in cells[:-1]:
        nb.attempt(code)
    return nb.measure(cells[-1], flags, raises)


def follow(fix, cells, first_number):
    """The cells with the fix's first sentence carried out, or None if it is advice and not an edit.

    `first_number` is the execution count of the first cell. The last cell was measured, so its lines start at 2.
    """
    edited = [code.split("\n") for code in cells]
    sentence = re.match(r"(?:`[^`]*`|[^`])*?\.(?= [A-Z`]|$)", fix)[0]
    place = r"lines? (?P<first>\d+)(?:-(?P<last>\d+))?(?: of cell (?P<cell>\d+))?"

    def locate(found):
        lines = edited[int(found["cell"]) - first_number] if found["cell"] else edited[-1]
        start, end = (
            int(number) - (1 if found["cell"] else 2) for number in (found["first"], found["last"] or found["first"])
        )
        return lines, start, end + 1, re.match(" *", lines[start])[0]

    if found := re.search(rf"[Rr]eplace {place} with `(?P<code>[^`]*)`", sentence):
        lines, start, end, indent = locate(found)
        lines[start:end] = [indent + found["code"]]
    elif found := re.search(rf"Add `(?P<code>[^`]*)` (?P<side>after|before) {place}", sentence):
        lines, start, end, indent = locate(found)
        lines.insert(end if found["side"] == "after" else start, indent + found["code"])
    elif found := re.search(rf"Put (?:the loop on )?{place} under `(?P<code>[^`]*)`", sentence):
        lines, start, end, indent = locate(found)
        while end < len(lines) and (lines[end].startswith(indent + " ") or not lines[end]):
            end += 1
        lines[start:end] = [indent + found["code"], *(f"    {line}" for line in lines[start:end])]
    elif sentence.startswith("Remove "):
        for found in reversed(list(re.finditer(place, sentence))):
            lines, start, end, indent = locate(found)
            lines[start:end] = [indent + ("if True:" if end - start == 1 and lines[start].endswith(":") else "pass")]
    if magic := re.search(r"[Rr]un `(%[^`]*)` first", sentence):
        edited.insert(-1, [magic[1]])
    result = ["\n".join(lines) for lines in edited]
    return result if result != cells else None
