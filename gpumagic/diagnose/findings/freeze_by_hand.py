"""not-frozen: something was frozen by hand, and changes all the same."""

from collections import defaultdict
from collections.abc import Iterator

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.shares import lineage
from gpumagic.record.trace import NO_MODULE
from gpumagic.record.units import quoted

_MESSAGES = {
    "misspelt-flag": (
        "The weights of {parts} have `{detail} = False`, which means nothing to PyTorch: its flag is `requires_grad`. "
        "They still get gradients, and the optimizer updates them."
    ),
    "flag-on-module": (
        "`{detail} = False` is set on {parts}, but PyTorch reads `requires_grad` only from parameters. They still get "
        "gradients, and the optimizer updates them."
    ),
    "shared-weight": "{parts} share one tied weight. It trains, so all of them change.",
    "decayed-mask": (
        "Part of the gradient of {parts} is set to zero before the step, but the optimizer's weight decay of {detail} "
        "still changes those weights."
    ),
}


def freeze_by_hand(evidence: Evidence) -> Iterator[Cause]:
    groups: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for fault in evidence.activity.freeze_faults:
        if fault.kind in _MESSAGES:
            groups[fault.kind, fault.detail].add(fault.module)
    for (kind, detail), modules in groups.items():
        paths = _covering(evidence, modules - {NO_MODULE}, kind)
        parts = quoted(paths) or "a parameter"
        message = _MESSAGES[kind].format(parts=parts, detail=detail)
        finding = evidence.finding(
            "not-frozen", "note" if kind == "shared-weight" else "problem", message, holder=next(iter(paths), None)
        )
        yield Cause(kind, finding, paths=tuple(paths))


def _covering(evidence: Evidence, modules: set[int], kind: str) -> list[str]:
    """The outermost modules in which nothing else trains."""
    names, chosen = evidence.modules, dict[str, None]()
    blocks = (block for history in evidence.histories.values() for block in history.blocks)
    trained = {block.label.module for block in blocks if block.label and block.label.category == "gradients"}
    others = {above for module in trained - modules for above in lineage(names, module)}
    for module in sorted(modules):
        line = [above for above in lineage(names, module) if above not in others]
        is_wider = line and trained and kind == "misspelt-flag"
        if kind != "flag-on-module" or modules.isdisjoint(list(lineage(names, module))[1:]):
            chosen[names[line[-1] if is_wider else module].path] = None
    return list(chosen)
