"""What was trained: for each weight, whether it changed, and why or why not."""

import math
from typing import NamedTuple

from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.shares import lineage
from gpumagic.record.report import Reason, Weight
from gpumagic.record.trace import NO_MODULE, Watched


class Row(NamedTuple):
    weight: Weight
    seen: Watched


def weights(evidence: Evidence) -> list[Row]:
    names, rows = evidence.modules, []
    ran = {site.module for site in evidence.activity.sites} | {call.module for call in evidence.activity.calls}
    ran = {above for module in ran - {NO_MODULE} for above in lineage(names, module)}
    for seen in evidence.trace.weights:
        if seen.kind == "plain" and not (seen.is_trainable or seen.looks_random):
            continue
        owner = names[seen.module]
        is_list = owner.kind == "ParameterList"
        path = f"{owner.path}[{seen.name}]" if is_list else f"{owner.path}.{seen.name}"
        rate = None if seen.rate is None or math.isnan(seen.rate) else float(seen.rate)
        source = evidence.source(seen.flags[-1].site) if seen.flags else None
        reason = _reason(seen, seen.module in ran)
        weight = Weight(path, seen.changed, reason, rate, seen.moved, source, seen.elements, seen.kind == "buffer")
        rows.append(Row(weight, seen))
    return rows


def _reason(seen: Watched, has_run: bool) -> Reason:
    is_stepped = seen.rate is not None and seen.rate != 0 and seen.has_gradient
    if seen.changed or (seen.changed is None and (is_stepped or (seen.was_written and seen.rate != 0))):
        if is_stepped:
            return "optimizer"
        return "statistics" if seen.is_statistic else "written"
    if seen.kind == "buffer":
        return "constant"
    if seen.kind == "plain" and seen.rate is None:
        return "not-a-parameter"
    if not seen.is_trainable:
        return "frozen"
    if not seen.has_gradient:
        return "no-gradient" if has_run else "unused"
    if seen.rate is None:
        return "no-optimizer"
    if seen.rate == 0:
        return "zero-rate"
    return "rounded-away" if seen.has_signal else "no-gradient"
