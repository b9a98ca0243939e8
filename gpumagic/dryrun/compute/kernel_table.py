"""What kernels were measured to hold while they run. `python -m benchmarks.operators --write` generates the table."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpumagic.internals import dispatch


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_text())
    return table | {"checked": frozenset(table["checked"])}


def is_checked(name: str) -> bool:
    return name in _table()["checked"]


def form_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[Any]) -> str:
    """What a kernel's choices go by: its dimension, its first inputs' layouts and element sizes, and its switches."""
    given = dispatch.by_name(operator, args, kwargs)
    dimension = given.get("dim")
    rank = inputs[0].dim() if inputs else 0
    dimensions = [dimension] if isinstance(dimension, int) else list(dimension or ())
    if rank < 2 or not dimensions:
        along = "all"
    elif dimensions in ([-1], [rank - 1]):
        along = "last"
    else:
        along = "other"
    layouts = "".join("c" if tensor.is_contiguous() else "b" if 0 in tensor.stride() else "s" for tensor in inputs[:3])
    switches = [str(value) for value in given.values() if isinstance(value, bool | str)]
    if "reduction" in given:
        switches.append(str(given["reduction"]))
    return " ".join([along, layouts, "".join(str(tensor.element_size()) for tensor in inputs[:2]), ",".join(switches)])


def sizes_of(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
    """A temporary is a multiple of one of these: the strided inputs, an input, an output, or the largest tensor."""
    given, made = ([tensor.numel() * tensor.element_size() for tensor in group] for group in (inputs, outputs))
    strided = sum(size for size, tensor in zip(given, inputs, strict=True) if not tensor.is_contiguous())
    return [strided, *(*given, 0, 0, 0)[:3], *(*made, 0)[:1], sum(made), max(given + made, default=0)]


def temporaries(operator: Any, args: Any, kwargs: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """For a form that was not measured, by the most similar one."""
    if (forms := _table()["temporaries"].get(operator.name())) is None:
        return 0
    own = form_of(operator, args, kwargs, inputs).split(" ")

    def likeness(form: str) -> tuple[bool, ...]:
        along, layouts, sizes, switches = map(str.__eq__, form.split(" "), own)
        is_as_dense = (set(form.split(" ")[1]) <= {"c"}) == (set(own[1]) <= {"c"})
        return is_as_dense, sizes, layouts, along, switches

    best = max(forms, key=likeness)
    basis, ratio = forms[best]
    return int(ratio * sizes_of(inputs, outputs)[basis]) if likeness(best)[0] or set(own[1]) - {"c"} else 0
