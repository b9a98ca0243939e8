"""Where a program is, in the user's terms."""

from collections.abc import Iterable, Sequence
from types import CodeType, FrameType

from torch import nn

from gpumagic.capture.calls.called_modules import Models
from gpumagic.capture.calls.measured_code import MeasuredCode
from gpumagic.internals import autograd, call_stack, dynamo, modules, user_code
from gpumagic.record.report import Phase
from gpumagic.record.trace import Site


class Sites:
    def __init__(self, code: MeasuredCode, models: Models) -> None:
        self.code, self.models = code, models
        self.module_call = autograd.module_call_code()
        self.listing = nn.Module.named_parameters.__code__
        self._texts: dict[str, Sequence[str]] = {}
        self.backward = autograd.backward_code()
        self.optimizer_step = autograd.optimizer_step_code()

    def is_users(self, code: CodeType) -> bool:
        return self.code.shift_of(code) is not None or user_code.is_user_file(code.co_filename)

    def at_line(self, around: Site, code: CodeType, number: int) -> Site:
        shift = self.code.shift_of(code)
        if shift is None:
            return around._replace(file=code.co_filename, file_line=number)
        line = number + shift
        return around._replace(
            line=line if line in self.code.lines else around.line, file=self.code.text.file, file_line=line
        )

    def text_of(self, site: Site) -> str:
        if (file := site.file or "") not in self._texts:
            self._texts[file] = self.code.source(file).lines
        return self._texts[file][site.file_line - 1] if 0 < site.file_line <= len(self._texts[file]) else ""

    def line_of(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """Only the lines. It reads no variables, so the frames may be another thread's."""
        site = Site()
        for frame, number in frames:
            if number and self.is_users(frame.f_code):
                site = self.at_line(site, frame.f_code, number)
        return site

    def of_stack(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """From frames and their lines, outermost first. This needs no tracer, so it works after the window too."""
        site = Site()
        for frame, number in frames:
            code = frame.f_code
            is_call = code is self.module_call or code is nn.Module.__call__.__code__  # `compile()` replaces the first.
            if is_call and (module := call_stack.read_locals(frame).get("self")) is not None:
                if dynamo.is_generated(module):
                    continue
                phase: Phase = "backward" if site.phase == "backward" else "forward"
                index = self.models.index(module, frame)
                site = site._replace(module=index, phase=phase, in_replica=modules.is_replica(module))
            elif code is self.backward or code is self.optimizer_step:
                site = site._replace(phase="backward" if code is self.backward else "optimizer")
            elif self.is_users(code):
                site = self.at_line(site, code, number)
        return site


def running(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return [(caller, caller.f_lineno) for caller in call_stack.stack(frame)][::-1]
