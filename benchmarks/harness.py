"""A shell to time cells in, and a table to print."""

import contextlib
import gc
import io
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

    def run(self, code, may_fail=False):
        """The seconds that the whole cell took, with its report drawn."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            gc.collect()
            started = time.perf_counter()
            result = self.ipython.run_cell(code.strip("\n"))
            seconds = time.perf_counter() - started
        if not may_fail:
            result.raise_error()
        return seconds

    def best(self, code, repeats=3):
        return min(self.run(code) for _ in range(repeats))

    def ratios(self, plain, others, repeats):
        """The median ratio to the plain runs on either side, so that a slow spell of the machine hits both alike."""
        before, found = self.run(plain), [[] for _ in others]
        for _ in range(repeats):
            for code, ratios in zip(others, found, strict=True):
                seconds, after = self.run(code), self.run(plain)
                ratios.append(2 * seconds / (before + after))
                before = after
        return list(map(statistics.median, found))


def row(name, value, target=""):
    print(f"{name:<62}{value:>16}   {target}", flush=True)
