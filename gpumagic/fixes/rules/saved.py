"""Let what is saved for backward wait on the host."""

from collections import Counter

from gpumagic.diagnose.module_loads import loads, parts_of
from gpumagic.diagnose.shares import module_of
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.trace import NO_MODULE
from gpumagic.record.units import quoted

_ON_THE_HOST = "with torch.autograd.graph.save_on_cpu():"


def of_models(peak: MemoryPeak) -> Advice:
    """Of every model that holds a fair share."""
    names, saved = peak.modules, peak.parts.activations
    if not peak.call or not _is_worth_moving(peak, saved):
        return Advice()
    load = loads(names, peak.blocks)
    models = [module for module in parts_of(names, NO_MODULE) if 10 * load[module].work >= saved] or [peak.call.module]
    paths = [names[module].path for module in models]
    reason = f"The activations of {quoted(paths)} now wait on the CPU."
    edit = peak.editor.command("%offload", paths, saved=True)
    return Advice(change("offload-activations", "slower", reason, edit, saves=saved, target=" ".join(paths)))


def of_statements(peak: MemoryPeak) -> Advice:
    """For what is saved outside any module, by a loss or by a model that is a plain function."""
    by_line = Counter[int]()
    for block, category in peak.blocks:
        if category == "activations" and module_of(block) == NO_MODULE and block.site and block.site.line:
            by_line[block.site.line] += block.size
    saved = by_line.total()
    if not _is_worth_moving(peak, saved):
        return Advice()
    found = (peak.evidence.program.in_cell(line) for line in sorted(by_line) if 20 * by_line[line] >= saved)
    statements = {statement.node: statement for statement in found if statement and statement.is_simple}.values()
    reason = "What is saved for backward outside the modules now waits on the CPU."
    edits = (peak.editor.wrap(statement, _ON_THE_HOST) for statement in statements)
    return Advice(change("offload-activations", "slower", reason, *edits, saves=saved))


def _is_worth_moving(peak: MemoryPeak, saved: int) -> bool:
    """A search also tries it where it can gain only a little."""
    least = (0.1 if peak.evidence.trace.goal else 0.5) * peak.demand
    is_too_much = peak.evidence.shortage is not None and 2 * saved > peak.host_room  # More was still to come.
    return peak.on_gpu and bool(peak.is_training) and saved >= least and not is_too_much
