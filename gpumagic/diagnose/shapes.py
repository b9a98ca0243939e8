"""The shapes and dtypes behind an instant: the refused request, and the model's inputs."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.description import describe
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.report import HOST, Shaped
from gpumagic.record.units import MiB


def inputs_at(evidence: Evidence, device: str) -> tuple[tuple[Shaped, ...], tuple[Shaped, ...]]:
    """What the model was given at the critical instant, and what it usually got, if that is another size."""
    call = evidence.call_at(device)
    inputs = (evidence.ran_out(device) and evidence.trace.scene.inputs) or (call.inputs if call else ())
    calls = [other for other in evidence.activity.calls if other.weight and other is not call]
    calls = [other for other in calls if other.training or not (call and call.training)]  # Evaluation may come first.
    alike = [
        other.inputs
        for other in calls
        if len(other.inputs) == len(inputs) and (not call or other.module == call.module)
    ]
    usual = sorted(alike, key=total_bytes)[len(alike) // 2] if alike else inputs
    is_larger = total_bytes(inputs) > thresholds.UNUSUAL_INPUT * total_bytes(usual)
    is_one_far_larger = any(
        now.bytes > 2 * thresholds.UNUSUAL_INPUT * before.bytes > 0 for now, before in zip(inputs, usual, strict=True)
    )
    return inputs, usual if is_larger or is_one_far_larger else ()


def most_unusual(inputs: Iterable[Shaped], usual: Iterable[Shaped]) -> tuple[Shaped, Shaped]:
    pairs = zip(inputs, usual, strict=True)
    return max(pairs, key=lambda pair: (round(pair[0].bytes / (pair[1].bytes or 1), 1), pair[0].bytes))


def total_bytes(forms: Iterable[Shaped]) -> int:
    return sum(form.bytes * form.count for form in forms)


def request(evidence: Evidence) -> Shaped | None:
    """A simulation saw it. Otherwise it is the first of that size that the failing frames' operands could give."""
    shortage = evidence.shortage
    if shortage and shortage.origin:
        return shortage.origin.form
    if shortage is None or not shortage.requested or (shortage.device != HOST and shortage.requested <= 20 * MiB):
        return None  # The allocator asks for 20 MiB whenever it needs less.
    slack = 0 if shortage.device == HOST else 2 * MiB - 1
    groups = [
        *evidence.trace.scene.operands,
        tuple(dataclasses.replace(form, name="") for form in describe(evidence, shortage.device).shapes),
    ]
    is_backward = shortage.site.phase in ("backward", "optimizer")
    made = (form for operands in groups for form in _results(operands[:40], is_backward or operands is groups[-1]))
    return next((form for form in made if 0 <= shortage.requested - form.bytes <= slack), None)


def _results(operands: tuple[Shaped, ...], only_copies: bool) -> Iterator[Shaped]:
    operands = tuple(form for form in operands if form.bytes and form.shape)
    yield from operands
    for form in operands:
        if form.dtype in ("float16", "bfloat16"):
            yield Shaped(form.name, form.shape, "float32", 2 * form.bytes)
    if not only_copies:
        for a, b in itertools.product(operands, repeat=2):
            shapes = [(*a.shape[:-1], b.shape[-2])] if len(b.shape) > 1 and a.shape[-1] == b.shape[-1] else []
            if len(b.shape) > 1 and a.shape[-1] == b.shape[-2]:
                shapes.append((*a.shape[:-1], b.shape[-1]))
            pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
            if all(1 in pair or pair[0] == pair[1] for pair in pairs):
                shapes.append(tuple(map(max, pairs)))
            if a is not b and a.shape[1:] == b.shape[1:]:
                shapes.append((a.shape[0] + b.shape[0], *a.shape[1:]))
            width = a.bytes // math.prod(a.shape)
            yield from (Shaped("", shape, a.dtype, width * math.prod(shape)) for shape in shapes if a.dtype == b.dtype)


def is_square(form: Shaped) -> bool:
    return len(form.shape) >= 2 and form.shape[-1] == form.shape[-2] >= thresholds.LONG_SEQUENCE


def has_all_pairs(form: Shaped) -> bool:
    """Each pair may have a vector, as for the differences of points."""
    return is_square(form) or (len(form.shape) >= 3 and form.shape[-3] == form.shape[-2] >= thresholds.LONG_SEQUENCE)
