import json
import os
import signal
import threading
import time

import psutil
import pytest
import torch

from gpumagic.dryrun.gpu_models import parse_gpus
from tests.casebook import cases
from tests.notebook import FOUR_PARTS, MiB, findings

GiB = 2**30
slow, warm = pytest.mark.slow, pytest.mark.usefixtures("warm_child")
TRAIN = """
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler()
for x, in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4 * batch, 16)), batch, num_workers=1):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = model(x.cuda()).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("24GiB", [24]),
        ("16gb", [14.9]),
        ("2x11GiB", [11, 11]),
        ("t4, A10", [14.6, 22]),
        ("2XGtx1080ti", [10.9, 10.9]),
        ("a100-80GB", [79.1]),
        ("T4x2", [14.6, 14.6]),
        ("Tesla V100-SXM2-32GB,Tesla P100-PCIE-16GB,NVIDIA A10G", [31.7, 15.9, 22]),
        ("NVIDIA A100-SXM4-40GB,NVIDIA A100 80GB PCIe,NVIDIA H100 80GB HBM3,A10080GB", [39.5, 79.1, 79.2, 79.1]),
        ("NVIDIA GeForce RTX 4070 Ti SUPER,5090,RTX 4060 Ti 16GB,NVIDIA RTX A6000", [15.7, 31.4, 15.7, 47.5]),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition,NVIDIA B200", [95, 178.3]),
        ("NVIDIA GeForce RTX 4090 Laptop GPU 16GB,2 x RTX 3090", [15.4, 23.7, 23.7]),
    ],
)
def test_gpus(text, sizes):
    assert [gpu.capacity / GiB for gpu in parse_gpus(text)] == pytest.approx(sizes, abs=0.06)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--on Z9000", "T4, GTX1650"),
        ("--on 'RTX 4090 Laptop GPU'", "less memory"),
        ("--on 0xT4", "from 1 to 16"),
        ("--on 24", "not a known GPU"),
        ("--on T4 --context lots", "size such as 300MiB"),
        ("--on 100MiB", "would fill"),
        ("--on T4 --time-limit 0", "above 0"),
        ("--on T4 --after nothing", "not a report simulated"),
        ("--context 1GiB", "Add `--on`"),
        ("--on T4", "Cannot send `lock`"),
    ],
)
def test_a_bad_line_is_refused(nb, flags, words):
    nb.run("import threading\nlock = threading.Lock()")
    assert words in nb.refusal(f"%%gpumem {flags}\nran = lock" if "lock" in words else f"%%gpumem {flags}\nran = 1")
    assert "ran" not in nb.ns


@slow
@pytest.mark.gpus("11GiB,11GiB")
def test_a_prediction_matches_the_real_allocator_and_changes_nothing(nb):
    nb.run(
        FOUR_PARTS
        + "batch = 4096\nmodel = nn.DataParallel(Net(2048)).cuda()\nunmentioned = torch.empty(2**24, device='cuda:1')"
    )
    nb.run("%freeze -q model.a\n%recompute -q model.b")
    before = [torch.cuda.memory_allocated(gpu) for gpu in range(2)]
    predicted = nb.measure(TRAIN, "--on 2x11GiB --context 300MiB")
    assert [torch.cuda.memory_allocated(gpu) for gpu in range(2)] == before
    assert "optimizer" not in nb.ns
    real = nb.measure(TRAIN)
    assert (predicted["simulated"], predicted["steps"]) == (True, 4)
    for gpu in ("cuda:0", "cuda:1"):
        assert predicted["devices"][gpu]["peak"] == pytest.approx(real["devices"][gpu]["peak"], rel=0.02)
    assert ("unmentioned", 64 * MiB) in [(each["path"], each["bytes"]) for each in predicted["holders"]]


@slow
@pytest.mark.parametrize("case", [case.param() for case in cases("scenarios") if "foreign" not in case.header])
@warm
def test_a_scenario_has_the_same_verdict_step_and_line(nb, case):
    def verdict(report):
        return [(each["code"], each["device"], each["step"], each["line"]) for each in report["findings"]]

    (setup, cell), flags = case.of("faulty"), f"--on {case.header['gpus']} --context 300MiB"
    nb.run(f"%%gpumem -q -v setup {flags}\n{setup}")
    predicted = nb.measure(cell, f"{flags} --after setup")
    nb.run(setup)
    assert verdict(predicted) == verdict(nb.measure(cell, raises=case.header.get("raises"))) != []


@slow
def test_every_way_to_reach_a_gpu(nb):
    torch.save({"w": torch.ones(2**18)}, "weights.pt")
    code = """
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and torch.cuda.get_device_name(1) == "A10"
    n = 2**18
    numbered = torch.ones(n, device=1)
    assert torch.device(1) == numbered.device and isinstance(numbered.device, torch.device)
    legacy = torch.cuda.FloatTensor(n), torch.ones(n).type(torch.cuda.FloatTensor)
    random = torch.randn(n, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
    loaded = torch.load("weights.pt", map_location="cuda:1")
    with torch.cuda.device(1):
        current = torch.ones(n).pin_memory().cuda(non_blocking=True)
    %offload -q --undo
    torch.set_default_device("cuda")
    default = torch.ones(n), torch.tensor([1.0] * n)
    assert torch.cuda.memory_allocated(1) == 3 * 2**20 and int(torch.arange(5).sum()) == 10
    """
    report = nb.measure(code, "--on T4,A10")
    assert [device["peak"] // MiB for device in report["devices"].values()] == [5, 3]
    assert repr(nb.ns["measured"]).startswith("Predicted to fit")


@slow
@pytest.mark.gpus("11GiB")
@pytest.mark.parametrize(
    "code",
    [
        "nn.Sequential(nn.LazyLinear(4096), nn.LazyBatchNorm1d()).cuda()(torch.empty(4096, "
        "1024).cuda()).sum().backward()",
        "layer = nn.TransformerEncoderLayer(512, 8, batch_first=True).cuda().eval()\n"
        "with torch.no_grad(): y = layer(torch.empty(64, 512, 512, device='cuda'))",
        "y = torch.empty(2048, 8192, device='cuda').sort()",
        "x = torch.empty(100, 64, 1024, device='cuda')\n"
        "y = nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(x, torch.arange(100, 36, -1)))",
    ],
    ids=["lazy", "fast path", "sort", "packed"],
)
@warm
def test_operators_with_hidden_parts(nb, code):
    predicted, real = (nb.measure(code, flags)["devices"]["cuda:0"]["peak"] for flags in ("--on 11GiB", ""))
    assert predicted == pytest.approx(real, rel=0.02)


@slow
@warm
def test_a_cell_that_uses_no_gpu_says_so(nb):
    nb.measure("x = torch.ones(4, device=DEVICE)", "--on T4")
    assert repr(nb.ns["measured"]).startswith("Predicted: no GPU is used")


@slow
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torch.geqrf(x.view(1024, 1024))", "geqrf"),
        ("nn.Embedding(9, 9, sparse=True).cuda()(x.long()).sum().backward()", "sparse"),
    ],
)
@warm
def test_what_cannot_be_simulated_gives_no_number(nb, line, cause):
    report = nb.measure(f"x = torch.rand(2**20, device='cuda')\n{line}", "--on T4", gaps=True)
    assert not report["devices"]
    assert "at line 3" in report["gaps"][0] and cause in report["gaps"][0]
    assert repr(nb.ns["measured"]).startswith("No prediction")


@slow
@pytest.mark.posix
def test_an_interrupt_stops_it_and_leaves_no_process(nb):
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert isinstance(nb.attempt("%%gpumem --on T4\nwhile True: pass").error_in_exec, KeyboardInterrupt)
    time.sleep(0.1)
    assert not psutil.Process().children(recursive=True)


@slow
@warm
def test_the_python_form_predicts_an_error_without_raising(nb):
    nb.run(
        "table = torch.ones(2**20)\ndef work():\n    kept = table.cuda()\n    return torch.empty(2**33, device='cuda')"
    )
    report = json.loads(json.dumps(nb.value("gpumagic.simulate(work, on='T4').to_dict()")))
    (finding,) = findings(report, "out-of-memory")
    assert (finding["line"], finding["bytes"], finding["holder"]) == (4, 32 * GiB, "kept (in work)")
    fit = nb.value("gpumagic.largest_batch(lambda n: torch.empty(n, 2**20, device='cuda'), on='1GiB', context=0)")
    assert 0.94 * 256 <= fit.largest <= 256


@slow
@pytest.mark.gpus("1GiB")
@warm
def test_the_batch_found_runs_and_a_tenth_more_does_not(nb):
    nb.run("""
    def block():
        return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    model = nn.Sequential(nn.Sequential(*[block() for _ in range(6)]), nn.Linear(256, 1))
    """)
    cell = (
        "n = 64\nmodel.cuda()\nfor step in range(2):\n    model(torch.empty(n, 16, 256, "
        "device='cuda')).sum().backward()"
    )
    nb.run(f"%%gpufit n -v fit --context 300MiB\n{cell}")
    fit = nb.ns["fit"]
    options = {option.name: option for option in fit.options}
    assert options["recompute the blocks"].largest > 2 * fit.largest
    assert [options[name].changes_numbers for name in ("recompute the blocks", "mixed precision")] == ["no", "yes"]
    assert options["mixed precision"].largest > fit.largest and "model[0].*" in nb.shown[-1]["text/html"]
    nb.run("def work(n):\n    net = model.cuda()\n    net(torch.empty(n, 16, 256, device='cuda')).sum().backward()")
    of_function = nb.value("gpumagic.largest_batch(work, context='300MiB').options")
    assert {each.name for each in of_function if each.largest > fit.largest} >= {
        "recompute the blocks",
        "mixed precision",
    }
    nb.measure(cell.replace("64", str(fit.largest)))
    nb.measure(cell.replace("64", str(fit.largest * 11 // 10)), raises="OutOfMemoryError")


@pytest.mark.slow
@pytest.mark.gpus("4GiB", foreign="3GiB")
@warm
def test_gpufit_on_the_machines_own_gpu_leaves_a_neighbour_its_share(nb):
    cell = "n = 1\nx = torch.empty(n, 2**20, device='cuda')"
    assert "less 3.0 GiB that other processes hold" in nb.text(f"%%gpufit n -v fit --context 300MiB\n{cell}")
    nb.run(cell.replace("n = 1", "n = fit.largest") + "\ndel x")
    nb.measure(cell.replace("n = 1", "n = fit.largest * 11 // 10"), raises="OutOfMemoryError")


def test_gpufit_needs_a_number_and_a_gpu(nb):
    assert "whole number" in nb.refusal("%%gpufit nothing --on T4\npass")
    assert "one percent sign" in nb.refusal("%%gpufit org/model --on T4\npass")
    assert "Name a model" in nb.refusal("%gpufit --on T4")
    assert "no GPU to go by" in nb.refusal("%%gpufit n\nn = 1")


@pytest.mark.posix
def test_a_pytorch_without_torchscript_can_simulate(nb, monkeypatch, request):
    for name in ("trace", "script", "save"):
        monkeypatch.delattr(torch.jit, name, raising=False)
    request.getfixturevalue("warm_child")
    nb.measure("torch.ones(8, device='cuda')", "--on T4")
    assert nb.ns["measured"].fits
