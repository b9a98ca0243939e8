"""Recognise an out-of-memory error, and read what it says."""

import re
from typing import NamedTuple

import torch

from gpumagic.internals import cuda
from gpumagic.record.report import HOST

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50, "EiB": 2**60}
_UNITS |= {"KB": 2**10, "MB": 2**20, "GB": 2**30}  # As MPS writes them.
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_ON_HOST = ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory")
_ON_GPU = re.compile(
    r"(CUDA|HIP)( driver| runtime)?( error:)? out of memory|(?i:cuda runtime error) \(2\)|hipErrorOutOfMemory"
    r"|_ALLOC(ATION)?_FAILED(?<!HOST_ALLOCATION_FAILED)|Not enough memory for workspace"
    r"|Triton Error \[\w+\]:.*out of memory|Allocation on device"
    r"|NVML_SUCCESS == .* INTERNAL ASSERT FAILED.*CUDACachingAllocator|Cuda failure 2 'out of memory'"
)


class Refusal(NamedTuple):
    """Sizes from a message are rounded, except the host's."""

    device: str
    requested: int | None
    free: int | None
    error: BaseException


def refusal_in(error: BaseException | None) -> Refusal | None:
    """Through `raise ... from`. An error that merely happened while one was being handled is no such error."""
    while error is not None:
        if found := _read(error):
            return found
        error = error.__cause__
    return None


def _read(error: BaseException) -> Refusal | None:
    text = next((argument for argument in error.args if type(argument) is str), "")
    if isinstance(error, MemoryError):
        return Refusal(
            HOST, _size(rf"allocate {_SIZE}", str(error) if "numpy" in type(error).__module__ else ""), None, error
        )
    if not isinstance(error, RuntimeError):
        return None
    requested = _size(rf"(?:ried to allocate|Requested\s+:|Invalid buffer size:) {_SIZE}", text)
    if any(phrase in text for phrase in _ON_HOST):
        return Refusal(HOST, requested, None, error)
    if _ON_GPU.search(text):
        named = re.search(r"GPU (\d+) has a total", text) or re.search(r"on device (\d+)", text)
        if named:
            gpu = named[1]
        elif torch.cuda.is_initialized():
            gpu = cuda.current_gpu()
        else:
            gpu = 0
        return Refusal(f"cuda:{gpu}", requested, _size(rf"(?:of which|according to CUDA\):) {_SIZE}", text), error)
    if text.startswith("XPU out of memory") or "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY" in text:
        named = re.search(r"GPU (\d+) has a total", text)
        return Refusal(f"xpu:{named[1] if named else 0}", requested, None, error)
    is_on_mps = re.match(r"MPS( backend)? out of memory|Invalid buffer size:", text)
    return Refusal("mps:0", requested, None, error) if is_on_mps else None


def _size(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def is_refused_flag(error: BaseException) -> bool:
    return any(type(text) is str and "change requires_grad flags of leaf variables" in text for text in error.args)
