"""The list of what a report lacks. A fault in gpumagic ends here, and never in the user's cell."""

from collections.abc import Iterator
from contextlib import contextmanager


class Gaps:
    def __init__(self) -> None:
        self._notes: dict[str, None] = {}

    def add(self, *notes: str) -> None:
        self._notes.update(dict.fromkeys(notes))

    def fault(self, missing: str, error: BaseException) -> None:
        self.add(f"Missing from this report: {missing} ({describe(error)}).")

    @contextmanager
    def guard(self, missing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault(missing, error)

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)


def describe(error: BaseException) -> str:
    """The error's type and first line, without running a `__str__` that the user wrote."""
    text = next((argument for argument in error.args if type(argument) is str), "").strip().partition("\n")[0]
    text = text if len(text) <= 300 else text[:300].rsplit(" ", 1)[0] + " …"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
