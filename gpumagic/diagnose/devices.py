"""Each device's entry in the report, and the failure's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpumagic.diagnose import shapes, shares
from gpumagic.diagnose.description import describe
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.sizes import sizes_at
from gpumagic.diagnose.timeline import Instant, parts_of
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import Category, Device, Failure, Moment, Parts, Sample, Stage, Timeline
from gpumagic.record.trace import BEFORE, NEVER, NO_MODULE, DeviceTrace, Shortage

_NOT_EXPLAINED: dict[str, Any] = dict.fromkeys(["peak_line", "peak_source", "peak_step", "at_peak", "fullest_seen"])


def plain_device(figures: DeviceTrace) -> Device:
    """The counters alone."""
    return Device(
        figures.start,
        figures.peak,
        figures.end,
        figures.reserved_peak,
        figures.capacity,
        card=figures.whole_gpu,
        exact=figures.exact,
        rss=figures.rss,
        is_idle=figures.is_idle,
        **_NOT_EXPLAINED,
    )


def explained_device(evidence: Evidence, name: str, gaps: Gaps) -> Device:
    figures, history = evidence.trace.devices[name], evidence.histories.get(name)
    rose = figures.peak != figures.start
    later_step = evidence.steps.after(figures.peak_after_steps) if rose else None
    later = tuple(
        Sample(sample.step if evidence.steps.kind == "optimizer" else None, sample.bytes, sample.high)
        for sample in figures.later
    )
    device = replace(plain_device(figures), peak_step=later_step, timeline=Timeline((), later))
    if site := figures.peak_site:
        device = replace(device, peak_line=site.line, peak_source=evidence.source(site))
    if name in evidence.replays and not evidence.replays[name].reconciles:
        gaps.add(
            f"Missing from this report: what the peak on {name} is made of (its history does not match its counters)."
        )
    if history is None:
        return device
    moment = _moment(evidence, history.fullest, history.peak)
    if history.peak == figures.peak:
        device = replace(
            device,
            peak_line=moment.line,
            peak_source=moment.source,
            peak_step=moment.step,
            at_peak=moment.parts,
            inherited=_inherited(history.fullest),
        )
    if not evidence.ran_out(name):
        inputs, usual = shapes.inputs_at(evidence, name)
        described, grows_with = describe(evidence, name), sizes_at(evidence, name).words
        device = replace(device, tensors=described.shapes, groups=described.groups, grows_with=grows_with)
        device = replace(device, inputs=inputs, usual_inputs=usual)
    lines, modules = shares.by_line(evidence.trace, history.fullest), shares.by_module(evidence.trace, history.fullest)
    return replace(
        device,
        fullest_seen=moment,
        lines=lines,
        modules=modules,
        timeline=Timeline(history.points(next((span.start for span in evidence.activity.pauses), NEVER)), later),
    )


def _inherited(instant: Instant) -> int:
    return sum(block.size for block, _ in instant.blocks if block.born == BEFORE)


def _moment(evidence: Evidence, instant: Instant, total: int) -> Moment:
    site = instant.site
    parts = parts_of(((block.size, category) for block, category in instant.blocks), total)
    step = None if instant.time == BEFORE else evidence.steps.at(instant.time)
    moment = Moment(step, total, parts, site.line if site else None, evidence.source(site), site and site.phase)
    return _staged(evidence, moment, evidence.steps.stage_at(instant.time, site), evidence.steps.taken_by(instant.time))


def _staged(evidence: Evidence, moment: Moment, stage: Stage | None, steps_before: int) -> Moment:
    if stage in (None, "training") or evidence.steps.kind == "module":
        return replace(moment, stage=stage, is_micro_batch=evidence.steps.are_micro_batches and moment.step != 1)
    return replace(moment, stage=stage, step=None, steps_before=steps_before)


def failure(evidence: Evidence, shortage: Shortage) -> Failure:
    instant, site, figures = evidence.refused, shortage.site, evidence.trace.devices.get(shortage.device)
    moment = Moment(
        step=evidence.failed_step,
        bytes=evidence.in_use,
        parts=parts_at_failure(evidence, shortage),
        line=site.line,
        source=evidence.source(site),
        phase=site.phase,
    )
    stage = evidence.trace.scene.libraries.stage or evidence.steps.stage_at(shortage.time, site)
    moment = _staged(evidence, moment, stage, shortage.after_steps)
    free = figures.rss.available if figures and figures.rss else shortage.free
    module = None if site.module == NO_MODULE else evidence.modules[site.module].path
    inputs, usual = shapes.inputs_at(evidence, shortage.device)
    return Failure(
        shortage.device,
        shortage.requested,
        free,
        moment,
        module,
        lines=shares.by_line(evidence.trace, instant) if instant else (),
        modules=shares.by_module(evidence.trace, instant) if instant else (),
        inherited=_inherited(instant) if instant else None,
        tensors=describe(evidence, shortage.device).shapes,
        groups=describe(evidence, shortage.device).groups,
        grows_with=sizes_at(evidence, shortage.device).words,
        needed=evidence.trace.needed,
        inputs=inputs,
        usual_inputs=usual,
        request=shapes.request(evidence),
    )


def parts_at_failure(evidence: Evidence, shortage: Shortage) -> Parts:
    if (instant := evidence.refused) is None:
        return parts_of(_afterwards(evidence, shortage.device), evidence.in_use)
    return parts_of(((block.size, category) for block, category in instant.blocks), evidence.in_use)


def _afterwards(evidence: Evidence, device: str) -> Iterator[tuple[int, Category]]:
    """After the window, the failed frames still hold nearly all of it. What unwinding freed was temporary."""
    for number, (holding, through_graph) in evidence.owners.items():
        if (storage := evidence.census.storages[number]).device == device:
            is_activation = through_graph or (holding.kind == "fresh" and holding.attached)
            yield storage.size, storage.role or ("activations" if is_activation else "other")
    yield max(0, evidence.in_use - evidence.census.total(device)), "temporaries"
