"""The remedies for a device that is too small, from which a `Fix:` line, `%gpufix` and `%%gpufit` all choose."""

from collections.abc import Callable

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.fixes.rules import (
    batches,
    copies,
    graphs,
    intermediates,
    library_settings,
    lines,
    operators,
    optimizers,
    other_gpus,
    precision,
    release,
    saved,
    submodules,
)
from gpumagic.record.changes import Change

Remedy = Callable[[MemoryPeak], Advice]
AGAINST_WASTE: tuple[Remedy, ...] = (
    library_settings.own,
    copies.in_pieces,
    copies.weights_on_the_host,
    graphs.never_trained,
    graphs.in_no_optimizer,
    optimizers.one_tensor_at_a_time,
    operators.known,
    intermediates.known_shapes,
    release.unused_variables,
    operators.never_read,
    other_gpus.expandable_segments,
)
FOR_HEALTHY_CODE: tuple[Remedy, ...] = (
    precision.from_float64,
    submodules.logits_in_pieces,
    submodules.recompute,
    batches.in_pieces,
    submodules.recompute_any,
    lines.in_pieces,
    optimizers.state_on_the_host,
    submodules.idle_weights,
    saved.of_models,
    saved.of_statements,
    precision.half_weights,
    submodules.offload_weights,
    batches.data_on_the_host,
    library_settings.lighter_optimizer,
    optimizers.less_state,
    precision.autocast,
    library_settings.shorter_inputs,
    batches.smaller_images,
    intermediates.outside_a_model,
)
"""The cheapest first."""


def changes(peak: MemoryPeak) -> list[Change]:
    return [change for remedy in (*AGAINST_WASTE, *FOR_HEALTHY_CODE) for change in remedy(peak).changes]


def that_can_be_enough(peak: MemoryPeak) -> list[Advice]:
    """For where no simulation finds out. Those that keep the results and can free what is missing come first."""

    def rank(advice: Advice) -> tuple[bool, bool]:
        first = next(iter(advice.changes), None)
        is_too_little = first is not None and first.saves is not None and first.saves < peak.evidence.shortfall
        return is_too_little, first is not None and first.cost == "numbers"

    return sorted(filter(any, (remedy(peak) for remedy in FOR_HEALTHY_CODE)), key=rank)


def for_a_module(evidence: Evidence, cause: Cause) -> Advice:
    peak = peak_of(evidence, cause.finding.device)
    if peak is None:
        return Advice()
    options = (
        library_settings.own(peak),
        operators.known(peak),
        intermediates.known_shapes(peak),
        *that_can_be_enough(peak),
    )
    best = next(filter(any, options), Advice())
    others = [change for advice in options if advice is not best for change in advice.changes] if best.changes else []
    return Advice([*best.changes, *others], f"{best.words} {submodules.about_weights(peak, cause)}".strip())
