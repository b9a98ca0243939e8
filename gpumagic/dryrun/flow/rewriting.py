"""Compile the user's code so that its loops can skip rounds, and so that a searched variable keeps its value."""

import ast
import builtins
import functools
import itertools
import linecache
import marshal
from collections.abc import Collection, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

from gpumagic.dryrun import pinning
from gpumagic.dryrun.flow import expressions, loops
from gpumagic.dryrun.flow.branches import Body
from gpumagic.dryrun.flow.repeats import Repeats
from gpumagic.dryrun.flow.watched_code import HELPERS, MODULE, Watcher
from gpumagic.internals.patches import replace
from gpumagic.record.cell_syntax import parse
from gpumagic.record.census import root_of

_ROUND = """
try:
    for ITEM in ({loop} := {helpers}.Loop(ITEMS, {site})):
        try:
            {loop}.begin()
        except {helpers}.Repeated as {loop}_error:
            {loop}.give_up({loop}_error)
        finally:
            {loop}.end()
finally:
    {loop} = None
"""


def install() -> None:
    """Rewritten code finds what it calls among the built-in names."""
    watchers = {name: getattr(expressions, name) for name in ("operand", "result", "compared", "growing")}
    helpers = SimpleNamespace(
        Loop=loops.Loop, Repeated=loops.Repeated, pin=pinning.pin, endless=itertools.count, **watchers
    )
    replace(builtins, **{HELPERS: helpers})


def compile_code(python: str, filename: str, pinned: Collection[str] = ()) -> CodeType:
    """`pinned` variables get their value back after each of the cell's own assignments."""
    try:
        return _compiled(_Rewriter(filename, pinned, True).visit(ast.parse(python, filename)), filename)
    except SyntaxError:  # Python allows only twenty blocks inside one another, and each loop now has four.
        return _compiled(_Rewriter(filename, pinned, False).visit(ast.parse(python, filename)), filename)


def _compiled(tree: ast.Module, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: CodeType = compile(ast.fix_missing_locations(tree), filename, "exec", flags, dont_inherit=True)
    return code


def rebuilt(marshalled: bytes) -> CodeType:
    """The code of a function from an earlier cell, compiled again from its source where that can be found."""
    old: CodeType = marshal.loads(marshalled)
    same = (
        code
        for code in _all_of(old.co_filename)
        if (code.co_name, code.co_firstlineno, code.co_freevars) == (old.co_name, old.co_firstlineno, old.co_freevars)
        and set(old.co_names) <= set(code.co_names)
    )
    return next(same, old) if old.co_name != "<lambda>" else old


@functools.cache
def _all_of(filename: str) -> list[CodeType]:
    """A function with a magic inside has other names than it had, and so is not taken."""
    try:
        return list(_nested(compile_code(parse("".join(linecache.getlines(filename)).split("\n"))[0], filename)))
    except SyntaxError:
        return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


class _Rewriter(Watcher):
    def __init__(self, filename: str, pinned: Collection[str], with_loops: bool) -> None:
        super().__init__(filename)
        self._pinned, self._with_loops = pinned, with_loops

    def visit_For(self, node: ast.For) -> ast.AST:
        if not self._can_skip_in(node):
            return self.generic_visit(node)
        body, name = Body(node), self.name_of(f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}")
        self.generic_visit(node)
        return self._in_rounds(node, body, name)

    def visit_While(self, node: ast.If | ast.While) -> ast.AST:
        if not isinstance(node, ast.While) or node.orelse or not self._can_skip_in(node):
            return super().visit_While(node)
        body, name = Body(node), self.name_of(f"while {ast.unparse(node.test)}")
        super().visit_While(node)
        endless: Any = ast.parse(f"for __round__ in {HELPERS}.endless():\n if not TEST: break").body[0]
        for part in ast.walk(endless):
            ast.copy_location(part, node.test)
        (check,), endless.body = endless.body, node.body
        check.test.operand = node.test
        whole: Any = self._in_rounds(ast.copy_location(endless, node), body, name)
        whole.body[0].body.insert(0, check)
        return whole  # type: ignore[no-any-return]

    def _can_skip_in(self, loop: ast.AST) -> bool:
        """One that yields makes the items for another loop."""
        return self._with_loops and not any(
            isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in ast.walk(loop)
        )

    def _in_rounds(self, node: ast.For, body: Body, known_as: str) -> ast.AST:
        loops.sites.append(loops.LoopStatement(body, Repeats("rounds of a loop", known_as)))
        name = f"__loop{len(loops.sites)}__"
        whole: Any = ast.parse(_ROUND.format(loop=name, helpers=HELPERS, site=len(loops.sites) - 1)).body[0]
        new = whole.body[0]
        for counter in body.counters:
            catch_up = f"try:\n {counter} = {name}.counter({counter!r}, {counter})\nexcept NameError:\n pass"
            new.body[0].handlers[0].body += ast.parse(catch_up).body
        for part in ast.walk(whole):
            ast.copy_location(part, node.target)
        new.iter.value.args[0], new.target, new.orelse = node.iter, node.target, node.orelse
        new.body[0].body += node.body
        ast.copy_location(new, node)
        return ast.copy_location(whole, node)  # type: ignore[no-any-return]

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> list[ast.stmt]:
        node.value = node.value and self.visit_part(node.value)
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        stored = {inner.id for target in targets for inner in ast.walk(target) if isinstance(inner, ast.Name)}
        paths = [path for path in self._pinned if root_of(path) in stored and self.function == MODULE]
        again = [ast.parse(f"{HELPERS}.pin({path!r}, globals())").body[0] for path in paths]
        for made in (part for statement in again for part in ast.walk(statement)):
            ast.copy_location(made, node)
        return [node, *again]

    visit_AnnAssign = visit_Assign
