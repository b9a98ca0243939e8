"""Host memory outside tensors, and child processes."""

import json
import sys
from pathlib import Path

import pytest

from gpumagic.record import python_commands
from tests.notebook import MLP, MiB, findings

SCRIPT = "import pathlib, time\nblock = b'x' * (200 << 20)\ntime.sleep(1)\n"


def outside(nb):
    return {each.path: (each.bytes, each.what) for each in nb.value("gpumagic.holders()").host_holders}


@pytest.mark.parametrize(
    ("imports", "entry", "words"),
    [
        ("numpy as np", "np.ones(2**19)[:1]", "NumPy arrays"),
        ("pandas as pd", "pd.DataFrame({'a': [1.5] * 2**18, 'b': 2})", "data frames"),
        ("PIL.Image", "PIL.Image.new('RGB', (1024, 1024), 'red')", "images"),
        ("os", "{'step': step, 'blob': bytes([step]) * 2**22}", "dict objects"),
    ],
)
def test_what_piles_up_on_the_host_is_the_headline_and_is_named(nb, imports, entry, words):
    pytest.importorskip(imports.split()[0])
    nb.run(f"{MLP}import {imports}\ntrain_step(8)")
    report = nb.measure(f"kept = []\nfor step in range(24):\n    train_step(8)\n    kept.append({entry})")
    (found,) = findings(report, "host-retained")
    assert (found["holder"], found["line"]) == ("kept", 5) and f"24 {words}" in found["message"]
    assert found["growth_per_step"] == pytest.approx(4 * MiB, rel=0.1)
    assert outside(nb)["kept"][0] == pytest.approx(96 * MiB, rel=0.01)
    assert "kept" not in [each["path"] for each in report["holders"]]
    assert repr(nb.ns["measured"]).startswith("Host memory rose by")
    assert "of host memory outside tensors" in nb.text("%gpuwho")


def test_open_figures_are_named_until_they_are_closed(nb):
    pytest.importorskip("matplotlib").use("agg")
    nb.run("import matplotlib.pyplot as plt")
    loop = "for step in range(9):\n    plt.figure()\n    plt.plot([1, 2])\n    plt.gcf().canvas.draw()\n"
    (found,) = findings(nb.measure(loop), "host-retained")
    assert "keeps 9 figures open" in found["message"] and found["line"] == 3
    assert found["bytes"] > 9 * 640 * 480 * 4
    assert not findings(nb.measure(f"plt.close('all')\n{loop}    plt.close()"), "host-retained")


@pytest.mark.slow
@pytest.mark.libraries
def test_a_data_set_counts_in_memory_and_not_in_a_mapped_file(nb):
    pytest.importorskip("datasets")
    nb.run("""
    import datasets, numpy as np
    rows = datasets.Dataset.from_dict({"n": range(1024)}).map(lambda row: {"pixels": np.ones(1024)})
    rows.save_to_disk("rows")
    mapped = datasets.load_from_disk("rows")
    """)
    assert {path.partition(".")[0]: size for path, (size, *_) in outside(nb).items()} == {
        "rows": pytest.approx(8 * MiB, rel=0.01)
    }


def test_each_byte_is_listed_once_and_files_and_tensors_are_not(nb):
    nb.run("""
    import numpy as np
    whole = np.ones(2**20)
    views, repeated = [whole[i:] for i in range(50)], [b"x" * 2**20] * 500
    borrowed, lender = torch.ones(2**20).numpy(), np.ones(2**20)
    tensor, mapped = torch.from_numpy(lender), np.memmap("file", "u1", "w+", shape=2**24)
    class Box: pass
    box = Box()
    box.text = "y" * 2**21
    """)
    assert {path: round(size / MiB) for path, (size, _) in outside(nb).items()} == {
        "whole": 8,
        "repeated": 1,
        "box.text": 2,
    }


@pytest.mark.parametrize(
    "keeping",
    [
        "kept.append(np.ones(2**19))\n    del kept[:-3]",
        "kept[:] = [np.ones(2**19)]",
        "kept.append(np.ones(2**19).sum())",
    ],
)
def test_a_bounded_holder_is_no_finding(nb, keeping):
    nb.run(f"{MLP}import numpy as np\ntrain_step(8)")
    report = nb.measure(f"kept = []\nfor step in range(40):\n    train_step(8)\n    {keeping}")
    assert not report["findings"] and report["host_growth"] is None


def test_a_rise_without_a_loop_gets_its_line_and_holder(nb):
    nb.run("import time, numpy as np")
    (found,) = findings(nb.measure("x = 1\ntable = np.ones(2**25); time.sleep(0.5)\ny = 2"), "host-growth")
    assert found["line"] == 3 and "`table` holds 256 MiB" in found["message"]


def test_a_script_is_the_headline_and_the_cell_says_how_to_measure_it(nb):
    Path("train.py").write_text(SCRIPT)
    report = nb.measure(f"x = 1\n!{sys.executable} -u train.py --lr 0.1")
    (child, *others), (found,) = report["children"], findings(report, "child-process")
    assert not others or sys.platform == "win32"  # There, the shell stays.
    assert 200 * MiB < child["peak"] < 240 * MiB and (child["end"], found["line"]) == (0, 3)
    assert "`!gpumagic run train.py` instead, with the same arguments" in found["fix"]
    assert " train.py`, outside this process" in repr(nb.ns["measured"]).splitlines()[0]
    assert "this process (RSS)" in nb.ns["measured"]._repr_html_()


