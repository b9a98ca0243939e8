"""Run code that was handed to a magic as text, as `%time` does."""

import ast
from collections.abc import Callable
from typing import Any


def prepare(
    shell: Any, source: str, first_line: int, local_ns: dict[str, Any] | None
) -> tuple[str, Callable[[], object]]:
    """The code's file name, and a function that runs it and returns its last value. A syntax error is raised now."""
    blanks = len(source) - len(source.lstrip("\n"))
    code = "\n" * (first_line - 1 + blanks) + shell.transform_cell(source)
    filename = shell.compile.cache(code, shell.execution_count)
    tree = shell.transform_ast(shell.compile.ast_parse(code, filename))
    is_silenced = source.rstrip().endswith(";")
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) and not is_silenced else None
    body = shell.compile(tree, filename, "exec")
    value = shell.compile(ast.Expression(last), filename, "eval") if last else None

    def run() -> object:
        exec(body, shell.user_ns, local_ns)
        return eval(value, shell.user_ns, local_ns) if value else None

    return filename, run
