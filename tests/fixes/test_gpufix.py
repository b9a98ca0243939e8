"""`%gpufix`, in a kernel where the cell has already failed."""

import re
import sys

import pytest
import torch

from gpumagic.internals import cuda
from tests.notebook import MLP, MiB

pytestmark = pytest.mark.usefixtures("warm_child")
slow, small_gpu = pytest.mark.slow, pytest.mark.gpus("1GiB")
BLOCKS = """
def block():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
model = nn.Sequential(*[block() for _ in range(8)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TRAIN = """
for step in range(3):
    x = torch.ones({rows}, 256, device="cuda")
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


def fix(nb, flags=""):
    nb.run(f"%gpufix -v fix {flags}")
    return nb.ns["fix"]


@slow
@small_gpu
def test_a_cell_that_failed_without_any_magic_is_fixed_with_the_fewest_blocks(nb):
    nb.run(BLOCKS)
    nb.attempt(cell := TRAIN.format(rows=11_000))
    assert "`%gpufix`" in nb.text()
    nb.shell.set_next_input = (inserted := []).append
    found = fix(nb)
    assert inserted == [found.cell] and (found.fits, [each.kind for each in found.changes]) == (True, ["recompute"])
    assert "inserted below" in nb.text() and "earlier out-of-memory error" in nb.text()
    assert "not in force" in nb.text("%recompute")
    assert nb.measure(found.cell)["devices"]["cuda:0"]["peak"] == pytest.approx(found.peak, rel=0.02)
    blocks = int(found.cell.partition("[:")[2].partition("]")[0])
    nb.run("%recompute -q --undo")
    nb.measure(f"%recompute -q model[:{blocks - 2}]{cell}", raises="OutOfMemoryError")


@slow
@small_gpu
def test_two_causes_get_two_changes_and_a_function_is_defined_again(nb):
    nb.run(BLOCKS)
    nb.run("""
    def epoch(history):
        for step in range(4):
            x = torch.ones(11_000, 256, device="cuda")
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            history.append(model(x[:2000]).mean())
    """)
    nb.measure("history = []\nepoch(history)", raises="OutOfMemoryError")
    found = fix(nb, "measured")
    assert [each.kind for each in found.changes] == ["no-grad", "recompute"] and found.fits
    assert "def epoch(history):" in found.cell and all(each.saves for each in found.changes)
    assert nb.measure(found.cell)["steps"] == 4 == len(nb.ns["history"])


@slow
def test_a_prediction_is_fixed_for_its_own_gpus_or_within_a_goal(nb, monkeypatch):
    nb.measure(BLOCKS + TRAIN.format(rows=3000), "--on 1GiB --context 300MiB")
    assert (fix(nb).changes, nb.ns["fix"].fits) == ((), True) and "nothing to fix" in nb.text()
    nb.shell.set_next_input = (inserted := []).append
    monkeypatch.setattr(cuda, "has_driver", lambda: False)
    found = fix(nb, "--within 100MiB")
    assert inserted == [f"%%gpumem --on 1GiB --context 300MiB\n{found.cell}"]
    assert found.fits and found.peak <= 100 * MiB and {each.cost for each in found.changes} == {"slower"}