@pytest.mark.gpus("4GiB", foreign="1GiB")
def test_nvml_gives_a_childs_gpu_memory(nb):
    Path("train.py").write_text(SCRIPT + "time.sleep(1.5)")
    report = nb.measure("""
    import os, subprocess, sys
    child = subprocess.Popen([sys.executable, "train.py"])
    os.environ["STUBGPU_FOREIGN_PID"] = str(child.pid)
    child.wait()
    """)
    assert report["children"][0]["gpu_peak"] == 1024 * MiB


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.posix
def test_workers_that_cache_count_by_their_own_memory(nb, persistent):
    nb.run(f"""
    ballast = b"x" * (300 << 20)
    class Cached(torch.utils.data.Dataset):
        cache, names = [], [str(i) for i in range(5000)]
        def __len__(self): return 20
        def __getitem__(self, index):
            self.cache.append(bytes([index]) * (10 << 20))
            return index
    loader = torch.utils.data.DataLoader(Cached(), num_workers=2, persistent_workers={persistent})
    for _ in loader: pass
    """)
    report = nb.measure("for _ in loader: pass")
    (workers,), (found,) = report["children"], findings(report, "loader-workers")
    assert workers["count"] == 2 and 150 * MiB < workers["peak"] - workers["start"] < 260 * MiB
    assert "Cached.names" not in found["message"] and ("allocated themselves" in found["message"]) != persistent
    assert "in 2 DataLoader workers" in repr(nb.ns["measured"]).splitlines()[0]
    nb.ns["measured"].save("run.json")
    assert nb.value("gpumagic.Report.load('run.json').to_dict()") == json.loads(json.dumps(report))


@pytest.mark.posix
def test_each_loader_of_an_earlier_cell_starts_from_what_its_own_workers_had(nb):
    nb.run("""
    class Cached(torch.utils.data.Dataset):
        def __init__(self, size): self.size, self.cache = size, []
        def __len__(self): return 1
        def __getitem__(self, index):
            self.cache.append(b"x" * (self.size << 20))
            return index
    small, large = (torch.utils.data.DataLoader(Cached(n), num_workers=1, persistent_workers=True) for n in (60, 200))
    list(small), list(large)
    """)
    children = nb.measure("list(small)\nlist(large)")["children"]
    rises = {each["line"]: (each["peak"] - each["start"]) / MiB for each in children}
    assert rises == {2: pytest.approx(60, abs=20), 3: pytest.approx(200, abs=20)}


@pytest.mark.parametrize(
    ("command", "measuring"),
    [
        ("python3.11 -X utf8 -m pkg.train a", "gpumagic run -m pkg.train"),
        ("python -um pkg.train a", "gpumagic run -m pkg.train"),
        (
            "/env/bin/python /env/bin/torchrun --nproc-per-node 2 t.py a",
            "torchrun -m gpumagic run t.py",
        ),
        ("python -m torch.distributed.run t.py", "python -m torch.distributed.run -m gpumagic run t.py"),
        ("python -c pass", None),
        ("python /env/bin/pip install x", "a tool"),
        ("python /env/bin/gpumagic run t.py", "a tool"),
        ("python -m gpumagic run t.py", "a tool"),
        ("python /env/site-packages/torch/_inductor/compile_worker/__main__.py", "a tool"),
    ],
)
def test_the_command_that_measures_inside(command, measuring):
    words = python_commands.without_arguments(command.split())
    assert ("a tool" if python_commands.is_tool(words) else python_commands.measuring(words)) == measuring


@pytest.mark.posix
@pytest.mark.parametrize(
    "line",
    [
        "!$PY fetch.py --token $TOKEN",
        "!$PY -c \"exec(open('fetch.py').read()); '$TOKEN'\"",
        "import subprocess; subprocess.run(os.path.expandvars('$PY fetch.py $TOKEN; exit 1'), shell=True, check=True)",
    ],
)
def test_a_childs_arguments_reach_no_report_and_no_kill_file(nb, monkeypatch, line):
    monkeypatch.setenv("TOKEN", "made-up-secret"), monkeypatch.setenv("PY", sys.executable)
    Path("fetch.py").write_text(
        "import glob, time\ndata = b'x' * 200_000_000\nfor _ in range(300):\n    time.sleep(0.1)\n"
        "    seen = ''.join(open(name).read() for name in glob.glob('.state/gpumagic/*.json'))\n"
        "    if '\"command\"' in seen: break\nopen('seen', 'w').write(seen)"
    )
    nb.run("import os")
    report = nb.measure(line, raises="CalledProcessError" if "check" in line else None)
    texts = [str(report), nb.ns["measured"]._repr_html_(), Path("seen").read_text()]
    assert report["children"] and '"command"' in texts[-1] and "made-up-secret" not in "".join(texts)
