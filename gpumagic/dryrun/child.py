"""The child process. Given a scratch folder, it reads a setting and then trials, and answers each."""

import contextlib
import os
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import IO, Any

import torch

from gpumagic.dryrun import trial
from gpumagic.dryrun.job import Result, Setting
from gpumagic.record.census import Census
from gpumagic.record.gaps import describe


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # What the cell prints is made of guessed values.
        os.dup2(nowhere, stream)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    setting, will_repeat = pickle.load(requests)
    if will_repeat:
        _import_ahead()
    with contextlib.suppress(EOFError):
        while True:
            asked = pickle.load(requests)
            if not will_repeat or os.fork() == 0:
                _answer(setting, asked, answers)
            if os.wait()[1]:
                os._exit(1)


def _import_ahead() -> None:
    """Once, instead of in each trial. Optimizers import Dynamo."""
    with contextlib.suppress(Exception):
        __import__("torch._dynamo")


def _answer(setting: Setting, asked: Any, answers: IO[bytes]) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        result = trial.run(setting, asked, Path(sys.argv[1]))
    except Exception as error:
        result = Result(
            None, Census(), (), obstacle=f"The simulation does not work with this PyTorch: {describe(error)}"
        )
    pickle.dump(result, answers)
    answers.flush()
    os._exit(0)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main()
