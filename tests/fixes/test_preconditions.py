"""Advice is given only where it applies, and a change leaves the training as it was."""

import pytest

from tests.casebook import afresh, fixed_cells, training_seen
from tests.fixes.test_gpufix import BLOCKS
from tests.notebook import IMPORTS


@pytest.mark.gpus("1GiB")
@pytest.mark.parametrize(
    ("setup", "cell", "wanted", "never"),
    [
        (
            "model = nn.Linear(8, 2**14).cuda()",
            "model(torch.ones(1, 2**14, 8).cuda()).mean().backward()",
            "",
            "batch|accumulate",
        ),
        (
            BLOCKS,
            "with torch.no_grad():\n    y = model(torch.ones(90_000, 256).cuda())",
            "%recompute -q model --rows",
            "accumulate|activations",
        ),
        (
            "",
            "model = nn.Sequential(*[nn.Linear(8192, 8192, device='cuda', dtype=torch.bfloat16) for _ in range(9)])",
            "",
            "in bfloat16|%freeze|chunked",
        ),
        (
            "",
            "model = nn.Sequential(*[nn.Linear(8192, 8192, device='cuda') for _ in range(5)])",
            "bfloat16",
            "%freeze|smaller batch",
        ),
        ("", "x = torch.empty(2**29, device='cuda')", "more than the whole device", "chunked|batch"),
        (
            BLOCKS + "model.double()",
            "model(torch.ones(6000, 256).double().cuda()).sum().backward()",
            "float64",
            "expandable",
        ),
    ],
    ids=["one row", "no autograd", "half already", "weights", "one tensor", "float64"],
)
def test_what_the_fix_for_a_failure_says(nb, setup, cell, wanted, never):
    nb.run(setup)
    nb.attempt(cell)
    fixes = [each["fix"] for each in nb.measure(cell, raises="OutOfMemoryError")["findings"]]
    assert wanted in fixes[0] and not [word for word in never.split("|") if word in " ".join(fixes)], fixes


SETUP = f"""{IMPORTS}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 4096), nn.GELU())
        self.last = nn.Linear(4096, 4)
    def forward(self, x):
        return self.last(self.wide(self.first(x)))
model = Net().double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [(torch.randn(1001, 16).double(), torch.randint(4, (1001,))) for _ in range(3)]
"""


@pytest.mark.parametrize(
    "line",
    [
        "target = teacher(x).detach()\n    loss = F.mse_loss(model(x), target)",
        "loss = F.mse_loss(model(x), teacher(x).detach())",
        "out = model(x)\n    loss = distil(out, x)",
    ],
)
def test_a_teacher_loses_its_graph_and_the_student_keeps_its_own(nb, line):
    helper = "teacher = Net().double()\ndef distil(out, x):\n    return F.mse_loss(out, teacher(x).detach())"
    cells = [SETUP + helper, f"for x, y in data:\n    {line}\n    loss.backward()\n    optimizer.step()"]
    nb.run(cells[0])
    with training_seen() as before:
        (finding,) = [each for each in nb.measure(cells[1])["findings"] if each["code"] == "needless-graph"]
    fixed = fixed_cells(nb, cells, finding["changes"][0])
    afresh(nb)
    nb.run(fixed[0])
    with training_seen() as after:
        assert "needless-graph" not in [each["code"] for each in nb.measure(fixed[1])["findings"]]
    assert finding["holder"] == "teacher" and after == before
