"""Hold back Ctrl-C, and other signals, while work that must not be left half done is under way."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_signal: Any = __import__("_signal")  # The public module turns every answer into an enum, at 20 times the cost.
_NUMBERS = sorted(_signal.valid_signals())


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Python's signal handlers run after the block. Any of them may raise, as a timeout's does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pairs = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
    handlers = {number: handler for number, handler in pairs if callable(handler)}
    is_deferring = [True]
    with ExitStack() as deliveries, ExitStack() as restore:

        def defer(number: int, frame: FrameType | None) -> None:
            if is_deferring:
                deliveries.callback(_deliver, handlers[number], number)
            else:
                _deliver(handlers[number], number)

        try:
            for number, handler in handlers.items():
                restore.callback(_signal.signal, number, handler)
                _signal.signal(number, defer)
            yield
        finally:
            is_deferring.clear()


def _deliver(handler: Callable[[int, FrameType | None], object], number: int) -> None:
    handler(number, sys._getframe())
