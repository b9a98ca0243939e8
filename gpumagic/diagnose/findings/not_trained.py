"""not-trained: a part of the model runs and looks trainable, but it never learns."""

from collections import defaultdict
from collections.abc import Iterator

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import is_inside
from gpumagic.record.trace import FreezeFault, Site
from gpumagic.record.units import plural, quoted


def not_trained(evidence: Evidence) -> Iterator[Cause]:
    names, faults = evidence.modules, defaultdict[str, list[FreezeFault]](list)
    for fault in evidence.activity.freeze_faults:
        faults[fault.kind].append(fault)
    unread = [weights.path for weights in evidence.census.weights if weights.gradients]
    hidden = [
        names[fault.module].path
        for fault in faults["unregistered"]
        if fault.site and is_inside(names[fault.module].path, names[fault.site.module].path)
        if any(path == names[fault.module].path or is_inside(path, names[fault.module].path) for path in unread)
    ]
    if hidden:
        message = (
            f"{quoted(hidden)} ran in the model, but a plain container does not make them submodules. So they are "
            "missing from `parameters()`, no optimizer has them, and they do not learn."
        )
        yield _cause(evidence, "unregistered", message, hidden[0], faults["unregistered"][0].site)
    for site, fault in {fault.site: fault for fault in faults["made-in-forward"]}.items():
        message = (
            f"Each call of `forward` makes a new `{names[fault.module].kind}`, which runs on {evidence.place(site)}. "
            "It has new random weights every time, and no optimizer has them."
        )
        yield _cause(evidence, "made-in-forward", message, None, site)
    yield from _replaced_layers(evidence)


def _replaced_layers(evidence: Evidence) -> Iterator[Cause]:
    """To train only a part of a model is normal. But then the optimizer has no weights that the model has lost."""
    census = evidence.census
    stepped = {run.identity for run in evidence.trace.optimizers if run.idle_steps < run.steps}
    stale = [
        optimizer
        for optimizer in census.optimizers
        if optimizer.identity in stepped and 0 < optimizer.orphans < optimizer.parameters
    ]
    trained = {weights.model for weights in census.weights if weights.optimized}
    left_out = [
        weights.path
        for weights in census.weights
        if weights.trainable and weights.gradients and weights.model in trained
    ]
    if stale and left_out:
        message = (
            f"{quoted(left_out)} got gradients that no optimizer reads, and so did not learn. `{stale[0].path}` still "
            f"has {plural(stale[0].orphans, 'weight')} that no model has, as happens when a layer is replaced."
        )
        yield _cause(evidence, "replaced-layers", message, left_out[0], None)


def _cause(evidence: Evidence, kind: str, message: str, holder: str | None, site: Site | None) -> Cause:
    return Cause(kind, evidence.finding("not-trained", "problem", message, site=site, holder=holder), site)
