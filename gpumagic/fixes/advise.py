"""Give each cause its fix, and choose among the remedies for a device that is too small."""

import dataclasses
from collections.abc import Callable, Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.assemble import Diagnosis
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes import remedies
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.fixes.patching import overlap
from gpumagic.fixes.rules import (
    batches,
    freezing,
    graphs,
    host,
    intermediates,
    keep_less,
    library_settings,
    other_gpus,
    precision,
    release,
)
from gpumagic.fixes.rules.in_words import WORDS
from gpumagic.fixes.wording import sentence
from gpumagic.record.gaps import Gaps
from gpumagic.record.report import HOST, Finding, Record
from gpumagic.record.units import as_continuation, listing, size

RULES: dict[str, Callable[[Evidence, Cause], Advice]] = {
    "graphs": graphs.retained,
    "needless-graph": graphs.needless,
    "views": keep_less.views,
    "pile": keep_less.pile,
    "joined": keep_less.joined,
    "garbage-cycles": release.cycles,
    "unreachable": release.unreachable,
    "stale-variables": release.stale_variables,
    "second-step-growth": release.carried_over,
    **dict.fromkeys(["output", "traceback", "script"], release.kept_by_ipython),
    **dict.fromkeys(["loaded-weights", "spare-weights", "orphaned-optimizer"], release.leftover),
    **dict.fromkeys(["misspelt-flag", "flag-on-module", "moving-statistics", "stale-gradient"], freezing.not_frozen),
    "undone": freezing.undone,
    "kept-models": release.kept_models,
    "decayed-mask": freezing.decayed_mask,
    "unused-gradients": freezing.unused_gradients,
    "freeze-in-forward": freezing.in_forward,
    "nothing-trained": freezing.nothing_trained,
    "oversized-temporary": intermediates.oversized,
    "dominant-module": remedies.for_a_module,
    "device-imbalance": other_gpus.imbalance,
    "fragmentation": other_gpus.fragmentation,
    "spilled": other_gpus.spilled,
    "other-process": other_gpus.other_process,
    "host-retained": host.retained,
    "host-growth": host.growth,
    "loader-workers": host.loader_workers,
    "child-process": host.child_process,
}
"""By the kind of cause."""
_BEFORE_CAUSES = (
    other_gpus.raise_the_limit,
    library_settings.own,
    intermediates.broadcast,
    batches.unusual_input,
    precision.widened_weights,
)
_ALWAYS_ENOUGH = ("second-step-growth", "oversized-temporary", "needless-graph", "stale-variables")
_ONLY_WHERE_IT_RAN_OUT = ("oversized-temporary", "fragmentation")
_PILE = 100
_NO_ANSWER = ("device-imbalance", "dominant-module")
_NO_REMEDY = "gpumagic knows no remedy for this. One of the things that this report lists has to be smaller."


def advise(diagnosis: Diagnosis, gaps: Gaps) -> Record:
    record, evidence, causes = diagnosis
    findings: list[Finding] = []
    if evidence is not None:
        advised = [(cause, _advice(evidence, cause, gaps)) for cause in causes]
        for cause, answer in advised:
            if cause.kind == "out-of-memory":
                with gaps.guard("the fix for running out of memory"):
                    answer = _for_the_failure(evidence, advised)
            first = [sentence(change, record.cell.is_script) for change in answer.changes[:1]]
            text = " ".join(filter(None, [*first, answer.words]))
            text = text or (_NO_REMEDY if cause.finding.severity == "problem" else "")
            findings.append(dataclasses.replace(cause.finding, fix=text, changes=tuple(answer.changes)))
    return dataclasses.replace(
        record, findings=_once_for_all_gpus(findings), gaps=tuple(gaps), faults=tuple(gaps.faults)
    )


