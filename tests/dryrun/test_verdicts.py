"""A cell is predicted to fit only if nothing was assumed that could change a size."""

import random

import pytest

from gpumagic.dryrun.job import Cell, Course, Trial
from gpumagic.record.report import CellText

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_child")]
SMALL = "--on 256MiB --context 1MiB --time-limit 200"
SETUP = """
import numpy as np, random
from torch.utils.data import DataLoader
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 5))
def step(rows=8):
    loss = model.cuda()(torch.randn(rows, 32).cuda()).square().mean()
    loss.backward()
    return loss
def use(n): return torch.randn(n, n, device="cuda").sum()
def unknown(): return torch.randn(2000, 5, device="cuda")
"""


@pytest.fixture
def notebook(nb):
    nb.run(SETUP)
    return nb


def verdict(nb, code):
    nb.measure(code, SMALL)
    return nb.ns["measured"].fits


@pytest.mark.parametrize(
    "code",
    [
        "best = float('inf')\nif step() < best: use(9000)",
        "if step().item() < 0.01: use(9000)",
        "score = np.mean([float(step()) for _ in range(3)])\nis_poor = score > 50\nuse(9000 if is_poor else 9)",
        "right = (unknown().cpu().detach().numpy().argmax(1) == 0).mean()\nif right < 0.5: use(9000)",
        "if step() > 1:\n    if not step().item() > 0.5: use(9000)",
        "kept = []\nfor _ in range(90):\n    if unknown().argmax().item() == 1: break\n    kept.append(torch.ones(2**20).cuda())",
        "while step() > 0.1: use(9000)",
    ],
    ids=["tensor", "float", "through numpy", "array", "nested", "end of a sequence", "while"],
)
def test_both_sides_of_a_guessed_condition_are_simulated(notebook, code):
    assert verdict(notebook, code) is False
    assert "both sides of" in " ".join(notebook.ns["measured"].to_dict()["notices"])


def test_conditions_that_rest_on_no_guess_and_sides_that_raise_leave_the_verdict_alone(notebook):
    code = """
    weight, best, right = 0.0, 9.0, 0
    for epoch in range(3):
        loss = step()
        right += (unknown().argmax(1) == 0).sum().item()
        if weight > 0 or epoch > 5: use(9000)
        if loss > 1e6: step(), exit(1)
        if loss < best:
            best = loss.item()
            torch.save(model.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))
    """
    assert verdict(notebook, code.replace("exit(1)", "__import__('sys').exit(1)")) is True


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("use(unknown().argmax().item())", "guessed on line 2 set no size"),
        ("use(max(16, int(step().item() * 100)))", "guessed on line 2 set no size"),
        (
            "class Rows:\n    def __len__(self): return 10**6\n    def __getitem__(self, n): return torch.zeros(2**18)\n"
            "for n, x in enumerate(DataLoader(Rows(), 64, True)):\n    x.cuda()\n    if n == 2: break",
            "no batch of the loader on line 5 is larger",
        ),
        (
            "rows = [torch.zeros(9 + 9000 * (n == 700)) for n in range(900)]\nnext(iter(DataLoader(rows, 1, True))).cuda()",
            "draws none of its larger batches",
        ),
    ],
    ids=["an integer", "a float", "a long loader", "a shuffled loader"],
)
def test_an_assumption_makes_the_verdict_unknown_and_is_in_the_headline(notebook, code, words):
    assert verdict(notebook, code) is None
    headline = " ".join(repr(notebook.ns["measured"]).split("\n\n")[0].split())
    assert headline.startswith("Unknown whether it fits: the predicted peak is") and words in headline


def test_gpufit_and_gpufix_answer_with_the_same_assumption(notebook):
    code = "use(unknown().argmax().item())\nuse(n)"
    notebook.run("n = 100")
    assert verdict(notebook, code) is None
    (words,) = notebook.ns["measured"].to_dict()["assumptions"]
    assert words.replace("line 2", "line 1") in notebook.text("%gpufix -v fix") and notebook.ns["fix"].fits is None
    assert words in notebook.text(f"%%gpufit n -v fit {SMALL}\n{code}")
    assert notebook.ns["fit"].fits is None and 7000 < notebook.ns["fit"].largest < 8200


@pytest.mark.parametrize(
    ("setup", "code"),
    [
        ("rows = [torch.zeros(3, n, n) for n in [8] * 600 + [5000]]", "for x in DataLoader(rows): step(), x.cuda()"),
        (
            "rows = [torch.zeros(n) for n in [8] * 160 + [2**23] * 16]",
            "for x in DataLoader(rows, 16): step(), x.cuda()",
        ),
        ("lengths = np.full(2**24, 9)\nlengths[-1] = 9000", "use(int(lengths.max()))"),
        (
            "",
            "kept = []\nfor _ in range(400): kept.append(model.cuda()(torch.ones(32, 32).cuda()).detach())\nall = torch.cat(kept)\nall @ all.T",
        ),
    ],
    ids=["a late image", "buckets", "a large array", "results joined"],
)
def test_late_and_large_data_is_seen(notebook, setup, code):
    notebook.run(setup)
    assert verdict(notebook, code) is False


def test_images_that_end_in_a_fixed_size_need_not_all_be_read(notebook):
    pytest.importorskip("torchvision")
    code = """
    from torchvision import datasets, transforms as T
    images = datasets.FakeData(10**6, (3, 8, 8), transform=T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()]))
    for _, (x, y) in zip(range(20), DataLoader(images, 4, True)): step(), x.cuda()
    """
    assert verdict(notebook, code) is True