@slow
def test_an_edit_to_a_file_comes_as_a_diff(nb, tmp_path, monkeypatch):
    source = (
        "def score(model, x, "
        "kept):\n    for _ in range(6):\n        kept.append(model(x).sum())\n    model(x).sum().backward()\n"
    )
    (tmp_path / "helpers.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    nb.run(MLP + "import helpers\nx = get_batch()[0]")
    nb.measure("kept = []\nhelpers.score(model, x, kept)")
    found = fix(nb)
    assert found.diffs, repr(found)
    assert "+    with torch.no_grad():" in found.diffs[0] and "+import torch" in found.diffs[0]
    assert "keeps none of those graphs" in nb.text() and (tmp_path / "helpers.py").read_text() == source


@slow
@small_gpu
def test_a_cell_that_cannot_be_simulated_gets_an_unchecked_fix(nb):
    nb.run(BLOCKS + "import threading\nlock = threading.Lock()")
    nb.measure("lock.locked()" + TRAIN.format(rows=11_000), raises="OutOfMemoryError")
    found = fix(nb)
    assert (found.fits, found.peak) == (None, None) and "Not checked: Cannot send `lock`" in nb.text()
    nb.run(found.cell)


@slow
def test_the_python_form_corrects_a_block(nb):
    nb.run(MLP)
    nb.run("""
    with gpumagic.measure() as report:
        kept = []
        for _ in range(6):
            kept.append(model(get_batch()[0]).sum())  # <b>
    """)
    found = nb.value("gpumagic.fix(report)")
    assert "measure" not in found.cell and "&lt;b&gt;" in found._repr_html_()
    nb.run(found.cell)
    assert [each.requires_grad for each in nb.ns["kept"]] == [False] * 6


@pytest.mark.parametrize(
    ("before", "line", "words"),
    [
        ("", "", "no cell to fix yet"),
        ("", "nothing", "neither a stored report nor a file"),
        ("%gpumem -q 1", "--within lots", "size such as 8GiB"),
        ("%gpumem -q 1", "--within 1GiB", "this cell used none"),
        ("%gpumem -q 1", "--on Z9000", "not a known"),
    ],
)
def test_a_bad_line_is_refused(nb, before, line, words):
    nb.run(before)
    assert words in nb.refusal(f"%gpufix {line}")


@small_gpu
@pytest.mark.parametrize("flags", ["", "--keep-frames"])
def test_an_earlier_failures_frames_are_released_first(nb, flags):
    nb.run("def greedy(n):\n    held = torch.empty(n, 2**20, dtype=torch.uint8, device='cuda')\n    return held + held")
    nb.attempt("greedy(400)")
    report = nb.measure("x = greedy(100)", flags)
    assert report["devices"]["cuda:0"]["start"] == (400 * MiB if flags else 0)
    assert ("held 400 MiB, which was released first" in " ".join(report["notices"])) != bool(flags)


@small_gpu
def test_a_rerun_tells_what_it_made_from_what_it_inherited(nb):
    cell = "history = [torch.empty(2**23, device='cuda') for _ in range(8)]"
    nb.run(f"%%gpumem -q -v first\n{cell}")
    nb.run(f"%%gpumem --vs first -v second\n{cell}")
    assert "(256 MiB made by this run, 256 MiB inherited)" in nb.text()
    assert "What the run itself made: no change" in nb.text()
    assert [(each.holder, each.severity) for each in nb.ns["second"].findings if each.code == "stale-variables"] == [
        ("history", "note")
    ]


@small_gpu
def test_a_run_that_failed_earlier_is_no_saving(nb):
    nb.run(BLOCKS + "x = torch.ones(6000, 256, device='cuda')")
    nb.run("%%gpumem -q -v whole\nmodel(x).sum().backward()")
    nb.attempt("%%gpumem --vs whole -v failed\ntorch.empty(2**30, device='cuda')")
    text = nb.text()
    assert "This run ran out of memory" in text and not re.search(r"[-+]\d+%", text) and "different moments" in text
    nb.run("%%gpumem --vs failed\nmodel(x).sum().backward()")
    assert "`failed` ran out of memory. This run got to its end" in nb.text()


def test_what_a_script_left_behind_is_named_and_freed(nb, tmp_path):
    (tmp_path / "script.py").write_text("import torch\nlarge = torch.ones(2**22)")
    nb.run("%run script.py\ndel large")
    (finding,) = nb.measure("pass")["findings"]
    assert finding["holder"] == "%run" and "restart" not in finding["fix"]
    assert nb.value("gpumagic.free().tensors") == {"cpu": 16 * MiB} and not torch.cuda.is_initialized()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Code has no columns before Python 3.11.")
def test_of_two_calls_in_one_statement_the_one_that_needs_no_graph_is_changed(nb):
    nb.run("nets = [nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8)) for _ in range(2)]")
    line = "loss = [nets[0](x).sum(), kept.append(nets[-1](x))][0]"
    cell = f"kept, x = [], torch.ones(512, 8)\nfor step in range(6):\n    {line}\n    loss.backward()"
    codes = [edit["code"] for each in nb.measure(cell)["findings"] for one in each["changes"] for edit in one["edits"]]
    assert line.replace("nets[-1]", "torch.no_grad()(nets[-1])") in codes


def test_a_tensor_that_is_made_without_a_graph_is_not_detached(nb):
    nb.run("net = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8))")
    cell = """
sums = {key: torch.zeros(8) for key in "ab"}
for step in range(8):
    for total in sums.values():
        total.add_(net(torch.ones(512, 8)).sum(0))
"""
    fixes = [each["fix"] for each in nb.measure(cell.strip())["findings"]]
    assert fixes and not any("zeros(8).detach" in fix for fix in fixes)
