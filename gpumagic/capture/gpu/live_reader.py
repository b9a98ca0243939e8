"""The GPUs and the host at this instant, read from any thread without making a CUDA context."""

import dataclasses
import functools
from contextlib import ExitStack

import psutil
import torch

from gpumagic.capture.gpu import nvml
from gpumagic.internals import cuda
from gpumagic.internals.host_limit import host_room
from gpumagic.record.live import Dial
from gpumagic.record.report import HOST, WholeGpu


class LiveReader:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._open = ExitStack()
        nvml.keep_open(self._open)

    def close(self) -> None:
        self._open.close()

    def read(self) -> list[Dial]:
        numbers = {_uuid_of(gpu): gpu for gpu in range(cuda.gpu_count())}
        readings = {reading.uuid: reading for reading in nvml.read_all()}
        for uuid, number in numbers.items():
            properties = torch.cuda.get_device_properties(number)
            readings.setdefault(uuid, nvml.NvmlReading(uuid, properties.name, because="NVML is not available"))
            readings[uuid] = dataclasses.replace(readings[uuid], total=readings[uuid].total or properties.total_memory)
        dials = []
        for position, (uuid, reading) in enumerate(readings.items()):
            gpu = numbers.get(uuid)
            is_ours = gpu is not None and cuda.has_context(gpu)
            counters = cuda.counters(gpu) if gpu is not None and is_ours else cuda.Counters()
            name = f"GPU {position}" if gpu is None else f"cuda:{gpu}"
            whole_gpu = nvml.apportion(reading, counters, is_ours, gpu is not None and nvml.is_integrated(gpu))
            dials.append(Dial(name, whole_gpu, reading.utilisation))
        return [*dials, self._host()]

    def _host(self) -> Dial:
        (limit, left), ours = host_room(), self._process.memory_info().rss
        used = max(ours, limit - left)
        return Dial(
            HOST, WholeGpu("", used, ours, used - ours, "host", limit, limit - used), round(psutil.cpu_percent())
        )


_uuid_of = functools.cache(nvml.uuid_of)
