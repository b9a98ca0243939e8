"""A cell as Python's syntax. A magic becomes `pass`, and all other code keeps its lines."""

import ast
import textwrap
import warnings
from collections.abc import Sequence

_UNREADABLE = (SyntaxError, ValueError, RecursionError)


def parse(lines: Sequence[str]) -> tuple[str, ast.Module]:
    """The text that was parsed, and its tree. Both are empty if it is no Python."""
    with warnings.catch_warnings():  # The user has had these once.
        warnings.simplefilter("ignore")
        for as_python in ("\n".join, _without_magics):
            try:
                return (text := as_python(lines)), ast.parse(text)
            except _UNREADABLE:
                continue
    return "", ast.Module([], [])


def _without_magics(lines: Sequence[str]) -> str:
    from IPython.core.inputtransformer2 import TransformerManager  # A script has no need to import it.

    body = textwrap.dedent("\n".join("" if line.lstrip().startswith("%%") else line for line in lines))
    old = [f"{line}\n" for line in body.split("\n")]
    transformer = TransformerManager()
    while True:
        has_changed, new = transformer.do_one_token_transform(old)
        if not has_changed:
            return "".join(old).removesuffix("\n")
        at = next(at for at, line in enumerate(new) if line != old[at])
        indent, joined = old[at].removesuffix(old[at].lstrip()), len(old) - len(new)
        old = [*new[:at], f"{indent}pass\n", *["\n"] * joined, *new[at + 1 :]]
