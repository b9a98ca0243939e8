"""The shapes of the tensors that a call is given, and of those in a frame's variables."""

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from gpumagic.internals import call_stack, modules, tensors
from gpumagic.record.report import MAPPING, Shaped

_MOST_ENTRIES = 16


def tensors_in(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """In plain containers, and in the mappings that libraries use for batches and outputs."""
    if tensors.is_tensor(value):
        yield name, value
    elif depth and (table := _table(value)) is not None:
        for key, item in list(dict.items(table))[:_MOST_ENTRIES]:
            yield from tensors_in(key if type(key) is str else name, item, depth - 1)
    elif depth and type(value) in (list, tuple):
        for item in value[:_MOST_ENTRIES]:
            yield from tensors_in(name, item, depth - 1)


def _table(value: Any) -> dict[Any, Any] | None:
    if issubclass(type(value), dict):
        return value  # type: ignore[no-any-return]
    inner = vars(value).get("data") if Mapping in type(value).__mro__ and hasattr(value, "__dict__") else None
    return inner if type(inner) is dict else None


def of_arguments(args: Any, kwargs: Any) -> tuple[Shaped, ...]:
    found = (*tensors_in("", args, 3), *tensors_in("", kwargs, 3))
    return tuple(filter(None, (tensors.shaped(value, name) for name, value in found)))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Those that its code names."""
    code, own = frame.f_code, call_stack.read_locals(frame)
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    return {name: own.get(name, frame.f_globals.get(name)) for name in names}


def of_variables(variables: dict[str, Any]) -> tuple[Shaped, ...]:
    """A mapping of tensors that all have the same length counts as one, with the dtype `MAPPING`."""
    found = []
    for name, value in variables.items():
        if tensors.is_tensor(value):
            found += [] if tensors.is_parameter(value) else [tensors.shaped(value, name)]
        elif not modules.is_module(value) and (table := _table(value)) is not None and len(table) <= _MOST_ENTRIES:
            inside = [tensors.shaped(each) if tensors.is_tensor(each) else None for each in list(dict.values(table))]
            if len(lengths := {each.shape[:1] if each else () for each in inside}) == 1 and () not in lengths:
                found.append(Shaped(name, lengths.pop(), MAPPING, sum(each.bytes for each in inside if each)))
    return tuple(filter(None, found))
