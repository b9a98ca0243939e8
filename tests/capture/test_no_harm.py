"""Threads, forks, signals and other profilers work as they do without a measurement."""

import ctypes
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import gpumagic
from gpumagic.internals import other_threads, user_code
from tests import machine
from tests.notebook import MLP, rise


def installed():
    """Everything that a measurement puts in place."""
    optimizers, monitoring = sys.modules["torch.optim.optimizer"], getattr(sys, "monitoring", None)
    return {
        "tracers": (sys.gettrace(), threading.gettrace(), sys.getprofile(), threading.getprofile()),
        "monitors": monitoring and [monitoring.get_tool(tool) for tool in range(6)],
        "profiler": (torch.autograd._profiler_enabled(), id(torch.autograd.profiler._prepare_profiler)),
        "collector": (gc.isenabled(), len(gc.callbacks)),
        "hooks": (len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks)),
        "threads": [each.name for each in threading.enumerate() if "gpumagic" in each.name],
        "gate": ("__setattr__" in vars(torch.Tensor), id(torch.autograd.Variable._execution_engine)),
        "signals": id(signal.getsignal(signal.SIGINT)),
    }


def train(steps):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16)).sum()
        loss.backward()
        optimizer.step()


def test_threads_that_each_train_their_own_model():
    with gpumagic.measure() as report, ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [200] * 3))
    assert report.steps == 600


SCANS_BESIDE_FREEING_THREADS = """
import threading, torch
from gpumagic.retention import heap
stop = threading.Event()
def free():
    while not stop.is_set():
        {line}
kept = torch.ones(2000).view(2, -1)
threads = [threading.Thread(target=free) for _ in range(2)]
for thread in threads:
    thread.start()
seen = [8000 in {{storage.size for storage in heap.survey()}} for _ in range(100)]
stop.set()
for thread in threads:
    thread.join()
print(all(seen))
"""


@pytest.mark.parametrize("line", ["torch.ones(64).view(8, 8).sum(0)", "(x := torch.ones(64)).untyped_storage(); del x"])
def test_a_scan_does_not_revive_what_another_thread_is_freeing(line):
    """In a process of its own, since getting this wrong crashes it on PyTorch 2.9."""
    program = SCANS_BESIDE_FREEING_THREADS.format(line=line)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, ["True"]), done.stderr


def test_looking_and_freezing_while_another_thread_trains(nb):
    sys.setswitchinterval(1e-5)
    nb.run(MLP + "import threading\nstop, errors = threading.Event(), []")
    nb.run("""
    def train():
        try:
            while not stop.is_set():
                global loss
                optimizer.zero_grad()
                loss = model(get_batch(4)[0]).sum()
                tuple(each for each in range(50))
                loss.backward()
        except Exception as error:
            errors.append(error)
    thread = threading.Thread(target=train)
    thread.start()
    """)
    for _ in range(25):
        nb.run("%gpuwho -q -v held\n%freeze -q model[2]\n%unfreeze -q model[2]\n%gpufree -q")
        assert "model" in [each.path for each in nb.ns["held"]]
        nb.measure("pass", gaps=True)
    nb.run("stop.set()\nthread.join()")
    assert not nb.ns["errors"]


def test_a_backward_pass_that_does_not_end_is_waited_for_only_so_long(nb, monkeypatch):
    monkeypatch.setattr(other_threads.held_back.__wrapped__, "__defaults__", (0.05,))
    inside, stop, weight = threading.Event(), threading.Event(), torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: (inside.set(), stop.wait(), None)[-1])
    (thread := threading.Thread(target=weight.sum().backward)).start()
    inside.wait()
    assert "in the middle of a backward pass" in nb.refusal("%gpuwho")
    assert "in the middle of a backward pass" in " ".join(nb.measure("done = True", gaps=True)["gaps"])
    stop.set()
    thread.join()
    assert nb.ns["done"] and weight.grad == 1


def test_a_forked_child_inherits_nothing(nb, device):
    nb.run(MLP + "train_step()")
    fork, before = multiprocessing.get_context("fork"), repr(installed())
    answers = fork.SimpleQueue()
    nb.ns["child"] = fork.Process(target=lambda: answers.put(repr(installed())))
    nb.measure("train_step()\nchild.start()\nchild.join()")
    assert answers.get() == before


def test_a_child_that_leaves_the_block_gets_an_empty_report():
    with gpumagic.measure() as report:
        child = os.fork()
    if child == 0:
        os._exit(bool(report.devices))
    assert os.waitpid(child, 0)[1] == 0 and report.devices


def test_a_functions_tensors_end_with_it_after_a_measured_block():
    def work():
        kept = []
        with gpumagic.measure():
            for _ in range(12):
                kept.append(torch.empty(50_000))
        return weakref.ref(kept[0])

    work()
    gc.disable()
    assert work()() is None


class Timeout(Exception):
    pass


