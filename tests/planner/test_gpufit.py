"""`%%gpufit`: paths, steps, interrupts, and the list of GPUs."""

import pytest

from gpumagic.dryrun.client import Simulator
from gpumagic.planner import fitting

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_child")]
ON = "--on 1GiB --context 0"
BLOCKS = (
    "model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6)])"
)


@pytest.mark.parametrize(
    ("earlier", "path", "own"),
    [
        ("import types\ncfg = types.SimpleNamespace(rows=32)", "cfg.rows", ""),
        ("", "config['data']['rows']", "config = {'data': {}}\nconfig['data']['rows'] = 32"),
        ("import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C:\n    rows: int", "cfg.rows", "cfg = C(32)"),
    ],
)
def test_a_part_of_a_variable_is_searched_past_the_values_that_the_code_refuses(nb, earlier, path, own):
    nb.run(earlier or "pass")
    nb.run(f"%%gpufit {path} -v fit {ON}\n{own}\nx = torch.empty({path}, 2**19, device='cuda').view(16, -1, 2**19)")
    assert nb.ns["fit"].largest == 496 and "Only multiples of 16" in nb.text()


def test_an_interrupt_keeps_the_answer(nb, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "rows", interrupt)
    result = nb.attempt(f"%%gpufit n --step 100 -v fit {ON}\nn = 100\nx = torch.empty(n, 2**19, device='cuda')")
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert nb.ns["fit"].largest == 500 and "`n = 500` is the largest" in nb.text()


def test_the_list_of_gpus_simulates_each_kind_of_kernels_once(nb, monkeypatch):
    trials, run = [], Simulator.run
    monkeypatch.setattr(Simulator, "run", lambda self, trial: trials.append(trial) or run(self, trial))
    nb.run("%%gpufit -v fit\nx = torch.empty(13 * 2**28, device='cuda')")
    fits = {gpu.name: gpu.fits for gpu in nb.ns["fit"].enough.gpus}
    assert fits["T4"] and fits["H100"] and not fits["RTX3060"]
    assert "the smallest known GPU that it fits is the T4" in nb.text() and "RTX3060" not in nb.text()
    assert sum(bool(trial.candidates) for trial in trials) == 3


def test_a_gpu_that_the_list_offers_with_remedies_does_fit_with_them(nb):
    cell = "model.cuda()(torch.randn(240_000, 256, device='cuda')).mean().backward()"
    nb.run(f"{BLOCKS}\n")
    nb.run(f"%%gpufit -v fit\n{cell}")
    gpu = next(gpu for gpu in nb.ns["fit"].enough.gpus if gpu.remedies)
    assert gpu.name in nb.shown[-1]["text/html"] and "more arithmetic" in nb.text()
    assert nb.measure(cell, f"--on {gpu.name}")["failure"]
    assert not nb.measure("\n".join([*gpu.remedies, cell]), f"--on {gpu.name}")["failure"]


def test_when_nothing_fits_gpufix_names_the_operator(nb):
    nb.measure("x = torch.ones(2**27, device='cuda')\ny = x.cumsum(0)\nz = x + y", "--on 2x1GiB --context 0")
    assert "The smallest peak that gpumagic can reach is 1.5 GiB. It comes when `add`" in nb.text("%gpufix")


def test_each_remedys_largest_batch_is_foreseen_and_then_confirmed(nb, monkeypatch):
    trials, run = [], Simulator.run
    monkeypatch.setattr(Simulator, "run", lambda self, trial: trials.append(trial) or run(self, trial))
    nb.run(f"{BLOCKS}\n")
    cell = "model.cuda()(torch.randn(n, 256, device='cuda')).mean().backward()"
    nb.run(f"%%gpufit n -v fit {ON}\nn = 8000\n{cell}")
    option = next(each for each in nb.ns["fit"].options if each.name == "recompute the blocks")
    own = [each for each in trials if not each.is_unlimited and any(option.line in c.text.lines for c in each.cells)]
    assert [each.values["n"] for each in own] == [8000, option.largest]
    assert not nb.measure(f"n = {option.largest}\n{option.line}\n{cell}", ON)["failure"]
    assert nb.measure(f"n = {int(option.largest * 1.15)}\n{option.line}\n{cell}", ON)["failure"]
