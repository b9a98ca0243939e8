"""The child process. Given a scratch folder, it reads a setup, and then trials to run side by side."""

import contextlib
import gc
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from gpumagic.dryrun import machine, trial
from gpumagic.dryrun.files import downloads, native_calls, python_calls
from gpumagic.dryrun.files.overlay import Overlay
from gpumagic.dryrun.gpu.simulated_meter import SimulatedMeter
from gpumagic.dryrun.job import Result, SimulationSetup, Trial
from gpumagic.dryrun.outside import confinement, processes, sockets
from gpumagic.dryrun.outside.notebook_process import notebook_process
from gpumagic.dryrun.proof import mapped_files
from gpumagic.dryrun.shared_imports import SharedImports, import_all
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe
from gpumagic.record.units import listing

_FOR_REMEDIES = ("IPython", "gpumagic.magics.extension", "gpumagic.api.offload_recompute")


def main() -> None:
    scratch, requests = Path(sys.argv[1]), os.fdopen(os.dup(0), "rb")
    notebook_process.connect(requests, os.fdopen(os.dup(1), "wb"), (scratch / "turns").open("wb"))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # What the cell prints is made of guessed values.
        os.dup2(nowhere, stream)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    imports = SharedImports(scratch / "imported")
    setup = pickle.load(requests)
    import_all(["torch._dynamo"])  # Most meta kernels need it, and it checks that PyTorch is as it expects.
    overlay = Overlay(scratch)
    notices = _seal(scratch, overlay)
    gc.freeze()  # No scan of the heap need look at PyTorch's own objects, and no fork need copy them.
    gc.enable()
    try:
        meter = machine.install(setup)
    except Exception as error:
        _answer(0, _not_with_this_pytorch(error))
    import_all(setup.imports)
    with contextlib.suppress(EOFError):
        while True:
            asked = notebook_process.next_trials()
            gc.freeze()
            for number, one in enumerate(asked):
                if sys.platform != "linux" or os.fork() == 0:
                    overlay.start_afresh()
                    result = _try(setup, one, meter)
                    resident = psutil.Process().memory_info().rss
                    _answer(number, replace(result, notices=(*result.notices, *notices), resident=resident))
            is_a_search = asked[0].is_numbered  # Then more trials follow, and this process can prepare for them.
            if is_a_search and not setup.cells[-1].text.is_script:
                import_all(_FOR_REMEDIES)
            _wait_for(len(asked), imports.catch_up if is_a_search else lambda: None)
            imports.catch_up()


def _wait_for(count: int, meanwhile: Callable[[], None]) -> None:
    while count:
        has_ended, status = os.waitpid(-1, os.WNOHANG)
        if status:
            os._exit(1)
        if has_ended:
            count -= 1
        else:
            meanwhile()
            time.sleep(0.01)


def _seal(scratch: Path, overlay: Overlay) -> list[str]:
    """Returns a notice if the operating system does not back up what is done from Python."""
    within_reach = confinement.confine(scratch)
    python_calls.install(overlay, may_start_programs=not within_reach)
    native_calls.install(overlay)
    downloads.install(overlay)
    mapped_files.install(overlay)
    sockets.install(scratch, confinement.NETWORK not in within_reach)
    processes.install(confinement.SIGNALS not in within_reach)
    if not within_reach:
        return []
    return [
        f"This system cannot confine a simulation. Python code was kept away from {listing(within_reach)}, and no "
        "program was allowed to start. Native code in a library that gpumagic does not know was not stopped."
    ]


def _try(setup: SimulationSetup, asked: Trial, meter: SimulatedMeter) -> Result:
    try:
        return trial.run(setup, asked, meter)
    except Exception as error:
        return _not_with_this_pytorch(error)


def _not_with_this_pytorch(error: Exception) -> Result:
    return Result(None, Census(), (), obstacle=f"The simulation does not work with this PyTorch: {describe(error)}")


def _answer(number: int, result: Result) -> NoReturn:
    notebook_process.finish((number, result))
    os._exit(0)
