"""freeze-in-forward: `requires_grad` is set inside a DataParallel replica."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.program import Statement, sets_flag
from gpumagic.record.names import names_in
from gpumagic.record.trace import Site
from gpumagic.record.units import as_opening, quoted


class InReplica(NamedTuple):
    statement: Statement
    thaws: bool
    is_fixed: bool
    model: str


def freeze_in_forward(evidence: Evidence) -> Iterator[Cause]:
    activity = evidence.activity
    told = set()
    in_replicas = [site for site in activity.sites if site.in_replica and site.file]
    for site in sorted(in_replicas, key=lambda site: (site.source_line, site.module)):
        for statement in evidence.program.statements:
            is_here = (statement.source.file, statement.node.lineno) == site.source_line
            if is_here and site.source_line not in told and (change := _first_change(statement)):
                listed = sorted(
                    {module for where, module in activity.listings if where.source_line == site.source_line}
                )
                if listed or (evidence.trace.refused_flag and statement.is_simple):
                    told.add(site.source_line)
                    paths = _listed_paths(evidence, statement, listed) or _named_paths(
                        evidence, statement, site, change
                    )
                    yield _misplaced(evidence, statement, site, paths, change[1], is_silent=bool(listed))


def _first_change(statement: Statement) -> tuple[ast.expr, ast.expr] | None:
    """A loop counts only for what it does to its own variable."""
    node = statement.node
    if not (statement.is_simple or isinstance(node, ast.For)):
        return None
    for target, value in filter(None, map(sets_flag, ast.walk(node))):
        if not isinstance(node, ast.For) or names_in(target) & names_in(node.target):
            return target, value
    return None


def _listed_paths(evidence: Evidence, statement: Statement, listed: list[int]) -> list[str]:
    """Empty where a condition picks among the parameters, unless it names submodules."""
    names = evidence.modules
    outermost = [module for module in listed if names[module].parent not in listed]
    nodes = list(ast.walk(statement.node))
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
    tests += [test for node in nodes if isinstance(node, ast.comprehension) for test in node.ifs]
    if not tests:
        return [names[module].path for module in outermost]
    text = " ".join(map(ast.unparse, tests))
    words = [] if re.search(r"\bnot\b|!=", text) else re.findall(r"'(\w+)\.?'", text)
    return [name.path for name in names if name.parent in outermost and name.path.rpartition(".")[2] in words]


def _named_paths(evidence: Evidence, statement: Statement, site: Site, change: tuple[ast.expr, ast.expr]) -> list[str]:
    """For `self.a.weight.requires_grad = False` in a method of the module that is running."""
    module = evidence.modules[site.module]
    methods = [node for node in statement.parents if isinstance(node, ast.FunctionDef) and node.args.args]
    own = methods[-1].args.args[0].arg if methods and isinstance(statement.parents[0], ast.ClassDef) else None
    found = re.fullmatch(rf"{own}((?:\.\w+|\[-?\d+\])+)", ast.unparse(change[0]))
    return [module.path + found[1]] if found else []


def _misplaced(
    evidence: Evidence, statement: Statement, site: Site, paths: list[str], value: ast.expr, is_silent: bool
) -> Cause:
    thaws = isinstance(value, ast.Constant) and value.value is True
    model = evidence.modules[site.module].path
    effect = "A replica's weights are copies, not leaves, so PyTorch refuses."
    if is_silent:
        parts = quoted(paths) or "every part"
        outcome = "" if len(paths) > 1 else "s"
        effect = (
            f"A replica lists no parameters, so this does nothing, and {parts} "
            f"{f'stay{outcome} as before' if thaws else f'keep{outcome} training'}."
        )
    place = statement.place(statement.node.lineno)
    message = f"{as_opening(place)} sets `requires_grad` inside a `DataParallel` replica. {effect}"
    finding = evidence.finding("freeze-in-forward", "problem", message, site=site, holder=paths[0] if paths else model)
    details = InReplica(statement, thaws, isinstance(value, ast.Constant), model)
    return Cause("freeze-in-forward", finding, site, paths=tuple(paths), details=details)
