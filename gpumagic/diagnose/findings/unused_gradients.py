"""unused-gradients: backward computes gradients that no optimizer reads."""

from collections.abc import Iterator, Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import Weights
from gpumagic.record.units import listing, plural, size


def unused_gradients(evidence: Evidence) -> Iterator[Cause]:
    weights = evidence.census.weights
    # An optimizer that owns no module's weights may be working on copies of them, as in mixed-precision wrappers.
    if not evidence.trace.optimizer_steps or not any(each.optimized for each in weights):
        return
    called = {name.path for name in evidence.trace.activity.modules}
    for model in dict.fromkeys(each.model for each in weights):
        own = [each for each in weights if each.model == model]
        unread = [each for each in own if each.gradients and each.trainable and each.path in called]
        gradients = {storage: path for each in unread for path, storage in each.gradients}
        device, count = evidence.main_device(gradients)
        if not count or (count < thresholds.GRADIENT_BYTES and not any(each.was_thawed for each in unread)):
            continue
        paths = _covering(unread, own)
        holder = (
            next(iter(gradients.values()))
            if len(gradients) == 1
            else f"{paths[0] if len(paths) == 1 else model}.**.grad"
        )
        message = (
            f"Backward computes {plural(len(gradients), 'gradient')} of {listing([f'`{path}`' for path in paths])} "
            f"that no optimizer uses: {size(count)}, and the activations kept to compute them."
        )
        optimizer = max(evidence.census.optimizers, key=lambda each: each.parameters, default=None)
        is_thawed = any(each.was_thawed for each in unread)
        if is_thawed:
            message += " They were unfrozen after the optimizer was built, so they do not learn."
        severity, site = "problem" if is_thawed else evidence.severity(device, count), evidence.origin(gradients)
        finding = evidence.finding(
            "unused-gradients", severity, message, device=device, site=site, holder=holder, count=count
        )
        facts = {
            "is_thawed": is_thawed,
            "optimizer": optimizer and optimizer.path,
            "is_part": any(each.optimized for each in own),
        }
        yield Cause("unused-gradients", finding, site, paths=tuple(paths), facts=facts)


def _covering(unread: Sequence[Weights], everything: Sequence[Weights]) -> list[str]:
    """The fewest paths that cover the unread weights and none that an optimizer has."""
    taken = {prefix for each in everything if each.optimized for prefix in _prefixes(each)}
    paths: dict[str, None] = {}
    for each in unread:
        whole = next((prefix for prefix in _prefixes(each) if prefix not in taken), None)
        paths |= dict.fromkeys([whole] if whole else [path.removesuffix(".grad") for path, _ in each.gradients])
    return list(paths)


def _prefixes(weights: Weights) -> list[str]:
    path = weights.path
    return [path[:end] for end in range(len(weights.model), len(path)) if path[end] in ".["] + [path]
