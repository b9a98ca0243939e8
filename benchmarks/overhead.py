"""A whole cell's CPU time over the plain cell's, beside other tools in the same run.

python -m benchmarks.overhead [--device cuda] [--repeats N] [--controls] [--peers] [WORD ...]
"""

import argparse
import importlib.util
import os
import time
from typing import NamedTuple

import psutil

from benchmarks.harness import Shell, row
from benchmarks.steady_clock import steady

STEP = """
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
"""
MLP = """
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
x = torch.randn(32, 32)
"""
CONV = """
def block(a, b): return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(1024, 10))
x = torch.randn(32, 3, 32, 32)
"""
TRANSFORMER = """
layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)
model = nn.Sequential(nn.Embedding(1000, 64), layers, nn.Flatten(), nn.Linear(32 * 64, 10))
x = torch.randint(1000, (32, 32))
"""
PLACE = """
model, x, y = model.to(DEVICE), x.to(DEVICE), torch.randint(10, (32,), device=DEVICE)
optimizer = torch.optim.Adam(model.parameters())
"""
PEERS = {
    "torch.profiler": (
        "torch",
        "with torch.profiler.profile(profile_memory=True) as p:\n    train(N)\np.key_averages(); del p",
    ),
    "MemTracker": (
        "torch",
        "from torch.distributed._tools.mem_tracker import MemTracker\ntracker = MemTracker()\n"
        "tracker.track_external(model, optimizer)\nwith tracker:\n    for _ in range(N):\n"
        "        train(1)\n        tracker.reset_mod_stats()",
    ),
    "pytorch_memlab": (
        "pytorch_memlab",
        "import pytorch_memlab\nwith pytorch_memlab.LineProfiler(train):\n    train(N)",
    ),
    "stormlog": ("stormlog", "import stormlog\nstormlog.GPUMemoryProfiler().profile_function(lambda: train(N));"),
    "ipyexperiments": (
        "ipyexperiments",
        "import types, ipyexperiments as e\nget_ipython().kernel = types.SimpleNamespace(shell=get_ipython())\n"
        "with (e.IPyExperimentsCPU if DEVICE == 'cpu' else e.IPyExperimentsPytorch)():\n"
        "    train(N)\ndel get_ipython().kernel",
    ),
}


PLAIN_PYTHON = """
from concurrent.futures import ThreadPoolExecutor
def clean(word): return word.lower().strip(".")
def tokenise(lines):
    for _ in range(lines):
        for word in "The quick brown fox jumps.".split():
            clean(word)
"""
LOADER = """
class Texts:
    def __len__(self): return 400
    def __getitem__(self, index): return tokenise(1000) or 1.0
def epoch():
    for batch in torch.utils.data.DataLoader(Texts(), batch_size=4, num_workers=2):
        train(1)
"""
CALLS = """
model, x = nn.Linear(8, 8).to(DEVICE), torch.ones(8, device=DEVICE)
def infer(calls):
    with torch.no_grad():
        for _ in range(calls):
            model(x)
"""
GENERATE = """
import transformers
config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=2000, bos_token_id=0, eos_token_id=None)
model, prompt = transformers.GPT2LMHeadModel(config).to(DEVICE).eval(), torch.ones(1, 8, dtype=torch.long)
def write(tokens): model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)
"""
FLOOR = """
from gpumagic.internals import cuda, profiler
for _ in range(10):
    profiler.start_sizes_only()
    for _ in range(N // 10):
        train(1)
        if DEVICE == "cuda":
            cuda.counters(0)
    profiler.stop_sizes_only()
"""
"""What PyTorch itself takes to report each CPU allocation, and a GPU's counters in each step."""
RECURSION = "import sys; sys.setrecursionlimit(10**6)\ndef deep(n): return n and 1 + deep(n - 1)"


class Case(NamedTuple):
    name: str
    setup: str
    cell: str
    piece: str
    """A few milliseconds of the same work, for the steady clock."""
    target: float
    target_on_gpu: float | None = None
    is_of_children: bool = False


