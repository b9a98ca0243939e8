"""The CUDA allocator's history during the detailed window. There is only one, and the user's wishes come first."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from gpumagic.capture.cuda_replay import Replay
from gpumagic.capture.ledger import Ledger
from gpumagic.internals import cuda
from gpumagic.record.gaps import Gaps

_SUBJECT = "what the peaks on the cards are made of"


class History:
    """Records while the user's history is off, and reads theirs while it is on."""

    def __init__(self, cards: int, gaps: Gaps, earlier: Mapping[str, Ledger], now: int) -> None:
        self._gaps = gaps
        self._owned = self._switching = False
        self._undo = ExitStack()
        snapshot = cuda.snapshot()
        self._read_at = time.time_ns() // 1000
        settings = snapshot.get("allocator_settings", {})
        self._replays = [
            Replay(
                [segment for segment in snapshot["segments"] if segment["device"] == card],
                settings,
                earlier.get(f"cuda:{card}"),
                now,
            )
            for card in range(cards)
        ]
        for undo in cuda.watch_history_changes(self._before_change, self._after_change):
            self._undo.callback(undo)
        self._undo.callback(self._release)
        self._claim()

    def ledger(self, card: int) -> Ledger:
        return self._replays[card].ledger

    def read(self) -> None:
        traces = cuda.snapshot()["device_traces"]
        since, self._read_at = self._read_at, time.time_ns() // 1000
        if self._owned:
            self._switch(on=True)
        for replay, entries in zip(self._replays, traces, strict=False):
            replay.play(entries if self._owned else [entry for entry in entries if entry["time_us"] >= since])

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
            cuda.restart_history() if on else cuda.stop_history()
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
