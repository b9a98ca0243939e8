"""dominant-module: one submodule makes most of the peak."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence, busiest_site
from gpumagic.diagnose.module_loads import Load, blocks_wanted, is_head, loads, owned_weights
from gpumagic.diagnose.shares import lineage, module_of
from gpumagic.record.report import WEIGHTS, Category
from gpumagic.record.trace import NEVER, NO_MODULE, Block, ModuleName
from gpumagic.record.units import size


class Dominant(NamedTuple):
    module: int
    load: Load
    echo: int


def dominant_module(evidence: Evidence) -> Iterator[Cause]:
    names, owned = evidence.modules, owned_weights(evidence)
    for device in evidence.histories:
        instant = evidence.critical(device)
        blocks = blocks_wanted(evidence, device, instant) if instant else []
        total = sum(block.size for block, _ in blocks)
        if total < thresholds.NOTEWORTHY_BYTES and not (blocks and evidence.ran_out(device)):
            continue
        # What the user keeps from earlier steps is their variable's doing, not the module's.
        step = evidence.steps.at(instant.time if instant else NEVER)
        blocks = [
            (block, category)
            for block, category in blocks
            if category != "other" or evidence.steps.at(block.born) == step
        ]
        load = loads(names, blocks)
        echoes = _echoes(evidence, device, blocks, load, owned, total)
        shares = {module: load[module].total + echoes[module] for module in {*load, *echoes}}
        if (module := _largest_part(names, owned, shares, total)) is None:
            continue
        is_idle = shares[module] < thresholds.NOTEWORTHY_WEIGHTS and 2 * load[module].weights >= shares[module]
        # Where the first forward pass stopped short, the layers that never ran may be larger still.
        stopped_early = evidence.shortage and evidence.shortage.site.phase == "forward" and evidence.failed_step == 1
        is_unproven = (
            stopped_early and not is_head(names, owned, module) and load[module].saved > 2 * load[module].largest
        )
        is_one_of_many = _has_twin(evidence, device, owned, module, load[module])
        if (evidence.is_short(device) or not is_idle) and not is_unproven and not is_one_of_many:
            yield _finding(evidence, device, module, load[module], echoes[module], total, blocks)


def _largest_part(
    names: Sequence[ModuleName], owned: dict[int, Load], shares: dict[int, int], total: int
) -> int | None:
    """Of those that are nearly as large, the one with the fewest weights, and the weightless layers around it."""
    large = [part for part, share in shares.items() if share >= thresholds.DOMINANT_SHARE * total]
    large = [part for part in large if owned[part].weights and _is_one_part(names, owned, part)]
    most = max((shares[part] for part in large), default=0)
    close = [part for part in large if shares[part] >= 0.9 * most]
    return min(close, key=lambda part: (owned[part].weights, len(list(lineage(names, part)))), default=None)


def _is_one_part(names: Sequence[ModuleName], load: dict[int, Load], module: int) -> bool:
    """A wrapper's only child, or the trunk that has nearly all the layers, is the model by another name."""
    *_, root = lineage(names, module)
    inside, whole = (sum(above in lineage(names, other) for other in range(len(names))) for above in (module, root))
    return load[module].weights < load[root].weights and (inside <= 12 or inside * 4 < whole * 3)


def _has_twin(evidence: Evidence, device: str, owned: dict[int, Load], module: int, load: Load) -> bool:
    """Repeated blocks take turns at being the largest, so moving the one that holds the peak would not lower it."""
    names, largest = evidence.modules, Counter[int]()
    if load.weights >= load.work or load.saved * 2 >= load.work:
        return False
    for block in evidence.histories[device].blocks:
        for above in lineage(names, block.site.module if block.site and not block.label else NO_MODULE):
            largest[above] = max(largest[above], block.size)

    def shape(m: int) -> tuple[str, str, int]:
        return re.sub(r"\[\d+\]", "[]", names[m].path), names[m].kind, owned[m].weights

    return any(
        part != module and shape(part) == shape(module) and largest[part] >= 0.9 * load.largest for part in largest
    )


def _echoes(
    evidence: Evidence,
    device: str,
    blocks: list[tuple[Block, Category]],
    load: dict[int, Load],
    owned: dict[int, Load],
    total: int,
) -> Counter[int]:
    """A loss, and then backward, make tensors of just the size of a large output, outside the module that made it."""
    names, echoes = evidence.modules, Counter[int]()
    loose = [
        (block, module_of(block))
        for block, category in blocks
        if category not in WEIGHTS and block.site and block.size >= 0.1 * total
    ]
    multiples = {1, max(1, len(evidence.histories) - 1)}  # DataParallel gathers one part from each GPU.
    for count in {block.size for block, _ in loose}:
        made = (block for block in evidence.histories[device].blocks if block.site and not block.label)
        makers = {
            module_of(block)
            for block in made
            if any(abs(block.size * times - count) <= 0.01 * count for times in multiples)
        }
        weighted = {
            module
            for module in makers - {NO_MODULE}
            if owned[module].weights and not any(names[o].parent == module for o in range(len(names)))
        }
        if len(weighted) == 1:
            for module in lineage(names, weighted.pop()):
                echoes[module] += sum(
                    block.size for block, owner in loose if block.size == count and module not in lineage(names, owner)
                )
                load[module].largest = max(load[module].largest, count)
    return echoes


def _finding(
    evidence: Evidence,
    device: str,
    module: int,
    load: Load,
    echo: int,
    total: int,
    blocks: list[tuple[Block, Category]],
) -> Cause:
    names = evidence.modules
    name, count = names[module], load.total + echo
    if load.weights >= load.work + echo:
        cause = "mostly its weights, their gradients and optimizer state"
    elif load.largest * 6 >= count:
        cause = f"{'each tensor the size of its output' if echo else 'its largest tensor'} takes {size(load.largest)}"
    else:
        cause = "mostly activations kept for backward" if 2 * load.saved >= load.work else "mostly temporaries"
    if evidence.ran_out(device):
        whole = "needed"
    else:
        whole = "peak" if evidence.trace.devices[device].peak == total else "seen in detail"
    message = f"`{name.path}` ({name.kind}) accounts for {size(count)} of the {size(total)} {whole}: {cause}."
    own = [
        block for block, category in blocks if category not in WEIGHTS and module in lineage(names, module_of(block))
    ]
    finding = evidence.finding(
        "dominant-module",
        "problem" if evidence.is_short(device) else "note",
        message,
        device=device,
        site=busiest_site(own),
        holder=name.path,
        count=count,
    )
    return Cause("dominant-module", finding, details=Dominant(module, load, echo))
