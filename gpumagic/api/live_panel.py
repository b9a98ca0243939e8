"""The live panel, put together."""

from collections.abc import Callable
from contextlib import closing

from gpumagic.api.holders_and_free import free_in
from gpumagic.api.workspace import Workspace
from gpumagic.capture.live_reader import LiveReader
from gpumagic.display.dials import Dials
from gpumagic.display.watch_panel import WatchPanel


def live_panel(workspace: Callable[[], Workspace]) -> WatchPanel:
    reader = LiveReader()
    return WatchPanel(reader.read, reader.close, lambda: free_in(workspace(), ()))


def dials_now() -> Dials:
    with closing(LiveReader()) as reader:
        return Dials(reader.read())
