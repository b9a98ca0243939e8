"""Rewrite the user's expressions so that they pass their operands and results through `expressions`."""

import ast
import re
from collections import Counter
from typing import Any

from gpumagic.dryrun.flow import expressions
from gpumagic.dryrun.flow.branches import list_added_to

HELPERS, MODULE = "__simulation__", "<module>"
_SILENT = {"print", "write", "log", "info", "debug", "warning", "format", "set_description", "set_postfix", "str"}
_SILENT |= {"add_scalar", "flush"}
_STEPWISE = (ast.FloorDiv, ast.Mod, ast.RShift, ast.BitAnd)
_STATEFUL = re.compile(r"next|((np|numpy)\.)?random\.\w+")
_LONGEST_CODE = 60


class Watcher(ast.NodeTransformer):
    def __init__(self, filename: str) -> None:
        self._file, self.function = filename, MODULE
        self._part: int | None = None
        self._test: dict[str, bool] = {}
        """What holds for the test that is being visited."""
        self._seen: Counter[tuple[str, str]] = Counter()

    def name_of(self, code: str) -> str:
        """It stays the same when other lines are edited, and when the function is defined again under another name."""
        self._seen[self.function, code] += 1
        return f"{code} #{self._seen[self.function, code]}"

    def visit_part(self, node: ast.expr) -> Any:
        outer, self._part = self._part, self._part or id(node)
        try:
            return self.visit(node)
        finally:
            self._part = outer

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        if not any(re.search("jit|numba|vectorize", ast.unparse(decorator)) for decorator in node.decorator_list):
            outer, self.function = self.function, node.name
            node.body = self._block(node.body)
            self.function = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def _left_as_it_is(self, node: ast.AST) -> ast.AST:
        return node

    visit_Assert = visit_Raise = visit_JoinedStr = _left_as_it_is

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        does_more = [statement for statement in (*node.body, *node.orelse) if not _only_speaks(statement)]
        if (is_loop := isinstance(node, ast.While)) or does_more:
            only_leaves = all(isinstance(statement, ast.Break) for statement in does_more)
            node.test = self._watched_test(node.test, is_loop, not (only_leaves or is_loop))
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        return node

    visit_While = visit_If

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.test = self._watched_test(node.test, False, True)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        node.value = self.visit_part(node.value)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """A call that gives no result can only be judged by what it does."""
        call = node.value
        if not isinstance(call, ast.Call) or _is_silent(call):
            return self.generic_visit(node)
        items = list_added_to(call)
        number = self._register(call, part=id(items)) if items else None
        self.generic_visit(call)
        if isinstance(call.func, ast.Attribute) and number is not None:
            call.func.value = _through("growing", number, call.func.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if any(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            return self.generic_visit(node)
        number = self._register(node)
        node.left, *node.comparators = (self._operand(number, operand) for operand in (node.left, *node.comparators))
        return _through("compared", number, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not isinstance(node.op, _STEPWISE) or isinstance(getattr(node.left, "value", None), str):
            return self.generic_visit(node)
        number = self._register(node)
        node.left, node.right = self._operand(number, node.left), self._operand(number, node.right)
        return _through("result", number, node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not isinstance(node.ctx, ast.Load) or isinstance(node.slice, ast.Slice | ast.Tuple | ast.Constant):
            return self.generic_visit(node)
        number = self._register(node)
        node.value, node.slice = self.visit(node.value), self._operand(number, node.slice)
        return _through("result", number, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _is_silent(node):
            return node
        is_stateful = bool(_STATEFUL.fullmatch(ast.unparse(node.func)))
        if not (node.args or node.keywords or is_stateful):
            return self.generic_visit(node)
        number = self._register(node, is_stateful=is_stateful)
        node.func, node.args = self.visit(node.func), [self._operand(number, argument) for argument in node.args]
        for keyword in node.keywords:
            keyword.value = self._operand(number, keyword.value)
        return _through("result", number, node)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(statements, [])
        self.generic_visit(holder)
        return holder.body

    def _watched_test(self, test: ast.expr, is_loop_test: bool, can_add_work: bool) -> Any:
        outer = self._part, self._test
        self._part, self._test = id(test), {"is_loop_test": is_loop_test, "can_add_work": can_add_work}
        try:
            return self._as_test(test)
        finally:
            self._part, self._test = outer

    def _as_test(self, node: ast.expr) -> Any:
        if isinstance(node, ast.BoolOp):
            node.values = [self._as_test(operand) for operand in node.values]
            return node
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._as_test(node.operand)
            return node
        if isinstance(node, ast.Compare | ast.Constant):
            return self.visit(node)
        number = self._register(node)
        return _through("compared", number, self._operand(number, node))

    def _operand(self, number: int, node: ast.expr) -> Any:
        can_be_number = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.BinOp | ast.UnaryOp | ast.Call)
        return _through("operand", number, self.visit(node)) if can_be_number else self.visit(node)

    def _register(self, node: ast.expr, **facts: Any) -> int:
        code = ast.unparse(node)
        shown = code.replace("`", "'") if len(code) <= _LONGEST_CODE else f"{code[:_LONGEST_CODE].replace('`', ' ')} …"
        facts = {"part": self._part} | self._test | facts
        expressions.table.append(expressions.Expression(self.name_of(code), shown, self._file, node.lineno, **facts))
        return len(expressions.table) - 1


def _through(helper: str, number: int, node: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HELPERS, ast.Load()), helper, ast.Load())
    call = ast.Call(function, [ast.Constant(number), node], [])
    for new in (call, function, function.value, call.args[0]):
        ast.copy_location(new, node)
    # Or the call counts as its last line's.
    function.end_lineno, function.end_col_offset = node.lineno, node.col_offset
    return call


def _is_silent(call: ast.Call) -> bool:
    """It only prints or logs, and has no call among its arguments that could do work."""
    inner = [node for node in ast.walk(call) if isinstance(node, ast.Call)]
    names = [getattr(nested.func, "attr", getattr(nested.func, "id", "")) for nested in inner]
    return names[0] in _SILENT and all(name in _SILENT or name in ("item", "len", "round", "time") for name in names)


def _only_speaks(node: ast.stmt) -> bool:
    is_printing = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _is_silent(node.value)
    return is_printing or isinstance(node, ast.Raise | ast.Pass)