def _time_out(*_):
    raise Timeout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "handler", "kind"),
    [
        ("%%gpumem -q\n{}", signal.default_int_handler, KeyboardInterrupt),
        ("with gpumagic.measure():\n    {}", _time_out, Timeout),
        ("%gpumem -q {}", signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_a_signal_at_any_moment_leaves_nothing_running(nb, form, handler, kind):
    nb.run(MLP + "train_step(4)")
    nb.shell.showtraceback = lambda *_, **__: None
    cell = form.format("[train_step(4) for _ in range(5)]")
    nb.run(cell)
    began = time.monotonic()
    nb.run(cell)
    seconds, before, draw, arrivals = time.monotonic() - began, installed(), random.Random(0), []

    def in_gpumagic_or_the_cell(number, frame):
        """IPython itself does not survive a signal at every moment."""
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        if any(user_code.is_own_file(file) or file.startswith("<ipython-input") for file in files):
            arrivals.append(number)
            handler(number, frame)

    signal.signal(signal.SIGUSR1, in_gpumagic_or_the_cell)
    for _ in range(40):
        (timer := threading.Timer(draw.uniform(0, seconds), os.kill, (os.getpid(), signal.SIGUSR1))).start()
        with suppress(kind):
            nb.attempt(cell)
        timer.join()
        assert installed() == before
        gc.collect()  # Or each report searches what all the interrupted ones left.
    assert arrivals
    assert rise(nb.measure("y = torch.ones(1024)")) == 4096


def test_a_signal_handlers_exception_reaches_the_cell():
    model, x, caught = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(4), 0
    signal.signal(signal.SIGVTALRM, _time_out)
    os.environ.pop("GPUMAGIC_STRICT")  # It would raise everything anyway.
    for _ in range(30):
        with gpumagic.measure() as report:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
                for _ in range(50_000):
                    model(x)
            except Timeout:
                caught += 1
        assert not report.to_dict()["faults"]
    assert caught == 30


def test_a_measurement_leaves_no_callback_in_which_a_later_signal_would_be_lost():
    model, called = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):  # The first round imports things.
        gc.collect()
        gc.disable()
        with gpumagic.measure():
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    gc.collect()
    sys.setprofile(None)
    assert not called


@pytest.mark.parametrize("steps", [0, 5])
def test_a_profiler_in_a_thread(steps):
    def profile():
        with torch.profiler.profile() as session:
            nn.Linear(4, 4)(torch.ones(4))
        return {event.name for event in session.events()}

    with gpumagic.measure() as report:
        train(steps)
        assert "aten::linear" in ThreadPoolExecutor(1).submit(profile).result()
    assert not report.devices["cpu"].exact


PROFILER_IN_A_THREAD = """
import threading, torch, gpumagic
started, measured = threading.Event(), threading.Event()
def profile(waits):
    with torch.profiler.profile() as session:
        torch.nn.Linear(4, 4)(torch.ones(4))
        if waits:
            started.set()
            measured.wait()
    print("aten::linear" in {event.name for event in session.events()})
with gpumagic.measure() as report:
    torch.ones(1, requires_grad=True).sum().backward()
    (first := threading.Thread(target=profile, args=[False])).start()
    first.join()
    (second := threading.Thread(target=profile, args=[True])).start()
    started.wait()
measured.set()
second.join()
print(report.to_dict()["faults"])
"""


def test_profilers_in_threads_share_the_one_trace_even_beyond_the_cell():
    """In a process of its own, since getting this wrong crashes it."""
    done = subprocess.run([sys.executable, "-c", PROFILER_IN_A_THREAD], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "[]"]), done.stderr


@pytest.mark.parametrize("is_started_before", [False, True])
def test_an_execution_trace_sees_every_operator(tmp_path, is_started_before):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "trace.json"))
    if is_started_before:
        observer.start()
    with gpumagic.measure():
        train(0 if is_started_before else 5)
        observer.start()
        train(5)
        observer.stop()
    observer.unregister_callback()
    assert (tmp_path / "trace.json").read_text().count('"aten::addmm"') == 10


@pytest.mark.gpus("1GiB")
def test_the_gpu_can_still_be_profiled_afterwards(nb):
    assert machine.on_stand_ins()
    requests = ctypes.c_int.in_dll(ctypes.CDLL(None), "stubgpu_cupti_requests")
    nb.run("x = torch.ones(4, device='cuda')")
    nb.measure("x + x")
    before = requests.value
    nb.run("with torch.profiler.profile():\n    x + x")
    assert requests.value > before


@pytest.mark.parametrize(
    "cell",
    [
        "%freeze model.nothing",
        "%%freeze model.nothing\npass",
        "%unfreeze model --optimizer nothing",
        "%offload model[0] --to moon",
        "%recompute model[0].weight",
        "%gpufree nothing",
        "%%gpumem --on Z9000\nmodel",
        "%%gpufit nothing --on T4\nmodel",
        "gpumagic.freeze(model, 'nothing')",
        "gpumagic.simulate(model, on='Z9000')",
    ],
)
def test_a_failed_command_keeps_no_model_alive(nb, cell):
    nb.run("model = nn.Sequential(nn.Linear(2, 2))")
    model, result = weakref.ref(nb.ns["model"]), nb.attempt(cell)
    assert result.error_in_exec
    del nb.ns["model"]
    gc.collect()
    assert model() is None


def test_strict_mode_raises_a_fault_and_leaves_nothing_running(monkeypatch):
    monkeypatch.setattr("gpumagic.retention.walk.Walk.run", lambda *_: {}["gone"])
    before = installed()
    with pytest.raises(KeyError), gpumagic.measure():
        pass
    assert installed() == before


@pytest.mark.parametrize("line", ["--save run#1.json --on T4", "--save 'a #1.json' --on=T4", "--on T4 --wrong"])
def test_a_cell_that_is_to_be_simulated_never_runs(nb, monkeypatch, line):
    monkeypatch.setattr("gpumagic.magics.simulating.predict", lambda *_: gpumagic.Report())
    monkeypatch.setattr(gpumagic.Report, "save", lambda *_: None)
    nb.attempt(f"%%gpumem {line}\nopen('ran', 'w').close()")
    assert not Path("ran").exists()
