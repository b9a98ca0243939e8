"""Run a function in the main thread, at another thread's request."""

import ctypes
import threading
from collections.abc import Callable


class _MainThreadCalls:
    """Runs `functions` in the main thread, between two bytecodes, at another thread's request.

    The C callback is `PyObject_IsTrue` on this object. Unlike a ctypes callback it lets KeyboardInterrupt through.
    There is one for the process: under a tracer, Python 3.11 spins for ever if a second call waits while one runs.
    """

    def __init__(self) -> None:
        self.functions: list[Callable[[], None]] = []
        self._once: Callable[[], None] | None = None
        self._requesting, self._is_in_flight = threading.Lock(), False
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # The interpreter's queue holds no reference.

    def request(self, once: Callable[[], None] | None = None) -> None:
        self._once = once or self._once
        if self._requesting.acquire(blocking=False):
            try:
                if not self._is_in_flight:
                    self._is_in_flight, api = True, ctypes.pythonapi
                    if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self)):
                        self._is_in_flight = False
            finally:
                self._requesting.release()

    def __bool__(self) -> bool:
        try:
            once, self._once = self._once, None
            for function in [*self.functions, *([once] if once else [])]:
                function()
        finally:
            # No call may follow, such as a lock's release: another thread could then ask again before this ends.
            self._is_in_flight = False
        return False


main_thread_calls = _MainThreadCalls()
