import os
import subprocess
import sys
from concurrent.futures import Future

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from tests import machine


def check(*arguments):
    command = [machine.ROOT / "scripts/gpu-check", *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.gpus("11GiB")
def test_the_short_form_passes_and_says_that_the_gpu_is_a_stand_in(tmp_path):
    done = check("--short", "--output", tmp_path / "table.md")
    table = (tmp_path / "table.md").read_text()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing ran on a real GPU" in table.splitlines()[0] and table.count("| ok |") == 12


@pytest.mark.slow
def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    done = check()
    assert done.returncode == 2 and "cannot use a GPU" in done.stderr


@pytest.mark.parametrize(("peaks", "is_close"), [({"cuda:0": 101}, True), ({"cuda:0": 97}, False), ({}, False)])
def test_an_estimate_that_is_off_or_missing_fails(peaks, is_close):
    estimate = Future()
    estimate.set_result({"peaks": peaks, "error": None})
    assert gpu_check.comparison("", {"cuda:0": 100}, estimate)[0][-1] is is_close


def test_a_check_that_runs_out_of_time_fails(monkeypatch):
    monkeypatch.setattr(gpu_check, "_deadline", 0)
    assert gpu_check.rows_of("NVML", gpu_check.probe, "whole_gpu") == [("NVML", "no time was left", "an answer", False)]
