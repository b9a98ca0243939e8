"""`torch.cuda`, answering for the simulated GPUs."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gpumagic.dryrun.gpu.allocator import EXPANDABLE, Allocator
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import cuda, user_code
from gpumagic.internals.patches import replace


class OnDevice:
    def __init__(self, device: Any) -> None:
        self._gpu = HOST if device is None or device == -1 else world.index_of(device)

    def __enter__(self) -> None:
        self._before = world.current
        if self._gpu not in (None, HOST):
            world.current = self._gpu or 0

    def __exit__(self, *_: object) -> None:
        world.current = self._before


class StreamOrEvent:
    """A stream or an event. Nothing runs, so nothing waits."""

    stream_id = device_index = device_type = cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., float]:
        return lambda *_, **__: float(name != "is_capturing")

    def __enter__(self) -> "StreamOrEvent":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _gpu(device: Any = None) -> Allocator:
    return world.gpus[world.gpu_of(device)]


def _properties(device: Any = None) -> SimpleNamespace:
    model = world.models[world.gpu_of(device)]
    major, minor = model.capability
    return SimpleNamespace(
        name=model.name, total_memory=model.capacity, major=major, minor=minor, multi_processor_count=80
    )


def _statistics(device: Any = None) -> dict[str, int]:
    names = (f"{kind}_bytes.all.{figure}" for kind in ("allocated", "reserved") for figure in ("current", "peak"))
    return dict(zip(names, _gpu(device).counters(), strict=False))


def _empty_cache() -> None:
    for gpu in world.gpus:
        gpu.empty_cache()


def _set_allocator(settings: str) -> None:
    if "expandable_segments:True" in settings:
        for gpu in world.gpus:
            gpu.history.append(EXPANDABLE)


def install(before_peak_reset: Callable[[], None]) -> None:
    def reset_peaks(device: Any = None) -> None:
        before_peak_reset()
        _gpu(device).reset_peaks()

    shared: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: world.ranks or len(world.gpus),
        "empty_cache": _empty_cache,
        "memory_stats": _statistics,
        "memory_allocated": lambda device=None: _gpu(device).allocated,
        "max_memory_allocated": lambda device=None: _gpu(device).peak,
        "memory_reserved": lambda device=None: _gpu(device).reserved,
        "max_memory_reserved": lambda device=None: _gpu(device).reserved_peak,
        "reset_peak_memory_stats": reset_peaks,
        "current_stream": lambda device=None: StreamOrEvent(),
        "synchronize": lambda device=None: None,
    }
    own: dict[str, Callable[..., Any]] = {
        "current_device": lambda: world.current,
        "set_device": lambda device: setattr(world, "current", world.gpu_of(device)),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: world.models[world.gpu_of(device)].capability,
        "mem_get_info": lambda device=None: (
            _gpu(device).room - _gpu(device).reserved,
            _properties(device).total_memory,
        ),
        "memory_summary": lambda *_, **__: "(simulated)",
        "reset_max_memory_allocated": reset_peaks,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _properties().major >= 8,
        "is_current_stream_capturing": lambda: False,
        "default_stream": lambda device=None: StreamOrEvent(),
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "get_rng_state_all": list,
    }
    silent = (
        "_lazy_init init manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all set_stream "
        "ipc_collect"
    )
    own |= dict.fromkeys(silent.split(), lambda *_, **__: None)
    for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        replace(owner, **{name: function for name, function in (shared | own).items() if hasattr(owner, name)})
    replace(torch.cuda, device=OnDevice, Stream=StreamOrEvent, Event=StreamOrEvent, stream=StreamOrEvent)
    replace(torch, Stream=StreamOrEvent)
    cuda.replace_allocator_settings(_set_allocator)
    replace(torch.cuda.nvtx, range_push=lambda *_: None, range_pop=lambda: None)
    replace(torch.accelerator, **shared)
    replace(
        torch.accelerator, current_accelerator=lambda check_available=False: torch.device("cuda"), device_index=OnDevice
    )
    replace(torch.accelerator, current_device_index=lambda: world.current, set_stream=lambda stream: None)
    # A library would take the other path, and so only the user's own code is told that there is one.
    replace(torch.backends.mps, is_available=lambda: user_code.is_user_file(sys._getframe(1).f_code.co_filename))
    replace(torch.mps, empty_cache=_empty_cache, synchronize=lambda: None)
    replace(
        torch.mps,
        current_allocated_memory=lambda: _gpu(0).allocated,
        driver_allocated_memory=lambda: _gpu(0).reserved,
    )
    replace(sys.modules["torch.nn.parallel._functions"], _get_stream=lambda device: StreamOrEvent())
