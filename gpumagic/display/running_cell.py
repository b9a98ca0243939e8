"""Whether a cell is running. Some kernels deliver a click in the middle of one, in another thread."""

import sys
import threading

from gpumagic.record.gaps import faults_ignored

lock = threading.RLock()
"""Held while a click acts, so that a cell does not begin in the middle of that."""
_threads: list[int] = []
_WIDGET_MESSAGES = ("_handle_custom_msg", "_handle_button_msg")


def begin() -> None:
    with lock:
        _threads.append(threading.get_ident())
    if len(_threads) == 1:
        tell_panels("before_cell")


def end() -> None:
    del _threads[-1:]
    if not _threads:
        tell_panels("after_cell")


def forget() -> None:
    _threads.clear()
    tell_panels("close")


def is_running() -> bool:
    return bool(_threads)


def must_wait() -> bool:
    """A cell may click a button itself. A message from the browser may also arrive while it awaits something."""
    frame, names = sys._getframe(), list[str]()
    while frame.f_back:
        names.append((frame := frame.f_back).f_code.co_name)
    return bool(_threads) and (
        _threads[-1:] != [threading.get_ident()] or any(message in names for message in _WIDGET_MESSAGES)
    )


def tell_panels(method: str) -> None:
    widgets = sys.modules.get("gpumagic.display.widgets")
    if widgets:
        for panel in list(widgets.Panel.open_panels):
            with faults_ignored():  # A panel that cannot follow must not fail somebody's cell.
                getattr(panel, method)()
