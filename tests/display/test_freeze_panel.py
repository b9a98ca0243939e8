import gc
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumagic.control.freeze import running_stats
from gpumagic.display.widgets import Panel
from tests.control.test_freeze import SETUP, frozen
from tests.notebook import MiB


class Driver:
    def __init__(self, nb, line):
        before = set(Panel.open_panels)
        nb.run(line)
        (self.panel,) = set(Panel.open_panels) - before

    def rows(self):
        lines = [row.children for row in self.panel._rows.children if hasattr(row, "children")]
        return {toggle.tooltip.partition(": ")[2]: (toggle, opener) for toggle, opener, *_ in lines}

    def states(self):
        return {path: toggle.description[2:] for path, (toggle, _) in self.rows().items()}

    def label(self, path):
        return self._box(path).children[2].value

    def add(self, path):
        self._box(path).children[3].click()

    def _box(self, path):
        return next(row for row in self.panel._rows.children if self.rows()[path][0] in getattr(row, "children", ()))

    def text(self):
        return " ".join(repr(self.panel._view).split())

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


def test_a_panel_replaces_the_last_and_follows_clicks_magics_schedules_and_plain_code(nb, driver):
    first, driver = driver, Driver(nb, "%freeze model.a --for 2")
    assert first.panel.comm is None
    driver.click("model.b")
    nb.run("model.c.requires_grad_(False);")
    assert list(driver.states().values()) == ["mixed", *["frozen"] * 3, "trainable"]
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
    driver.panel._filter.value = "nothing like it"
    assert "No name or class contains" in driver.panel._headings.value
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


ODD_MODEL = """
class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.lora = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.scale, self.norm = nn.Parameter(torch.ones(1)), nn.BatchNorm1d(2)
def build():
    model, shared = nn.Module(), nn.BatchNorm1d(2)
    model.cls_token, model.counting = nn.Parameter(torch.ones(2)), Counting()
    model.plain = nn.BatchNorm1d(2, affine=False)
    model.blocks = nn.ModuleList(nn.Sequential(Adapted(), nn.BatchNorm1d(2)) for _ in range(3))
    model.heads = nn.ModuleDict({"a b": nn.Sequential(shared, nn.Linear(2, 2)), "bias": nn.Sequential(shared)})
    model.heads["a b"][1].weight = model.blocks[0][0].lora.weight
    return model
model = build()
"""
CHANGES = ["click", "click", "undo", "%freeze -q {}", "%freeze -q {} --live-stats", "%unfreeze -q {}"]
CHANGES += ["{}.requires_grad_(True);", "{}.requires_grad_(False);"]


def state_of(model):
    holds = [running_stats.is_held(each) for each in model.modules() if running_stats.can_hold(each)]
    return frozen(model), holds


def test_the_lines_reproduce_any_state_from_any_other(nb):
    nb.run(ODD_MODEL)
    driver = Driver(nb, "%freeze")
    view = driver.panel._view

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 10**6)), max_size=7), st.integers(0, 7))
    def check(changes, repeated):
        nb.run("model = build()")
        rows = range(len(view.model.parts) + len(view.model.owners))
        cells = []
        for change, number in changes:
            row = rows[number % len(rows)]
            if change == "click":
                view.opened |= set(view.model.lineage(row))
                driver.panel._draw()
                driver.click(view.model.path_of(row))
            elif change == "undo":
                driver.panel._undo.click()
            else:
                cells.append(change.format(view.model.path_of(row)))
                nb.run(cells[-1])
        wanted, lines = state_of(nb.ns["model"]), view.recipe
        nb.run("\n".join(["model = build()", *cells[:repeated], lines.replace("freeze model", "freeze -q model")]))
        assert state_of(nb.ns["model"]) == wanted, lines

    check()


def test_the_panel_follows_the_name_while_the_old_model_lives_on(nb, driver):
    driver.click("model.a")
    nb.run("best_model, model = model, Net(32)")
    assert set(driver.states().values()) == {"trainable"} and driver.panel._undo.disabled
    assert "None of your optimizers" in driver.text()
    driver.click("model.b")
    assert {name[0] for name in frozen(nb.ns["model"])} == {"b"} and {
        name[0] for name in frozen(nb.ns["best_model"])
    } == {"a"}
    nb.run("model = None")
    assert "is gone" in driver.text()


