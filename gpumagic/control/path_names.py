"""Many paths, written briefly."""

import re
from collections.abc import Iterable

from gpumagic.record.units import quoted


def sliced(paths: Iterable[str]) -> list[str]:
    """`blocks[0]`, `blocks[1]` and `blocks[2]` become `blocks[0:3]`."""
    runs: list[tuple[str, range | None]] = []
    for path in paths:
        if not (found := re.fullmatch(r"(.*)\[(\d+)\]", path)):
            runs.append((path, None))
            continue
        parent, index = found[1], int(found[2])
        run = runs[-1][1] if runs and runs[-1][0] == parent else None
        if run and run.stop == index:
            runs[-1] = (parent, range(run.start, index + 1))
        else:
            runs.append((parent, range(index, index + 1)))
    return [
        path if run is None else f"{path}[{run.start}]" if len(run) == 1 else f"{path}[{run.start}:{run.stop}]"
        for path, run in runs
    ]


def in_words(paths: Iterable[str]) -> str:
    return quoted(sliced(paths))
