"""What one cell did to each device, from counters alone."""

import functools
from contextlib import ExitStack

import psutil
import torch

from gpumagic.capture.gpu.gauge import Gauge
from gpumagic.internals import cuda
from gpumagic.record.live import Movement
from gpumagic.record.units import MiB

_HOST_NOISE = 4 * MiB


class CellCounters:
    def __init__(self) -> None:
        self._process, self._undo = psutil.Process(), ExitStack()
        self._resident = self._process.memory_info().rss
        self._gauges: dict[int, Gauge] = {}
        for gpu in filter(cuda.has_context, range(cuda.gpu_count())):
            torch.cuda.reset_peak_memory_stats(gpu)
            self._gauges[gpu] = Gauge(functools.partial(cuda.counters, gpu))
        for undo in cuda.watch_peak_resets(self._read):
            self._undo.callback(undo)

    def finish(self) -> tuple[Movement, ...]:
        self._undo.close()
        self._read()
        traces = {gpu: gauge.trace() for gpu, gauge in sorted(self._gauges.items())}
        moved = [
            Movement(f"cuda:{gpu}", (figures.end or 0) - (figures.start or 0), figures.peak)
            for gpu, figures in traces.items()
            if not figures.start == figures.peak == figures.end
        ]
        change = self._process.memory_info().rss - self._resident
        return (*moved, *([Movement("host RSS", change, None)] if abs(change) >= _HOST_NOISE else []))

    def _read(self) -> None:
        for gpu in filter(cuda.has_context, range(cuda.gpu_count())):
            if gpu not in self._gauges:  # The cell was the first to use it.
                self._gauges[gpu] = Gauge(functools.partial(cuda.counters, gpu), cuda.Counters())
            self._gauges[gpu].update(0)
