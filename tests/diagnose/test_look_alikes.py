"""Cells that differ in small ways, and must get different answers."""

import pytest

from tests.notebook import MLP, findings

STEPS = "kept = {}\nfor step in range(40):\n    train_step()\n    {}"
BATCH = "get_batch(2048)[0]"
VALIDATE = """
def validate():
    total, count = 0, 0
    for _ in range(12):
        total += F.cross_entropy(model(get_batch(1024)[0]), get_batch(1024)[1]){}
        count += 1
    return float(total / count)
"""


@pytest.mark.parametrize(
    ("start", "line", "piles"),
    [
        ("[]", f"kept.append({BATCH})", True),
        ("[]", f"kept.append({BATCH}); kept = kept[-8:]", False),
        ("[]", f"kept.append({BATCH}); len(kept) > 8 and kept.pop(0)", False),
        ("[None] * 8", f"kept[step % 8] = {BATCH}", False),
        ("{}", f"kept[step] = {BATCH}", True),
        ("{}", "for n, p in enumerate(model.parameters()): kept[n] = 0.9 * kept.get(n, 0) + p.detach()", False),
        ("{}", "for n, p in model.named_parameters(): kept.setdefault(n, []).append(p.grad)", True),
        (BATCH, f"kept = torch.cat([kept, {BATCH}])", True),
        (BATCH, f"kept = torch.cat([kept, {BATCH}])[-65536:].clone()", False),
    ],
)
def test_a_pile_grows_and_a_buffer_does_not(nb, device, start, line, piles):
    nb.run(MLP)
    found = [
        each for each in nb.measure(STEPS.format(start, line))["findings"] if each["code"] != "oversized-temporary"
    ]
    assert [each["holder"] for each in found] == ["kept"] * piles


@pytest.mark.parametrize(("length", "severity"), [(8, "note"), (10_000, "problem")])
def test_graphs_in_a_deque_are_a_problem_until_it_is_full(nb, length, severity):
    nb.run(MLP + "import collections")
    report = nb.measure(STEPS.format(f"collections.deque(maxlen={length})", "kept.append(model(get_batch()[0]))"))
    assert [(each["holder"], each["severity"]) for each in report["findings"]] == [("kept", severity)]


@pytest.mark.parametrize(("ending", "holders"), [("", ["total (in validate)"]), (".item()", [])])
def test_graphs_that_a_function_kept_until_it_returned(nb, device, ending, holders):
    nb.run(MLP + VALIDATE.format(ending))
    assert [each["holder"] for each in findings(nb.measure("score = validate()"), "graph-retained")] == holders


def test_the_globals_of_the_users_own_module_and_log_records_are_named(nb, tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text("SEEN = []\ndef remember(x):\n    SEEN.append(x)")
    monkeypatch.syspath_prepend(tmp_path)
    nb.run(
        MLP + "from helpers import remember\nimport logging.handlers\nhandler = logging.handlers.BufferingHandler(99)"
    )
    nb.run("logging.getLogger('train').addHandler(handler)\nlogging.getLogger('train').propagate = False")
    for keep, holder in (("remember(", "helpers.SEEN"), ("logging.getLogger('train').error('%s', ", "handler.buffer")):
        report = nb.measure(f"for _ in range(5):\n    {keep}model(get_batch()[0]).sum())")
        assert (report["findings"][0]["holder"], report["findings"][0]["severity"]) == (holder, "problem")


@pytest.mark.gpus
def test_building_a_model_on_the_host_is_no_oversized_temporary(nb):
    nb.run("def build():\n    return nn.Sequential(*[nn.Linear(2 * 1024, 2048) for _ in range(4)])")
    assert not nb.measure("model = build().cuda()")["findings"]


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("setup", "cell", "words"),
    [
        ("a = torch.empty(3000, 64).cuda()", "(a[:, None] - a[None]).square().sum(-1)", "`torch.cdist(a, a)`"),
        ("x = torch.empty(75_000_000).cuda()", "y = (x - x.mean()) / x.std()", "`y = (x - x.mean()).div_(x.std())`"),
        ("q = torch.empty(10_000, 8).cuda()", "torch.softmax(q @ q.T / 8, -1) @ q", "scaled_dot_product_attention"),
    ],
)
def test_an_oversized_line_gets_the_form_that_avoids_it(nb, setup, cell, words):
    nb.run(setup)
    assert words in nb.measure(cell, raises="OutOfMemoryError")["findings"][0]["fix"]


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(("layers", "helps"), [(9, True), (14, False)])
def test_foreach_is_suggested_only_where_it_helps(nb, layers, helps):
    nb.run(f"model = nn.Sequential(*[nn.Linear(2048, 2048, False, 'cuda') for _ in range({layers})])")
    cell = "model(torch.ones(2048).cuda()).sum().backward()\ntorch.optim.Adam(model.parameters(){}).step()"
    assert ("foreach=False" in nb.measure(cell.format(""), raises="OutOfMemoryError")["findings"][0]["fix"]) == helps
    nb.run("model.zero_grad()\n%gpufree -q")
    assert (nb.attempt(cell.format(", foreach=False")).error_in_exec is None) == helps


