"""A verdict covers the whole run of an ordinary notebook, or it is unknown."""

import os
import signal
import threading

import pytest

from benchmarks.operators import __main__ as operators

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_child")]
EARLIER = (
    "device = 'cuda' if torch.cuda.is_available() else 'cpu'\nbatch_size = 4 * 16",
    """
    model = nn.Sequential(nn.Embedding(9, 8), *[nn.Linear(8, 8) for _ in range(8)], nn.Linear(8, 1024)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    def padded(lengths):
        return torch.zeros(len(lengths), max(lengths), dtype=torch.long)
    loader = torch.utils.data.DataLoader([8 + n % 50 for n in range(9_999)] + [4096], batch_size, True, collate_fn=padded)
    def step(x):
        optimizer.zero_grad(), model(x.to(device)).mean().backward(), optimizer.step()
    def train(epochs):
        count = 0
        for epoch in range(epochs):
            for x in loader:
                step(x)
                count += 1
        return count
    """,
)
LONG = "--time-limit 200"


@pytest.fixture
def notebook(nb):
    for cell in EARLIER:
        nb.run(cell)
    assert nb.attempt("model.misspelt(device)").error_in_exec
    return nb


def test_one_long_row_is_found_in_a_loader_from_an_earlier_cell(notebook):
    report = notebook.measure("assert train(50) == 50 * 157", f"--on T4 {LONG}")
    assert (notebook.ns["measured"].fits, report["steps"]) == (True, 50 * 157)
    assert report["devices"]["cuda:0"]["peak"] // (64 * 4096 * 1024 * 4) == 1  # The long batch's logits.
    assert (
        "repeated these statements of cells 2 and 3" in " ".join(report["notices"]) and notebook.ns["device"] == "cpu"
    )


def test_the_search_reaches_the_loader_through_earlier_cells(notebook):
    notebook.run(f"%%gpufit batch_size --on 1GiB --context 0 -v fit {LONG}\ntrain(1)")
    fit = notebook.ns["fit"]
    assert (fit.value, fit.fits) == (64, False) and 45 <= fit.largest < 64
    assert all(each.where and "BatchNorm" not in each.changes_numbers for each in fit.options[1:])
    assert "recompute the blocks" not in [each.name for each in fit.options]  # The logits are all that matters.


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("n = 2\ntorch.ones(8, device='mps')", "a larger `n` took no more memory"),
        ("n = 2\nfor x in torch.utils.data.DataLoader(range(20), n): x.to('mps')", "only 20 rows"),
    ],
)
def test_a_variable_that_does_not_limit_the_cell(nb, cell, words):
    assert words in nb.text(f"%%gpufit n --on T4\n{cell}")


@pytest.mark.parametrize(
    ("loop", "step"),
    [
        ("for n in range(50_000):\n    step(padded([8]))\n    if n == 4_000:\n        step(padded([2**22]))", 4_002),
        (
            "c = 0\nfor x in [padded([8])] * 900:\n    step(x)\n    c += 1\n    if c % 700 == 0: step(padded([2**22]))",
            701,
        ),
        ("rows = [8] * 900 + [2**22, 8]\nfor n in range(902): step(padded([rows[n]]))", 901),
        (
            "c = {'n': 0}\ndef log():\n    c['n'] += 1\n    if c['n'] % 90 == 0: "
            "step(padded([2**22]))\nfor n in range(99): step(padded([8])), log()",
            91,
        ),
        ("kept = []\nfor n in range(900): step(padded([8])), kept.append(torch.empty(2**25, device=device))", 117),
    ],
    ids=["a late branch", "a counter", "an index", "a hidden counter", "a leak"],
)
def test_what_happens_late_in_a_loop_is_reached(notebook, loop, step):
    report = notebook.measure(loop, f"--on T4 {LONG}")
    assert notebook.ns["measured"].fits is False and report["failure"]["moment"]["step"] == step


def test_code_that_counts_on_every_round_gets_them_all(notebook):
    report = notebook.measure(
        "seen = set()\nfor n in range(80): step(padded([8])), seen.add(n)\nassert len(seen) == 80", f"--on T4 {LONG}"
    )
    assert notebook.ns["measured"].fits and "Skipped" not in " ".join(report["notices"])


def test_deep_loops_and_streams_of_unknown_length_still_run(nb):
    loops = "".join(f"{' ' * depth}for n{depth} in range(1):\n" for depth in range(8))
    stream = "class Rows(torch.utils.data.IterableDataset):\n def __iter__(self): yield 1\n def __len__(self): raise TypeError\n"
    nb.measure(f"{stream}{loops}         x = next(iter(torch.utils.data.DataLoader(Rows()))).cuda()", "--on T4")
    assert nb.ns["measured"].fits


def test_the_time_limit_and_a_crash_mean_unknown(nb):
    nb.measure("while True: torch.ones(8, device='cuda')", "--on T4 --time-limit 1")
    assert nb.ns["measured"].fits is None and repr(nb.ns["measured"]).startswith("Unknown whether it fits")
    nb.measure("torch.ones(8, device='cuda')\nimport os; os.abort()", "--on T4", gaps=True)
    assert nb.ns["measured"].fits is None
    nb.run("%%gpufit n --on T4 --time-limit 1 -v fit\nn = 1\nwhile True: torch.ones(n, device='cuda')")
    assert (nb.ns["fit"].fits, nb.ns["fit"].largest) == (None, None) and "unknown" in nb.text()


def test_an_interrupted_search_prints_one_line(nb, capsys):
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert not nb.attempt("%%gpufit n --on T4\nn = 1\nwhile True: pass").success
    said = capsys.readouterr()
    assert "Traceback" not in said.out + said.err and "The search was interrupted" in said.out


def test_an_unchecked_operator_is_named_only_where_it_could_change_the_verdict(nb):
    cell = "torch.linalg.inv(torch.eye(64, device='cuda'))\ntorch.fft.rfft(torch.empty(2**26, device='cuda'))"
    (assumption,) = nb.measure(cell, "--on 1GiB --context 0")["assumptions"]
    assert "`_fft_r2c` on line 3, which has not been checked" in assumption and nb.ns["measured"].fits is None


@pytest.mark.gpus("16GiB")
def test_single_operators_match_the_stand_in_gpus():
    found = operators.errors(operators.results("gpu", "lines"), operators.results("simulation", "lines"))
    off = {name: error for name, error in found.items() if not operators.is_close(error)}
    assert len(found) > 110 and len(off) <= 0.05 * len(found), off
    assert not [
        name for name in off if any(each in name for each in ("Norm", "attention", "softmax", "entropy", "Conv"))
    ]
