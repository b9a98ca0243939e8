"""Rewrite an expression so that it reuses its own intermediates."""

import ast
import re

from gpumagic.diagnose.program import Statement

_OPERATORS = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_", ast.Pow: "pow_"}
_COMMUTING = (ast.Add, ast.Mult)
ELEMENTWISE = {"abs", "clamp", "cos", "exp", "log", "log1p", "neg", "pow", "relu", "rsqrt", "sigmoid", "sin", "sqrt"}
ELEMENTWISE |= {"square", "tanh", "tril", "triu"}
_REDUCTION = re.compile(r"([\w.]+)\.(?:mean|std|var|sum|norm|amax|amin|max|min)\((?:[^()]*keepdim=True)?\)")
_FACTORIES = frozenset(["ones", "zeros", "empty", "rand", "randn", "eye", "cdist"])


def in_place_form(statement: Statement, floats: dict[str, int]) -> str | None:
    """`floats` has the sizes of the variables known to be floating-point tensors without a graph.

    Only an intermediate that is surely floating point and of full size is overwritten, so the result is the same.
    """
    node = statement.node
    value = node.value if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return) else None
    if value is None:
        return None
    rewriter = _Rewriter(floats)
    new = rewriter.visit(ast.parse(statement.code(value), mode="eval").body)
    return statement.rewritten({value: ast.unparse(new)}) if rewriter.changed else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, floats: dict[str, int]) -> None:
        self.changed = False
        self._floats = floats
        self._fresh: dict[ast.AST, int | None] = {}
        """Expressions whose value nothing else refers to, with its size where that is known."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        method = _OPERATORS.get(type(node.op))
        orders = [(node.left, node.right), (node.right, node.left)][: 2 if isinstance(node.op, _COMMUTING) else 1]
        if method:
            for target, other in orders:
                if method and target in self._fresh and self._fits(other, self._fresh[target]):
                    return self._call(target, method, [other], [])
        sizes = [self._size(operand) for operand in (node.left, node.right) if not self._is_small(operand)]
        if method and sizes and None not in sizes:
            self._fresh[node] = max(size or 0 for size in sizes)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Attribute):
            return node
        name, is_function = node.func.attr, ast.unparse(node.func.value) in ("torch", "F")
        target, rest = (
            (node.args[0] if node.args else None, node.args[1:]) if is_function else (node.func.value, node.args)
        )
        settings = (*rest, *(keyword.value for keyword in node.keywords))
        if is_function and name in _FACTORIES and not re.search(r"dtype|requires_grad|out=", ast.unparse(node)):
            self._fresh[node] = None
        elif name in ELEMENTWISE and target is not None and all(map(_is_number, settings)):
            if target in self._fresh:
                return self._call(target, f"{name}_", rest, node.keywords)
            if (size := self._size(target)) is not None:
                self._fresh[node] = size
        return node

    def _size(self, node: ast.AST) -> int | None:
        return self._fresh.get(node) or self._floats.get(ast.unparse(node))

    def _fits(self, other: ast.expr, size: int | None) -> bool:
        is_small = _is_number(other) or (size is not None and self._reduced(other) == size)
        return is_small or (size is not None and self._size(other) == size)

    def _reduced(self, node: ast.AST) -> int | None:
        """The size of the tensor that this is a statistic of, which it therefore broadcasts to."""
        found = _REDUCTION.fullmatch(ast.unparse(node))
        if found and not re.search(r"(max|min)\(.", found[0].replace("()", "")):
            return self._floats.get(found[1])
        return None

    def _is_small(self, node: ast.AST) -> bool:
        return _is_number(node) or self._reduced(node) is not None

    def _call(self, target: ast.expr, method: str, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
        self.changed = True
        call = ast.Call(ast.Attribute(target, method, ast.Load()), args, keywords)
        self._fresh[call] = self._fresh[target]
        return call


def _is_number(node: ast.AST) -> bool:
    operand = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(operand, ast.Constant) and type(operand.value) in (int, float)
