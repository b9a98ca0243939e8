"""Tab completes the paths of submodules."""

from collections.abc import Callable, Sequence
from typing import Any

from IPython.core import completer
from IPython.core.error import TryNext

from gpumagic.magics.freezing import surroundings


def matcher_for(shell: Any, commands: Sequence[str]) -> Callable[[Any], Any]:
    def paths(context: Any) -> Any:
        line = context.text_until_cursor
        found = _rest_of_paths(shell, line, context.token) if line.lstrip().partition(" ")[0] in commands else None
        if found is None:
            return {"completions": []}
        matches = [completer.SimpleCompletion(target, type="module") for target in found]
        return {"completions": matches, "suppress": True, "matched_fragment": context.token}

    return paths


def complete(shell: Any, event: Any) -> list[str]:
    """The hook of older IPython."""
    if (found := _rest_of_paths(shell, event.text_until_cursor, event.symbol)) is None:
        raise TryNext
    return found


def _rest_of_paths(shell: Any, line: str, replaced: str) -> list[str] | None:
    """IPython replaces only what follows the last bracket or star."""
    word = "" if line.endswith(" ") else line.split()[-1]
    if word.startswith(("-", "%")) or not any(type(value).__module__ != "builtins" for value in shell.user_ns.values()):
        return None
    from gpumagic.control.paths import completions

    return [path[len(word) - len(replaced) :] for path in completions(word, surroundings(shell).namespace)]
