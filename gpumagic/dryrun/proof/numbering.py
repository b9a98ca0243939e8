"""Give every tensor a number that is made from its operator, that operator's inputs, and the random generator's state.

Two tensors with the same number have the same values, although a simulation knows neither. A copy keeps its number,
also on another device. A tensor whose values are known is numbered by them.
"""

import ctypes
import functools
import itertools
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gpumagic.dryrun.gpu.tensor import Memory, Simulated, for_real, is_small, memory_of, value_of
from gpumagic.dryrun.proof import mapped_files
from gpumagic.dryrun.world import HOST, world
from gpumagic.internals import dispatch
from gpumagic.internals.dispatch import tensors_in

F = TypeVar("F", bound=Callable[..., Any])
_COPIES = {"clone", "_to_copy", "lift_fresh_copy", "copy"}
_COMMUTING = {"add", "mul"}
_PLACEMENT = {"device", "layout", "pin_memory", "non_blocking", "memory_format", "out"}
_WHICH_RESULTS = {"compute_log_sumexp", "output_mask", "grad_input_mask"}
_NO_EFFECT_ON_VALUES = _PLACEMENT | _WHICH_RESULTS
_LARGEST_READ = 64 << 20
_arrivals = itertools.count(1)
_tables: set[tuple[int, tuple[int, ...]]] = set()


def number_of(tensor: Any) -> int:
    if not isinstance(tensor, Simulated):
        return _of_values(tensor)
    memory, geometry = memory_of(tensor), _geometry(tensor)
    if memory.values is not None:
        if geometry not in memory.numbers:
            with for_real():
                memory.numbers[geometry] = _of_values(value_of(tensor))
        return memory.numbers[geometry]
    return memory.number if geometry == memory.geometry else hash((memory.number, memory.geometry, geometry))


def of_bytes(data: Any) -> int:
    return zlib.crc32(data) << 32 | zlib.adler32(data)


def number_on_arrival(memory: Memory) -> None:
    """The user's tensors reach every trial in the same order."""
    memory.number = next(_arrivals)


def note_read(number: int, what: str) -> None:
    """Of a value that left the tensors, or was used up. Reading one again, as recomputing does, adds nothing."""
    if world.is_numbered and number not in world.reads:
        world.reads[number] = f"{what} on {place}" if (place := world.place()) else what


def numbered(
    operator: Any, args: Any, kwargs: Any, has_simulated: bool, written: list[Any], run: Callable[[], Any]
) -> Any:
    """Run an operator that is no view, and number what it returns and writes."""
    name, named, is_random = _facts(operator)
    given = dict(zip(named, args, strict=False)) | kwargs
    if not has_simulated:  # Its inputs are not written, or else its results are real too.
        results = run()
        if unknown := [tensor for tensor in tensors_in(results) if _is_unknown(tensor)]:
            _assign(_of_call(name, given, is_random), unknown, {})
            if name in _COPIES:
                _inherit(given.get("src", given["self"]), results)
        return results
    number = _of_call(name, given, is_random)
    before = {id(tensor): _of_storage(tensor) for tensor in written}
    results = run()
    # A gradient that was not asked for is None, and keeps its place.
    if type(results) is tuple:
        places = [one for result in results for one in tensors_in(result) or [None]]
    else:
        places = tensors_in(results)
    made = [place for place in places if id(place) not in before]
    _assign(number, [*written, *made], before)
    if name in _COPIES:
        _inherit(given.get("src", given["self"]), results)
    return results


def _inherit(source: Any, copy: Any) -> None:
    """Where two storages are equal byte for byte, each view of the copy gets the number of that view of `source`."""
    if not isinstance(source, torch.Tensor) or _geometry(source) != _geometry(copy):
        return
    memory = memory_of(copy) if _is_unknown(copy) else None
    if not _is_unknown(source):
        # It is noted even if this copy is known, as one on the host is.
        if _is_a_table(source) and memory and memory.size == source.nbytes:
            with for_real():
                memory.values = value_of(source).clone().untyped_storage()
    elif memory and memory.size == source.nbytes == (its := memory_of(source)).size:
        memory.number, memory.geometry = its.number, its.geometry


def _is_a_table(known: Any) -> bool:
    """A tensor that was on the user's GPU brings more values than a new one keeps. Its copies must keep them too.

    Otherwise what is computed from a copy would get other numbers. They may come back through the host.
    """
    if is_small(known, 0) or not is_small(known, HOST):
        return False
    if not _tables and not isinstance(known, Simulated):  # Or each batch would be read for nothing.
        return False
    key = (number_of(known), _geometry(known))
    if isinstance(known, Simulated):
        _tables.add(key)
    return key in _tables


