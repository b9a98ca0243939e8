"""Which size the largest tensors grow with, and the line or the setting that gave it its value."""

import ast
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumagic.diagnose import shapes, thresholds
from gpumagic.diagnose.description import describe
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.names import names_in

_BATCH = re.compile(r"batch|^bsz?$|^b$", re.I)
_LENGTH = re.compile(r"len|seq|block_size|context|ctx|tokens|bptt|frames", re.I)
_SIDE = re.compile(r"im(a?ge?)?_?(size|sz)|crop|resolution|height|width|patch|^size$", re.I)
_LEAST_PAIRS, _MOST = 128, 0.4


class Sizes(NamedTuple):
    words: str = ""
    batch: int | None = None
    """The rows of the model's input. None where it has no batch that could be made smaller."""
    is_area: bool = False


def sizes_at(evidence: Evidence, device: str) -> Sizes:
    return _Reader(evidence, device).sizes()


class _Reader:
    def __init__(self, evidence: Evidence, device: str) -> None:
        self._evidence, self._description = evidence, describe(evidence, device)
        self._inputs = [form for form in shapes.inputs_at(evidence, device)[0] if form.shape]
        self._input = max(self._inputs, key=lambda form: form.bytes, default=None)
        groups = self._description.groups
        self._seen = [
            (group.shape, group.bytes) for group in groups if group.shape and group.source and not group.is_copy
        ]
        self._instant = evidence.critical(device)
        self._whole = self._instant.bytes if self._instant else 0
        self._requested = 0
        if evidence.ran_out(device) and (request := shapes.request(evidence)):
            self._seen.append((request.shape, request.bytes))
            self._requested = request.bytes
        self._whole += self._requested

    def sizes(self) -> Sizes:
        axis = self._batch_axis()
        batch = self._input.shape[axis] if self._input and axis is not None else None
        if sum(count for _, count in self._seen) < thresholds.TEMPORARY_SHARE * self._whole:
            return Sizes("", batch)
        if pairs := self._pairs():
            return self._square(pairs, batch)
        if self._input is None or axis is None or batch is None or not self._has_most(lambda shape: _has(shape, batch)):
            return Sizes("", batch)
        if self._is_from_earlier_calls() or self._is_joined():
            return Sizes("", batch)
        rest = [size for at, size in enumerate(self._input.shape) if at != axis]
        found = [f"the {batch:,} rows of the batch{self._origin(batch, _BATCH)}"] if batch > 1 else []
        is_image = len(rest) > 2 and math.prod(rest[1:]) > 1  # A generator's noise has sides of 1.
        is_area = is_image and self._has_most(lambda shape: len(shape) > 3 or math.prod(rest[1:]) in shape)
        if is_area:
            sides = " x ".join(f"{side:,}" for side in rest[1:])
            found.append(
                f"the image's {'area' if len(rest) == 3 else 'volume'} of {sides}{self._setting(rest[-1], _SIDE)}"
            )
        elif rest and self._is_sequence(rest) and self._has_most(lambda shape: _has(shape, rest[0])):
            found.append(f"the length of {rest[0]:,}{self._setting(rest[0], _LENGTH)}")
        elif rest and batch == 1:
            found.append(f"the input's size of {max(rest):,}")
        words = f"The activations grow with {', and with '.join(found)}." if found else ""
        return Sizes(f"{words} The batch is a single row.".strip() if batch == 1 else words, batch, is_area)

    def _is_from_earlier_calls(self) -> bool:
        """Results that pile up have the batch's shape. With a smaller batch there would just be more of them."""
        if self._instant is None:
            return False
        calls = [call for call in self._evidence.activity.calls if call.start <= self._instant.time]
        repeats = [call for call in calls[:-1] if (call.module, call.stack) == (calls[-1].module, calls[-1].stack)]
        starts, left = [call.start for call in repeats], Counter[int]()
        for block, category in self._instant.blocks:
            position = bisect_right(starts, block.born) - 1
            if category in ("other", "temporaries") and position >= 0 and block.born <= repeats[position].end:
                left[position] += block.size
        return len(left) > 1 and 2 * left.total() > sum(count for _, count in self._seen) - self._requested

    def _is_joined(self) -> bool:
        """Results that were joined outside any model have a multiple of the batch's rows, and do not grow with it."""
        shortage, largest = self._evidence.shortage, self._description.groups[:1]
        is_outside = shortage is not None and shortage.site.phase is None
        return is_outside and any(group.holder and group.next_read != "backward" for group in largest)

    def _is_sequence(self, rest: list[int]) -> bool:
        return self._input is not None and len(rest) == (1 if "int" in self._input.dtype else 2)

    def _has_most(self, test: Callable[[tuple[int, ...]], bool]) -> bool:
        chosen = sum(count for shape, count in self._seen if test(shape))
        return chosen >= _MOST * sum(count for _, count in self._seen)

    def _batch_axis(self) -> int | None:
        """The second dimension, where a layer took it so, or only that has the value of a batch setting."""
        if self._input is None:
            return None
        named = [bool(self._setting(size, _BATCH)) for size in self._input.shape[:2]]
        is_time_first = self._input.shape[:2] in self._evidence.activity.time_first
        axis = int((is_time_first or named == [False, True]) and len(self._input.shape) <= 3)
        rows = self._input.shape[axis]
        do_agree = all(rows in form.shape[: axis + 1] for form in self._inputs)
        is_in_most = rows > 2 and bool(self._seen) and self._has_most(lambda shape: rows in shape[:2])
        is_graph = any(form.shape[0] == 2 and form.dtype == "int64" and len(form.shape) == 2 for form in self._inputs)
        return axis if do_agree or (is_in_most and not is_graph) else None

    def _pairs(self) -> int | None:
        """A size that most of the memory has twice, and that is neither a square image's side nor a layer's width."""
        widths = self._evidence.layer_widths
        image = self._input.shape[-2:] if self._input and len(self._input.shape) > 3 else (0, 1)
        repeated = {size for shape, _ in self._seen for size in shape if size >= _LEAST_PAIRS and shape.count(size) > 1}
        for size in repeated:
            is_side = image[0] == image[1] and (image[0] % size == 0 or size % image[0] == 0)
            if not is_side and size not in widths and self._has_most(lambda shape: shape.count(size) > 1):  # noqa: B023
                return size
        return None

    def _square(self, size: int, batch: int | None) -> Sizes:
        shape = self._input.shape if self._input else ()
        opening = f"That has an entry for all pairs of {size:,}"
        if size in shape[1:2] and size != batch and len(shape) <= 3:
            return Sizes(
                f"{opening} positions, so it grows with the square of the length{self._setting(size, _LENGTH)}.", batch
            )
        if len(shape) > 3 and size != batch:
            return Sizes(f"{opening} positions, so it grows with the square of the image's area.", batch, True)
        if setting := self._setting(size, _BATCH):
            return Sizes(f"{opening} rows, so it grows with the square of the batch{setting}.", batch)
        name = self._variable_with(size)
        words = f"{opening} rows, so it grows with the square of {f'`len({name})`' if name else 'their number'}."
        if size == batch:
            return Sizes(f"{words} Those rows are no batch, since each meets all the others.")
        return Sizes(words, batch)

    def _variable_with(self, rows: int) -> str | None:
        census, used = self._evidence.census, set[str]()
        for statement in self._evidence.program.simple:
            if statement.in_cell:
                used |= names_in(statement.node)
        for holding in census.holdings:
            if holding.kind == "tensor" and holding.path in used:
                forms = (census.storages[number].form for number in holding.storages)
                if any(form and form.shape[:1] == (rows,) and form.shape.count(rows) == 1 for form in forms):
                    return holding.path
        return None

    def _origin(self, rows: int, names: re.Pattern[str]) -> str:
        if setting := self._setting(rows, names):
            return setting
        site = self._description.maker_of(self._input) if self._input else None
        statement = self._evidence.program.at_site(site)
        joins = calls_in(statement.node, "cat", "stack", "concat", "unfold", "repeat") if statement else []
        if statement and joins:
            return f" (from `{statement.code(joins[0])}` on {statement.place(joins[0].lineno)})"
        return f" (all of `{name}`)" if (name := self._variable_with(rows)) else ""

    def _setting(self, value: int, names: re.Pattern[str]) -> str:
        """The measured cell's comes first, and then the latest of an earlier cell."""
        evidence = self._evidence
        for statement in (*evidence.program.simple, *evidence.earlier[::-1]):
            for name, node in _numbers_in(statement):
                if node.value == value and names.search(name):
                    return f" (`{name}={value}` on {statement.place(node.lineno)})"
        return ""


def _has(shape: tuple[int, ...], size: int) -> bool:
    """The rows may be merged with another dimension."""
    return size in shape[:3] or (len(shape) <= 3 and math.prod(shape[:1]) % size == 0)


def _numbers_in(statement: Statement) -> Iterator[tuple[str, ast.Constant]]:
    """Each whole number that it gives a name: as an argument, a variable, an attribute or a key."""
    for node in ast.walk(statement.node):
        pairs: list[tuple[object, object]] = []
        if isinstance(node, ast.keyword):
            pairs = [(node.arg, node.value)]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            both = zip(getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]), strict=False)
            pairs = [(ast.unparse(name), value) for name, value in both]
        elif isinstance(node, ast.Dict):
            pairs = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
        for name, value in pairs:
            if isinstance(name, str) and isinstance(value, ast.Constant) and type(value.value) is int:
                yield name, value
