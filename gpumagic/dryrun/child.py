"""The child process. Given a scratch folder, it reads a setting, and then trials to run side by side."""

import contextlib
import gc
import os
import pickle
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from gpumagic.dryrun import machine, trial
from gpumagic.dryrun.files import downloads, native_calls, python_calls
from gpumagic.dryrun.files.overlay import Overlay
from gpumagic.dryrun.gpu.simulated_meter import SimulatedMeter
from gpumagic.dryrun.job import Result, Setting, Trial
from gpumagic.dryrun.outside import confinement, processes, sockets
from gpumagic.dryrun.outside.notebook_process import notebook_process
from gpumagic.internals import quick_imports
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe
from gpumagic.record.units import listing
from gpumagic.retention.object_layout import is_users_module

_IMPORTED = "imported"
_FOR_REMEDIES = ("IPython", "gpumagic.magics.extension", "gpumagic.api.offload_recompute")


def main() -> None:
    scratch, requests = Path(sys.argv[1]), os.fdopen(os.dup(0), "rb")
    notebook_process.connect(requests, os.fdopen(os.dup(1), "wb"), (scratch / "turns").open("wb"))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # What the cell prints is made of guessed values.
        os.dup2(nowhere, stream)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    quick_imports.speed_up_imports()
    setting = pickle.load(requests)
    _import(["torch._dynamo"])  # Most meta kernels need it, and it checks that PyTorch is as it expects.
    overlay = Overlay(scratch)
    notices = _seal(scratch, overlay)
    gc.freeze()  # No scan of the heap need look at PyTorch's own objects, and no fork need copy them.
    gc.enable()
    try:
        meter = machine.install(setting)
    except Exception as error:
        _answer(0, _not_with_this_pytorch(error))
    _import(setting.imports)
    with contextlib.suppress(EOFError):
        while True:
            asked = pickle.load(requests)
            gc.freeze()
            for number, one in enumerate(asked):
                if sys.platform != "linux" or os.fork() == 0:
                    overlay.start_afresh()
                    result = _try(setting, one, meter, scratch / f"{_IMPORTED}{number}")
                    resident = psutil.Process().memory_info().rss
                    _answer(number, replace(result, notices=(*result.notices, *notices), resident=resident))
            if asked[0].is_numbered and not setting.cells[-1].text.is_script:
                _import(_FOR_REMEDIES)  # While this trial runs, for the corrected cells that follow it.
            statuses = [os.wait()[1] for _ in asked]
            if any(statuses):
                os._exit(1)
            for number in range(len(asked)):
                _import((scratch / f"{_IMPORTED}{number}").read_text().split())


def _seal(scratch: Path, overlay: Overlay) -> list[str]:
    """Returns a notice if the operating system does not back up what is done from Python."""
    within_reach = confinement.confine(scratch)
    python_calls.install(overlay, may_start_programs=not within_reach)
    native_calls.install(overlay)
    downloads.install(overlay)
    sockets.install(scratch, confinement.NETWORK not in within_reach)
    processes.install(confinement.SIGNALS not in within_reach)
    if not within_reach:
        return []
    return [
        f"This system cannot confine a simulation. Python code was kept away from {listing(within_reach)}, and no "
        "program was allowed to start. Native code in a library that gpumagic does not know was not stopped."
    ]


def _import(libraries: Sequence[str]) -> None:
    """Once, instead of in each trial."""
    for name in libraries:
        with contextlib.suppress(Exception):
            __import__(name)


def _try(setting: Setting, asked: Trial, meter: SimulatedMeter, imported: Path) -> Result:
    known = set(sys.modules)
    try:
        return trial.run(setting, asked, meter)
    except Exception as error:
        return _not_with_this_pytorch(error)
    finally:
        # The user's own modules may do the work as they are imported, so each trial imports those anew.
        new = (name for name, module in list(sys.modules.items()) if name not in known and not is_users_module(module))
        imported.write_text(" ".join(new))


def _not_with_this_pytorch(error: Exception) -> Result:
    return Result(None, Census(), (), obstacle=f"The simulation does not work with this PyTorch: {describe(error)}")


def _answer(number: int, result: Result) -> NoReturn:
    notebook_process.finish((number, result))
    os._exit(0)
