"""The variables that a piece of code reads and assigns."""

import ast

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def stored_names(node: ast.AST) -> list[str]:
    return [inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)]


def parameter_names(node: ast.AST) -> set[str]:
    return {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}


def assigned_names(node: ast.stmt) -> list[str]:
    """Those that it gives a new value, unlike `total += 1`."""
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign):
        targets = [node.target]
    else:
        targets = []
    return [name for target in targets for name in stored_names(target)]


def binds(node: ast.AST) -> set[str]:
    """The global variables that it assigns."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    is_scope = isinstance(node, ast.Lambda | ast.comprehension)
    return set() if is_scope else {name for child in ast.iter_child_nodes(node) for name in binds(child)}


def reads(node: ast.AST) -> set[str]:
    """The global variables that it may read before it assigns them."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.AugAssign):
        return names_in(node)
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Module | ast.For | ast.With | ast.FunctionDef | ast.Lambda):
        found = set[str]()
        own = parameter_names(getattr(node, "args", ast.Pass()))
        for part in parts:
            found |= reads(part) - own
            own |= binds(part) if not isinstance(part, ast.If | ast.Try) else set()
        return found
    loop_variables = {name for generator in getattr(node, "generators", ()) for name in names_in(generator.target)}
    return {name for part in parts for name in reads(part)} - loop_variables
