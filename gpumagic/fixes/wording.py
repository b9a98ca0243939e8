"""A change as a sentence."""

import re

from gpumagic.record.changes import Change, Edit
from gpumagic.record.units import as_opening

_FORMS = {
    "replace": "replace {place} with {code}",
    "before": "add {code} before {place}",
    "after": "add {code} after {place}",
    "wrap": "put {place} under {code}",
    "remove": "remove {place}",
    "pass": "pass {code} to {place}",
}


def sentence(change: Change, in_script: bool = False) -> str:
    steps = [_instruction(edit, "the diff" if in_script else "`%gpufix`") for edit in change.edits]
    return f"{as_opening(', and '.join(steps))}. {change.caveat}".strip()


def line_and_place(change: Change) -> tuple[str, str]:
    """For a table: the code of its first edit, and where that goes, with any further edits."""
    edit, *rest = change.edits
    sides = {"pass": "in", "replace": "in place of", "before": "before", "wrap": "around"}
    where = f"{sides.get(edit.form, 'after')} {edit.place}" if edit.place else "at the top of the cell"
    code = edit.code.replace("\n", ", ") if edit.form == "pass" else edit.code
    return code, ", and ".join([where, *map(_instruction, rest)])


def _instruction(edit: Edit, shown_by: str = "`%gpufix`") -> str:
    lines = edit.code.split("\n")
    code = " and ".join(f"`{line}`" for line in lines)
    if edit.form == "replace" and len(lines) > 1:
        return f"rewrite {edit.place} as {shown_by} shows"
    if edit.form != "pass" and (helper := re.match(r"def (\w+)", edit.code)):
        return f"add the function `{helper[1]}` that {shown_by} shows"
    if not edit.place:
        return f"add {code} at the top of the cell"
    return _FORMS["after" if edit.form == "command" else edit.form].format(place=edit.place, code=code)
