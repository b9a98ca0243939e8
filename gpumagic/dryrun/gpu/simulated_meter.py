"""The simulated GPUs, as a recording reads them."""

import dataclasses
import functools

from gpumagic.capture.gpu.counter_meter import CounterMeter
from gpumagic.capture.gpu.gauge import Gauge
from gpumagic.capture.ledger import Ledger
from gpumagic.dryrun.compute.origins import origin_of
from gpumagic.dryrun.gpu.allocator import Allocator
from gpumagic.dryrun.world import world
from gpumagic.record.report import WholeGpu
from gpumagic.record.trace import DeviceTrace, Origin


def live_blocks() -> dict[str, dict[int, int]]:
    return {f"cuda:{gpu.index}": {address: size for address, (size, _) in gpu.used.items()} for gpu in world.gpus}


class SimulatedMeter(CounterMeter):
    subject = "the figures of the simulated GPUs"
    is_simulated = True

    def start(self) -> None:
        self._older = live_blocks()
        for gpu, (device, blocks) in zip(world.gpus, self._older.items(), strict=True):
            gpu.reset_peaks()
            self.gauges[device] = Gauge(gpu.counters)
            gpu.ledger = self.ledgers[device] = Ledger(blocks.items())
            gpu.on_shortage = functools.partial(self._observe_shortage, gpu)

    def reopen(self, time: int) -> bool:
        for gpu, (device, blocks) in zip(world.gpus, live_blocks().items(), strict=True):
            gpu.ledger = self.ledgers[device]
            gpu.ledger.catch_up(time, blocks.items())
        return super().reopen(time)

    def close_window(self) -> None:
        super().close_window()
        for gpu in world.gpus:
            gpu.ledger = None

    def devices(self) -> dict[str, DeviceTrace]:
        traces = {}
        for device, trace in super().devices().items():
            gpu, model = world.gpus[int(device[5:])], world.models[int(device[5:])]
            context, cache = model.capacity - gpu.room, gpu.reserved - gpu.allocated
            ours, free = context + gpu.reserved, gpu.room - gpu.reserved
            whole = WholeGpu(
                "simulated", ours, ours, 0, model.name, model.capacity, free, gpu.allocated, cache, context
            )
            traces[device] = dataclasses.replace(
                trace, capacity=model.capacity, whole_gpu=whole, older=frozenset(self._older[device])
            )
        return traces

    def idle_gpus(self) -> dict[str, int]:
        return {
            device: model.room
            for model, (device, gauge) in zip(world.models, self.gauges.items(), strict=True)
            if not gauge.was_used
        }

    def _observe_shortage(self, gpu: Allocator, requested: int) -> None:
        state = {"allocated": gpu.allocated, "reserved": gpu.reserved, "largest_cached": gpu.largest_cached}
        origin = _origin_of_refused(requested)
        self.on_shortage(f"cuda:{gpu.index}", requested=requested, free=gpu.room - gpu.reserved, origin=origin, **state)


def _origin_of_refused(requested: int) -> Origin | None:
    """In a frame of its own, which is gone before the failure's frames are looked at and kept."""
    operator, results = world.making or ("", [])
    refused = max(
        (tensor for tensor in results if tensor.nbytes <= requested), key=lambda tensor: tensor.nbytes, default=None
    )
    return None if refused is None else origin_of(operator, refused)
