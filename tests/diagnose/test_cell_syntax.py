"""Cells with magics, as syntax."""

import ast

import pytest

from gpumagic.record.cell_syntax import parse


@pytest.mark.parametrize(
    "magic",
    ["%time", "!pip install torch \\\n  peft \\\n  trl", "files = !ls", "model?", "if True:\n    %env A=1", "%%time"],
)
def test_the_code_around_a_magic_keeps_its_lines(magic):
    lines = [*magic.split("\n"), "text = ('%d rows'", "        %rows)", "note = '''", "!not a command'''", "last = 1"]
    *_, text, note, last = parse(lines)[1].body
    assert ast.unparse(text) == "text = '%d rows' % rows" and note.value.value == "\n!not a command"
    assert last.lineno == len(lines)


def test_what_is_no_python_is_empty():
    text, tree = parse(["%time", "def ("])
    assert (text, tree.body) == ("", [])