def _once_for_all_gpus(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Each replica of a model gives the same note. The first is the largest, and tells of the others."""
    alike: dict[object, list[Finding]] = {}
    for finding in findings:
        is_note_on_a_gpu = finding.severity == "note" and finding.device not in (HOST, None)
        is_repeatable = is_note_on_a_gpu and (finding.holder or finding.source)
        key = (finding.code, finding.holder, finding.source, finding.fix) if is_repeatable else id(finding)
        alike.setdefault(key, []).append(finding)
    merged = []
    for first, *rest in alike.values():
        others = listing([f"{finding.device} ({size(finding.bytes)})" for finding in rest], 15)
        message = f"{first.message} The same holds on {others}." if rest else first.message
        merged.append(dataclasses.replace(first, message=message))
    return tuple(merged)


def _advice(evidence: Evidence, cause: Cause, gaps: Gaps) -> Advice:
    with gaps.guard(f"the fix for {cause.finding.code}"):
        libraries: Sequence[LibraryObject] = evidence.library_objects
        for library in libraries:
            if own := library.fix(evidence, cause):
                return own
        return RULES[cause.kind](evidence, cause) if cause.kind in RULES else Advice(words=WORDS.get(cause.kind, ""))
    return Advice()


def _for_the_failure(evidence: Evidence, advised: Sequence[tuple[Cause, Advice]]) -> Advice:
    if (peak := peak_of(evidence)) is None:
        return Advice()

    def for_kind(kind: str) -> list[Advice]:
        return [advice for cause, advice in advised if cause.kind == kind]

    enough = [(cause, advice) for cause, advice in advised if _is_enough(peak, cause)]
    options = [remedy(peak) for remedy in _BEFORE_CAUSES]
    if not peak.is_hopeless:
        options += [advice for cause, advice in enough if cause.kind not in _ONLY_WHERE_IT_RAN_OUT]
    options += [remedy(peak) for remedy in remedies.AGAINST_WASTE]
    options += [advice for cause, advice in enough if cause.kind in _ONLY_WHERE_IT_RAN_OUT]
    options += remedies.that_can_be_enough(peak) + for_kind("device-imbalance")
    if peak.is_hopeless:
        options.append(Advice(words="This one tensor is larger than the device, so check its shape."))
    options += for_kind("stale-variables")
    best = next(filter(any, options), Advice())
    words = [
        best.words,
        _second_cause(peak, best, for_kind("graphs")),
        batches.smaller_images(peak).words,
        other_gpus.idle_gpu(peak).words,
        *_further_settings(options, best),
    ]
    return Advice(best.changes, " ".join(filter(None, dict.fromkeys(words))))


def _is_enough(peak: MemoryPeak, cause: Cause) -> bool:
    """Whether mending it would end the failure."""
    finding = cause.finding
    if finding.device != peak.device or finding.severity != "problem":
        return False
    if cause.kind in _NO_ANSWER or _is_a_small_leftover(peak, cause):
        return False
    return cause.kind in _ALWAYS_ENOUGH or (finding.bytes or 0) >= peak.evidence.shortfall


def _is_a_small_leftover(peak: MemoryPeak, cause: Cause) -> bool:
    """The run that left it behind failed without it."""
    is_small = (cause.finding.bytes or 0) < thresholds.STALE_SHARE * peak.demand
    return cause.kind == "stale-variables" and peak.evidence.trace.follows_shortage and is_small


def _second_cause(peak: MemoryPeak, best: Advice, for_leaks: Sequence[Advice]) -> str:
    """What a failed run left behind is in the way of the next one, but it is seldom why the first one failed."""
    if not peak.evidence.trace.follows_shortage or [change.kind for change in best.changes[:1]] != ["release-first"]:
        return ""
    others = (remedy for remedy in remedies.AGAINST_WASTE if remedy is not release.unused_variables)
    if (seen := next(filter(any, (*for_leaks, *(remedy(peak) for remedy in others))), None)) is None:
        if pile := next((group for group in peak.groups[:1] if group.holder and group.count >= _PILE), None):
            return (
                f"An earlier run filled `{pile.holder}` until it failed. Keep those tensors on the CPU, or keep fewer."
            )
        if any(group.next_read == "backward" and 2 * group.bytes > peak.demand for group in peak.groups):
            return "An earlier run failed with that much saved for backward, so it may need `%recompute` as well."
        return "An earlier run ran out of memory too, so there may be a second cause. The next report would name it."
    first = [sentence(change, peak.evidence.trace.cell.is_script) for change in seen.changes[:1]]
    return " ".join(["An earlier run ran out of memory too, so this may not be enough.", *first, seen.words]).strip()


def _further_settings(options: Sequence[Advice], best: Advice) -> list[str]:
    """A failed run does not show how much more it needed, and a library's other settings are easy to add."""
    firsts = {advice.changes[0].kind: advice.changes[0] for advice in options[::-1] if advice.changes}
    settings = [change for change in firsts.values() if change.edits[0].form == "pass" or change.kind == "accumulate"]
    others = [change for change in settings[::-1] if change.kind not in [one.kind for one in best.changes[:1]]]
    replaced = [edit for change in best.changes[:1] for edit in change.edits if edit.form == "replace"]
    others = [change for change in others if not overlap(change.edits, replaced)]
    openings = ("If that is not enough, ", "Or ")
    sentences = zip(openings, map(sentence, others), strict=False)
    return [opening + as_continuation(words) for opening, words in sentences]
