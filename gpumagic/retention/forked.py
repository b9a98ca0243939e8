"""Run a function in a forked copy of this process, so that its side effects end with the copy."""

import gc
import os
import pickle
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"
_SECONDS = 30


def in_fork(function: Callable[[], T]) -> T | None:
    """None where the copy fails or takes too long, and outside Linux, where forking with threads is not safe."""
    if not CAN_FORK:
        return None
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as inbox, open(writer, "wb") as outbox:
        try:
            with warnings.catch_warnings():  # About threads. The copy takes none of their locks.
                warnings.simplefilter("ignore")
                child = os.fork()
        except OSError:
            return None
        if child == 0:
            try:
                gc.disable()
                pickle.dump(function(), outbox)
                outbox.flush()
            finally:
                os._exit(0)
        try:
            outbox.close()
            deadline, chunks = time.monotonic() + _SECONDS, []
            waiting = select.poll()
            waiting.register(inbox)
            while waiting.poll(max(0, deadline - time.monotonic()) * 1000) and (chunk := inbox.read(1 << 20)):
                chunks.append(chunk)
            result: T = pickle.loads(b"".join(chunks))
        except (EOFError, pickle.UnpicklingError):
            return None
        finally:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return result