TRAIN, WORDS = "train(1)", "tokenise(500)"
IN_A_THREAD = "ThreadPoolExecutor(1).submit(tokenise, LINES).result()"
CASES = (
    Case("tiny MLP, 3,000 steps", MLP + PLACE + STEP, "train(3000)", TRAIN, 1.6, 1.10),
    Case("conv net, 150 steps", CONV + PLACE + STEP, "train(150)", TRAIN, 1.05),
    Case("transformer, 150 steps", TRANSFORMER + PLACE + STEP, "train(150)", TRAIN, 1.05),
    Case("plain Python, a second", PLAIN_PYTHON, "tokenise(LINES)", WORDS, 2),
    Case("plain Python, five seconds", PLAIN_PYTHON, "tokenise(5 * LINES)", WORDS, 1.1),
    Case("plain Python in a thread", PLAIN_PYTHON, IN_A_THREAD, WORDS, 2),
    Case("loader workers, their time", MLP + PLACE + STEP + PLAIN_PYTHON + LOADER, "epoch()", WORDS, 1.0, None, True),
    Case("40,000 calls of a tiny model", CALLS, "infer(40_000)", "infer(100)", 1.3, 1.3),
    Case("generate(), 500 tokens", GENERATE, "write(500)", "write(3)", 1.3, 1.3),
)


def prelude(device):
    return f"DEVICE = {device!r}\ntorch.set_num_threads(1)\n"  # Idle threads of OpenMP spin, which would count as time.


def childrens_time():
    return sum(os.times()[2:4])


def compare(shell, case, options):
    """Yields the rows."""
    shell.run(case.setup)
    if "LINES" in case.cell:
        shell.ns["LINES"] = round(100_000 / shell.best("tokenise(100_000)"))
    shell.run(case.cell)
    shell.run(f"%%gpumem\n{case.cell}")
    device, raw = shell.ns["DEVICE"], childrens_time if case.is_of_children else time.process_time
    with steady(raw, prelude(device) + case.setup, case.piece) as clock:
        (measured,) = shell.ratios(case.cell, [f"%%gpumem\n{case.cell}"], options.repeats, clock)
        yield case.name, measured, f"at most {case.target if device == 'cpu' else case.target_on_gpu}"
        if case.piece == TRAIN:
            shell.ns["N"] = int(case.cell[6:-1])
            yield from controls(shell, options.repeats, clock) if options.controls else ()
            yield from peers(shell, clock) if options.peers else ()


def controls(shell, repeats, clock):
    """The first two have known answers, and so show whether the method can tell 3% from nothing."""
    cells = ["train(N)", "train(round(1.03 * N))", "%gpuwatch -v panel\ntrain(N)\npanel.close()", FLOOR]
    again, longer, watched, floor = shell.ratios("train(N)", cells, repeats, clock)
    yield "  the plain cell again", again, "1.00"
    yield "  the plain cell with 3% more steps", longer, "1.03"
    yield "  with %gpuwatch open", watched, "at most 1.03"
    yield "  with PyTorch's own recorders alone", floor


def peers(shell, clock):
    for peer, (library, code) in PEERS.items():
        if importlib.util.find_spec(library) is None:
            yield f"  {peer}", "not installed"
        elif peer in ("pytorch_memlab", "stormlog") and shell.ns["DEVICE"] == "cpu":
            yield f"  {peer}", "needs CUDA"
        else:
            yield f"  {peer}", shell.ratios("train(N)", [code], 1, clock)[0]


def recursion(shell):
    shell.run(RECURSION)
    empty, short, long = (shell.best(f"%%gpumem\ndeep({depth});") for depth in (0, 40_000, 160_000))
    row(
        "recursion four times as deep, over the shorter", f"{(long - empty) / (short - empty):.1f}", "at most 4, not 16"
    )


def long_run(shell):
    shell.run("w = torch.ones(8, device=DEVICE, requires_grad=True)\noptimizer = torch.optim.SGD([w])")
    loop = "for _ in range({}):\n    w.square().sum().backward()\n    optimizer.step()"
    shell.run(loop.format(1000))
    before = psutil.Process().memory_info().rss
    shell.run("%%gpumem -v report\n" + loop.format(100_000))
    report = shell.ns["report"]
    resident = max(report.devices["cpu"].rss.peak, psutil.Process().memory_info().rss)
    row("100,000 steps: growth of the process", f"{(resident - before) / 1e6:.1f} MB", "under 50 MB")
    row("100,000 steps: HTML", f"{len(report._repr_html_().encode()) / 1e3:.0f} kB", "under 300 kB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", help="only the rows with one of these words")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--controls", action="store_true", help="add cells whose ratio is known, and %%gpuwatch")
    parser.add_argument("--peers", action="store_true", help="add other tools")
    options = parser.parse_args()

    def is_wanted(name):
        return any(word in name for word in options.words or [""])

    shell = Shell(prelude(options.device))
    shell.run("%%gpumem\npass")
    long_run(shell) if is_wanted("100,000 steps") else None
    for case in CASES:
        if is_wanted(case.name) and (options.device == "cpu" or case.target_on_gpu):
            for found in compare(shell, case, options):
                row(*found)
    recursion(shell) if is_wanted("recursion") and options.device == "cpu" else None


if __name__ == "__main__":
    main()
