"""Whatever `%gpufix` calls the same gives the same values, and a change that does not is caught."""

import os
from contextlib import contextmanager

import pytest
import torch

from gpumagic.fixes.patching import Patched
from gpumagic.magics.notebook import Notebook as Workspace
from gpumagic.planner.proof import Prover
from gpumagic.planner.setup import cell_of, make_setup
from gpumagic.planner.simulation import simulator
from gpumagic.planner.trials import Trials
from gpumagic.record.report import CellText
from tests.fixes import programs
from tests.notebook import MiB

pytestmark = [pytest.mark.usefixtures("warm_child"), pytest.mark.slow]
VARIABLES = ("out", "loss", "history", "outputs", "norms", "terms", "total", "correct")


def outcome(nb, capsys, setup, cell):
    nb.run(setup)
    capsys.readouterr()
    nb.run(cell)
    model, optimizer = nb.ns["model"], nb.ns["optimizer"]
    return {
        "printed": [float(each) for each in capsys.readouterr().out.split()],
        "weights": model.state_dict(),
        "gradients": [each.grad for each in model.parameters()],
        "state": [each.get("momentum_buffer") for each in optimizer.state.values()],
        "rate": optimizer.param_groups[0]["lr"],
        "trainable": [each.requires_grad for each in model.parameters()],
        **{name: nb.ns[name] for name in VARIABLES},
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUMAGIC_TEST_PROGRAMS", "4"))))
def test_a_generated_program_is_fixed_with_the_same_values(nb, capsys, seed):
    setup, cell = programs.generate(seed)
    nb.run(setup)
    peak = nb.measure(cell, "--on 1GiB --context 1MiB")["devices"]["cuda:0"]["peak"]
    nb.run(f"%gpufix -q -v fix --within {int(0.8 * peak / MiB)}MiB")
    fix = nb.ns["fix"]
    assert fix.fits and {each.proof for each in fix.changes} <= {"same", "rounding"} and fix.changes, repr(fix)
    is_exact = {each.proof for each in fix.changes} == {"same"}
    before, after = (outcome(nb, capsys, setup, each) for each in (cell, fix.cell))
    torch.testing.assert_close(after, before, **{"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-3, "atol": 1e-4})


SETUP = """
model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 8))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
data, labels = torch.randn(4096, 32), torch.randint(8, (4096,))
"""
CELL = """model.cuda()
history, best = [], None
for step in range(40):
    x, y = data.cuda(), labels.cuda()
    optimizer.zero_grad()
    out = model(x)
    extra = out.square().mean()
    loss = F.cross_entropy(out, y, ignore_index=3) + extra
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    history.append(loss)
    print(model[0].weight.grad.norm().item())
    if loss < 0.01:
        best = out.clone()
    if step == 30:
        torch.save(out, "out.pt")"""
WRONG = [
    ("+ extra", "+ extra.detach()"),
    (", ignore_index=3", ""),
    ("out = model(x)", "out = torch.cat([model(part) for part in x.split(1024)])"),
    ("out = model(x)", "out = model(x.half().float())"),
    ("out = model(x)", "out = model(x.flip(0))"),
    ("out = model(x)", "torch.rand(9000, device='cuda'); out = model(x)"),
    ("    optimizer.zero_grad()\n", ""),
    ("    optimizer.step()", "    optimizer.step(); optimizer.zero_grad(False)"),
    ("(), 1.0)", "(), 2.0)"),
    ("    scheduler.step()\n", ""),
    ("history.append(loss)", "history.append(extra)"),
    ("history.append(loss)", "history = [loss]"),
    ("grad.norm()", "grad.sum()"),
    ("best = out.clone()", "best = out.relu()"),
    ("torch.save(out,", "torch.save(out.half(),"),
    ("range(40)", "range(39)"),
    ("model.cuda()", "model.cuda().eval()"),
    ("model.cuda()", "model.cuda()[3].bias.requires_grad_(False)"),
    ("model.cuda()", "optimizer = torch.optim.Adam(model.cuda().parameters())"),
    ('"out.pt")', '"out.pt")\ndel out'),
    # An equivalence covers only its own code.
    ("model.cuda()", "gpumagic.recompute(model.cuda()[0], rows=512); model[2].p = 0.1"),
]
RIGHT = [
    ("history.append(loss)", "history.append(loss.detach())", "same"),
    ("    out = model(x)", "    out = None\n    out = model(x)", "same"),
    ("model.cuda()", "gpumagic.recompute(model.cuda())", "same"),
    ("model.cuda()", "gpumagic.recompute(model.cuda()[3], rows=512)", "rounding"),
]


@contextmanager
def proving(nb, text):
    """Gives a function that replaces a part of the cell, and says what the proof calls that."""
    workspace, lines = Workspace(nb.shell), tuple(text.split("\n"))
    cell = cell_of(workspace, CellText("<cell>", 1, lines), None)
    setting = make_setup(workspace, [cell], "T4", None)
    with simulator(setting, quiet=True) as (running, tell):
        trials = Trials(workspace, setting, running, 300, tell)
        prover, before = Prover(trials), trials.explore(trials.run(Patched(lines), ""))

        def proof(old, new):
            assert old in text
            after = trials.run(Patched(tuple(text.replace(old, new).split("\n"))), "", before)
            assert after.result.trace, after.result.obstacle
            return prover.in_full(before, after, before.result.courses).proof

        yield proof


def test_every_planted_wrong_change_is_caught_and_every_right_one_passes(nb):
    nb.run(SETUP)
    with proving(nb, CELL) as proof:
        assert [each for each in WRONG if proof(*each) != "differs"] == []
        assert [proof(old, new) for old, new, _ in RIGHT] == [each[2] for each in RIGHT]


@pytest.mark.gpus
def test_a_table_that_was_on_the_gpu_before_the_cell_is_the_same_in_a_copy(nb):
    nb.run("""
    class Placed(nn.Linear):
        def forward(self, x):
            rows = self.positions[: len(x)]
            return super().forward((x + rows).masked_fill(rows < 0, 0)).tanh() * rows[0, 0].exp()
    model = Placed(256, 8)
    model.register_buffer("positions", torch.randn(200, 256))
    model.cuda()
    """)
    with proving(nb, "pass\nmodel(torch.ones(40, 256).cuda()).sum().backward()") as proof:
        assert proof("pass", "gpumagic.recompute(model)") == "same"
        assert proof("pass", "model.positions = model.positions.cpu().cuda()") == "same"
        assert proof("pass", "model.positions = model.positions.clone().add_(1)") == "differs"
        assert proof("pass", "model.positions = model.positions.clone(); model.positions[3] = 1") == "differs"


def test_a_loop_over_an_optimizers_groups_hides_none_of_their_settings(nb):
    nb.run("model = nn.Linear(4, 4)\noptimizer = torch.optim.Adam([{'params': model.weight}, {'params': model.bias}])")
    with proving(nb, "pass\nmodel.cuda()(torch.ones(4).cuda()).sum().backward()\noptimizer.step()") as proof:
        assert proof("pass", "for group in optimizer.param_groups: pass") == "same"
        assert proof("pass", "for group in optimizer.param_groups: group['betas'] = (0.5, 0.9)") == "differs"


@pytest.mark.parametrize("load", ["torch.load", "load_file"])
def test_a_checkpoint_is_not_read_and_yet_another_weight_is_caught(nb, tmp_path, monkeypatch, load):
    monkeypatch.chdir(tmp_path)
    if load == "load_file":
        pytest.importorskip("safetensors")
        nb.run("from safetensors.torch import load_file, save_file as save")
    nb.run(f"""
    for name in ("first", "second"):
        {"torch.save" if load == "torch.load" else "save"}({{key: torch.randn(4096, 2048) for key in "ab"}}, name)
    """)
    cell = f"""weights = {load}("first")
pass
out = weights["a"].cuda() @ weights["b"].cuda().T
maps = open("/proc/self/smaps").read().partition("/first\\n")[2]
del weights, maps"""
    with proving(nb, cell) as proof:
        resident = 'int(maps.split("Rss:")[1].split()[0])'
        assert proof("del weights", f"assert {resident} < 16_000; del weights") == "same"
        assert proof('["a"].cuda()', '["a"].clone().cuda()') == "same"
        assert proof('"first")', '"second")') == "differs"
        assert proof('["a"]', '["b"]') == "differs"
        assert proof("pass", 'weights["a"].data[77, 5] = 0') == "differs"


def test_a_kept_loss_term_is_not_detached(nb):
    nb.run("gate, head = nn.Linear(64, 8), nn.Linear(64, 1)\nx = torch.randn(20_000, 64)")
    nb.run("optimizer = torch.optim.SGD([*gate.parameters(), *head.parameters()], lr=0.1)")
    report = nb.measure("""
    terms = []
    for step in range(60):
        optimizer.zero_grad()
        terms.append(gate(x).softmax(1).mean(0).square().sum())
        (head(x).square().mean() + terms[-1]).backward()
        optimizer.step()
    """)
    assert ".detach()" in report["findings"][0]["fix"]
    nb.shell.set_next_input = (inserted := []).append
    text = nb.text("%gpufix")
    assert inserted == [] and "Not used: `terms.append" in text and "It changes `gate`" in text
    assert "nothing to fix" not in text


def test_a_cell_is_inserted_once_and_only_if_it_fits(nb):
    nb.run("model = nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 1))")
    cell = "model.cuda()(torch.ones(30_000, 16).cuda()).sum().backward()"
    peak = nb.measure(cell, "--on 1GiB --context 1MiB")["devices"]["cuda:0"]["peak"]
    nb.shell.set_next_input = (inserted := []).append
    assert "No cell was inserted" in nb.text("%gpufix --within 1MiB") and inserted == []
    assert "does not fit" in nb.text()
    for _ in range(2):
        nb.run(f"%gpufix --within {int(0.8 * peak / MiB)}MiB")
    assert len(inserted) == 1
