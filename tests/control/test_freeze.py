import copy
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from IPython.core import completer
from torch import nn

import gpumagic
from tests.notebook import FOUR_PARTS

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")

SETUP = (
    FOUR_PARTS
    + """
model = Net(32)
optimizer = torch.optim.AdamW(model.parameters())

def train(steps=3):
    model.train()
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(8, 16, device=DEVICE)).square().mean().backward()
        optimizer.step()
"""
)


def frozen(model):
    return [name for name, weight in model.named_parameters() if not weight.requires_grad]


def changed_by(action, model):
    before = copy.deepcopy(model.state_dict())
    action()
    return {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}


@pytest.fixture
def model(nb):
    nb.run(SETUP)
    return nb.ns["model"]


@pytest.mark.parametrize("wrap", ["model", "torch.compile(model, backend='aot_eager')", "nn.DataParallel(model)"])
def test_nothing_in_a_frozen_part_changes_and_the_rest_trains(nb, model, wrap):
    nb.run(f"model = {wrap}\ntrain()")
    shown = nb.text("%freeze -q -v change model.a\ndisplay(change)")
    assert changed_by(nb.ns["train"], model) == {name for name in model.state_dict() if not name.startswith("a.")}
    assert all(
        words in shown
        for words in ("1,136 parameters", "4.4 KiB of gradients", "held still", "`optimizer` keeps 8.9 KiB")
    )
    nb.run("%unfreeze -q model.a")
    assert changed_by(nb.ns["train"], model) == set(model.state_dict())


def test_live_stats(nb, model):
    nb.run("%freeze -q model.a --live-stats")
    moved = {name for name in changed_by(nb.ns["train"], model) if name.startswith("a.")}
    assert moved == {"a.1.running_mean", "a.1.running_var", "a.1.num_batches_tracked"}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("model.a[0]", "a.0.weight a.0.bias"),
        ("model.a.3.bias model.d[-1].weight", "a.3.bias d.3.weight"),
        ("model.b[:2] --except model.b.1.bias", "b.0.weight b.0.bias b.1.weight"),
        ("model.*[0].bias", "a.0.bias b.0.bias c.0.bias d.0.bias"),
        ("model.c.**.bias", "c.0.bias c.1.bias c.3.bias"),
        ("model --except model.a model.b model.c model.d[:3]", "d.3.weight d.3.bias"),
        ("parts['last one'].0.bias", "d.0.bias"),
        ("holder.net.module.a[1].*", "a.1.weight a.1.bias"),
        ("compiled.module.a.0.bias compiled.b.0.bias", "a.0.bias b.0.bias"),
    ],
)
def test_paths(nb, model, paths, expected):
    nb.run("import types\nparts = {'last one': model.d}\nholder = types.SimpleNamespace(net=nn.DataParallel(model))")
    nb.run(f"compiled = torch.compile(holder.net)\n%freeze -q {paths}")
    assert frozen(model) == expected.split()


def test_the_output_shows_the_full_path(nb, model):
    nb.run("model = torch.compile(nn.DataParallel(model))\n%freeze -q -v change model.a")
    assert "`model._orig_mod.module.a`" in repr(nb.ns["change"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("model.a model.e", "There is `model.a`"),
        ("model.a modle.b", "Did you mean `model`"),
        ("model.a model.b.0.wieght", "Did you mean `model.b[0].weight`"),
        ("model.a model.b[7]", "no such entry"),
        ("model.a model.b[::0]", "step of 0"),
        ("model.a model.**.nothing", "matches nothing"),
        ("model.a model.b.1.running_mean", "is a buffer"),
        ("model.a model.zero_grad()", "not a path"),
        ("model.a model[__import__('os').abort()]", "not a path"),
        ("model.a optimizer", "not a module or a parameter"),
        ("model.a --except model.z", "matches nothing"),
        ("model.a --for 0", "1 or more"),
        ("model.a --alternate 2:x", "1 or more"),
        ("model.a --for 2 --alternate 2", "not both"),
        ("--for 2", "Name at least one"),
    ],
)
def test_a_bad_line_changes_nothing(nb, model, line, words):
    assert words in nb.refusal(f"%freeze {line}")
    assert not frozen(model)


