"""The shapes and dtypes behind an instant: its largest tensors, the refused request, and the model's inputs."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.timeline import Instant
from gpumagic.record.report import HOST, Shaped
from gpumagic.record.trace import NO_MODULE, Block
from gpumagic.record.units import MiB

_MOST = 5


def inputs_at(evidence: Evidence, device: str) -> tuple[tuple[Shaped, ...], tuple[Shaped, ...]]:
    """What the model was given at the critical instant, and what it usually got, if that is another size."""
    call = evidence.call_at(device)
    inputs = (evidence.ran_out(device) and evidence.trace.scene.inputs) or (call.inputs if call else ())
    calls = [each for each in evidence.trace.activity.calls if each.weight and each is not call]
    calls = [each for each in calls if each.training or not (call and call.training)]  # Evaluation may come first.
    alike = [
        each.inputs for each in calls if len(each.inputs) == len(inputs) and (not call or each.module == call.module)
    ]
    usual = sorted(alike, key=total_bytes)[len(alike) // 2] if alike else inputs
    return inputs, usual if total_bytes(inputs) > thresholds.UNUSUAL_INPUT * total_bytes(usual) else ()


def total_bytes(forms: Iterable[Shaped]) -> int:
    return sum(each.bytes * each.count for each in forms)


def largest_tensors(evidence: Evidence, device: str) -> tuple[Shaped, ...]:
    """After a failure the frames still have them.

    Otherwise they are known by their size and the module that made them.
    """
    instant = evidence.critical(device)
    found = list(_of_census(evidence, device) if evidence.ran_out(device) else _of_instant(evidence, device, instant))
    groups: defaultdict[tuple[object, ...], list[Shaped]] = defaultdict(list)
    for each in found:
        groups[each.shape, each.dtype].append(each)
    merged = [
        dataclasses.replace(alike[0], count=len(alike), name=Counter(each.name for each in alike).most_common(1)[0][0])
        for alike in groups.values()
    ]
    return tuple(sorted(merged, key=lambda each: -each.bytes * each.count)[:_MOST])


def _of_census(evidence: Evidence, device: str) -> Iterator[Shaped]:
    for number, (holding, through_graph) in evidence.owners.items():
        if (storage := evidence.census.storages[number]).device == device and storage.form:
            name = "saved for backward" if through_graph and not storage.role else holding.path
            yield dataclasses.replace(storage.form, name=storage.role or name if name[0] == "(" else name)


def _of_instant(evidence: Evidence, device: str, instant: Instant | None) -> Iterator[Shaped]:
    names, seen = evidence.trace.activity.modules, evidence.trace.activity.forms
    by_size: defaultdict[int, set[tuple[int, Shaped]]] = defaultdict(set)
    for module, form in seen:
        by_size[form.bytes].add((module, form))
    lasting = {
        storage.address: dataclasses.replace(storage.form, name=holding.path)
        for number, (holding, _) in evidence.owners.items()
        if (storage := evidence.census.storages[number]).device == device and storage.form
    }
    survivors = evidence.histories[device].survivors if instant else {}
    blocks = sorted((block for block, _ in instant.blocks), key=lambda each: -each.size) if instant else []
    for block in blocks[:2000]:
        known = lasting.get(block.address or 0)
        if known and survivors.get(block.address or 0) is block and _fills(known.bytes, block, device):
            yield known
        elif not block.label and block.site:
            alike = [pair for size in by_size if _fills(size, block, device) for pair in by_size[size]]
            own = {form for module, form in alike if module == block.site.module != NO_MODULE}
            if len(forms := own or {form for _, form in alike}) == 1:
                yield dataclasses.replace(forms.pop(), name=f"from {names[block.site.module].path}" if own else "")


def _fills(size: int, block: Block, device: str) -> bool:
    return 0 <= block.size - size <= (0 if device == HOST else MiB if size > MiB else 511)


def request(evidence: Evidence) -> Shaped | None:
    """The first tensor that the failing frames' operands could give, and that has the refused size."""
    shortage = evidence.shortage
    if shortage is None or not shortage.requested or (shortage.device != HOST and shortage.requested <= 20 * MiB):
        return None  # The allocator asks for 20 MiB whenever it needs less.
    slack = 0 if shortage.device == HOST else 2 * MiB - 1
    groups = [
        *evidence.trace.scene.operands,
        tuple(dataclasses.replace(each, name="") for each in largest_tensors(evidence, shortage.device)),
    ]
    is_backward = shortage.site.phase in ("backward", "optimizer")
    made = (each for operands in groups for each in _results(operands[:40], is_backward or operands is groups[-1]))
    return next((each for each in made if 0 <= shortage.requested - each.bytes <= slack), None)


def _results(operands: tuple[Shaped, ...], only_copies: bool) -> Iterator[Shaped]:
    operands = tuple(each for each in operands if each.bytes and each.shape)
    yield from operands
    for each in (each for each in operands if each.dtype in ("float16", "bfloat16")):
        yield Shaped(each.name, each.shape, "float32", 2 * each.bytes)
    for a, b in itertools.product(operands, repeat=2) if not only_copies else ():
        shapes = [(*a.shape[:-1], b.shape[-2])] if len(b.shape) > 1 and a.shape[-1] == b.shape[-1] else []
        shapes += [(*a.shape[:-1], b.shape[-1])] if len(b.shape) > 1 and a.shape[-1] == b.shape[-2] else []
        pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
        shapes += [tuple(map(max, pairs))] if all(1 in pair or pair[0] == pair[1] for pair in pairs) else []
        shapes += [(a.shape[0] + b.shape[0], *a.shape[1:])] if a is not b and a.shape[1:] == b.shape[1:] else []
        width = a.bytes // math.prod(a.shape)
        yield from (Shaped("", shape, a.dtype, width * math.prod(shape)) for shape in shapes if a.dtype == b.dtype)


def is_square(form: Shaped) -> bool:
    return len(form.shape) >= 2 and form.shape[-1] == form.shape[-2] >= thresholds.LONG_SEQUENCE
