"""What the child cannot do itself, and asks of the notebook's process."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeVar, cast

from gpumagic.dryrun.job import Trial

T = TypeVar("T")


class Errand(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Request(NamedTuple):
    trials: list[Trial]


class NotebookProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[Request] = []

    def connect(self, requests: IO[bytes], answers: IO[bytes], turns: IO[bytes]) -> None:
        """Processes that the cell forks share the pipes, and take turns by locking the file `turns`."""
        self._requests, self._answers, self._turns = requests, answers, turns
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._lock:
            self._take_turn(True)
            try:
                self.send(Errand(function, arguments))
                answer = pickle.load(self._requests)
                if isinstance(answer, Request):  # An import's errand can cross it on the way.
                    self._waiting.append(answer)
                    answer = pickle.load(self._requests)
            finally:
                self._take_turn(False)
        return cast(T, answer)

    def next_trials(self) -> list[Trial]:
        request = self._waiting.pop() if self._waiting else pickle.load(self._requests)
        return request.trials

    def finish(self, result: object) -> None:
        """Nothing is sent after this, not even by a thread that the cell left running."""
        self._lock.acquire()
        self._take_turn(True)
        self.send(result)

    def send(self, message: object) -> None:
        pickle.dump(message, self._answers)
        self._answers.flush()

    def _take_turn(self, begins: bool) -> None:
        if sys.platform != "win32":
            os.lockf(self._turns.fileno(), os.F_LOCK if begins else os.F_ULOCK, 0)


notebook_process = NotebookProcess()
