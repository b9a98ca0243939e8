"""Changes to files, as diffs."""

import difflib
import io
import os
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpumagic.fixes import patching
from gpumagic.record.changes import Edit
from gpumagic.record.report import CellText, Record
from gpumagic.record.trace import SourceFile


def diffs_for(record: Record, sources: Mapping[str, SourceFile]) -> list[str]:
    """Each fault's first change, unless it loses a variable or meets another's lines."""
    known = {**sources, record.cell.file: SourceFile(None, record.cell.lines)}
    edits: list[Edit] = []
    if not record.cell.is_script:
        return []
    for finding in record.findings:
        is_wanted = finding.changes and (finding.is_fault or finding.severity == "problem")
        if is_wanted and finding.changes[0].cost != "variables":
            new = [edit for edit in finding.changes[0].edits if edit not in edits]
            if all(edit.file in known for edit in new) and not patching.overlap(new, edits):
                edits += new
    version = patching.patched(CellText(), edits, known.__getitem__)
    return [
        unified(_short(file), known[file].lines, lines) for file, lines in (version.files if version else {}).items()
    ]


def unified(name: str, before: Sequence[str], after: Sequence[str]) -> str:
    return "\n".join(difflib.unified_diff(list(before), list(after), name, name, lineterm=""))


def for_git(files: Mapping[str, Sequence[str]]) -> tuple[str, bytes]:
    """The folder in which `git apply` takes it, and a diff from the files' bytes to these lines."""
    versions = {os.path.realpath(file): _before_and_after(file, lines) for file, lines in files.items()}
    changed = {file: pair for file, pair in versions.items() if pair[0] != pair[1]}
    folder, parts = os.path.commonpath([os.getcwd(), *changed]), list[bytes]()
    for file, (before, after) in changed.items():
        name = os.fsencode(Path(file).relative_to(folder).as_posix())
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
            parts.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return folder, b"".join(parts)


def _before_and_after(file: str, lines: Sequence[str]) -> tuple[list[bytes], list[bytes]]:
    """The file keeps its encoding, and each line that stays keeps its ending."""
    content = Path(file).read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    old = io.StringIO(content.decode(encoding), newline="").readlines()
    ending = "\r\n" if old and old[0].endswith("\r\n") else "\n"
    new = list[str]()
    matcher = difflib.SequenceMatcher(None, [line.rstrip("\r\n") for line in old], lines, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        new += old[start:end] if tag == "equal" else [line + ending for line in lines[new_start:new_end]]
    new[:-1] = [line if line.endswith(("\r", "\n")) else line + ending for line in new[:-1]]
    return io.BytesIO(content).readlines(), io.BytesIO("".join(new).encode(encoding)).readlines()


def _short(file: str) -> str:
    """`patch` refuses an absolute path."""
    return os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file