@pytest.mark.parametrize("jedi", [True, False])
def test_tab_completes_paths(nb, model, jedi):
    nb.shell.Completer.use_jedi = jedi
    nb.run("wrapped = nn.DataParallel(model)")
    for line, expected in (
        ("%freeze wrapped.", "wrapped.c"),
        ("%unfreeze model.a model.b[0].w", ".weight"),
        ("%offload mod", "model"),
    ):
        assert any(match.endswith(expected) for match in nb.shell.complete("", line, len(line))[1])
    if hasattr(completer, "context_matcher"):
        with completer.provisionalcompleter():
            offered = [each.text for each in nb.shell.Completer.completions("%freeze model.", 14)]
        assert offered == ["model.a", "model.b", "model.c", "model.d"]


def test_a_frozen_model_copies_pickles_and_is_freed_at_once(nb, model):
    keys = list(model.state_dict())
    nb.run("gc.collect()\ngc.disable()\n%freeze model.a")
    twin = copy.deepcopy(model).train()
    assert (list(twin.state_dict()), frozen(twin)) == (keys, frozen(model))
    assert (twin.a[1].training, twin.b[1].training, twin.a[1].train() is twin.a[1]) == (False, True, True)
    assert frozen(pickle.loads(pickle.dumps(model))) == frozen(model)
    norm = weakref.ref(twin.a[1])
    del twin
    assert norm() is None


@pytest.mark.slow
def test_a_pickle_of_a_frozen_model_loads_without_gpumagic():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.warns(UserWarning, match="nothing left to train"):
        gpumagic.freeze(model)
    code = "import pickle, sys; sys.modules['gpumagic'] = None; pickle.load(sys.stdin.buffer).train()"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(model), check=True)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        ("nn.InstanceNorm1d(4, affine=True, track_running_stats=True)", "torch.randn(2, 4, 4)"),
        ("nn.utils.spectral_norm(nn.Linear(4, 4))", "torch.randn(2, 4)"),
        ("nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))", "torch.randn(2, 4)"),
        ("nn.Embedding(9, 4, max_norm=0.1)", "torch.arange(9)"),
        ("torch.ao.quantization.FakeQuantize()", "torch.randn(2, 4)"),
    ],
)
def test_what_moves_without_gradients_is_held(nb, layer, inputs):
    nb.run(f"model = nn.Sequential({layer}, nn.Linear(4, 1))\nx = {inputs}")
    model, x = nb.ns["model"], nb.ns["x"]
    for weight in model.parameters():
        nn.init.normal_(weight)
    plain = copy.deepcopy(model)
    nb.run("%freeze -q model[0]")
    assert not changed_by(lambda: model.train()(x), model)
    assert "Embedding" not in layer or torch.allclose(model(x), plain(x))
    nb.run("%unfreeze -q model[0]")
    assert changed_by(lambda: model(x), model)


def test_dropout_and_rnns_stay_in_training_mode():
    model = nn.ModuleList([nn.utils.spectral_norm(nn.LSTM(4, 4), "weight_hh_l0"), nn.Dropout(), nn.Linear(4, 4)])
    gpumagic.freeze(model, "[:2]")
    assert not changed_by(lambda: model[0](torch.randn(2, 4)), model)
    assert model[0].training and model[1].training


def test_unfreezing_restores_each_earlier_flag_and_twice_is_once(nb, model):
    model.a[0].requires_grad_(False)
    nb.run(
        "%freeze -q model.a\n%freeze -q model.a\nmodel.eval()\n%unfreeze -q model\n%unfreeze -q model\n%unfreeze -q "
        "model.a[0]"
    )
    assert frozen(model) == ["a.0.weight", "a.0.bias"]
    assert not model.a[1].training and model.train().a[1].training
    nb.run("%unfreeze -q model.a --all")
    model.b.requires_grad_(False)
    nb.run("%unfreeze -q model.b")
    assert not frozen(model)


def test_integer_lazy_and_tied_parameters(nb):
    nb.run("""
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "lazy": nn.LazyLinear(4), "head": nn.Linear(4, 9)})
    model.head.weight = model.embed.weight
    model.lazy.steps = nn.Parameter(torch.zeros(1, dtype=torch.long), requires_grad=False)
    %freeze -v change model.embed model.lazy
    """)
    assert "tied: `model.head.weight`" in repr(nb.ns["change"])
    nb.run("model.lazy(torch.ones(3))")
    assert frozen(nb.ns["model"]) == ["embed.weight", "lazy.weight", "lazy.bias", "lazy.steps"]
    nb.run("%unfreeze -q model --all")
    assert frozen(nb.ns["model"]) == ["lazy.steps"]


