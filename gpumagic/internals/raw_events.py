"""The legacy profiler's events, read in place. Making a Python object of each costs a quarter of a small model's step.

The call itself rests on how C++ passes its result, which nothing can check beforehand, so it is made only on tested
builds. On any other, `is_available` is false and the Python binding does the work.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpumagic.internals import tested_builds

_DISABLE = "_ZN5torch8autograd8profiler21disableProfilerLegacyESt8optionalINS1_22ProfilerDisableOptionsEE"
_DELETE = "_ZdlPv"
_NO_OPTIONS = 0
_PROBE_BYTES = 12_347


class _Vector(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_size_t), ("end", ctypes.c_size_t), ("capacity", ctypes.c_size_t))


class _Layout(NamedTuple):
    """In 64-bit words. An event's first word is its time."""

    stride: int
    size: int


_layouts: list[_Layout | None] = []


def is_available(start: Callable[[], None]) -> bool:
    """`start` starts the legacy profiler. None may be running at the first call."""
    if not _layouts:
        _layouts.append(_find_layout(start) if tested_builds.is_tested() and _functions() else None)
    return _layouts[0] is not None


def stop() -> list[tuple[list[int], Callable[[int], int]]] | None:
    """Each thread's sizes, with a function that gives an event's time. None, with nothing stopped, if unavailable.

    No destructor runs, so the names of the profiler's two own marks stay behind: about 150 bytes a call.
    """
    layout = _layouts[0] if _layouts else None
    if layout is None or not _is_legacy_running():
        return None
    return _disable(lambda words: (words[layout.size :: layout.stride].tolist(), _copy(words[:: layout.stride])))


def _copy(words: Any) -> Callable[[int], int]:
    return memoryview(words.tobytes()).cast("q").__getitem__


def _is_legacy_running() -> bool:
    """Otherwise the C++ throws, and through ctypes that ends the process."""
    bindings: Any = torch._C
    return bool(bindings._autograd._profiler_type() == bindings._profiler.ActiveProfilerType.LEGACY)


@functools.cache
def _functions() -> Any:
    try:
        library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
        disable, delete = library[_DISABLE], library[_DELETE]
        _is_legacy_running()
    except (OSError, AttributeError):
        return None
    disable.restype, disable.argtypes = _Vector, (ctypes.c_uint32,)
    delete.restype, delete.argtypes = None, (ctypes.c_size_t,)
    return disable, delete


def _disable(read: Callable[[Any], Any]) -> list[Any]:
    disable, delete = _functions()
    threads, found = disable(_NO_OPTIONS), []
    for address in range(threads.begin, threads.end, ctypes.sizeof(_Vector)):
        events = _Vector.from_address(address)
        if events.end > events.begin:
            memory = (ctypes.c_char * (events.end - events.begin)).from_address(events.begin)
            found.append(read(memoryview(memory).cast("B").cast("q")))
        delete(events.begin)
    delete(threads.begin)
    return found


def _find_layout(start: Callable[[], None]) -> _Layout | None:
    """Four events: the opening mark, one allocation, its free, and the closing mark."""
    start()
    before = time.time_ns()
    torch.UntypedStorage(_PROBE_BYTES, device="cpu")
    after = time.time_ns()
    words = [word for thread in _disable(lambda each: each.tolist()) for word in thread]
    stride = len(words) // 4
    born, freed = words[stride : 2 * stride], words[2 * stride : 3 * stride]
    places = [
        place for place, pair in enumerate(zip(born, freed, strict=True)) if pair == (_PROBE_BYTES, -_PROBE_BYTES)
    ]
    is_as_expected = len(places) == 1 and len(words) == 4 * stride and before <= born[0] <= freed[0] <= after
    return _Layout(stride, places[0]) if is_as_expected else None
