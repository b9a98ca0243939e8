"""Setting the arguments of a call, however it is written and wherever it is."""

import pytest

from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.patching import patched
from gpumagic.magics.notebook import Notebook
from gpumagic.record.census import Census

CLASSES = """
class Settings:
    def __init__(self, folder="", batch=8, steps=1): self.batch, self.steps = batch, steps
class Runner:
    def __init__(self, settings): self.settings, self.extras = settings, []
    def fit(self): global fits; fits += 1
fits = 0
"""
MAKER = Maker(("Settings",), ("settings", "runner"), ("folder", "batch", "steps"))


def fixed(nb, cell):
    nb.measure(cell)
    trace = nb.ns["measured"]._trace
    edits = set_arguments(Evidence(trace, Census()), (MAKER, {"batch": "2", "steps": "4"}))
    return patched(trace.cell, edits, Notebook(nb.shell).read).source if all(edits) else None


@pytest.mark.parametrize(
    "cell",
    [
        "runner = Runner(Settings())",
        "runner = Runner(Settings('é', 8))",
        "size = 8; runner = Runner(Settings(batch=size)); kept = 1",
        "given = {'batch': 8}\nsettings = Settings(**given)\nrunner = Runner(settings)",
        "if True:\n    settings = Settings(\n        'out', "
        " # Kept.\n        batch=8,\n    )\nrunner = Runner(settings)",
        "def make():\n    return Runner(Settings(steps=1))\nrunner = make()",
    ],
)
def test_in_the_cell(nb, cell):
    nb.run(CLASSES)
    source = fixed(nb, cell)
    nb.run(source)
    assert vars(nb.ns["runner"].settings) == {"batch": 2, "steps": 4}
    assert ("# Kept." in source) == ("# Kept." in cell)


def test_an_object_from_an_earlier_cell_is_not_made_again(nb):
    nb.run(CLASSES)
    nb.run("settings = Settings()\nrunner = Runner(settings)")
    assert fixed(nb, "runner.fit()") is None


def test_an_argument_keeps_the_spelling_that_the_call_has(nb):
    nb.measure("settings = dict(torch_dtype=32)")
    trace = nb.ns["measured"]._trace
    (edit,) = set_arguments(Evidence(trace, Census()), (Maker(("dict",), ("settings",)), {"dtype": "16"}))
    assert edit.text == "settings = dict(torch_dtype=16)"


def test_an_ambiguous_call_gets_no_edit(nb):
    nb.run(CLASSES)
    assert fixed(nb, "runners = [Runner(Settings()), Runner(Settings())]") is None