def _assign(number: int, tensors: list[Any], before: dict[int, int]) -> None:
    for at, tensor in enumerate(tensors):
        own = hash((number, at)) if at else number
        if not isinstance(tensor, Simulated):
            if id(tensor) in before:  # The write was lost, if what it wrote is not known.
                note_read(own, "a value that is written to a tensor of the CPU")
            continue
        memory = memory_of(tensor)
        memory.numbers = {}
        if id(tensor) in before and tensor.numel() * tensor.element_size() < memory.size:
            memory.number, memory.geometry = hash((before[id(tensor)], _geometry(tensor), own)), ()
        else:
            memory.number, memory.geometry = own, _geometry(tensor)


def as_one_operator(function: F) -> F:
    """For code whose results do not follow from its inputs by operators alone, or not always by the same ones."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not world.is_numbered:
            return function(*args, **kwargs)
        owner = args[0]
        given = tensors_in((args, kwargs, list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []))
        number = hash((hash(function.__qualname__), getattr(owner, "gpumagic_number", 0), *map(number_of, given)))
        if isinstance(owner, torch.autograd.function.FunctionCtx):
            vars(owner).setdefault("gpumagic_number", number)  # For its backward pass.
        results = function(*args, **kwargs)
        older = {id(memory_of(tensor)) for tensor in given if isinstance(tensor, Simulated)}
        made = [
            tensor
            for tensor in tensors_in(results)
            if isinstance(tensor, Simulated) and id(memory_of(tensor)) not in older
        ]
        overwrite(number, made)
        return results

    return call  # type: ignore[return-value]


def overwrite(number: int, tensors: list[Any]) -> None:
    for tensor in tensors:
        memory_of(tensor).values = None
    _assign(number, tensors, {})


@functools.cache
def _facts(operator: Any) -> tuple[str, list[str], bool]:
    """`add_` gets the name of `add`."""
    name = operator.overloadpacket.__name__.rstrip("_")
    return name, dispatch.argument_names(operator), torch.Tag.nondeterministic_seeded in operator.tags


def _of_call(name: str, given: dict[str, Any], is_random: bool) -> int:
    if name == "cat" and len(filled := [tensor for tensor in given["tensors"] if tensor.numel()]) == 1:
        is_a_copy = all(
            tensor.dtype == filled[0].dtype for tensor in given["tensors"]
        )  # As into an empty attention cache.
        if is_a_copy:
            name, given = "clone", {"self": filled[0]}
    if name in _COPIES:
        source, like = given.get("src", given["self"]), given["self"]
        dtype = given.get("dtype") or like.dtype
        if not isinstance(source, torch.Tensor):
            return hash(repr((source, dtype, like.shape)))
        if source.shape == like.shape:
            return number_of(source) if source.dtype == dtype else hash((number_of(source), hash(str(dtype))))
    parts = [_in_words(value) for key, value in given.items() if key not in _NO_EFFECT_ON_VALUES]
    if name in _COMMUTING and len(parts) == 2:
        parts.sort()
    if is_random and given.get("dropout_p", 1):
        with for_real():  # The CPU's generator stands for all, and is saved and restored with them.
            draw = torch.empty((), dtype=torch.long, device="cpu").random_(generator=given.get("generator"))
            parts.append(str(draw.item()))
    return hash((hash(name), *map(hash, parts)))


def _in_words(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"#{number_of(value)}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_in_words, value))}]"
    return "a generator" if isinstance(value, torch._C.Generator) else repr(value)


def _is_unknown(tensor: Any) -> bool:
    return isinstance(tensor, Simulated) and memory_of(tensor).values is None


@functools.cache
def _of_dtype(dtype: torch.dtype) -> int:
    return hash(str(dtype))


def _geometry(tensor: Any) -> tuple[int, ...]:
    return tensor.storage_offset(), _of_dtype(tensor.dtype), *tensor.shape, *tensor.stride()


def _of_storage(tensor: Any) -> int:
    if not isinstance(tensor, Simulated):
        return 0
    memory = memory_of(tensor)
    if (contents := memory.values) is None:
        return hash((memory.number, memory.geometry))
    return of_bytes(ctypes.string_at(contents.data_ptr(), contents.nbytes()))


def _of_values(tensor: torch.Tensor) -> int:
    form = hash((hash(str(tensor.dtype)), *tensor.shape))
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return form
    with for_real():
        if not is_small(tensor, HOST) and (place := mapped_files.place_of(tensor)):
            return hash((form, place, tensor.stride()))
        while tensor.nbytes > _LARGEST_READ:  # An array of the user's. Some of its rows tell it from any other.
            tensor = tensor[::16] if len(tensor) > 1 else tensor[0]
        dense = tensor.detach().resolve_conj().contiguous()
    return hash((form, of_bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))))
