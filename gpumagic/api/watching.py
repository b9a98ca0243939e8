"""The live panel, put together."""

from collections.abc import Callable

from gpumagic.api.holding import free_in
from gpumagic.api.workspace import Workspace
from gpumagic.capture.live import LiveReader
from gpumagic.display.watch_panel import WatchPanel


def live_panel(workspace: Callable[[], Workspace]) -> WatchPanel:
    reader = LiveReader()
    return WatchPanel(reader.read, reader.close, lambda: free_in(workspace(), ()))
