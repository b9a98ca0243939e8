"""The CUDA allocator's history during the detailed window. There is only one, and the user's wishes come first."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from gpumagic.capture.gpu.cuda_replay import Replay
from gpumagic.capture.ledger import Ledger
from gpumagic.internals import clock, cuda
from gpumagic.record.gaps import CLOCKS_DIFFER, Gaps

_SUBJECT = "what the peaks on the GPUs are made of"


class CudaHistory:
    """Records while the user's history is off, and reads theirs while it is on."""

    def __init__(self, gpus: int, gaps: Gaps, earlier: Mapping[str, Ledger], now: int) -> None:
        self._gaps = gaps
        self._owned = self._switching = False
        self._undo = ExitStack()
        snapshot = cuda.snapshot()
        settings = snapshot.get("allocator_settings", {})
        self._replays = [
            Replay(
                [segment for segment in snapshot["segments"] if segment["device"] == gpu],
                settings,
                earlier.get(f"cuda:{gpu}"),
                now,
            )
            for gpu in range(gpus)
        ]
        for undo in cuda.watch_history_changes(self._before_change, self._after_change):
            self._undo.callback(undo)
        self._undo.callback(self._release)
        self._claim()
        self._mark()

    def ledger(self, gpu: int) -> Ledger:
        return self._replays[gpu].ledger

    def read(self) -> None:
        before, after = self._marked_between
        self._mark()
        end = self._marked_between[0]
        traces = cuda.snapshot()["device_traces"]
        ours = self._converter(traces[0] if traces else [], before, after, end)
        fresh = [
            entries if self._owned else [entry for entry in entries if ours(entry) >= before] for entries in traces
        ]
        if self._owned:
            self._switch(on=True)
        self._mark()
        for replay, entries in zip(self._replays, fresh, strict=False):
            replay.play(entries, ours)

    def _mark(self) -> None:
        """A snapshot leaves an entry in the history, at a time that we know."""
        before = clock.now()
        cuda.initialised_segments()
        self._marked_between = (before, clock.now())

    def _converter(self, entries: list[Any], before: int, after: int, end: int) -> Callable[[Any], int]:
        """The history is dated on a straight line from the process's start. A jump of the wall clock tilts that."""
        offset = clock.wall_offset()
        marks = [entry["time_us"] * 1000 - offset for entry in entries if entry["action"] == "snapshot"]
        if not self._owned or not marks[1:] or before - clock.TOLERANCE <= marks[0] <= after + clock.TOLERANCE:
            return lambda entry: int(entry["time_us"] * 1000 - offset)
        self._gaps.add(CLOCKS_DIFFER)
        slope = (end - before) / ((marks[-1] - marks[0]) or 1)
        return lambda entry: end - round((marks[-1] - entry["time_us"] * 1000 + offset) * slope)

    def close(self) -> None:
        self._undo.close()

    def _claim(self) -> None:
        if not cuda.is_history_on():
            self._switch(on=True)

    def _release(self) -> None:
        if self._owned and torch.cuda.is_initialized():  # In a forked child it is not, and must not be touched.
            self._switch(on=False)

    def _switch(self, on: bool) -> None:
        self._switching = True
        try:
            if on:
                cuda.restart_history()
            else:
                cuda.stop_history()
            self._owned = on
        finally:
            self._switching = False

    def _before_change(self) -> None:
        if not self._switching:
            with self._gaps.guard(_SUBJECT):
                self.read()
                self._release()

    def _after_change(self) -> None:
        if not self._switching:
            with self._gaps.guard(_SUBJECT):
                self._claim()
                self._mark()
