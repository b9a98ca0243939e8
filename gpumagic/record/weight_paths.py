"""Name many weights by the modules that have them."""

import re
from collections.abc import Collection, Iterable


def prefixes(path: str) -> list[str]:
    """`model`, `model.a`, `model.a[0]` and `model.a[0].weight`."""
    return [path[: step.start()] for step in re.finditer(r"\.|\[", path)] + [path]


def covering(chosen: Iterable[str], others: Iterable[str], models: Collection[str] = ()) -> list[str]:
    """The fewest paths that cover the chosen weights and none of the others. None is shorter than its model's."""
    taken = {prefix for path in others for prefix in prefixes(path)}
    taken |= {prefix for model in models for prefix in prefixes(model)[:-1]}
    return list(
        dict.fromkeys(next((prefix for prefix in prefixes(path) if prefix not in taken), path) for path in chosen)
    )
