"""What is known of single operators whose results are far larger than what they are needed for."""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumagic.diagnose.program import Statement, all_calls
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.units import size

Shape = tuple[int, ...]
_SHARE = 0.2


class _Known(NamedTuple):
    words: str
    unless: str = ""
    """Code that shows that the line already does so."""
    applies: Callable[[Shape], bool] = lambda shape: True


def _is_square(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2]


_KNOWN = {
    "one_hot": _Known("makes an entry for every class. `F.cross_entropy` and `gather` take the class indices instead."),
    "svd": _Known(
        "builds a square matrix by default, most of which adds nothing. Pass `full_matrices=False`.",
        "full_matrices",
        _is_square,
    ),
    "scaled_dot_product_attention": _Known(
        "found no fused kernel for these inputs, and so built a score for every pair of positions. Give it four "
        "dimensions, and float16 or float32: bfloat16 is fused only from compute capability 8.0, which a T4 lacks.",
        applies=_is_square,
    ),
}


def known(peak: MemoryPeak) -> Advice:
    for statement, operator, shape, count in _large_tensors(peak):
        called = {ast.unparse(call.func).rpartition(".")[2] for call in all_calls(statement.node)}
        for name in _KNOWN:
            if name in called or name in (operator or ""):
                row = _KNOWN[name]
                if row.applies(shape) and not (row.unless and row.unless in ast.unparse(statement.node)):
                    return Advice(words=f"`{name}` on {statement.place()} {row.words} Its tensors take {size(count)}.")
    return Advice()


def _large_tensors(peak: MemoryPeak) -> Iterator[tuple[Statement, str | None, Shape, int]]:
    program, least = peak.evidence.program, _SHARE * peak.demand
    if peak.statement and peak.requested >= least and peak.site.phase != "backward":
        yield peak.statement, None, peak.request.shape if peak.request else (), peak.requested
    for group in peak.groups:
        if group.bytes >= least and group.source and (statement := program.at(group.source.file, group.source.line)):
            yield statement, group.operator, group.shape or (), group.bytes


def never_read(peak: MemoryPeak) -> Advice:
    """That may be meant, as with results that are collected for a later cell."""
    for group in peak.groups:
        is_enough = group.bytes >= max(peak.evidence.shortfall, _SHARE * peak.demand)
        if is_enough and group.next_read == "never" and group.category == "other":
            return Advice(words=f"{size(group.bytes)} is {group.words}. Move it to the CPU, or release it sooner.")
    return Advice()
