"""A heartbeat for work that cannot wait for an optimizer step, since a cell may never take one."""

import os
import threading
from collections.abc import Callable

from gpumagic.internals.main_thread import main_thread_calls

_SECONDS, _SECONDS_AT_EASE = 0.05, 0.25
_RETRIES = 8


class Ticker:
    """Calls `in_background` from its own thread, and `in_main_thread` between two of the main thread's bytecodes."""

    def __init__(self, in_background: Callable[[], object], in_main_thread: Callable[[], None] | None) -> None:
        self._in_background, self._in_main_thread = in_background, in_main_thread
        if in_main_thread:
            main_thread_calls.functions.append(in_main_thread)
        self.may_ease = False
        """Set it to make the next pause longer. Each beat takes the interpreter's lock from the cell."""
        self.is_impatient = False
        """The main thread's call is made again at once, unless it has cleared this."""
        self._stopped, self._process = threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._run, name="gpumagic-ticker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._in_main_thread:
            main_thread_calls.functions.remove(self._in_main_thread)
        if os.getpid() == self._process:  # A forked child has no such thread, and its lock may be taken for good.
            self._stopped.set()
            self._thread.join()
            # Freeing it runs a callback that ignores exceptions. Left to the collector, that could swallow Ctrl-C.
            del self._thread

    def _run(self) -> None:
        pause = _SECONDS
        while not self._stopped.wait(pause):
            pause = _SECONDS_AT_EASE if self.may_ease else _SECONDS
            self.may_ease = False
            self._in_background()
            if self._in_main_thread:
                self.is_impatient = pause == _SECONDS
                main_thread_calls.request()
                self._retry()

    def _retry(self) -> None:
        for _ in range(_RETRIES):
            if not self.is_impatient or self._stopped.wait(0.001) or not self.is_impatient:
                return
            main_thread_calls.request()
