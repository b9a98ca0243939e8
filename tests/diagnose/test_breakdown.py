"""What the peak is made of: categories, lines, modules and steps."""

import pytest
import torch

import gpumagic
from tests.notebook import FOUR_PARTS, MLP, MiB, rise


def test_each_category_is_exact(nb, device):
    nb.run("""
    model = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(256, 256, bias=False), nn.Tanh())]).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x = torch.ones(4096, 256, device=DEVICE)
    model(x).sum().backward()
    optimizer.step()
    """)
    report = nb.measure("loss = model(x).sum()\ntorch.empty(2**24, device=DEVICE)\nloss.backward()\noptimizer.step()")
    entry = report["devices"][device]
    parts = entry["at_peak"]
    assert [parts[name] for name in ("parameters", "gradients", "optimizer")] == [MiB] * 3
    assert (parts["activations"], parts["temporaries"]) == (16 * MiB, 64 * MiB)
    assert sum(parts.values()) == entry["peak"] == entry["fullest_seen"]["bytes"]
    assert (entry["peak_line"], entry["peak_step"]) == (3, 1)


def test_buffers_count_as_parameters_and_a_model_made_in_the_cell_is_labelled(nb, device):
    code = "norm = nn.BatchNorm1d(1024, device=DEVICE)\ntorch.empty(2**20, device=DEVICE);"
    parts = nb.measure(code)["devices"][device]["at_peak"]
    assert 4 * 4096 < parts["parameters"] <= 4 * 4096 + 512


def test_a_source_is_the_innermost_line_of_the_users(nb, device, tmp_path):
    (tmp_path / "mylib.py").write_text(
        "import torch\n\ndef make(device):\n    return torch.ones(2**21, device=device)\n"
    )
    nb.run("import sys\nsys.path.insert(0, '.')\nimport mylib")
    number = nb.attempt(
        "def helper():\n    small = torch.ones(2**20, device=DEVICE)\n    return small, mylib.make(DEVICE)"
    ).execution_count
    entry = nb.measure("pass\nkept = helper()")["devices"][device]
    module, cell = (line["source"] for line in entry["lines"][:2])
    assert entry["peak_line"] == 3
    assert entry["peak_source"] == module
    assert (module["file"][-8:], module["line"], module["cell"]) == ("mylib.py", 4, None)
    assert (cell["cell"], cell["line"], cell["text"]) == (number, 2, "small = torch.ones(2**20, device=DEVICE)")


@pytest.mark.parametrize(
    ("setup", "call", "path"),
    [
        ("model = Net()", "model(x)", "model.a[3]"),
        ("nets = {'main': Net()}", "nets['main'](x)", "nets['main'].a[3]"),
        ("model = Net()\nfirst = model.a", "first(x)", "model.a[3]"),
        ("def run(x):\n    local = Net()\n    return local(x)", "run(x)", "local.a[3]"),
        ("", "Net()(x)", "Net().a[3]"),
    ],
)
def test_modules_are_named_as_the_user_would(nb, setup, call, path):
    nb.run(f"{FOUR_PARTS}\nx = torch.ones(64, 16)\n{setup}")
    assert path in [module["path"] for module in nb.measure(f"y = {call}")["devices"]["cpu"]["modules"]]


@pytest.mark.parametrize(
    ("body", "kind", "steps"),
    [
        ("train_step(n)", "optimizer", 3),
        ("model(get_batch(n)[0]).sum().backward()", "backward", 3),
        ("nn.CrossEntropyLoss()(model(get_batch(n)[0]), get_batch(n)[1]).item()", "module", 3),
    ],
)
def test_what_a_step_is(nb, device, body, kind, steps):
    nb.run(MLP)
    report = nb.measure(f"for n in (8, 8192, 8):\n    {body}")
    assert (report["step_kind"], report["steps"], report["devices"][device]["peak_step"]) == (kind, steps, 2)
    assert {point["step"] for point in report["devices"][device]["timeline"]["detail"]} >= {1, 2, 3}


def test_a_wrapped_optimizer_counts_once(nb):
    nb.run(
        MLP
        + (
            "class Mine(torch.optim.Adam):\n    def step(self):\n        super().step()\noptimizer = "
            "Mine(model.parameters())"
        )
    )
    assert nb.measure("for _ in range(5):\n    train_step()")["steps"] == 5


def test_a_late_peak_from_a_larger_input_gets_its_breakdown(nb, device):
    nb.run(MLP + "train_step()")
    loop = "for step in range(1, 61):\n    train_step(8192 if step == 47 else 8)"
    late, whole = (nb.measure(loop, flags)["devices"][device] for flags in ("", "--detail all"))
    assert (late["peak_step"], late["peak_line"]) == (whole["peak_step"], whole["peak_line"]) == (47, 3)
    assert late["at_peak"] == pytest.approx(whole["at_peak"], abs=2 * MiB)
    assert (late["inputs"][0]["shape"], late["usual_inputs"][0]["shape"]) == ([8192, 64], [8, 64])
    assert "_compiled_call_impl" not in vars(nb.ns["model"])


def test_an_evaluation_after_the_first_epoch_gets_its_breakdown(nb, device):
    nb.run(MLP + "x = get_batch(8192)[0]")
    cell = "for _ in range(20):\n    train_step(8)\nmodel.eval()\nwith torch.no_grad():\n    scores = model(x)"
    entry = nb.measure(cell)["devices"][device]
    assert entry["peak_line"] == 6 and entry["at_peak"]["temporaries"] >= 32 * MiB
    assert (entry["tensors"][0]["shape"], entry["tensors"][0]["dtype"]) == ([8192, 512], "float32")


def test_a_late_peak_that_nothing_announces_keeps_its_size_and_step(nb, device):
    nb.run(MLP + "train_step()")
    loop = "for step in range(1, 61):\n    torch.empty(2**24 * (step == 47), device=DEVICE)\n    train_step(8)"
    late, whole = (nb.measure(loop, flags) for flags in ("", "--detail all"))
    assert abs(rise(late, device) - rise(whole, device)) <= (0 if device == "cpu" else 2 * MiB)
    late, whole = late["devices"][device], whole["devices"][device]
    assert late["peak_step"] == whole["peak_step"] == 47
    assert (late["at_peak"], late["peak_line"]) == (None, None)
    assert sum(whole["at_peak"].values()) == whole["peak"]
    assert "--detail all" in nb.text(f"%%gpumem\n{loop}")
    assert nb.measure(loop, "--detail 47")["devices"][device]["at_peak"]


def test_the_python_form_in_a_function():
    def work():
        with gpumagic.measure() as report:
            with pytest.raises(RuntimeError, match="when the measured block ends"):
                report.to_dict()
            kept = torch.ones(2**20)
        return report, kept

    report, _ = work()
    cpu = report.devices["cpu"]
    assert (cpu.peak - cpu.start, cpu.peak_source.text) == (4 * MiB, "kept = torch.ones(2**20)")
    assert cpu.peak_line == cpu.peak_source.line == work.__code__.co_firstlineno + 4
    assert report.holders[0].path == "kept"


@pytest.mark.parametrize("detail", [0, -1, "most", 2.5, True, None])
def test_a_bad_detail_is_refused(detail):
    with pytest.raises(ValueError, match="1 or more, or 'all'"):
        gpumagic.measure(detail=detail)
