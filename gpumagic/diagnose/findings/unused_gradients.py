"""unused-gradients: backward computes gradients that no optimizer reads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import Weights
from gpumagic.record.units import plural, quoted, size
from gpumagic.record.weight_paths import covering


class Unused(NamedTuple):
    is_meant: bool
    optimizer: str | None


def unused_gradients(evidence: Evidence) -> Iterator[Cause]:
    weights = evidence.census.weights
    # An optimizer that owns no module's weights may be working on copies of them, as in mixed-precision wrappers.
    if not evidence.trace.optimizer_steps or not any(weight.optimized for weight in weights):
        return
    called = {name.path for name in evidence.modules}
    for model in dict.fromkeys(weight.model for weight in weights):
        own = [weight for weight in weights if weight.model == model]
        unread = [weights for weights in own if weights.gradients and weights.trainable and weights.path in called]
        gradients = {storage: path for weights in unread for path, storage in weights.gradients}
        device, count = evidence.main_device(gradients)
        is_thawed = any(weights.was_thawed for weights in unread)
        is_meant = bool(count) and (is_thawed or _is_meant_to_learn(evidence, unread, own))
        if count < thresholds.GRADIENT_BYTES and not is_meant:
            continue
        paths = _covering(unread, own)
        if len(gradients) == 1:
            holder = next(iter(gradients.values()))
        else:
            holder = f"{paths[0] if len(paths) == 1 else model}.**.grad"
        message = (
            f"Backward computes {plural(len(gradients), 'gradient')} of {quoted(paths)} "
            f"that no optimizer uses: {size(count)}, and the activations kept to compute them."
        )
        optimizer = max(evidence.census.optimizers, key=lambda optimizer: optimizer.parameters, default=None)
        if is_meant:
            message += " They were unfrozen after the optimizer was built, so they" if is_thawed else " They"
            message += " do not learn."
        severity = "problem" if is_meant else evidence.severity(device, count)
        site = evidence.origin(gradients)
        finding = evidence.finding(
            "unused-gradients", severity, message, device=device, site=site, holder=holder, count=count
        )
        details = Unused(is_meant, optimizer.path if optimizer else None)
        yield Cause("unused-gradients", finding, site, paths=tuple(paths), details=details)


def _covering(unread: Sequence[Weights], everything: Sequence[Weights]) -> list[str]:
    """The fewest paths that cover the unread weights and none that is frozen or that an optimizer has."""
    chosen = [path.removesuffix(".grad") for weights in unread for path, _ in weights.gradients]
    others = (f"{weights.path}.weight" for weights in everything if weights.optimized or not weights.trainable)
    return covering(chosen, others, [everything[0].model])


def _is_meant_to_learn(evidence: Evidence, unread: Sequence[Weights], own: Sequence[Weights]) -> bool:
    """A trunk before a trained head may well be fixed. A part after the trained ones, or a head of its own, is not."""
    if trained := [at for at, weights in enumerate(own) if weights.optimized]:
        return own.index(unread[0]) > trained[0]
    calls, names = evidence.activity.calls, evidence.modules
    its = [call for call in calls if names[call.module].path == own[0].model]
    return bool(its) and all(call.training for call in its) and 2 * its[0].weight < max(call.weight for call in calls)
