"""A shell to time cells in, and a table to print."""

import contextlib
import gc
import io
import random
import statistics
import time

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

IMPORTS = "import torch, gpumagic\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0);"


class Shell:
    def __init__(self, setup=""):
        self.ipython = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        self.ipython.display_formatter.active_types = self.ipython.display_formatter.format_types
        self.ns = self.ipython.user_ns
        self.run(f"%load_ext gpumagic\n{IMPORTS}\n{setup}")

    def run(self, code, may_fail=False, clock=time.perf_counter):
        """The seconds that the whole cell took, with its report drawn."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            gc.collect()
            started = clock()
            result = self.ipython.run_cell(code.strip("\n"), store_history=True)
            seconds = clock() - started
        if not may_fail:
            result.raise_error()
        return seconds

    def best(self, code, repeats=3):
        return min(self.run(code) for _ in range(repeats))

    def ratios(self, plain, others, repeats, clock=time.process_time):
        """Each run over the plain runs on either side of it, so that a slow spell of the machine hits both alike."""
        before, found = self.run(plain, clock=clock), [[] for _ in others]
        for _ in range(repeats):
            for code, ratios in zip(others, found, strict=True):
                seconds, after = self.run(code, clock=clock), self.run(plain, clock=clock)
                ratios.append(2 * seconds / (before + after))
                before = after
        return list(map(Ratio, found))


class Ratio(float):
    """The median. It prints with a 90% interval for that median, found by resampling."""

    def __new__(cls, ratios):
        self, generator = super().__new__(cls, statistics.median(ratios)), random.Random(0)
        medians = sorted(statistics.median(generator.choices(ratios, k=len(ratios))) for _ in range(1000))
        self.interval = f" ({medians[50]:.2f} to {medians[950]:.2f})" if ratios[2:] else ""
        return self

    def __str__(self):
        return f"{self:.2f}{self.interval}"


def row(name, value, target=""):
    print(f"{name:<62}{value!s:>22}   {target}", flush=True)
