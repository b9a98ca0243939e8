"""Which remedy the planner takes, and where it puts it."""

import re

import pytest
import torch

from gpumagic.dryrun.client import Simulator
from gpumagic.planner.trials import Trials
from tests.notebook import MiB

pytestmark = [pytest.mark.usefixtures("warm_child"), pytest.mark.slow]
STEPS = """
for step in range(2):
    optimizer.zero_grad()
    {}.backward()
    optimizer.step()
"""
OPTIMIZER = "\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)"


def planned(nb, cell, share):
    peak = nb.measure(cell, "--on 16GiB --context 0")["devices"]["cuda:0"]["peak"]
    nb.run(f"%gpufix -q -v fix --on {int(share * peak)}B --context 0")
    found = nb.ns["fix"]
    assert found.fits and {each.proof for each in found.changes} <= {"same", "rounding"}, str(found)
    return found


def test_a_loss_module_gets_no_pieces_and_does_not_misplace_the_command(nb):
    nb.run("""
    def weights(*models):
        return [model.state_dict() for model in models]
    class Spread(nn.Module):
        def forward(self, scores):
            return scores.softmax(1).square().sin().mean()
    model, loss_of = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 64)), Spread()
    """)
    loss = "loss_of(model(torch.ones(80_000, 16, device='cuda')))"
    found = planned(nb, "model.cuda()" + OPTIMIZER + STEPS.format(loss) + "weights(model)", 0.55)
    assert found.cell.startswith("%recompute -q model --rows")


def test_once_the_peak_is_in_the_optimizers_step_no_dearer_way_to_save_activations_is_simulated(nb, monkeypatch):
    simulated, run = [], Simulator._side_by_side
    monkeypatch.setattr(Simulator, "_side_by_side", lambda self, trials: simulated.extend(trials) or run(self, trials))
    setup = """
with torch.device("cuda"):
    blocks = [nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(12)]
model = nn.Sequential(*blocks)
optimizer = torch.optim.Adam(model.parameters())"""
    found = planned(nb, setup + STEPS.format("model(torch.ones(4000, 1024, device='cuda')).mean()"), 0.5)
    assert "offload-optimizer" in [change.kind for change in found.changes]
    assert not [trial for trial in simulated if "--rows" in repr(trial)]


def test_what_a_plain_function_saves_waits_on_the_host(nb):
    nb.run("""
    def net(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.square().mean()
    """)
    cell = """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    weights = [torch.randn(32, 32).to(device).requires_grad_() for _ in range(16)]
    loss = net(torch.randn(200_000, 32).to(device), weights)
    gradients = torch.autograd.grad(loss, weights)
    """
    found = planned(nb, cell, 0.5)
    assert "save_on_cpu():\n    loss = net(" in found.cell and [each.proof for each in found.changes] == ["same"]
    nb.run(cell)
    expected = nb.ns.pop("gradients")
    nb.run(found.cell)
    torch.testing.assert_close(nb.ns["gradients"], expected, rtol=0, atol=0)


def test_what_a_derivative_saves_waits_on_the_host(nb):
    nb.run("model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(32, 32), nn.Tanh())))")
    cell = """
    x = torch.rand(100_000, 32, device="cuda", requires_grad=True)
    slope = torch.autograd.grad(model.cuda()(x).sum(), x, create_graph=True)[0]
    bend = torch.autograd.grad(slope.sum(), x, create_graph=True)[0]
    (bend.square().mean() + model(x[:16]).sum()).backward()
    """
    parts = nb.measure(cell, "--on 16GiB")["devices"]["cuda:0"]["at_peak"]
    assert parts["activations"] > 2 * parts["other"]
    assert "save_on_cpu():\n    bend = " in planned(nb, cell, 0.7).cell


def test_two_calls_in_one_round_are_no_growth(nb):
    nb.run("model, batches = nn.Conv2d(3, 19, 1), [torch.ones(8, 3, 384, 640) for _ in range(2)]")
    cell = """
    model.cuda()
    with torch.no_grad():
        for image in batches:
            image = image.cuda()
            scores = model(image).softmax(1)
            scores = (scores + model(image.flip(-1)).flip(-1).softmax(1)) / 2
            classes = scores.max(1).indices
    """
    codes = {each["code"] for each in nb.measure(cell, "--on 16GiB")["findings"]}
    assert not codes & {"tensors-retained", "second-step-growth"}


def test_the_smallest_peak_counts_a_remedy_that_is_not_enough(nb):
    nb.run("model = nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 1))")
    cell = "x = torch.ones(100_000, 512).cuda()\nmodel.cuda()(x).mean().backward()"
    nb.measure(cell, "--on 16GiB --context 0")
    nb.run("%gpufix -q -v fix --on 100MiB --context 0")
    assert nb.ns["fix"].fits is False and 195 * MiB < nb.ns["fix"].peak < 260 * MiB


