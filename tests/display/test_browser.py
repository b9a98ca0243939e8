import pytest

from tests.lab import open_notebook
from tests.notebook import FOUR_PARTS, IMPORTS

CELLS = [
    f"%load_ext gpumagic\n{IMPORTS}\n{FOUR_PARTS}model = Net()",
    "%%gpumem\nkept = [model(torch.ones(512, 16)) for _ in range(4)]",
    "%freeze",
    "print([name for name, part in model.named_children() if not part[0].weight.requires_grad])",
    "%gpuwatch",
    "import pathlib, time\nkept = []\nwhile not pathlib.Path('stop').exists():\n    kept = [*kept[-40:], "
    "torch.ones(2**22)]\n    time.sleep(0.2)",
]


@pytest.mark.slow
def test_reports_and_panels_in_jupyterlab(tmp_path):
    with open_notebook(tmp_path, CELLS) as lab:
        lab.run(0)
        report = lab.run(1)
        report.locator(".gm-plot svg").first.wait_for()
        assert "kept keeps the autograd graphs of 4 passes" in report.locator(".gm-problem").inner_text()

        panel = lab.run(2)
        panel.locator("button[title$='model.b']").click()
        panel.locator("button.gm-frozen").wait_for()
        assert "%freeze model.b" in panel.locator(".gpumagic-panel").inner_text()
        assert lab.run(3).locator(".jp-OutputArea-output").inner_text().strip() == "['b']"

        live = lab.run(4).locator(".gpumagic-panel .gm-key").last
        busy, seen = lab.run(5, wait=False), set()
        while len(seen) < 4:
            seen.add(live.locator("b").first.inner_text())
        assert "*" in busy.locator(".jp-InputPrompt").inner_text()
        (tmp_path / "stop").touch()
