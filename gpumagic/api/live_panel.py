"""The live panel, put together."""

import sys
from collections.abc import Callable
from contextlib import closing
from itertools import takewhile

from gpumagic.api.freeing import free_in
from gpumagic.capture.gpu.live_reader import LiveReader
from gpumagic.display.dials import Dials
from gpumagic.display.watch_panel import WatchPanel
from gpumagic.internals import call_stack, user_code
from gpumagic.internals.dynamo import hide_from_compiler
from gpumagic.internals.main_thread import main_thread_calls
from gpumagic.workspace import Workspace

_SENDERS = ("ipykernel", "jupyter_client", "zmq", "comm", "ipywidgets", "traitlets", "IPython", "gpumagic")


def live_panel(workspace: Callable[[], Workspace], in_cell: bool) -> WatchPanel:
    reader = LiveReader()
    return WatchPanel(
        reader.read, reader.close, lambda: free_in(workspace(), ()), _in_the_cells_thread if in_cell else None
    )


def dials_now() -> Dials:
    with closing(LiveReader()) as reader:
        return Dials(reader.read())


def _in_the_cells_thread(draw: Callable[[], None]) -> None:
    """The call comes between any two bytecodes. It must not land in the middle of another message to the browser."""

    @hide_from_compiler
    def when_safe() -> None:
        frames = list(call_stack.stack(sys._getframe(2)))
        inner = list(takewhile(lambda frame: not user_code.is_user_file(frame.f_code.co_filename), frames))
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in inner}
        is_in_the_cell = len(inner) < len(frames)
        if is_in_the_cell and packages.isdisjoint(_SENDERS) and not call_stack.is_importing_or_compiling(frames[0]):
            draw()

    main_thread_calls.request(when_safe)
