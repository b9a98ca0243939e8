"""A script's own options that may save memory. Their names only choose what is tried, and a simulation decides."""

import math
import re
from collections.abc import Iterator, Sequence

from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.changes import Change, Cost, Edit
from gpumagic.record.trace import ScriptOption

COMMAND_LINE = "<command line>"
_SWITCHES: dict[Cost, str] = {
    "slower": r"checkpoint|ckpt|recomput|offload|memory|vram|slic|chunk",
    "numbers": r"(?<![a-z])amp\b|[bf][fp]16|half|mixed|autocast",
}
_BATCHES = r"batch|chunk|(?<![a-z])bs\b"


def changes(peak: MemoryPeak, options: Sequence[ScriptOption]) -> Iterator[Change]:
    for option in options:
        if option.value is False:
            words = f"{option.flag} {option.help}".lower().replace("_", " ")
            for cost in [cost for cost, pattern in _SWITCHES.items() if re.search(pattern, words)][-1:]:
                yield _passing(option.flag, cost, f"The script has the option `{option.flag}` for this.")
        elif option.value > 1 and re.search(_BATCHES, option.flag.lower()) and not _is_accumulation(option):
            yield from _smaller(peak, option, next(filter(_is_accumulation, options), None))


def _is_accumulation(option: ScriptOption) -> bool:
    return "accum" in option.flag and type(option.value) is int


def _smaller(peak: MemoryPeak, batch: ScriptOption, accumulation: ScriptOption | None) -> Iterator[Change]:
    share = max(0.01, 1 - peak.evidence.shortfall / max(1, peak.per_batch))
    fewest = 2 ** max(1, math.ceil(math.log2(1 / share)))
    for parts in dict.fromkeys(min(count, batch.value) for count in (fewest, 2 * fewest, 4 * fewest)):
        code = f"{batch.flag} {batch.value // parts}"
        if accumulation:
            code += f" {accumulation.flag} {max(1, accumulation.value) * parts}"
        yield _passing(code, "numbers", f"`{batch.flag}` was {batch.value:,}.")


def _passing(code: str, cost: Cost, reason: str) -> Change:
    edit = Edit(COMMAND_LINE, 1, 0, code, "pass", code, "the command line")
    return Change("argument", cost, reason, (edit,), target=code.split()[0])
