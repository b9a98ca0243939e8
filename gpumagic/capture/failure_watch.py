"""How a cell failed, and the allocations that were refused on the way."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from gpumagic.capture.calls.failure_scene import read_scene
from gpumagic.capture.calls.sites import Sites, running
from gpumagic.capture.gpu import oom_errors
from gpumagic.internals import call_stack, clock
from gpumagic.record.gaps import describe
from gpumagic.record.trace import NEVER, LibraryState, Scene, Shortage, Site


class FailureWatch:
    def __init__(self, sites: Sites, steps: Callable[[], int]) -> None:
        self._sites, self._steps, self._thread = sites, steps, threading.get_ident()
        self.refusals: dict[str, Shortage] = {}
        """The latest on each device. The cell may have caught the error."""
        self.shortage: Shortage | None = None
        """The one that ended the cell."""
        self.error: str | None = None
        self.error_site: Site | None = None
        self.refused_flag = self.was_caught = False
        self.scene = Scene()

    def on_shortage(self, device: str, **figures: Any) -> None:
        """Runs in the failing thread, which may be DataParallel's or autograd's."""
        frames = running(sys._current_frames().get(self._thread))
        if threading.get_ident() != self._thread:
            frames += running(sys._getframe())
        self.refusals[device] = Shortage(device, clock.now(), self._sites.of_stack(frames), self._steps(), **figures)

    def read(self, error: BaseException, read_libraries: Callable[[Sequence[FrameType]], LibraryState]) -> None:
        self.error, self.refused_flag = describe(error), oom_errors.is_refused_flag(error)
        self.error_site = self._sites.of_stack(call_stack.frames_of(error))
        if (refusal := oom_errors.refusal_in(error) or oom_errors.refusal_in(error.__context__)) is None:
            return
        site = self._sites.of_stack(call_stack.frames_of(error) + call_stack.frames_of(refusal.error))
        seen = self.refusals.get(refusal.device) if refusal.requested else None
        self.shortage = seen or Shortage(refusal.device, NEVER, site, self._steps(), refusal.requested, refusal.free)
        self.was_caught = oom_errors.refusal_in(error) is None
        frames = [
            frame for raised in dict.fromkeys([error, refusal.error]) for frame, _ in call_stack.frames_of(raised)
        ]
        self.scene = read_scene(frames)._replace(libraries=read_libraries(frames))

    @property
    def survived(self) -> Shortage | None:
        return None if self.shortage else max(self.refusals.values(), key=lambda shortage: shortage.time, default=None)

    def sites(self) -> list[Site | None]:
        return [self.error_site, *(shortage.site for shortage in (self.shortage, *self.refusals.values()) if shortage)]
