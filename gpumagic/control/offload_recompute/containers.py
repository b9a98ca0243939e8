"""Read, refill and rebuild the containers that a module is given, without running their own methods where possible."""

import copy
import dataclasses
import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

Entries = list[tuple[Any, Any]]
_MOST_ENTRIES, _DEEPEST = 10_000, 6
_NOT_DATA = (type, types.ModuleType, types.FunctionType, torch.Tensor, nn.Module, torch.optim.Optimizer)


def entries(value: Any) -> Entries | None:
    """The keys and values of a list, a set, a deque or a dictionary. None for anything else, or a huge one."""
    if not isinstance(value, dict | list | set | deque) or len(value) > _MOST_ENTRIES:
        return None
    if isinstance(value, dict):
        return list((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
    return list(enumerate(value))


def refill(container: Any, new: Entries) -> None:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        for key, value in new:  # Never empty in between, since it may be a module's own attributes.
            base.__setitem__(container, key, value)
        for key in dict.keys(container) - {key for key, _ in new}:
            base.__delitem__(container, key)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(value for _, value in new)


def is_same(one: Entries | None, other: Entries) -> bool:
    return (
        one is not None
        and len(one) == len(other)
        and all(a[1] is b[1] and (a[0] is b[0] or a[0] == b[0]) for a, b in zip(one, other, strict=True))
    )


def attributes(value: Any) -> dict[str, Any] | None:
    """Those of an object that is plain data, and not part of Python's own machinery, as a logger or a lock is."""
    package = str(type(value).__module__).partition(".")[0]
    is_machinery = package in sys.stdlib_module_names and package != "types" and not dataclasses.is_dataclass(value)
    own = None if isinstance(value, _NOT_DATA) or is_machinery else getattr(value, "__dict__", None)
    return own if type(own) is dict else None


def with_items(original: tuple[Any, ...], items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def map_tensors(
    function: Callable[[Any], Any],
    value: Any,
    in_place: dict[int, Any] | None = None,
    in_objects: bool = False,
    depth: int = 0,
) -> Any:
    """Nested tuples, lists, mappings and dataclasses, with `function` of each tensor in them.

    What can be changed is copied first, unless there is an `in_place` table, which then collects those containers.
    `in_objects` also looks into other plain objects, such as an attention cache or a graph.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    inner = functools.partial(map_tensors, function, in_place=in_place, in_objects=in_objects, depth=depth + 1)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(function(value.data), value.batch_sizes, *inner(tuple(value[2:])))
    if isinstance(value, tuple):
        return with_items(value, [inner(item) for item in value])
    held, named = entries(value) or [], _fields(value, in_objects)
    is_container = bool(named) or isinstance(value, dict | list | set | deque | types.SimpleNamespace)
    if not is_container or (in_objects and depth > _DEEPEST):
        return value
    if in_place is not None:
        if id(value) in in_place:
            return value
        in_place[id(value)] = value
    new_held = [(key, inner(item)) for key, item in held]
    twins = {id(old): new for (_, old), (_, new) in zip(held, new_held, strict=True)}  # A `ModelOutput` has both.
    new_named = [(name, twins[id(item)] if id(item) in twins else inner(item)) for name, item in named]
    if is_same(held, new_held) and is_same(named, new_named):
        return value
    result = value if in_place is not None else copy.copy(value)
    if held:
        refill(result, new_held)
    for name, item in new_named:
        object.__setattr__(result, name, item)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value, in_objects=True)
    return found


def with_tensors(value: Any, new: Iterator[torch.Tensor]) -> Any:
    return map_tensors(lambda _: next(new), value, in_objects=True)


def _fields(value: Any, in_objects: bool) -> Entries:
    if (in_objects or isinstance(value, types.SimpleNamespace)) and (own := attributes(value)):
        return list(own.items())
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else ()
    return [(field.name, getattr(value, field.name)) for field in fields if hasattr(value, field.name)]
