"""graph-retained, for a function's variable that kept graphs up to the peak and was gone by the end of the cell."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from gpumagic.diagnose import keeping, thresholds
from gpumagic.diagnose.categories import span_at
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, calls_in
from gpumagic.record.report import Finding
from gpumagic.record.trace import NEVER, Block, Call, Site
from gpumagic.record.units import plural, size


def graphs_that_came_and_went(evidence: Evidence) -> Iterator[Finding]:
    for device, history in evidence.histories.items():
        by_line: defaultdict[Site, list[tuple[Call, Block]]] = defaultdict(list)
        for block, category in history.fullest.blocks:
            call = span_at(evidence.trace.activity.calls, block.born)
            if category == "activations" and call and _went_unused(evidence, block):
                by_line[Site(*call.site[:3])].append((call, block))
        for site, made in by_line.items():
            passes, count = len({call.start for call, _ in made}), sum(block.size for _, block in made)
            is_much = count >= max(thresholds.NOTEWORTHY_BYTES, thresholds.DOMINANT_SHARE * history.peak)
            statement = evidence.program.at(site.file, site.file_line)
            if passes >= thresholds.FEWEST_PASSES and is_much and statement:
                yield from _finding(evidence, device, site, statement, passes, count)


def _went_unused(evidence: Evidence, block: Block) -> bool:
    activity = evidence.trace.activity
    if block.freed == NEVER or span_at(activity.collections, block.freed):
        return False
    return not any(block.born < backward.start < block.freed for backward in activity.backwards)


def _finding(
    evidence: Evidence, device: str, site: Site, statement: Statement, passes: int, count: int
) -> Iterator[Finding]:
    loop = keeping.idle_loop(statement)
    if loop is None or not (names := list(dict.fromkeys(_collectors(loop)))):
        return
    functions = [parent.name for parent in statement.parents if isinstance(parent, ast.FunctionDef)]
    holder = names[0] + (f" (in {functions[-1]})" if functions else "")
    who = f"`{holder}`" if len(names) == 1 else f"One of {', '.join(f'`{name}`' for name in names)}"
    message = (
        f"{who} kept the autograd graphs of {plural(passes, 'pass', 'passes')} at the peak, with {size(count)} of "
        "activations that no backward pass used."
    )
    fix = f"Put the loop on {statement.place(loop.lineno)} under `with torch.no_grad():`. It needs no gradients."
    yield evidence.finding(
        "graph-retained", "problem", message, fix, device=device, site=site, holder=holder, count=count
    )


def _collectors(loop: ast.stmt) -> Iterator[str]:
    """What the loop adds to, short of plain numbers."""
    added: list[tuple[ast.expr, ast.expr]] = []
    added += [(node.target, node.value) for node in ast.walk(loop) if isinstance(node, ast.AugAssign)]
    for call in calls_in(loop, "append", "extend", "update"):
        added += [(call.func.value, call.args[0])] if call.args and isinstance(call.func, ast.Attribute) else []
    for node in (node for node in ast.walk(loop) if isinstance(node, ast.Assign)):
        if ast.unparse(node.targets[0]) in map(ast.unparse, ast.walk(node.value)):
            added.append((node.targets[0], node.value))
    yield from (ast.unparse(target) for target, value in added if not keeping.is_plain(value))