@pytest.mark.parametrize(("widths", "blamed"), [((4096,) * 4, []), ((256, 256, 4096, 256), ["model[2]"])])
def test_a_block_is_dominant_only_if_its_siblings_are_smaller(nb, device, widths, blamed):
    nb.run(f"blocks = [nn.Sequential(nn.Linear(8, n), nn.GELU(), nn.Linear(n, 8)) for n in {widths}]")
    nb.run("model = nn.Sequential(*blocks).to(DEVICE)\ndel blocks")
    report = nb.measure("with torch.no_grad():\n    model(torch.ones(4096, 8, device=DEVICE))")
    assert [each["holder"][:8] for each in findings(report, "dominant-module")] == blamed


@pytest.mark.filterwarnings("ignore")
def test_what_a_scripted_models_graphs_hide_is_put_down_to_their_holder(nb):
    if not nb.value("hasattr(torch.jit, 'script')"):
        pytest.skip("this PyTorch has no TorchScript")
    nb.run(MLP + "scripted, kept, x = torch.jit.script(model), [], get_batch(1024)[0]")
    report = nb.measure("for _ in range(6):\n    kept.append(scripted(x).sum())")
    (finding,) = report["findings"]
    assert (finding["code"], finding["holder"]) == ("graph-retained", "kept")
    assert finding["bytes"] == pytest.approx(
        report["devices"]["cpu"]["end"] - report["devices"]["cpu"]["start"], rel=0.02
    )


@pytest.mark.parametrize(
    ("kept", "code"), [("model(x).sum()", "graph-retained"), ("model[:2](x).detach()[:, 0]", "tensors-retained")]
)
def test_a_leak_is_not_blamed_on_the_layer_that_made_it(nb, kept, code):
    nb.run("model, kept = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1)), []")
    report = nb.measure(f"x = torch.ones(1000, 64)\nfor _ in range(6):\n    kept.append({kept})")
    assert [each["code"] for each in report["findings"]] == [code]


@pytest.mark.parametrize("load", ["torch.load('weights', mmap=True)", "load_file('weights.safetensors')"])
def test_the_rest_of_a_mapped_checkpoint_is_not_lost_memory(nb, load):
    nb.run("weights = {'large': torch.ones(2**25), 'small': torch.ones(8)}\ntorch.save(weights, 'weights')")
    if "load_file" in load:
        pytest.importorskip("safetensors")
        nb.run("from safetensors.torch import *\nsave_file(weights, 'weights.safetensors')")
    assert not nb.measure(f"small = {load}['small']")["findings"]


@pytest.mark.parametrize(
    ("link", "words"),
    [
        ("self.again = self.__init__", "its own bound method `Sample.__init__`"),
        ("self.again = lambda: self.values", "stores a `lambda` that refers back to it"),
        ("self.owner = self", "`Sample` objects refer back"),
    ],
)
def test_a_cycles_cure_names_its_kind_of_link(nb, link, words):
    nb.run(f"class Sample:\n    def __init__(self):\n        self.values = torch.ones(2**20)\n        {link}")
    nb.run("import gc\ngc.disable()")
    (finding,) = nb.measure("for _ in range(8):\n    Sample()")["findings"]
    assert finding["code"] == "garbage-cycles"
    assert words in finding["fix"]