@pytest.mark.parametrize(
    "scheduler", ["LambdaLR(optimizer, lambda step: 0.9**step)", "OneCycleLR(optimizer, 0.1, total_steps=9)"]
)
def test_thawed_parameters_join_the_optimizer_without_breaking_its_scheduler(nb, model, scheduler):
    nb.run("%freeze -q model.a\noptimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)")
    nb.run(f"scheduler = torch.optim.lr_scheduler.{scheduler}\n%unfreeze -q model.a")
    assert len(nb.ns["optimizer"].param_groups[0]["params"]) == len(list(model.parameters()))
    assert "There is no optimizer `nope`" in nb.refusal("%unfreeze model.a --optimizer nope")
    nb.run("%unfreeze -q model.a --optimizer optimizer\n%unfreeze -q model.a --optimizer optimizer")
    assert "a.0.weight" in changed_by(lambda: nb.run("train()\nscheduler.step()"), model)
    assert len(nb.ns["optimizer"].param_groups[0]["params"]) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("setup", "path", "words"),
    [
        ("", "model", "`optimizer` has nothing left to train"),
        ("del optimizer", "model", "`model` has nothing left to train"),
        (
            "lbfgs = torch.optim.LBFGS(model.parameters())\nlbfgs.step(lambda: torch.ones(()))",
            "model.a",
            "Run `lbfgs.state.clear()`",
        ),
        (
            "Net.forward = lambda self, x: torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=True)",
            "model.a",
            "reentrant",
        ),
        (
            "Net.forward = lambda self, x: torch.utils.checkpoint.checkpoint(self.b, self.a(x), use_reentrant=False)",
            "model.a",
            None,
        ),
    ],
)
def test_traps(nb, model, capsys, setup, path, words):
    nb.run(f"{setup}\n%freeze -q {path}")
    warned = capsys.readouterr().err
    assert words in warned if words else not warned


@pytest.mark.parametrize(
    "magics", ["%%freeze -q model.a", "%%freeze -q model.a\n%%gpumem -q -v r", "%%gpumem -q -v r\n%%freeze -q model.a"]
)
def test_a_cell_freeze_lasts_one_cell_even_after_an_error(nb, model, magics):
    model.a[0].bias.requires_grad = False
    result = nb.attempt(
        f"{magics}\ntrain(2)\nduring = model.a[3].weight.requires_grad, model.a[1].training\nx = torch.ones(2**20)\n1 "
        "/ 0"
    )
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert nb.ns["during"] == (False, False)
    assert (frozen(model), model.a[1].training) == (["a.0.bias"], True)
    assert "gpumem" not in magics or nb.ns["r"].devices["cpu"].peak_line == 5


@pytest.mark.parametrize(
    ("flag", "pattern"), [("--alternate 2", "..xx..xx"), ("--alternate 1:3", ".xxx.xxx"), ("--for 3", "...xxxxx")]
)
def test_schedules_count_the_owning_optimizers_steps(nb, model, flag, pattern):
    nb.run(
        f"other = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n%freeze -q model.a {flag}\n%freeze -q model.a "
        f"{flag}"
    )
    moved = [changed_by(lambda: nb.run("other.step()\ntrain(1)"), model.a) for _ in pattern]
    assert "".join("x" if len(names) == 9 else "." if not names else "?" for names in moved) == pattern
    nb.run("%unfreeze -q model.a")
    assert all(changed_by(lambda: nb.run("train(1)"), model.a) for _ in range(5))


def test_the_python_forms(nb, model):
    nb.run(
        "with gpumagic.frozen(model, 'a', 'b', exclude='b[1:]') as change:\n    n = sum(not p.requires_grad for p in "
        "model.parameters())"
    )
    assert (nb.ns["n"], frozen(model)) == (8, [])
    nb.run("gpumagic.freeze(model.a[0], model.b[0].bias, 'model.c[0].bias')\ngpumagic.unfreeze(model.a[0].weight)")
    assert frozen(model) == ["a.0.bias", "b.0.bias", "c.0.bias"]


