"""NumPy arrays that are too large to copy to the child."""

import os
import sys
from typing import Any

from gpumagic.dryrun.world import world
from gpumagic.record.units import MiB, size

_LARGEST_COPY = 64 * MiB


def reduce_array(array: Any) -> tuple[Any, ...] | None:
    """How to rebuild a mapped or a very large array. None for any other value."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject:
        return None
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if isinstance(whole, numpy.memmap) and whole.filename and whole.mode != "c" and os.path.isfile(whole.filename):
        mapping = (whole.filename, "uint8", "r" if whole.mode == "r" else "c", whole.offset, whole.nbytes)
        return _mapped, (mapping, array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides)
    return (_zeros, (array.shape, array.dtype)) if array.nbytes > _LARGEST_COPY else None


def _mapped(mapping: tuple[Any, ...], shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, numpy.memmap(*mapping), offset, strides)


def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """Pages of zeros take no memory until they are written."""
    import numpy

    array = numpy.zeros(shape, dtype)
    world.note(f"Guessed zeros for the contents of a NumPy array of {size(array.nbytes)}")
    return array
