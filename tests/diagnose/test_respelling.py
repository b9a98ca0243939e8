"""The same fault, written another way, gets the same finding."""

import pytest

from tests.casebook import fixed_cells
from tests.notebook import MLP, MiB, findings

LOOPS = {
    "for": "kept = []\nfor step in range(12):\n    train_step()\n    kept.append(VALUE)",
    "while": "kept = []\nwhile len(kept) < 12:\n    train_step()\n    kept += [VALUE]",
    "a key": "kept = {}\nfor step in range(12):\n    train_step()\n    kept['step%d' % step] = VALUE",
    "comprehension": "kept = [(train_step(), VALUE)[1] for _ in range(12)]",
    "several lines": "kept = []\nfor step in range(12):\n    train_step()\n    kept.append(\n        VALUE\n    )",
    "a helper": "def log(store, value):\n    store.append(value)\nkept = []\nfor step in range(12):\n    train_step()\n"
    "    log(kept, VALUE)",
    "a method": "class Log:\n    def __init__(self):\n        self.rows = []\n    def add(self, row):\n"
    "        self.rows.append(row)\nkept = Log()\nfor step in range(12):\n    train_step()\n    kept.add(VALUE)",
    "no step": "kept = []\nfor step in range(12):\n    kept.append(VALUE)",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_pile(nb, device, loop):
    nb.run(MLP)
    (finding,) = nb.measure(LOOPS[loop].replace("VALUE", "get_batch(4096)[0]"))["findings"]
    assert (finding["code"], finding["holder"][:4], finding["bytes"]) == ("tensors-retained", "kept", 12 * MiB)
    assert finding["growth_per_step"] == MiB


@pytest.mark.parametrize("loop", LOOPS)
def test_graphs_that_no_backward_pass_uses(nb, loop):
    nb.run(MLP)
    cell = LOOPS[loop].replace("VALUE", "model(get_batch()[0]).sum()")
    (finding,) = findings(nb.measure(cell), "graph-retained")
    assert (finding["holder"][:4], finding["severity"]) == ("kept", "problem")
    report = nb.measure(fixed_cells(nb, [cell], finding["changes"][0])[0].replace("kept =", "del kept\nkept =", 1))
    assert not findings(report, "graph-retained") and report["steps"] == 12


def test_an_unbounded_cache_in_a_plain_loop(nb):
    cell = (
        "import functools\n@functools.lru_cache({})\ndef mask(n):\n    return torch.ones(2**18)\nfor n in "
        "range(40):\n    mask(n)"
    )
    assert [each["holder"] for each in nb.measure(cell.format("None"))["findings"]] == ["mask"]
    nb.run("del mask")
    assert not nb.measure(cell.format("4"))["findings"]


def test_hidden_state_that_is_carried_through_retained_graphs_in_one_step(nb):
    nb.run("""
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.state = nn.Linear(512, 512), torch.zeros(256, 512)
        def forward(self):
            self.state = self.linear(self.state).tanh()
            return self.state
    model = Cell()
    optimizer = torch.optim.SGD(model.parameters())
    """)
    cell = "for _ in range(8):\n    model().sum().backward(retain_graph=True)\noptimizer.step()"
    (finding,) = findings(nb.measure(cell), "graph-retained")
    assert finding["holder"] == "model.state" and "model.state = model.state.detach()" in finding["fix"]


def test_growth_inside_a_librarys_running_call(nb):
    library = (
        "def predict(model, x):\n out = []\n for _ in range(12): out.append(model[0](x).detach())\n return len(out)"
    )
    nb.run(MLP + f"library = {{'__name__': 'library'}}\nexec({library!r}, library)\nx = get_batch(2048)[0]")
    (finding,) = findings(nb.measure("library['predict'](model, x)"), "tensors-retained")
    assert finding["holder"] == "out (in predict)"


BACKBONE = """
model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Linear(8, 2))
def train(optimizer, before_step=lambda: None):
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        before_step()
        optimizer.step()
everything = lambda: torch.optim.AdamW(model.parameters())
"""


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("for p in model[0].parameters(): p.require_grad = False\ntrain(everything())", "`require_grad = False`"),
        ("[setattr(p, 'requiresGrad', False) for p in model[0].parameters()]\ntrain(everything())", "`requiresGrad"),
        ("model[0].requires_grad = False\ntrain(everything())", "only from parameters"),
        ("model[0].requires_grad_(False)\ntrain(everything())", "running statistics still change"),
        ("train(everything(), lambda: model[0][0].weight.grad[:4].zero_())", "weight decay"),
        ("model[0][0].weight.register_hook(lambda g: g * torch.eye(8))\ntrain(everything())", "weight decay"),
        ("model[0].requires_grad_(False).eval()\ntrain(everything())", None),
        ("%freeze -q model[0] --live-stats\ntrain(everything())", None),
        ("train(everything(), lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3))", None),
        ("model[0][0].weight.register_hook(lambda g: g * 2)\ntrain(everything())", None),
    ],
)
def test_freezing_by_hand(nb, cell, words):
    nb.run(BACKBONE)
    found = nb.measure(cell)["findings"]
    assert [(each["code"], each["holder"][:8], words in each["message"]) for each in found] == [
        ("not-frozen", "model[0]", True)
    ] * bool(words)


@pytest.mark.parametrize("in_the_cell", [False, True])
def test_weights_that_were_unfrozen_after_the_optimizer_was_built(nb, in_the_cell):
    build = "model[0].requires_grad_(False)\noptimizer = torch.optim.SGD(model[1].parameters(), 0.1)\n"
    cells = [
        BACKBONE + build * (not in_the_cell),
        build * in_the_cell + "for p in model[0].parameters():\n    p.requires_grad = True\ntrain(optimizer)",
    ]
    nb.run(cells[0])
    (finding,) = nb.measure(cells[1])["findings"]
    assert finding["severity"] == "problem" and "%freeze" not in finding["fix"]
    fixed = fixed_cells(nb, cells, finding["changes"][0])
    nb.run(fixed[0])
    before = nb.ns["model"][0][0].weight.clone()
    assert not nb.measure(fixed[1])["findings"] and not before.equal(nb.ns["model"][0][0].weight)