SIZES = [
    "{big} if n == {late} else 9",
    "[9, {big}][n == {late}]",
    "table[n]",
    "{{{late}: {big}}}.get(n, 9)",
    "9 + {big} * (n // {late})",
    "max(9, (n - {late}) * 20)",
    "int(array[n])",
    "next(stream)",
    "by_count()",
    "by_number(n)",
    "state.size",
    "9 + n",
]
USES = [
    "step()\nuse({size})",
    "size = {size}\nstep()\nuse(size)",
    "step()\nsize = {size}\nuse(size)",
    "step(8 * ({size}))",
    "step()\nif {size} > 20: use({big})",
    "step()\nkept.append(torch.ones({size}, 50, device='cuda'))",
]
LOOPS = [
    "for n in range(300):\n{body}",
    "n = -1\nwhile n < 299:\n    n += 1\n{body}",
    "def train():\n  for n, _ in enumerate(torch.ones(300, 2)):\n{body}\ntrain()",
    "n = -1\nfor epoch in range(10):\n  for _ in range(30):\n    n += 1\n{body}",
]
HELPERS = """
table = [{big} if n == {late} else 9 for n in range(300)]
array, stream, kept, calls = np.array(table), iter(table), [], [0]
state = type("State", (), {{"size": 9}})()
def by_count():
    calls[0] += 1
    return {big} if calls[0] % {late} == 0 else 9
def by_number(number):
    return {big} if number >= {late} else 9
"""


def generated_loop(seed):
    choose = random.Random(seed)
    numbers = {"big": choose.randrange(2000, 3000), "late": choose.randrange(150, 290)}
    size = SIZES[seed % len(SIZES)].format(**numbers)
    body = choose.choice(USES).format(size=size, **numbers)
    body = f"state.size = table[n]\n{body}" if "state" in size else body
    indented = "\n".join(f"    {line}" for line in body.split("\n"))
    return HELPERS.format(**numbers) + choose.choice(LOOPS).format(body=indented)


@pytest.mark.parametrize("seeds", [range(12), range(12, 24)], ids=str)
def test_skipping_rounds_finds_the_peak_of_the_whole_loop(notebook, seeds):
    from gpumagic.magics.notebook import Notebook
    from gpumagic.planner.setup import cell_of, make_setup
    from gpumagic.planner.simulation import simulator

    workspace, skipped = Notebook(notebook.shell), 0
    texts = [CellText(f"<ipython-input-0-{seed}>", 1, tuple(generated_loop(seed).split("\n"))) for seed in seeds]
    cells = [cell_of(workspace, text, None) for text in texts]
    mention = Cell(CellText(), "step, use, np, torch")
    with simulator(make_setup(workspace, [mention], "1GiB", 0), True) as (running, _):
        for cell in cells:
            quick = running.explore(Trial(200, cells=(cell,), explain=False))
            whole = running.run(Trial(200, cells=(cell,), explain=False, course=Course(may_skip=False)))
            assert whole.peak and not quick.assumptions, (cell.python, whole.obstacle)
            assert quick.peak == pytest.approx(whole.peak, abs=0.005 * 2**30), cell.python
            skipped += "Skipped" in " ".join(quick.notices)
    assert skipped >= len(cells) // 3


@pytest.mark.parametrize(
    "code",
    [
        "class Picture(torch.Tensor): pass\nx = torch.rand(2**20, device='cuda').as_subclass(Picture) * 2\n"
        "y = Picture(torch.ones(32)).cuda()\nassert isinstance(x, Picture) and isinstance(model.cuda()(y), Picture)",
        "model.cuda().penalty = step()* 0\ntotal = 0\nfor part in [model] * 9: total += part.penalty",
        "torch.save(model.cuda(), 'whole.pt')\nassert torch.load('whole.pt', weights_only=False)[0].weight is not model[0].weight",
        "import sys\nfor _ in sys.modules['torch.utils.data.dataloader']._MultiProcessingDataLoaderIter(DataLoader([1], num_workers=2)): step()",
    ],
    ids=["a subclass", "a sum of attributes", "a whole model saved", "workers without a loader"],
)
def test_ordinary_code_reaches_a_verdict(notebook, code):
    assert verdict(notebook, code) is True


def test_a_pretrained_model_from_an_earlier_cell(nb, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)  # The stand-in GPUs set it.
    pytest.importorskip("transformers")
    nb.run("import transformers\nmodel = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')")
    nb.measure("ids = torch.ones(4, 8).long().cuda()\nmodel.cuda().train()(ids, labels=ids).loss.backward()", "--on T4")
    assert nb.ns["measured"].fits


def test_trials_side_by_side_give_what_they_give_alone(notebook, monkeypatch):
    from gpumagic.dryrun.client import Simulator
    from gpumagic.magics.notebook import Notebook
    from gpumagic.planner.setup import cell_of, make_setup
    from gpumagic.planner.simulation import simulator

    monkeypatch.setattr(Simulator, "_lanes", lambda self: 3)
    workspace = Notebook(notebook.shell)
    lines = [f"x = torch.ones({count}, 2**18, device='cuda')" for count in (1, 2, 4)]
    lines[1] = "import os; os._exit(3)"
    cells = [cell_of(workspace, CellText("<ipython-input-0-0>", 1, (line,)), None) for line in lines]
    trials = [Trial(60, cells=(cell,), explain=False) for cell in cells]
    with simulator(make_setup(workspace, cells[:1], "1GiB", 0), True) as (running, _):
        running.look_ahead(trials)
        monkeypatch.setattr(Simulator, "_side_by_side", None)
        first, crashed, last = map(running.run, trials)
    assert (first.peak, last.peak) == (2**20, 4 * 2**20) and "crashed" in crashed.obstacle
