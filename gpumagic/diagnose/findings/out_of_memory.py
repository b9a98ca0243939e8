"""out-of-memory: where, when, how much, and what filled the device."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from gpumagic.diagnose import shapes, thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.description import Description
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.report import HOST, Failure, Group
from gpumagic.record.trace import Shortage
from gpumagic.record.units import listing, percent, plural, request_in_words, shape, size

_WORDS = {"optimizer": "optimizer state", "other": "other tensors"}
_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer's update", None: ""}


def out_of_memory(evidence: Evidence, shortage: Shortage, failure: Failure) -> Cause:
    holders = _largest_holders(evidence, shortage.device)
    parts = sorted(failure.moment.parts.items(), key=lambda part: -part[1])
    least = max(1, 0.05 * failure.moment.bytes)
    filled = [f"{size(count)} of {_WORDS.get(name, name)}" for name, count in parts if count >= least]
    matters = max(evidence.in_use, sum(count for _, count in holders)) >= thresholds.CULPRIT_SHARE * evidence.demand
    held = [f"`{path}` ({size(count)})" for path, count in holders if matters]
    sentences = [
        _headline(evidence, shortage, failure),
        _asked(shortage, failure),
        failure.needed and f"The cell needs at least {size(failure.needed)}",
        filled and f"In use: {listing(filled, 6)}",
        held and not _is_told(failure, holders) and f"Most is held by {listing(held)}",
        _largest_part(failure.groups, failure.moment.bytes) or _dominant_shape(failure),
        failure.grows_with.removesuffix("."),
        _unusual_input(failure),
    ]
    if evidence.trace.was_caught:
        sentences.append(f"The program caught that error, and then failed with {evidence.trace.error}".rstrip("."))
    finding = evidence.finding(
        "out-of-memory",
        "problem",
        " ".join(f"{sentence}." for sentence in sentences if sentence),
        device=shortage.device,
        site=shortage.site,
        step=failure.moment.step,
        holder=holders[0][0] if holders else None,
        count=shortage.requested,
    )
    return Cause("out-of-memory", finding, shortage.site)


def _headline(evidence: Evidence, shortage: Shortage, failure: Failure) -> str:
    phase, place = _PHASES[shortage.site.phase], evidence.place(shortage.site)
    when = ", ".join(filter(None, [failure.moment.when, phase]))
    inside = f" of `{failure.module}`" if failure.module and phase == "forward" else ""
    return (
        f"Out of memory on {shortage.device}{f' in {when}' if when else ''}{inside}{f', at {place}' if place else ''}"
    )


def _asked(shortage: Shortage, failure: Failure) -> str:
    asked = f"It asked for {size(shortage.requested) if shortage.requested else 'more'}"
    if not shortage.requested and shortage.device != HOST:
        asked = "It asked for memory outside PyTorch's allocator, such as CUDA's own context"
    if shortage.limited_to:
        asked += f", and `set_per_process_memory_fraction` limits this process to {size(shortage.limited_to)}"
    elif shortage.requested:
        asked = f"It asked for {request_in_words(shortage.requested, failure.free)}"
    elif failure.free is not None:
        asked += f" with {size(failure.free)} free"
    if form := failure.request:
        like = f", like `{form.name}`" if form.name.isidentifier() else ""
        made = f", for the result of `{shortage.origin.operator}`:" if shortage.origin else ". That is the size of"
        asked += f"{made} a {form.dtype} tensor of shape {shape(form.shape)}{like}"
    return asked


def _is_told(failure: Failure, holders: list[tuple[str, int]]) -> bool:
    return len(holders) == 1 and f"`{holders[0][0]}`" in _largest_part(failure.groups, failure.moment.bytes)


def _largest_part(groups: Sequence[Group], whole: int) -> str:
    if not groups or groups[0].bytes < thresholds.LARGEST_PART_SHARE * whole:
        return ""
    group = groups[0]
    tensors = re.sub("^1 ", "one ", plural(group.count, f"{group.dtype} tensor" if group.dtype else "tensor"))
    what = plural(group.count, "copy of a tensor", "copies of tensors") if group.is_copy else tensors
    form = f" of shape {shape(group.shape)}" if group.shape else ""
    return f"{size(group.bytes)} ({percent(group.bytes, whole)}) is {what}{form} {group.words}".rstrip()


def caught(evidence: Evidence) -> Iterator[Cause]:
    """One that the program, or a library, survived."""
    if (shortage := evidence.trace.caught) is None or not shortage.requested:
        return
    history = evidence.histories.get(shortage.device)
    instant = history.when_refused(shortage.time, shortage.site) if history and shortage.time <= history.end else None
    where = f" at {place}" if (place := evidence.place(shortage.site)) else ""
    sentences = [
        f"An allocation on {shortage.device} failed{where}, and the error was caught",
        f"It asked for {request_in_words(shortage.requested, shortage.free)}",
        _largest_part(Description(evidence, shortage.device, instant).groups, instant.bytes) if instant else "",
    ]
    message = " ".join(f"{sentence}." for sentence in sentences if sentence)
    finding = evidence.finding("out-of-memory", "note", message, device=shortage.device, site=shortage.site)
    yield Cause("caught", finding, shortage.site)


def _dominant_shape(failure: Failure) -> str:
    form = failure.tensors[0] if failure.tensors else None
    if form is None or shapes.total_bytes([form]) < thresholds.TEMPORARY_SHARE * failure.moment.bytes:
        return ""
    count = "One" if form.count == 1 else f"{form.count:,}"
    noun = "tensor of shape {} takes" if form.count == 1 else "tensors of shape {} take"
    return f"{count} {form.dtype} {noun.format(shape(form.shape))} {size(shapes.total_bytes([form]))}"


def _unusual_input(failure: Failure) -> str:
    if not failure.usual_inputs:
        return ""
    now, usual = shapes.most_unusual(failure.inputs, failure.usual_inputs)
    return f"This call's input is {shape(now.shape)}, and the usual one is {shape(usual.shape)}"


def _largest_holders(evidence: Evidence, device: str) -> list[tuple[str, int]]:
    held: Counter[str] = Counter()
    for number, (holding, _) in evidence.owners.items():
        if (storage := evidence.census.storages[number]).device == device and holding.path[0] != "(":
            held[holding.path] += storage.size
    held.update({held.holding.path: held.bytes for held in evidence.census.outside_tensors if device == HOST})
    least = thresholds.CULPRIT_SHARE * max(evidence.in_use, held.total())
    largest = [(path, count) for path, count in held.most_common(3) if count >= least]
    return largest if 2 * sum(count for _, count in largest) >= evidence.in_use else []
