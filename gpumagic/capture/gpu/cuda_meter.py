"""CUDA GPUs: the counters throughout, and the allocator's history during the detailed window."""

import dataclasses
import functools
import threading
from collections.abc import Iterable

import torch

from gpumagic.capture.gpu import nvml
from gpumagic.capture.gpu.counter_meter import CounterMeter
from gpumagic.capture.gpu.cuda_history import CudaHistory
from gpumagic.capture.gpu.gauge import Gauge
from gpumagic.internals import cuda
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import DeviceTrace

_EVENTS_BETWEEN_READS = 20_000
_DETAIL = "what the peaks on the GPUs are made of"


_ASYNCHRONOUS = (
    "The allocator `backend:cudaMallocAsync` keeps no history. So this report has the GPUs' peaks and holders, but not "
    "their lines and modules."
)


class GpuMeter(CounterMeter):
    subject = "the figures of CUDA GPUs"

    def __init__(self, gaps: Gaps) -> None:
        super().__init__(gaps)
        self._history: CudaHistory | None = None
        self._events_read = 0
        self._older: dict[str, dict[int, int]] = {}
        self._idle: list[int] = []
        self._active: list[Gauge] = []

    def start(self) -> None:
        if torch.cuda.is_initialized():
            self._older = cuda.live_blocks()
            self._attach()
        else:
            self.undo.callback(cuda.when_initialised(self._attach_safely))

    def in_use(self) -> Iterable[Gauge]:
        # Reading a GPU's counters costs a hundred times as much as asking whether it has a context.
        for gpu in [gpu for gpu in self._idle if cuda.has_context(gpu)]:
            self._idle.remove(gpu)
            self._active.append(self.gauges[f"cuda:{gpu}"])
        return self._active

    def events(self) -> int:
        return sum(gauge.last.events - gauge.first.events for gauge in self.gauges.values())

    def tick(self) -> None:
        super().tick()
        # Reading then clearing is two calls, and a DataParallel thread could allocate between them.
        if self._history and self.events() - self._events_read > _EVENTS_BETWEEN_READS and not _has_replicas():
            self._events_read = self.events()
            with self.gaps.guard(_DETAIL):
                self._history.read()

    def close_window(self) -> None:
        super().close_window()
        history, self._history = self._history, None
        if history:
            with self.gaps.guard(_DETAIL):
                history.read()
                self.ledgers = {device: history.ledger(gpu) for gpu, device in enumerate(self.gauges)}
            history.close()

    def devices(self) -> dict[str, DeviceTrace]:
        traces, segments = {}, cuda.segments()
        for gpu, (device, gauge) in enumerate(self.gauges.items()):
            if gauge.was_used or device == self.failed:
                traces[device] = dataclasses.replace(
                    gauge.trace(),
                    capacity=torch.cuda.get_device_properties(gpu).total_memory,
                    whole_gpu=nvml.describe(gpu, self.gaps),
                    pooled=cuda.idle_in_private_pools([segment for segment in segments if segment["device"] == gpu]),
                    tunes_convolutions=bool(torch.backends.cudnn.benchmark),
                    older=frozenset(self._older.get(device, ())),
                )
        return traces

    def idle_gpus(self) -> dict[str, int]:
        free = {reading.uuid: reading.free for reading in nvml.read_all()}
        unused = [gpu for gpu, gauge in enumerate(self.gauges.values()) if not gauge.was_used]
        return {f"cuda:{gpu}": room for gpu in unused if (room := free.get(nvml.uuid_of(gpu)))}

    def _attach_safely(self) -> None:
        with self.gaps.guard(self.subject):
            self._attach()

    def _attach(self) -> None:
        self._idle = list(range(cuda.count_initialised_gpus()))
        for gpu in self._idle:
            torch.cuda.reset_peak_memory_stats(gpu)
            self.gauges[f"cuda:{gpu}"] = Gauge(functools.partial(cuda.counters, gpu))
        self.guard_peaks()
        if not cuda.has_own_allocator():
            self.gaps.add(_ASYNCHRONOUS)
            return
        with self.gaps.guard("the moment of an out-of-memory error"):
            self.undo.callback(cuda.watch_shortages(self._observe_shortage))
        if self._in_window:
            self._follow_history(0)

    def reopen(self, time: int) -> bool:
        super().reopen(time)
        if self.gauges and cuda.has_own_allocator():
            self._follow_history(time)
        return True

    def _follow_history(self, time: int) -> None:
        with self.gaps.guard(_DETAIL):
            self._history = CudaHistory(len(self.gauges), self.gaps, self.ledgers, time)
            self.undo.callback(self._history.close)

    def _observe_shortage(self, gpu: int, requested: int, allowed: int, free: int) -> None:
        with self.gaps.guard("the moment of an out-of-memory error"):
            self.on_shortage(f"cuda:{gpu}", requested=requested, free=free, **_cache_state(gpu, allowed))


def _cache_state(gpu: int, allowed: int) -> dict[str, int | None]:
    """The fields of a `Shortage` that describe a GPU's allocator."""
    counters = cuda.counters(gpu)
    segments = [segment for segment in cuda.segments() if segment["device"] == gpu]
    shared = [segment for segment in segments if not any(segment.get("segment_pool_id") or ())]
    cached = [block["size"] for segment in shared for block in segment["blocks"] if block["state"] == "inactive"]
    capped = allowed < torch.cuda.get_device_properties(gpu).total_memory
    return {
        "allocated": counters.allocated,
        "reserved": counters.reserved,
        "pooled": cuda.idle_in_private_pools(segments),
        "largest_cached": max(cached, default=0),
        "expandable": any(segment.get("is_expandable") for segment in segments),
        "limited_to": allowed if capped else None,
    }


def _has_replicas() -> bool:
    return any("_worker" in thread.name for thread in threading.enumerate())
