"""MPS, XPU and the like, which have counters but no history. Untested on real hardware."""

import dataclasses
import functools
from collections.abc import Iterable

from gpumagic.capture.gpu.counter_meter import CounterMeter
from gpumagic.capture.gpu.gauge import Gauge
from gpumagic.internals import accelerator, cuda
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import DeviceTrace, Site


class OtherAcceleratorMeter(CounterMeter):
    subject = "the accelerator's figures"
    reads_lines = True

    def __init__(self, gaps: Gaps, kind: str) -> None:
        super().__init__(gaps)
        self._kind, self._has_peak, self._in_window = kind, True, False
        self._peak_sites: dict[Gauge, tuple[int, Site]] = {}

    def reopen(self, time: int) -> bool:
        return False

    def start(self) -> None:
        for index in range(accelerator.device_count()):
            self._has_peak = accelerator.reset_peak(index)
            self.gauges[f"{self._kind}:{index}"] = Gauge(functools.partial(accelerator.counters, index, self._has_peak))
        self.guard_peaks()

    def in_use(self) -> Iterable[Gauge]:
        for index in range(len(self.gauges), accelerator.device_count()):  # It started during the cell.
            self.gauges[f"{self._kind}:{index}"] = Gauge(
                functools.partial(accelerator.counters, index), cuda.Counters()
            )
        return self.gauges.values()

    def after_line(self, site: Site) -> None:
        for gauge in self.in_use():
            if gauge.update(self.steps):
                self._peak_sites[gauge] = (gauge.peak, site)

    def devices(self) -> dict[str, DeviceTrace]:
        found = {}
        for device, trace in super().devices().items():
            peak, site = self._peak_sites.get(self.gauges[device], (None, None))
            found[device] = dataclasses.replace(
                trace,
                capacity=accelerator.capacity(),
                exact=self._has_peak,
                peak_site=site if peak == trace.peak else None,
            )
        return found
