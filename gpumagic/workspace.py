"""The user's variables and source, and what the interpreter keeps behind their back."""

import contextlib
import copy
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from gpumagic.capture.calls.measured_code import read_file
from gpumagic.internals import call_stack, user_code
from gpumagic.record.trace import SourceFile
from gpumagic.retention import roots
from gpumagic.retention.roots import Root

LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")


class Workspace:
    """A script's. `frame` is the user's innermost, where their code is running."""

    find_notebook: ClassVar[Callable[[FrameType], "Workspace | None"] | None] = None

    def __init__(self, namespace: dict[str, Any], frame: FrameType | None = None) -> None:
        self.namespace, self.frame = namespace, frame

    @staticmethod
    def of_caller() -> "Workspace":
        frames = call_stack.stack(sys._getframe())
        frame = next(frame for frame in frames if not _is_plumbing(frame.f_code.co_filename))
        notebook = Workspace.find_notebook(frame) if Workspace.find_notebook else None
        return notebook or Workspace(frame.f_globals, frame)

    def variables(self) -> list[Root]:
        return roots.variables(self.namespace)

    def visible(self) -> list[Root]:
        """With the locals of the user's running functions, innermost first."""
        return roots.running_from(self.frame, self.variables(), self.namespace) if self.frame else self.variables()

    def roots(self) -> list[Root]:
        errors = Root("sys.last_traceback", self.last_errors(), "traceback")
        return [*self.visible(), *self.imported(), *self.hidden_roots(), errors]

    def imported(self) -> list[Root]:
        return [root for root in roots.users_modules() if vars(root.value) is not self.namespace]

    def without_frame(self) -> "Workspace":
        """One that is safe to keep: a frame keeps its variables alive."""
        twin = copy.copy(self)
        twin.frame = None
        return twin

    def hidden_roots(self) -> list[Root]:
        return []

    def last_errors(self) -> list[object]:
        return [getattr(sys, name, None) for name in LAST_ERROR]

    def forget_errors(self) -> None:
        for name in LAST_ERROR:
            vars(sys).pop(name, None)

    def forget_outputs(self, holds_tensors: Callable[[object], bool]) -> list[str]:
        """Returns the names of what was dropped."""
        return []

    def forget_script_variables(self) -> None:
        """Those that IPython keeps of scripts that `%run` ran."""

    def last_cell(self) -> Any:
        """The last measured or simulated report, or the text of a later cell that ran out of memory."""
        return None

    def earlier_cells(self) -> list[SourceFile]:
        """Those that really ran, oldest first."""
        return []

    def as_python(self, source: str) -> str:
        """With magics turned into calls."""
        return source

    def read(self, filename: str) -> SourceFile:
        return read_file(filename)


class FinishedScript(Workspace):
    """`frames` are those of the functions with which it ended."""

    def __init__(self, namespace: dict[str, Any], frames: list[FrameType | None]) -> None:
        super().__init__(namespace)
        self._frames = frames

    def visible(self) -> list[Root]:
        return [*self.variables(), *roots.of_finished(self._frames)]


def _is_plumbing(filename: str) -> bool:
    return user_code.is_own_file(filename) or filename == contextlib.__file__
