"""Start the child, put trials to it, and leave nothing behind."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil

from gpumagic.dryrun import janitor
from gpumagic.dryrun.flow import courses
from gpumagic.dryrun.job import Result, SimulationSetup, Trial
from gpumagic.dryrun.outside.notebook_process import Errand, Request
from gpumagic.dryrun.sending import arrays
from gpumagic.internals.host_limit import host_room
from gpumagic.record.census import Census
from gpumagic.record.units import MiB

_START = "import gc; gc.disable(); from gpumagic.dryrun.child import main; main()"
_GRACE_SECONDS = 30
"""For starting PyTorch, and for the look at the variables afterwards."""
_MOST_LANES, _SPARE_FOR_A_LANE = 4, 512 * MiB
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # Xet and hf_transfer download from Rust.
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "JOBLIB_MULTIPROCESSING": "0",  # Its workers would not be simulated.
    "USE_HUB_KERNELS": "NO",
    "no_proxy": "*",  # The notebook's process makes the downloads, and uses the proxy.
}


class Simulator:
    """Where it can, one child forks for each trial, which saves importing PyTorch again."""

    def __init__(self, setup: SimulationSetup, on_wait: Callable[[], object]) -> None:
        self._setup, self._on_wait = setup, on_wait
        self._child: Any = None
        self._cleanup = ExitStack()
        self._results: dict[str, Result] = {}
        """A search can reach one trial in several ways."""

    def __enter__(self) -> "Simulator":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def explore(self, trial: Trial, first: Result | None = None) -> Result:
        """Over every course that guessed values leave open. Only this shows that a cell fits."""
        return courses.explore(self.run, self.look_ahead, trial, first)

    def run(self, trial: Trial) -> Result:
        """Code after a loop may count on all its rounds. If it fails after some were skipped, none is."""
        result = self._run(trial)
        is_usual = not trial.course.sides and trial.course.guess is None
        if result.has_skipped and is_usual:
            return self._run(replace(trial, course=replace(trial.course, may_skip=False)))
        return result

    def look_ahead(self, trials: Sequence[Trial]) -> None:
        """The first is needed now, and the others perhaps later. Those go with it as far as there are cores."""
        new = {key: trial for trial in trials if (key := repr(trial)) not in self._results}
        keys = list(new)[: self._lanes()]
        if len(keys) > 1 and keys[0] == repr(trials[0]):
            self._results.update(zip(keys, self._side_by_side([new[key] for key in keys]), strict=True))

    def _lanes(self) -> int:
        """Each may need as much of the host's memory as the largest trial so far, and some more."""
        if sys.platform != "linux" or not self._results:
            return 1
        needed = _SPARE_FOR_A_LANE + max(result.resident for result in self._results.values())
        return max(1, min(_MOST_LANES, len(os.sched_getaffinity(0)), host_room()[1] // needed))

    def _run(self, trial: Trial) -> Result:
        if (key := repr(trial)) not in self._results:
            (self._results[key],) = self._side_by_side([trial])
        return self._results[key]

    def _side_by_side(self, trials: list[Trial]) -> list[Result]:
        messages: list[object] = [Request(trials)]
        if self._child is None:
            self._start()
            messages.insert(0, replace(self._setup, arrays=()))
        results: dict[int, Result] = {}
        seconds_left = max(trial.seconds for trial in trials) + _GRACE_SECONDS
        while len(results) < len(trials):
            answer, began = self._reader.submit(_exchange, self._child, messages), time.monotonic()
            while not wait([answer], 0.1).done and time.monotonic() < began + seconds_left:
                self._on_wait()
            seconds_left -= time.monotonic() - began
            if not answer.done() or answer.exception():
                silent = Result(None, Census(), (), obstacle=self._why_silent(answer.done()))
                self._cleanup.close()
                return [results.get(number, silent) for number in range(len(trials))]
            if isinstance(message := answer.result(), Errand):
                messages = [message.function(*message.arguments)]  # In this thread, which an interrupt reaches.
            else:
                number, result = message
                messages, results[number] = [], result
        if sys.platform != "linux":
            self._cleanup.close()
        return [results[number] for number in range(len(trials))]

    def _start(self) -> None:
        """Both processes have sessions of their own, so that a signal to the notebook's group spares the janitor."""
        enter = self._cleanup.enter_context
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="gpumagic-"))
        command = [sys.executable, "-I", "-S", janitor.__file__, scratch]
        cleaner: Any = enter(Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        self._errors = enter(Path(scratch, "errors").open("w+b"))  # noqa: SIM115
        self._reader = enter(ThreadPoolExecutor(1, "gpumagic"))
        paths = [str(Path(__file__).parents[2]), *(folder or os.getcwd() for folder in sys.path)]
        environment = os.environ | _ENVIRONMENT | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), scratch)
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        environment["HF_MODULES_CACHE"] = os.path.join(scratch, "modules")  # Code is imported from where it is written.
        self._child = enter(_start_child(scratch, self._errors, environment))
        self._cleanup.callback(self._kill)
        cleaner.stdin.write(b"%d" % self._child.pid)
        cleaner.stdin.flush()
        arrays.store(self._setup.arrays, scratch)

    def _kill(self) -> None:
        child, self._child = self._child, None
        with suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
        child.kill()
        with suppress(OSError):
            child.stdin.close()

    def _why_silent(self, has_died: bool) -> str:
        if not has_died:
            return (
                "The simulation was stopped at the time limit, in code that uses no tensors. `--time-limit` raises it"
            )
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        return (
            f"The simulation's process crashed, most likely in a library that reads tensors natively. {last_words}"
        ).strip(". ")


def _start_child(scratch: str, errors: Any, environment: dict[str, str]) -> Any:
    command, pipe = [sys.executable, "-c", _START, scratch], subprocess.PIPE
    return Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment, start_new_session=True)


def _exchange(child: Any, messages: list[object]) -> Any:
    for message in messages:
        pickle.dump(message, child.stdin)
    child.stdin.flush()
    return pickle.load(child.stdout)