@pytest.mark.gpus(count=2)
def test_freezing_one_of_four_parts_lowers_the_peak_under_data_parallel(nb):
    nb.run(FOUR_PARTS + "model = nn.DataParallel(Net(4096)).cuda()\noptimizer = torch.optim.SGD(model.parameters())")
    loop = "for _ in range(4):\n    model(torch.ones(8192, 16).cuda()).sum().backward()\n    optimizer.step()"
    before = nb.measure(loop)["devices"]
    nb.run("%freeze -q model.module.a")
    after = nb.measure(loop)["devices"]
    assert all(after[gpu]["peak"] < 0.85 * before[gpu]["peak"] for gpu in ("cuda:0", "cuda:1"))
    nb.run("%freeze -q model.a --alternate 1")
    assert not [each for each in nb.measure(loop)["findings"] if each["severity"] == "problem"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert", ["torch.jit.script(plain)", "torch.fx.symbolic_trace(plain)", "torch.jit.trace(plain.eval(), x)"]
)
def test_scripted_and_traced_models(nb, convert):
    if "jit" in convert and not nb.value("hasattr(torch.jit, 'script')"):
        pytest.skip("this PyTorch has no TorchScript")
    nb.run("x, plain = torch.randn(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))")
    nb.run(f"model = {convert}\ndel plain\n%freeze -v change model[:2]\n%freeze")
    before = nb.value("model.state_dict()['1.running_mean'].clone()")
    nb.run("model.train()(x);")
    assert nb.value("[weight.requires_grad for weight in model.parameters()]") == [False] * 4 + [True] * 2
    assert nb.value("model.state_dict()['1.running_mean']").equal(before)
    assert nb.value("gpumagic.unfreeze(\"model._modules['0']\").parameters") == 20
    assert nb.value("gpumagic.holders()[0].path") == "model"
    if "jit" in convert:
        assert "it is scripted" in nb.refusal("%recompute model[2]")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.count += 1
        return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "tensor"),
    [
        pytest.param(
            lambda x: torch.jit.trace(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), x),
            "num_batches|running_mean",
            marks=needs_torchscript,
        ),
        (
            lambda x: torch.export.export(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), (x,)).module(),
            "num_batches",
        ),
        pytest.param(
            lambda x: torch.jit.script(nn.Sequential(nn.Linear(4, 4), Counter())), "count", marks=needs_torchscript
        ),
        (lambda x: nn.Sequential(nn.Linear(4, 4), nn.EmbeddingBag(4, 4, max_norm=1)), "weight"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(convert, tensor):
    model = convert(torch.randn(4, 4))
    with pytest.raises(ValueError, match=rf"\.({tensor})\w*` would still change"):
        gpumagic.freeze(model)
    assert all(weight.requires_grad for weight in model.parameters())
    if tensor != "weight":
        assert gpumagic.freeze(model, live_stats=True).parameters


FILTERED = "torch.optim.SGD([each for each in {}.parameters() if each.requires_grad], 0.1)"


def test_a_schedule_joins_the_nearest_optimizer_that_was_built_without_it(nb):
    nb.run("model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 1))")
    nb.run(f"%freeze -q model[0][0] --for 3\nfar, near = {FILTERED.format('model[1]')}, {FILTERED.format('model[0]')}")
    nb.run(
        "def step(): model(torch.ones(4)).backward(); far.step(); near.step(); return model[0][0].bias.requires_grad"
    )
    assert [nb.value("step()") for _ in range(4)] == [False, False, True, True]
    assert nb.value("list(map(id, near.param_groups[0]['params'])) == list(map(id, model[0].parameters()))")
    assert nb.value("len(far.param_groups[0]['params'])") == 2


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        ("torch.optim.LBFGS(model[1].parameters(), max_iter=1)", "LBFGS"),
        ("torch.optim.SGD([torch.ones(1)])", "other tensors"),
    ],
)
def test_a_schedule_that_cannot_end_says_so(nb, capsys, optimizer, words):
    nb.run(
        f"model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))\n%freeze -q model[0] --for 1\noptimizer = {optimizer}"
    )
    nb.run(
        "def loss(): value = model(torch.ones(4)); value.backward(); return value.detach()\nfor _ in range(3): "
        "optimizer.step(loss)"
    )
    said = capsys.readouterr().err
    assert said.count("`model[0]` stays frozen and will NOT train") == 1 and words in said
