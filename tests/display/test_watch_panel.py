"""`%gpuwatch` and `--vs`."""

import re
import threading
import time

import pytest
import torch

from tests.notebook import MLP


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_watching():
    return any(thread.name == "gpumagic-watch" for thread in threading.enumerate())


@pytest.mark.parametrize("ending", ["panel.children[2].children[2].click()", "%unload_ext gpumagic"])
def test_without_a_gpu_it_shows_the_host_and_its_thread_ends_with_it(nb, ending):
    assert "cpu this process" in nb.text("%gpuwatch\n%gpuwatch -v panel")
    assert is_watching()
    nb.run(ending)
    assert not is_watching()


@pytest.mark.gpus("4GiB,4GiB", foreign="0,1GiB")
def test_the_panel_follows_the_gpus_makes_no_context_pauses_and_frees(nb):
    assert "other processes 1.0 GiB" in nb.text("%gpuwatch -v panel")
    assert not torch.cuda.is_initialized()
    panel = nb.ns["panel"]
    pause, free, _ = panel.children[2].children
    nb.run("torch.empty(2**26, device='cuda')")
    eventually(lambda: "tensors <b>256 MiB" in panel.children[1].value)
    assert "3999001" in panel.children[1].value
    assert not torch._C._cuda_hasPrimaryContext(1)
    pause.click()
    free.click()
    assert "Freed 256\xa0MiB on cuda:0" in panel.children[3].value
    pause.click()
    eventually(lambda: "tensors <b>256 MiB" not in panel.children[1].value)


@pytest.mark.gpus
def test_a_line_under_each_cell_that_moves_memory(nb):
    nb.run("%gpuwatch --cells on")
    assert "cuda:0 +4.0 MiB, peak 4.0 MiB" in nb.text("a = torch.ones(2**20, device='cuda')")
    nb.text("torch.empty(2**24, device='cuda')\ntorch.cuda.reset_peak_memory_stats()\nb = a.repeat(2)")
    assert "cuda:0 +8.0 MiB, peak 68.0 MiB" in nb.text()
    nb.shown.clear()
    nb.run("c = 1")
    assert not nb.shown
    listed = nb.text("%gpuwatch --cells")
    assert listed.index("+8.0 MiB") < listed.index("a = torch.ones")
    nb.run("%gpuwatch --cells off")
    nb.shown.clear()
    nb.run("del a")
    assert not nb.shown


@pytest.mark.parametrize("earlier", ["before", "before.json"])
def test_vs_shows_what_a_change_bought(nb, device, earlier, capsys):
    nb.run(MLP + "train_step()")
    nb.run("%%gpumem -q -v before --save before.json\nkept = [model(get_batch(2048)[0]) for _ in range(4)]")
    nb.run("del kept\n%freeze -q model[:4]")
    nb.run(f"earlier = {earlier!r}")
    nb.run("%%gpumem --vs {earlier} --save after.json\nkept = model(get_batch(2048)[0])")
    shown = " ".join(nb.shown[0]["text/plain"].split())
    assert re.match(rf"Against `{earlier}`, the peak went from .* to .* on {device}: -", shown)
    assert all(words in shown for words in ("activations", " model[", "Gone: graph-retained (kept)"))
    assert "Gone" in nb.shown[0]["text/html"]
    assert nb.value("gpumagic.Report.load('after.json')._repr_html_()") == nb.shown[0]["text/html"]
    assert "Saved the report as" in capsys.readouterr().out


def test_vs_needs_a_report(nb):
    assert "neither a stored report nor a file" in nb.refusal("%%gpumem --vs DEVICE\nran = 1")


def test_in_cell_draws_only_from_the_cells_thread(nb):
    nb.run("%gpuwatch --in-cell -v panel")
    threads = nb.ns["threads"] = []
    nb.ns["panel"].children[1].observe(lambda _: threads.append(threading.current_thread()), "value")
    nb.run("import time\nwhile len(threads) < 2:\n    time.sleep(0.01)")
    assert set(threads) == {threading.main_thread()}