def test_rows_say_what_will_really_happen_for_as_long_as_it_holds(nb, driver):
    nb.run("""
    optimizer = torch.optim.Adam(model.d.parameters())
    model.a.requires_grad_(False)
    %freeze -q model.b
    model.b.requires_grad_(True);
    """)
    driver.click("model.d"), driver.click("model.d")
    assert "statistics move" in driver.label("model.a") and "trains, statistics held" in driver.label("model.b")
    assert "in no optimizer" in driver.label("model.c") and "No optimizer has `model.b` and `model.c`" in driver.text()
    driver.add("model.c")
    assert len(nb.ns["optimizer"].param_groups[0]["params"]) == 12 and "in no optimizer" not in driver.label("model.c")


def test_state_that_is_still_held_is_not_saved_until_it_is_released(nb, driver):
    nb.run("train(1)")
    driver.click("model.a")
    assert "4.4 KiB saved, 8.9 KiB held" in driver.label("model.a")
    driver.panel._release.click()
    assert "13.3 KiB saved<" in driver.label("model.a") and len(nb.ns["optimizer"].state) == 18
    nb.run("%unfreeze -q model\ntrain(1)")
    assert len(nb.ns["optimizer"].state) == 24


def test_undo_brings_a_schedule_back(nb):
    nb.run(SETUP)
    driver = Driver(nb, "%freeze model.a --for 2")
    driver.click("model.a")
    driver.panel._undo.click()
    assert driver.states()["model.a"] == "frozen"
    nb.run("train(2)")
    assert driver.states()["model.a"] == "trainable"


def test_what_was_frozen_is_in_view_and_a_share_is_never_rounded_to_all(nb):
    nb.run("model = nn.Module()\nmodel.cls_token = nn.Parameter(torch.ones(1))")
    nb.run("model.blocks = nn.ModuleList(nn.Linear(1, 1) for _ in range(250))")
    driver = Driver(nb, "%freeze model.blocks[150]")
    assert list(driver.states().items()).index(("model.blocks[150]", "frozen")) < 8 and "(99.6%)" in driver.text()
    driver.click("model.cls_token")
    assert not nb.ns["model"].cls_token.requires_grad


def test_a_click_from_another_thread_waits_for_the_cell_in_both_panels(nb, driver):
    nb.run("%gpuwatch -v watch\nkept = torch.ones(9)\nkept")
    watch = nb.ns["watch"]

    def click():
        thread = threading.Thread(target=lambda: (driver.click("model.a"), watch.children[2].children[1].click()))
        thread.start(), thread.join()
        return frozen(nb.ns["model"]), watch.children[3].value, driver.panel.status.value, watch.status.value

    nb.ns["click"] = click
    nb.run("seen = click()")
    assert nb.ns["seen"][:2] == ([], "") and all("is waiting" in each for each in nb.ns["seen"][2:])
    assert frozen(nb.ns["model"]) and watch.children[3].value and not driver.panel.status.value


@pytest.mark.slow
@pytest.mark.gpus("2GiB")
@pytest.mark.usefixtures("warm_child")
def test_the_panel_shows_activations_and_simulates_what_a_toggle_buys(nb):
    nb.run("""
    model = nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(8)]).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    """)
    driver = Driver(nb, "%freeze")
    cell = "for _ in range(2):\n    model(torch.ones(8192, 512, device='cuda')).sum().backward()\n    optimizer.step()"
    before = nb.measure(cell)["devices"]["cuda:0"]["peak"]
    assert ">16.0 MiB<" in driver.label("model[3]") and ">128 MiB<" in driver.label("model")
    for index in range(6):
        driver.click(f"model[{index}]")
    driver.panel._simulate.click()
    old, new = map(
        float,
        re.search(r"It fits, and the peak goes from (\S+)\sMiB to (\S+)\sMiB", driver.panel._result.value).groups(),
    )
    assert old * MiB == pytest.approx(before, rel=0.05)
    assert new * MiB == pytest.approx(nb.measure(cell)["devices"]["cuda:0"]["peak"], rel=0.02) and new < 0.7 * old
