import pytest
import torch

from gpumagic.capture.host.host_warning import Pressure
from gpumagic.internals.host_limit import host_room
from tests.casebook import afresh, cases, fixed_cells, measure
from tests.notebook import FOUR_PARTS, MLP, MiB, findings, problems

GiB = 2**30
GREEDY = """
def greedy(n):
    held = torch.empty(n, 2**20, dtype=torch.uint8, device="cuda")
    return held + held
"""
HALF_A_GPU = "model = nn.Sequential(*[nn.Linear(4096, 4096, device='cuda') for _ in range(6)])"
BLOCKS = """
def block():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
model = nn.Sequential(nn.Linear(8, 256), nn.Sequential(*[block() for _ in range(8)])).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
SCENARIOS = {case.name: case for case in cases("scenarios")}


def oom(nb, code, flags=""):
    report = nb.measure(code, flags, raises="OutOfMemoryError")
    assert report["findings"][0]["code"] == "out-of-memory"
    return report, report["findings"][0]


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize("flags", ["", "--keep-frames"])
def test_the_failed_frames_are_measured_and_then_released(nb, flags):
    number = nb.attempt(GREEDY).execution_count
    report, finding = oom(nb, "x = 1\ngreedy(400)", flags)
    assert (finding["device"], finding["line"], finding["bytes"]) == ("cuda:0", 3, 400 * MiB)
    assert (finding["source"]["cell"], finding["source"]["line"], finding["holder"]) == (number, 3, "held (in greedy)")
    assert report["failure"]["moment"]["bytes"] == 400 * MiB
    assert torch.cuda.memory_allocated() == (400 * MiB if flags else 0)
    assert ("were released" in repr(nb.ns["measured"])) != bool(flags)
    assert not nb.shown


@pytest.mark.gpus("1GiB")
def test_other_errors_keep_their_frames_and_a_caught_shortage_is_a_note(nb):
    nb.run(GREEDY + "def fail():\n    held = torch.ones(1024, device='cuda')\n    1 / 0")
    report = nb.measure(
        "try:\n    greedy(400)\nexcept torch.OutOfMemoryError:\n    pass\nfail()", raises="ZeroDivisionError"
    )
    (note,) = report["findings"]
    assert (note["code"], note["severity"], note["line"], note["fix"]) == ("out-of-memory", "note", 3, "")
    assert torch.cuda.memory_allocated() == 4096
    nb.measure("try:\n    greedy(400)\nexcept torch.OutOfMemoryError:\n    pass")
    assert nb.ns["measured"].fits and "the error was caught" in nb.ns["measured"].findings[0].message
    nb.measure("try:\n    greedy(400)\nexcept torch.OutOfMemoryError:\n    1 / 0", raises="ZeroDivisionError")
    assert nb.ns["measured"].fits is False and "failed with ZeroDivisionError" in nb.ns["measured"].findings[0].message


@pytest.mark.gpus("1GiB,512MiB")
def test_the_line_and_module_come_through_data_parallel(nb):
    nb.run(FOUR_PARTS + "model = nn.DataParallel(Net(4096)).cuda()")
    report, finding = oom(nb, "y = model(torch.ones(8192, 16).cuda())")
    assert (finding["device"], finding["line"]) == ("cuda:1", 2)
    assert "self.a(x)" in finding["source"]["text"]
    assert report["failure"]["module"].startswith("model.module.")
    assert report["failure"]["moment"]["parts"]["activations"] >= 128 * MiB


@pytest.mark.gpus("1GiB")
def test_a_failure_after_the_window_has_its_step_and_its_parts(nb):
    nb.ns["DEVICE"] = "cuda"
    nb.run(MLP)
    report, finding = oom(nb, "for step in range(1, 30):\n    train_step(8 if step < 20 else 140_000)")
    moment = report["failure"]["moment"]
    assert (finding["step"], finding["line"], moment["phase"]) == (20, 3, "forward")
    assert moment["parts"]["optimizer"] == 2 * moment["parts"]["parameters"] > 0
    assert moment["parts"]["activations"] > 200 * MiB
    assert "140,000 rows, and the usual one has 8" in finding["fix"]


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("line", "is_broadcast"), [("(p - t).square()", True), ("F.l1_loss(p, t)", True), ("p @ t[None]", False)]
)
def test_a_column_against_a_row_is_named(nb, line, is_broadcast):
    nb.run("p, t = torch.empty(30_000, 1).cuda(), torch.empty(30_000).cuda()")
    assert ("p.view_as(t)" in oom(nb, line)[1]["fix"]) == is_broadcast


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("setup", "cell", "words"),
    [
        (BLOCKS, "model(torch.ones(12_000, 8).cuda()).sum().backward()", "%recompute -q model[1].*"),
        (BLOCKS, "y = model(torch.ones(12_000, 8).cuda())", "torch.no_grad()"),
        ("old = torch.empty(2**27, device='cuda')", "new = torch.empty(2**26, device='cuda')", "%gpufree -q old"),
        (
            BLOCKS,
            "ys = []\nfor _ in range(30):\n    ys.append(model(torch.ones(1000, 8).cuda()).sum())",
            "torch.no_grad()",
        ),
        (HALF_A_GPU, "import copy\nbest = copy.deepcopy(model.state_dict())", 'v.to("cpu", copy=True)'),
        (
            HALF_A_GPU + "\ntorch.save(model.state_dict(), 'last.pt')",
            "model.load_state_dict(torch.load('last.pt', map_location='cuda'))",
            'map_location="cpu"',
        ),
        ("a = torch.ones(2**26 - 2**24, device='cuda')", "b = ((a * 2 + 1) ** 2 + a * 3).sum()", "add_(1)"),
        (
            "model = nn.Linear(8192, 7000, device='cuda')\noptimizer = torch.optim.SGD(model.parameters())",
            "for _ in range(3):\n    loss = model(torch.ones(8, 8192).cuda()).sum() + torch.empty(2**26 + 2**23, "
            "device='cuda').sum()\n    optimizer.zero_grad()\n    loss.backward()\n    optimizer.step()",
            "optimizer.zero_grad()` before line 3",
        ),
    ],
)
def test_the_first_suggestion_works_in_other_shapes(nb, setup, cell, words):
    cells = ["import torch\nfrom torch import nn\n" + setup.strip(), cell]
    first = measure(nb, cells, raises="OutOfMemoryError")["findings"][0]
    assert words in first["fix"]
    fixed = fixed_cells(nb, cells, first["changes"][0])
    afresh(nb)
    assert not problems(measure(nb, fixed))


@pytest.mark.gpus("11GiB")
def test_without_the_other_process_the_shared_gpu_scenario_fits(nb):
    assert not measure(nb, SCENARIOS["gpu-shared-with-another-process"].of("faulty"))["findings"]


@pytest.mark.gpus("4GiB")
def test_with_expandable_segments_the_fragmented_scenario_fits(nb):
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    device = measure(nb, SCENARIOS["fragmented-cache"].of("faulty"))["devices"]["cuda:0"]
    assert sum(line["bytes"] for line in device["lines"]) == device["peak"] == 2080 * MiB


@pytest.mark.gpus("4GiB")
def test_a_cap_on_the_process_is_named(nb):
    _, finding = oom(nb, "torch.cuda.set_per_process_memory_fraction(0.25)\nx = torch.empty(2**29, device='cuda')")
    assert "limits this process to 1.0 GiB" in finding["message"]


@pytest.mark.gpus("1GiB", foreign="900MiB")
def test_a_gpu_too_full_for_a_context(nb):
    report = nb.measure("x = torch.ones(1, device='cuda')", raises="AcceleratorError")
    assert [each["code"] for each in report["findings"]] == ["out-of-memory", "other-process"]


@pytest.mark.parametrize(
    ("code", "error"), [("torch.empty(2**48)", "RuntimeError"), ("bytearray(2**50)", "MemoryError")]
)
def test_a_host_failure(nb, code, error):
    nb.run(f"def greedy():\n    held = torch.ones(2**20)\n    return {code}")
    finding = nb.measure("greedy()", raises=error)["findings"][0]
    assert (finding["code"], finding["device"], finding["line"], finding["holder"]) == (
        "out-of-memory",
        "cpu",
        2,
        "held (in greedy)",
    )


@pytest.mark.gpus("1GiB", foreign="100MiB")
def test_any_cell_gets_a_short_explanation_that_releases_nothing(nb):
    nb.run(GREEDY)
    nb.attempt("greedy(400)")
    assert all(
        words in nb.text()
        for words in ("Out of memory on cuda:0", "`held (in greedy)` (400 MiB)", "3999001", "%gpufree")
    )
    assert torch.cuda.memory_allocated() == 400 * MiB
    nb.attempt("1 / 0")
    nb.run("%config GpuMagic.explain_errors = False")
    nb.attempt("greedy(400)")
    assert len(nb.shown) == 1


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("model(x).sum().backward(); optimizer.zero_grad(); optimizer.step()", "cleared between backward and the step"),
        ("model(x).sum(); optimizer.step()", "No backward pass"),
        ("model(x).detach().requires_grad_().sum().backward(); optimizer.step()", "cuts the graph"),
        ("other(x).sum().backward(); optimizer.step()", "not those of the model that ran"),
        ("model.requires_grad_(False); optimizer.step()", "None of its parameters requires grad"),
    ],
)
def test_why_nothing_trained(nb, loop, words):
    nb.run(MLP + "x, other = get_batch()[0], nn.Linear(64, 1)")
    (finding,) = findings(nb.measure(f"for _ in range(5):\n    {loop}"), "nothing-trained")
    assert (finding["severity"], finding["holder"], finding["line"]) == ("problem", "optimizer", 3)
    assert words in finding["message"]


@pytest.mark.gpus(count=2)
def test_the_same_findings_are_notes_in_a_cell_that_fits(nb):
    nb.run("""
    net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 50_000))
    model = nn.DataParallel(net).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    """)
    report = nb.measure("""
    for _ in range(3):
        logits = model(torch.ones(4096, 8).cuda())
        F.cross_entropy(logits, torch.zeros(4096, dtype=torch.long).cuda()).backward()
        optimizer.step()
    """)
    assert {each["code"] for each in report["findings"]} >= {"device-imbalance", "dominant-module"}
    assert not problems(report)
    assert findings(nb.measure("a = torch.ones(2**24)\nb = a * 2 + a * 3"), "oversized-temporary")[0]["line"] == 3


@pytest.mark.parametrize(
    ("per_step", "stops_at", "warns"), [(20 * MiB, None, True), (20 * MiB, 3, False), (1024, None, False)]
)
def test_steady_growth_of_host_memory_warns_once_and_in_time(per_step, stops_at, warns):
    now = resident = 0
    pressure, warnings = Pressure(lambda: (8 * GiB, 8 * GiB - resident), lambda: now), []
    for step in range(300):
        now, resident = step / 4, GiB + per_step * min(step, stops_at or step) + 50 * MiB * (step % 2)
        warnings += filter(None, [pressure.observe(resident, step)])
    assert len(warnings) == warns
    assert not warns or "near step 35" in warnings[0]


@pytest.mark.parametrize(("stops_at", "warns"), [(12, False), (None, True)])
def test_growth_in_the_first_steps_is_not_taken_for_a_leak(stops_at, warns):
    now = resident = 0
    pressure, warnings = Pressure(lambda: (24 * GiB, 24 * GiB - resident), lambda: now), []
    for reading in range(60):
        now, resident = reading / 4, GiB + 300 * MiB * min(reading, stops_at or reading)
        warnings += filter(None, [pressure.observe(resident, reading // 6)])
    assert len(warnings) == warns


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/pod/app", "pod", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/app", "memory/app", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_containers_limit_is_the_hosts_room(tmp_path, line, folder, files):
    (group := tmp_path / folder).mkdir(parents=True)
    (tmp_path / "cgroup").write_text(line)
    for name, content in ((files[0], "1000"), (files[1], "700"), ("memory.stat", f"anon 5\n{files[2]} 100")):
        (group / name).write_text(content)
    assert host_room(tmp_path, tmp_path / "cgroup") == (1000, 400)


def test_the_warning_reaches_a_running_cell(nb, monkeypatch, capsys):
    monkeypatch.setattr("gpumagic.api.watching_host.host_room", lambda: (GiB, 200 * MiB))
    nb.measure("import time\nkept = []\nfor _ in range(60):\n    kept.append(torch.ones(2**20))\n    time.sleep(0.05)")
    assert capsys.readouterr().err.count("host memory is growing steadily") == 1


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("body", "form"),
    [
        ("return self.mix(query=x, key=x, value=x, need_weights=True)[0]", "Replace line"),
        ("y, unread = self.mix(x, x, x); return y", "Replace line"),
        ("y, self.seen = self.mix(x, x, x); return y", "If you do not need them"),
    ],
)
def test_attention_weights_are_dropped_only_where_nothing_reads_them(nb, body, form):
    """No single layer's scores are too large."""
    cell = f"""
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.MultiheadAttention(256, 8, batch_first=True)
        def forward(self, x):
            {body}
    nn.Sequential(*[Layer() for _ in range(16)]).cuda()(torch.ones(2, 1000, 256).cuda()).sum().backward()
    """
    first = nb.measure(cell, raises="OutOfMemoryError")["findings"][0]
    assert "need_weights=False" in first["fix"] and form in first["fix"]
    if first["changes"]:
        nb.run("%gpufree -q")
        nb.run(fixed_cells(nb, [cell], first["changes"][0])[-1])


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("cell", "is_the_batch"),
    [
        ("with torch.no_grad():\n    more = torch.cat([head(x) for _ in range(5)])", False),
        ("with torch.no_grad():\n    results = torch.cat([head(x) for _ in range(4)])\nmore = results * 2", False),
        ("with torch.no_grad():\n    results = [head(x) for _ in range(20)]", False),
        ("nn.Sequential(head, *[nn.GELU() for _ in range(12)])(x).sum().backward()", True),
    ],
)
def test_results_that_were_joined_are_not_said_to_grow_with_the_batch(nb, cell, is_the_batch):
    nb.run("head, x = nn.Linear(8, 50_000).cuda(), torch.ones(384, 8).cuda()")
    report, _ = oom(nb, cell + "\nmost = more * 2")
    assert ("384 rows of the batch" in report["failure"]["grows_with"]) == is_the_batch
