"""Whole-cell time over the plain cell, beside other tools in the same run.

python -m benchmarks.overhead [DEVICE] [--no-peers]
"""

import importlib.util
import sys
import textwrap

import psutil

from benchmarks.harness import Shell, row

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
    "ipyexperiments": (
        "ipyexperiments",
        "import types, ipyexperiments as e\nget_ipython().kernel = types.SimpleNamespace(shell=get_ipython())\n"
        "with (e.IPyExperimentsCPU if DEVICE == 'cpu' else e.IPyExperimentsPytorch)():\n"
        "    train(N)\ndel get_ipython().kernel",
    ),
}


def compare(shell, name, model, steps, target, with_peers):
    shell.run(textwrap.dedent(model) + PLACE + STEP + f"N = {steps}\ntrain(20)")
    shell.run("%%gpumem\ntrain(5)")
    cells = ["%%gpumem\ntrain(N)", "%gpuwatch -v panel\ntrain(N)\npanel.close()", "train(N)"]
    measured, watched, again = shell.ratios("train(N)", cells, repeats=11)
    row(f"{name}, {steps:,} steps: %%gpumem", f"{measured:.2f}", f"at most {target}")
    row("  with %gpuwatch open", f"{watched:.2f}", "at most 1.03")
    row("  the plain cell again, which shows the noise", f"{again:.2f}")
    for peer, (library, code) in PEERS.items() if with_peers else ():
        if importlib.util.find_spec(library) is None:
            row(f"  {peer}", "not installed")
        elif peer == "pytorch_memlab" and shell.ns["DEVICE"] == "cpu":
            row(f"  {peer}", "needs CUDA")
        else:
            row(f"  {peer}", f"{shell.ratios('train(N)', [code], repeats=1)[0]:.2f}")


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
    device = next((word for word in sys.argv[1:] if word[0] != "-"), "cpu")
    shell, with_peers = Shell(f"DEVICE = {device!r}"), "--no-peers" not in sys.argv
    shell.run("%%gpumem\npass")
    long_run(shell)
    compare(shell, f"tiny MLP on {device}", MLP, 3000, 1.25, with_peers)
    if device == "cpu":
        compare(shell, "conv net on cpu", CONV, 150, 1.10, with_peers)
        compare(shell, "transformer on cpu", TRANSFORMER, 150, 1.10, with_peers)


if __name__ == "__main__":
    main()
