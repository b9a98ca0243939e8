"""Remedies that only a library can carry out. Here are their preconditions, and the library has the words."""

from gpumagic.diagnose import shapes, thresholds
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.library_object import ask
from gpumagic.fixes.memory_peak import MemoryPeak


def own(peak: MemoryPeak) -> Advice:
    return ask(peak, lambda library: library.first(peak)) or Advice()


def lighter_optimizer(peak: MemoryPeak) -> Advice:
    has_state = peak.parts.optimizer or peak.site.phase == "optimizer"
    if not has_state or 2 * peak.weights < peak.demand:
        return Advice()
    return ask(peak, lambda library: library.lighter_optimizer(peak)) or Advice()


def shorter_inputs(peak: MemoryPeak) -> Advice:
    """To the usual length if this batch is longer, and otherwise by halves."""
    inputs, usual = shapes.inputs_at(peak.evidence, peak.device)
    now, before = (max((f.shape[1] for f in forms if f.name == "input_ids"), default=0) for forms in (inputs, usual))
    if now < thresholds.LONG_SEQUENCE or 2 * peak.per_batch < peak.demand:
        return Advice()
    lengths = dict.fromkeys(length for length in (now // 2, now // 4, before) if 0 < length < now)
    found = [ask(peak, lambda library: library.shorter_inputs(peak, length)) or Advice() for length in lengths]  # noqa: B023
    return Advice([change for advice in found for change in advice.changes], found[0].words)
