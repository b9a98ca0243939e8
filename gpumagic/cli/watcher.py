"""A small process that outlives the script's, and tells what is known if that one is killed.

The script runs in the process that the user started, so its pid, signals and exit status are its own.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from gpumagic.capture.host import progress_file
from gpumagic.cli import output

_PATIENCE = 5


@contextmanager
def watching(label: str) -> Iterator[None]:
    """Without `fork`, the next run in the same folder tells instead."""
    writer = None
    if sys.platform != "win32":
        with suppress(OSError):
            writer = _start(label)
    process = os.getpid()
    ends = [] if writer is None else [writer]
    if ends:  # A loader's workers would keep the pipe open for seconds after a kill.
        os.register_at_fork(after_in_child=lambda: os.close(ends.pop()) if ends else None)
    try:
        yield
    finally:
        if ends and os.getpid() == process:
            with suppress(OSError), open(ends.pop(), "wb") as pipe:
                pipe.write(b".")


def _start(label: str) -> int:
    watched, born = os.getpid(), psutil.Process().create_time()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setsid()  # Signals for the script's group must not reach it.
            if os.fork() == 0:  # So that it is no child of the script's.
                for unused in (writer, 0, 1):
                    with suppress(OSError):
                        os.close(unused)
                if not os.read(reader, 1):
                    _tell(watched, born, label)
        finally:
            os._exit(0)
    os.close(reader)
    os.waitpid(child, 0)
    return writer


def _tell(pid: int, born: float, label: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not progress_file.has_ended(pid, born):
        if time.monotonic() > deadline:  # It has only closed the pipe, or become another program.
            return
        time.sleep(0.005)
    told = "\n".join(map(output.of_kill, progress_file.take_of(pid, born)))
    unknown = "The script was killed or crashed, and left no figures. They are kept from its third second on."
    output.write(f"\ngpumagic{label}: {told or unknown}", flush_first=False)
