"""Import each library once, in the process from which the trials are forked, and not again in each trial."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from gpumagic.internals import quick_imports
from gpumagic.retention.object_layout import is_users_module


class SharedImports:
    """The trials list what they import in a file."""

    def __init__(self, file: Path) -> None:
        self._written, self._unread = file.open("ab", buffering=0), file.open("rb", buffering=0)
        quick_imports.speed_up_imports(self._note)

    def _note(self, name: str, module: object) -> None:
        if not is_users_module(module):  # Those may do the work as they are imported, so each trial imports them anew.
            self._written.write(f"{name}\n".encode())

    def catch_up(self) -> None:
        import_all(self._unread.read().decode().split())


def import_all(libraries: Iterable[str]) -> None:
    for name in libraries:
        with contextlib.suppress(Exception):
            __import__(name)
