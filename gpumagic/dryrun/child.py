"""The child process. Given a scratch folder, it reads a setting and then trials, and answers each."""

import contextlib
import gc
import os
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import IO, NoReturn

import torch

from gpumagic.dryrun import machine, trial
from gpumagic.dryrun.job import Result, Setting, Trial
from gpumagic.dryrun.simulated_meter import SimulatedMeter
from gpumagic.internals import quick_imports
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe
from gpumagic.retention.object_layout import is_users_module

_IMPORTED = "imported"


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # What the cell prints is made of guessed values.
        os.dup2(nowhere, stream)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    quick_imports.speed_up_imports()
    setting, will_repeat = pickle.load(requests)
    if will_repeat:
        _import(["torch._dynamo"])  # Optimizers need it.
    gc.freeze()  # No scan of the heap need look at PyTorch's own objects, and no fork need copy them.
    gc.enable()
    scratch = Path(sys.argv[1])
    try:
        meter = machine.install(setting, scratch)
    except Exception as error:
        _answer(answers, _not_with_this_pytorch(error))
    with contextlib.suppress(EOFError):
        while True:
            asked = pickle.load(requests)
            if not will_repeat or os.fork() == 0:
                _answer(answers, _try(setting, asked, meter, scratch / _IMPORTED))
            if os.wait()[1]:
                os._exit(1)
            _import((scratch / _IMPORTED).read_text().split())


def _import(libraries: list[str]) -> None:
    """Once, instead of in each trial."""
    for name in libraries:
        with contextlib.suppress(Exception):
            __import__(name)


def _try(setting: Setting, asked: Trial, meter: SimulatedMeter, imported: Path) -> Result:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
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


def _answer(answers: IO[bytes], result: Result) -> NoReturn:
    pickle.dump(result, answers)
    answers.flush()
    os._exit(0)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
