"""Records to plain JSON values and back, checked against the dataclasses' own annotations."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_LARGEST_NUMBER = 2**63
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}


class MalformedError(ValueError):
    """A value does not fit its field. The message names the place."""


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: Any, place: str = "report") -> T:
    """Build `kind` from JSON values. Unknown keys are ignored, so a later minor addition still opens."""
    return typing.cast(T, _decode(kind, value, place))


def _decode(kind: Any, value: Any, place: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, place)
    if origin is Literal:
        if value not in arguments:
            raise MalformedError(f"{place} should be one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        items = _expect(list, value, place)
        return tuple(_decode(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(items))
    if origin is dict:
        pairs = _expect(dict, value, place).items()
        return {key: _decode(arguments[1], item, f"{place}[{key!r}]") for key, item in pairs}
    if dataclasses.is_dataclass(kind):
        return _decode_fields(kind, _expect(dict, value, place), place)
    return _expect(kind, value, place)


def _decode_fields(kind: Any, given: dict[str, Any], place: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if field.name in given:
            values[field.name] = _decode(_hints(kind)[field.name], given[field.name], f"{place}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise MalformedError(f"{place}.{field.name} is missing")
    return kind(**values)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _expect(kind: type, value: Any, place: str) -> Any:
    # JSON has one kind of number, and tools that re-save a file may write 3 as 3.0, or the reverse.
    if kind in (int, float) and type(value) in (int, float):
        if not 0 <= value < _LARGEST_NUMBER:
            raise MalformedError(f"{place} is out of range")
        if kind(value) == value:
            return kind(value)
    if type(value) is not kind:
        raise MalformedError(f"{place} should be {_NAMES.get(kind, 'an object')}")
    return value
