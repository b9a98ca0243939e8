"""The list of what a report lacks. A fault in gpumagic ends here, and never in the user's cell."""

import os
import subprocess
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise

STRICT = "GPUMAGIC_STRICT"
"""With this environment variable set to 1, a fault in gpumagic raises."""
CLOCKS_DIFFER = (
    "PyTorch's clock did not agree with gpumagic's, as happens after the machine has slept. The peaks are exact, but "
    "some memory may be listed under the wrong line."
)
_MOST_FAULTS = 20


class UnavailableError(RuntimeError):
    """Something cannot be had just now, through no fault of gpumagic's. The message says why."""


class Gaps:
    def __init__(self) -> None:
        self._notes: dict[str, None] = {}
        self.faults: list[str] = []
        """The traceback of each fault."""

    def add(self, *notes: str) -> None:
        self._notes.update(dict.fromkeys(notes))

    def fault(self, missing: str, error: BaseException) -> None:
        if isinstance(error, UnavailableError):
            return self.add(f"Missing from this report: {missing}. {error}")
        if is_from_signal_handler(error) or os.environ.get(STRICT) == "1":
            raise error
        lines = traceback.format_tb(error.__traceback__)
        note = f"Missing from this report: {missing} ({describe(error)}). `to_dict()['faults']` has the traceback."
        if note not in self._notes and len(self.faults) < _MOST_FAULTS:
            self.faults.append("".join(["Traceback (most recent call last):\n", *lines, describe(error)]))
        return self.add(note)

    @contextmanager
    def guard(self, missing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault(missing, error)

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)


def faults_ignored() -> AbstractContextManager[None]:
    """For work that has no report to tell."""
    return Gaps().guard("")


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler runs inside whatever code it interrupts, and is handed that frame. What it raises is for the cell."""
    for caller, called in pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        if not str(called.f_globals.get("__name__")).startswith("gpumagic."):
            given = [
                item for value in called.f_locals.values() for item in (value if type(value) is tuple else [value])
            ]
            if any(item is caller for item in given):
                return True
    return False


def describe(error: BaseException) -> str:
    """The error's type and first line, without running a `__str__` that the user wrote."""
    if isinstance(error, subprocess.SubprocessError):  # Its text is a command, whose arguments may be secret.
        return type(error).__name__
    text = next((argument for argument in error.args if type(argument) is str), "").strip().partition("\n")[0]
    if len(text) > 300:
        text = text[:300].rsplit(" ", 1)[0] + " …"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
