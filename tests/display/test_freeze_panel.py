import gc

import pytest

from gpumagic.display.widgets import Panel
from tests.control.test_freeze import SETUP, frozen


class Driver:
    def __init__(self, nb, line):
        before = set(Panel.open_panels)
        nb.run(line)
        (self.panel,) = set(Panel.open_panels) - before

    def rows(self):
        lines = [row.children for row in self.panel._rows.children if hasattr(row, "children")]
        return {toggle.tooltip.partition(": ")[2]: (toggle, opener) for toggle, opener, _ in lines}

    def states(self):
        return {path: toggle.description[2:] for path, (toggle, _) in self.rows().items()}

    def click(self, path):
        self.rows()[path][0].click()


@pytest.fixture
def driver(nb):
    nb.run(SETUP)
    return Driver(nb, "%freeze")


def test_bare_freeze_changes_nothing_and_static_viewers_get_the_tree(nb, driver):
    assert not frozen(nb.ns["model"])
    assert list(driver.states()) == ["model", "model.a", "model.b", "model.c", "model.d"]
    assert "trainable a Sequential 1.14k cpu 4.4 KiB + 8.9 KiB" in nb.text()
    assert "model.a" in nb.shown[-1]["text/html"]


def test_clicks_change_the_model_and_undo_takes_them_back(nb, driver):
    model = nb.ns["model"]
    driver.rows()["model.b"][1].click()
    driver.click("model.b[1]")
    assert (frozen(model), driver.states()["model.b"]) == (["b.1.weight", "b.1.bias"], "mixed")
    driver.click("model")
    assert "nothing left to train" in driver.panel._notes.value
    driver.panel._undo.click()
    assert (frozen(model), model.a[1].training, model.b[1].training) == (["b.1.weight", "b.1.bias"], True, False)
    driver.click("model.b[1]")
    assert not frozen(model)


def test_every_panel_follows_clicks_magics_schedules_and_plain_code(nb, driver):
    second = Driver(nb, "%freeze model.a --for 2")
    second.click("model.b")
    nb.run("model.c.requires_grad_(False);")
    assert list(driver.states().values()) == list(second.states().values()) == ["mixed", *["frozen"] * 3, "trainable"]
    nb.run("train(2)\nmodel.e = nn.Linear(1, 1)\n%recompute -q model.d")
    assert (driver.states()["model.a"], driver.states()["model.e"]) == ("trainable", "trainable")
    assert "recomputed" in repr(driver.panel._view)


@pytest.mark.parametrize(
    ("paths", "line"),
    [
        ("model.a model.b[:2]", "%freeze model.a model.b[0:2]"),
        ("model --except model.d[3]", "%freeze model --except model.d[3]"),
        ("model.**.bias", "%freeze model.**.bias"),
        ("model.a --live-stats", "%freeze model.a --live-stats"),
    ],
)
def test_the_line_reproduces_the_state(nb, driver, paths, line):
    nb.run(f"%freeze -q {paths}")
    assert repr(driver.panel._view).endswith(line)
    state = frozen(nb.ns["model"])
    nb.run(f"model = Net(32)\n{line}")
    assert frozen(nb.ns["model"]) == state


def test_the_filter_and_pages(nb):
    nb.run(
        "model = nn.ModuleDict({'<b>': nn.BatchNorm1d(1), 'many': nn.ModuleList(nn.Linear(1, 1) for _ in range(100))})"
    )
    driver = Driver(nb, "%freeze model.many[0]")
    assert len(driver.rows()) == 27
    driver.panel._rows.children[-1].click()
    assert len(driver.rows()) == 75
    driver.panel._filter.value = "batchnorm"
    assert list(driver.rows()) == ["model['<b>']"]
    assert "&lt;b&gt;" in driver.panel._rows.children[0].children[2].value


def test_the_model_is_held_weakly(nb, driver):
    driver.click("model.a")
    nb.run("import weakref\nreference = weakref.ref(model)\ndel model, optimizer")
    gc.collect()
    nb.run("pass")
    assert nb.ns["reference"]() is None
    assert "is gone" in driver.panel._header.value


def test_a_module_that_was_never_initialised_is_passed_over(nb):
    assert "No variable holds a model" in nb.text("broken = nn.Module.__new__(nn.Linear)\n%freeze")
