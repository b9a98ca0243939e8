import subprocess
import sys

import pytest

from gpumagic.magics.gpumem import PARSER
from tests.notebook import rise


def hooks(shell):
    events = {name: len(callbacks) for name, callbacks in shell.events.callbacks.items()}
    return len(shell.input_transformers_cleanup), events, len(shell.configurables)


def test_loading_twice_reloading_and_unloading_are_clean(nb):
    loaded = hooks(nb.shell)
    nb.run("%load_ext gpumagic\n%reload_ext gpumagic\ngpumagic.load_ipython_extension(get_ipython())")
    assert hooks(nb.shell) == loaded
    nb.run("%%gpumem\npass")
    assert len(nb.shown) == 1
    nb.run("%unload_ext gpumagic")
    assert hooks(nb.shell) != loaded
    assert not [
        name for kind in nb.shell.magics_manager.magics.values() for name in kind if "gpu" in name or "freeze" in name
    ]
    assert "not found" in nb.refusal("%%gpumem\npass")
    nb.run("%load_ext gpumagic")
    assert hooks(nb.shell) == loaded


def test_unloading_inside_a_measured_cell_ends_the_measurement(nb):
    assert rise(nb.measure("x = torch.ones(1024)\n%unload_ext gpumagic")) == 4096


@pytest.mark.slow
def test_loading_does_not_import_torch():
    code = (
        "import sys, IPython; s = IPython.InteractiveShell(); s.run_cell('%load_ext gpumagic\\n1/0'); print('torch' "
        "in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_help_explains_every_flag_with_an_example(nb, capsys):
    nb.run("%%gpumem?")
    shown = capsys.readouterr().out
    for action in PARSER._actions:
        assert action.option_strings[0] in shown
        assert action.option_strings[0] in PARSER.examples


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--frobnicate", "unrecognized arguments: --frobnicate"),
        ("--det 3", "unrecognized"),
        ("--detail 0", "1 or more"),
        ("--detail some", "1 or more"),
        ("-v", "expected one argument"),
        ("-v 2x", "not a variable name"),
        ("-v class", "not a variable name"),
        ("--save report.txt", ".json, .html or .pickle"),
        ("--save missing/report.json", "there is no folder"),
        ("--save folder.json", "it is a folder"),
        ("--save /proc/report.json", "Cannot save"),
        ("--save 'open.json", "not closed"),
    ],
)
def test_a_bad_line_is_refused_before_the_cell_runs(nb, tmp_path, flags, words):
    (tmp_path / "folder.json").mkdir()
    assert words in nb.refusal(f"%%gpumem {flags}\nran = True")
    assert "ran" not in nb.ns
    assert rise(nb.measure("x = torch.ones(1024)")) == 4096


def test_the_line_magic_needs_a_statement_and_known_flags(nb):
    assert "needs a statement" in nb.refusal("%gpumem -q")
    assert "unrecognized" in nb.refusal("%gpumem --nope ran = True")


def test_checking_for_complete_input_starts_nothing(nb):
    assert nb.shell.check_complete("%%gpumem\nx = 1\n\n")[0] == "complete"
    nb.shell.transform_cell("%%gpumem\nx = 1")
    nb.run("pass")
    assert not nb.shown
