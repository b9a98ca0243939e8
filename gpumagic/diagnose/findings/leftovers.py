"""Memory that nothing uses any more: IPython's references, a loaded checkpoint, an optimizer without its model."""

from collections.abc import Iterator
from dataclasses import replace

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record.census import Holding, is_inside
from gpumagic.record.report import Severity
from gpumagic.record.units import size

_KEPT_BY_IPYTHON = {
    "output": "IPython keeps every value that a cell displays.",
    "traceback": "IPython keeps the variables of the last error's frames.",
    "script": "IPython keeps the variables of a script that `%run` ran.",
}


def kept_by_ipython(evidence: Evidence) -> Iterator[Cause]:
    for kind, reason in _KEPT_BY_IPYTHON.items():
        if holdings := [holding for holding in evidence.census.holdings if holding.kind == kind]:
            largest = max(holdings, key=lambda holding: evidence.main_device(holding.reach)[1])
            has_graph = any(holding.graphs and holding.graphs.saves_tensors for holding in holdings)
            what = "tensors and their autograd graphs" if has_graph else "tensors"
            message = f"`{largest.path}` holds {{}} of {what} that no variable does. {reason}"
            yield from _leftover(evidence, kind, (largest.path,), holdings, message, has_graph)


def spare_weights(evidence: Evidence) -> Iterator[Cause]:
    copies: dict[str, str] = {
        holding.root: holding.weights_of for holding in evidence.census.holdings if holding.weights_of
    }
    loads = [statement for statement, _ in evidence.program.calls("load_state_dict")]
    for root, model in copies.items():
        holdings = [holding for holding in evidence.census.holdings if holding.root == root and holding.kind != "model"]
        if any(holding.root == root and holding.kind == "model" for holding in evidence.census.holdings):
            continue  # Part of a larger object, such as a trainer's best weights.
        loaded = next((statement for statement in loads[::-1] if root in statement.source.text), None)
        is_in_use = not loaded and evidence.program.mentions(root)
        if root.isidentifier() and not is_in_use:
            message = f"`{root}` holds a second copy of the weights of `{model}`: {{}}."
            yield from _leftover(evidence, "loaded-weights" if loaded else "spare-weights", (root,), holdings, message)


def orphaned_optimizers(evidence: Evidence) -> Iterator[Cause]:
    for optimizer in evidence.census.optimizers:
        if optimizer.orphans * 2 <= optimizer.parameters or _trains_loose_tensors(evidence, optimizer.identity):
            continue
        holdings = [holding for holding in evidence.census.holdings if holding.path.startswith(f"{optimizer.path}.")]
        roots = dict.fromkeys(
            [optimizer.path, *(alias.partition(".")[0] for holding in holdings for alias in sorted(holding.aliases))]
        )
        message = (
            f"`{optimizer.path}` holds {{}} for a model that no variable names any more: its weights, gradients and "
            "state."
        )
        yield from _leftover(evidence, "orphaned-optimizer", tuple(roots), holdings, message)


def kept_models(evidence: Evidence) -> Iterator[Cause]:
    """An object that is handed each new model, as an `Accelerator` is, keeps the old ones too."""
    census = evidence.census
    called = {name.path for name in evidence.modules}
    for holding in census.holdings:
        if holding.kind != "container" or holding.root.startswith("("):
            continue
        models = {weights.model for weights in census.weights if is_inside(weights.model, holding.root)}
        weights = [number for number in evidence.freed_by([holding]) if census.storages[number].role == "parameters"]
        device, count = evidence.main_device(weights)
        is_culprit = evidence.is_short(device) and count >= thresholds.CULPRIT_SHARE * evidence.demand
        if is_culprit and len(models - called) >= 2:
            message = f"`{holding.path}` keeps {len(models):,} models, and {{}} of that is held by nothing else."
            for cause in _leftover(evidence, "kept-models", (holding.path,), [holding], message):
                yield replace(cause, holding=holding)


def _trains_loose_tensors(evidence: Evidence, identity: int) -> bool:
    """Tensors that are in no module may well have no other name."""
    return any(run.identity == identity for run in evidence.trace.optimizers) and not evidence.activity.calls


def _leftover(
    evidence: Evidence,
    kind: str,
    paths: tuple[str, ...],
    holdings: list[Holding],
    message: str,
    has_graph: bool = False,
) -> Iterator[Cause]:
    freed = evidence.freed_by(holdings)
    device, count = evidence.main_device(freed)
    if count >= thresholds.LEFTOVER_BYTES:
        severity: Severity = "problem" if has_graph else evidence.severity(device, count)
        code = "graph-retained" if has_graph else "tensors-retained"
        text = size(count).join(message.rsplit("{}", 1))
        finding = evidence.finding(
            code, severity, text, device=device, site=evidence.origin(freed), holder=paths[0], count=count
        )
        yield Cause(kind, finding, paths=paths)