def test_a_repeated_statement_is_named_by_its_cell(nb):
    nb.run("""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    def make():
        return torch.ones(2**24, device=device)
    """)
    text = nb.text("%%gpumem --on T4 --full\nx = make()")
    assert "repeated these statements" in text and "replayed" not in text and re.search(r"cell \d+, line 3", text)


def test_the_batch_of_a_recurrent_layer_is_its_second_dimension(nb):
    setup = "model = nn.Sequential(nn.Embedding(100, 32), nn.LSTM(32, 64, 2)).cuda()" + OPTIMIZER
    found = planned(nb, setup + STEPS.format("model(torch.ones(64, 1500).long().cuda())[0].mean()"), 0.5)
    assert int(found.cell.partition("--rows ")[2].split()[0]) > 200


def test_a_batch_as_wide_as_a_layer_is_still_a_batch(nb):
    setup = "model = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)).cuda()" + OPTIMIZER
    found = planned(nb, setup + STEPS.format("model(torch.ones(256, 300, 8).cuda()).mean()"), 0.5)
    assert [each.kind for each in found.changes] == ["rows"]


def test_a_model_that_is_loaded_again_at_the_end_gets_its_remedy_before_the_training(nb):
    build = "model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).cuda()"
    cell = build + OPTIMIZER + STEPS.format("model(torch.ones(60_000, 8).cuda()).mean()")
    found = planned(nb, f"{cell}{build}\nmodel(torch.ones(4, 8).cuda());", 0.5)
    assert found.cell.split("\n")[1].startswith("%recompute")


@pytest.mark.parametrize(
    ("earlier", "cell"),
    [
        ("pass", "model = train()"),
        ("pass", "best, losses = train(), []"),
        ("pass", "model = fit(build())"),
        ("pass", "runs = {'first': fit(build())}"),
        ("model = build()", "train();"),
        ("net = build()", "fit(build());"),
        ("model = build()", "model = fit(build())"),
    ],
)
def test_a_model_that_a_function_makes_gets_its_remedy_in_that_function(nb, earlier, cell):
    nb.run("""
    def build():
        return nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
    def fit(net):
        net.cuda()(torch.ones(60_000, 8).cuda()).mean().backward()
        return net
    def train():
        model = build().cuda()
        model(torch.ones(60_000, 8).cuda()).mean().backward()
        return model
    """)
    nb.run(earlier)
    found = planned(nb, cell, 0.5)
    assert [each.kind for each in found.changes] == ["rows"] and "gpumagic.recompute(" in found.cell


@pytest.mark.parametrize(("batch", "advice"), [(4, "Use a smaller batch"), (12, "--rows 3`")])
def test_inference_is_offered_no_pieces_smaller_than_their_rehearsal(nb, batch, advice):
    nb.run("model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 3, 1))")
    cell = f"with torch.no_grad():\n    model.cuda()(torch.ones({batch}, 3, 512, 512).cuda())"
    report = nb.measure(cell, f"--on {batch * 35}MiB --context 0")
    assert advice in report["findings"][0]["fix"]


def test_blocks_in_several_stages_are_chosen_at_the_first_try(nb, monkeypatch):
    tries, run = [], Trials.run
    monkeypatch.setattr(
        Trials, "run", lambda self, *args, **kwargs: tries.append(args[1]) or run(self, *args, **kwargs)
    )
    setup = """
def stage():
    parts = ([nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 64)] for _ in range(5))
    return nn.Sequential(*[nn.Sequential(*layers) for layers in parts])
model = nn.Sequential(nn.Linear(64, 64), stage(), stage(), stage()).cuda()"""
    found = planned(nb, setup + OPTIMIZER + STEPS.format("model(torch.ones(40_000, 64).cuda()).mean()"), 0.5)
    assert tries == ["the code as it is", "trying recompute"] and found.peak > 600 * MiB


def test_a_librarys_checkpointing_is_proved_although_it_drops_the_attention_cache(nb):
    pytest.importorskip("transformers")
    setup = """
from transformers import LlamaConfig, LlamaForCausalLM
config = LlamaConfig(vocab_size=99, hidden_size=256, intermediate_size=1024, num_hidden_layers=6, num_attention_heads=4)
model, ids = LlamaForCausalLM(config).cuda(), torch.ones(1, 8192, dtype=torch.long).cuda()"""
    found = planned(nb, setup + OPTIMIZER + STEPS.format("model(ids, labels=ids).loss"), 0.6)
    assert "checkpointing_enable" in found.cell and [each.proof for each in found.changes] == ["same"]
