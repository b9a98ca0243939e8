"""dominant-module: one submodule makes most of the peak."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.evidence import Evidence, busiest_site
from gpumagic.diagnose.program import as_receiver
from gpumagic.diagnose.shares import lineage, module_of
from gpumagic.diagnose.timeline import Instant
from gpumagic.record.report import HOST, Category, Finding
from gpumagic.record.trace import NEVER, NO_MODULE, Block, ModuleName
from gpumagic.record.units import size

_WEIGHTS = ("parameters", "gradients", "optimizer")
_PARALLEL = ("DataParallel", "DistributedDataParallel")
_LOSSES = (
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "kl_div",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)


@dataclass
class Load:
    """A module's part of an instant, with its submodules'."""

    weights: int = 0
    work: int = 0
    saved: int = 0
    largest: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.work


def blocks_wanted(evidence: Evidence, device: str, instant: Instant) -> list[tuple[Block, Category]]:
    """The instant's blocks, with the one that was refused."""
    shortage = evidence.shortage
    if shortage and shortage.device == device and shortage.requested:
        return [
            *instant.blocks,
            (Block(None, shortage.requested, instant.time, NEVER, shortage.site, None), "temporaries"),
        ]
    return instant.blocks


def loads(names: Sequence[ModuleName], blocks: list[tuple[Block, Category]]) -> defaultdict[int, Load]:
    found: defaultdict[int, Load] = defaultdict(Load)
    for block, category in blocks:
        for module in lineage(names, module_of(block)):
            load = found[module]
            if category in _WEIGHTS:
                load.weights += block.size
            else:
                load.work += block.size
                load.saved += block.size * (category == "activations")
                load.largest = max(load.largest, block.size)
    return found


def _owned(evidence: Evidence) -> defaultdict[int, Load]:
    """Each module's weights, on any device. A replica's share one block, so one card alone can mislead."""
    blocks = (
        pair for history in evidence.histories.values() for pair in zip(history.blocks, history.categories, strict=True)
    )
    return loads(evidence.trace.activity.modules, [pair for pair in blocks if pair[1] == "parameters"])


def dominant_module(evidence: Evidence) -> Iterator[Finding]:
    names, owned = evidence.trace.activity.modules, _owned(evidence)
    for device in evidence.histories:
        instant = evidence.critical(device)
        blocks = blocks_wanted(evidence, device, instant) if instant else []
        total = sum(block.size for block, _ in blocks)
        if total < thresholds.NOTEWORTHY_BYTES and not (blocks and evidence.ran_out(device)):
            continue
        # What the user keeps from earlier steps is their variable's doing, not the module's.
        step = evidence.steps.at(instant.time if instant else NEVER)
        blocks = [(b, category) for b, category in blocks if category != "other" or evidence.steps.at(b.born) == step]
        load = loads(names, blocks)
        echoes = _echoes(evidence, device, blocks, load, owned, total)
        candidates = [
            m
            for m in {*load, *echoes}
            if owned[m].weights and 4 * (load[m].total + echoes[m]) > total and _is_one_part(names, owned, m)
        ]
        large = [m for m in candidates if load[m].total + echoes[m] >= thresholds.DOMINANT_SHARE * total]
        if large:
            most = max(load[m].total + echoes[m] for m in large)
            close = [m for m in large if load[m].total + echoes[m] >= 0.9 * most]
            # The fewest weights, with the weightless layers that go with them.
            module = min(close, key=lambda m: (owned[m].weights, len(list(lineage(names, m)))))
            is_idle = 2 * load[module].weights >= most and most < thresholds.NOTEWORTHY_WEIGHTS
            # Where the first forward pass stopped short, the layers that never ran may be larger still.
            stopped_early = (
                evidence.shortage and evidence.shortage.site.phase == "forward" and evidence.failed_step == 1
            )
            is_unproven = (
                stopped_early and not _is_head(names, owned, module) and load[module].saved > 2 * load[module].largest
            )
            is_one_of_many = _has_twin(evidence, device, owned, module, load[module])
            if (evidence.ran_out(device) or not is_idle) and not is_unproven and not is_one_of_many:
                yield _finding(evidence, device, module, load[module], echoes[module], total, blocks)


def _is_one_part(names: Sequence[ModuleName], load: dict[int, Load], module: int) -> bool:
    """A wrapper's only child, or the trunk that has nearly all the layers, is the model by another name."""
    *_, root = lineage(names, module)
    inside, whole = (sum(above in lineage(names, other) for other in range(len(names))) for above in (module, root))
    return load[module].weights < load[root].weights and (inside <= 12 or inside * 4 < whole * 3)


def _has_twin(evidence: Evidence, device: str, owned: dict[int, Load], module: int, load: Load) -> bool:
    """Repeated blocks take turns at being the largest, so moving the one that holds the peak would not lower it."""
    names, largest = evidence.trace.activity.modules, Counter[int]()
    if load.weights >= load.work or load.saved * 2 >= load.work:
        return False
    for block in evidence.histories[device].blocks:
        for above in lineage(names, block.site.module if block.site and not block.label else NO_MODULE):
            largest[above] = max(largest[above], block.size)

    def shape(m: int) -> tuple[str, str, int]:
        return re.sub(r"\[\d+\]", "[]", names[m].path), names[m].kind, owned[m].weights

    return any(m != module and shape(m) == shape(module) and largest[m] >= 0.9 * load.largest for m in largest)


def _echoes(
    evidence: Evidence,
    device: str,
    blocks: list[tuple[Block, Category]],
    load: dict[int, Load],
    owned: dict[int, Load],
    total: int,
) -> Counter[int]:
    """A loss, and then backward, make tensors of just the size of a large output, outside the module that made it."""
    names, echoes = evidence.trace.activity.modules, Counter[int]()
    loose = [
        (b, module_of(b)) for b, category in blocks if category not in _WEIGHTS and b.site and b.size >= 0.1 * total
    ]
    multiples = {1, max(1, len(evidence.histories) - 1)}  # DataParallel gathers one part from each card.
    for count in {block.size for block, _ in loose}:
        made = (block for block in evidence.histories[device].blocks if block.site and not block.label)
        makers = {
            module_of(block)
            for block in made
            if any(abs(block.size * times - count) <= 0.01 * count for times in multiples)
        }
        weighted = {
            m
            for m in makers - {NO_MODULE}
            if owned[m].weights and not any(names[o].parent == m for o in range(len(names)))
        }
        if len(weighted) == 1:
            for module in lineage(names, weighted.pop()):
                echoes[module] += sum(
                    b.size for b, owner in loose if b.size == count and module not in lineage(names, owner)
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
) -> Finding:
    names = evidence.trace.activity.modules
    name, count = names[module], load.total + echo
    if load.weights >= load.work + echo:
        cause = "mostly its weights, their gradients and optimizer state"
    elif load.largest * 6 >= count:
        cause = f"{'each tensor the size of its output' if echo else 'its largest tensor'} takes {size(load.largest)}"
    else:
        cause = "mostly activations kept for backward" if 2 * load.saved >= load.work else "mostly temporaries"
    whole = (
        "needed"
        if evidence.ran_out(device)
        else "peak"
        if evidence.trace.devices[device].peak == total
        else "seen in detail"
    )
    message = f"`{name.path}` ({name.kind}) accounts for {size(count)} of the {size(total)} {whole}: {cause}."
    own = [
        block for block, category in blocks if category not in _WEIGHTS and module in lineage(names, module_of(block))
    ]
    return evidence.finding(
        "dominant-module",
        "problem" if evidence.ran_out(device) else "note",
        message,
        _fix(evidence, device, module, load, echo, blocks),
        device=device,
        site=busiest_site(own),
        holder=name.path,
        count=count,
    )


def _fix(
    evidence: Evidence, device: str, module: int, load: Load, echo: int, blocks: list[tuple[Block, Category]]
) -> str:
    names = evidence.trace.activity.modules
    path, load_of = names[module].path, loads(names, blocks)
    # A single layer's large tensors are its input and its output, which neither moving nor recomputing it removes.
    has_layers = any(name.parent == module for name in names)
    can_move = device != HOST and not any(names[m].kind in _PARALLEL for m in lineage(names, module))
    if load.weights >= load.work + echo:
        frozen = f"`%freeze {path}` drops its gradients and optimizer state, if it need not learn."
        return f"Run `%offload {path}` first. Or {frozen}" if can_move else frozen
    if load.largest * 6 < load.total + echo:
        if 2 * load.saved < load.work:
            return "Use a smaller batch."
        if repeated := repeated_blocks(names, load_of, within=module):
            return f"Run `%recompute {repeated}` first."
        saved = f"Run `%offload {path} --saved` first." if device != HOST else ""
        return saved or (f"Run `%recompute {path}` first." if has_layers else "Use a smaller batch.")
    if not _is_head(names, _owned(evidence), module):
        if can_move and load.saved >= 3 * load.largest:
            return f"Run `%offload {path} --saved` first, or use a smaller batch."
        return "Use a smaller batch." + f" Or run it on the CPU, with `%offload {path}`." * (can_move and has_layers)
    chunked = "use `F.linear_cross_entropy` with `options=` (PyTorch 2.13), which never builds all the logits at once."
    if not can_move:
        return f"Use a smaller batch. If this is a softmax over many classes, {chunked}"
    return f"{_offload_head(evidence, path)} If this is a softmax over many classes, you can instead {chunked}"


def _is_head(names: Sequence[ModuleName], load: dict[int, Load], module: int) -> bool:
    """Whether it has the model's last weights. A head that shares the embedding's weights has none, but is last."""
    *_, root = lineage(names, module)
    members = [m for m in range(len(names)) if root in lineage(names, m)]
    last_weighted = max((m for m in members if m in load and load[m].weights), default=root)
    return any(module in lineage(names, m) for m in members if m >= last_weighted)


def _offload_head(evidence: Evidence, path: str) -> str:
    """The loss has to follow the output to the CPU."""
    keep = f"Run `%offload {path} --keep-output` first"
    names = evidence.trace.activity.modules
    for statement in evidence.program.simple:
        for call in (node for node in ast.walk(statement.node) if isinstance(node, ast.Call) and len(node.args) >= 2):
            called = ast.unparse(call.func)
            if any(name.path == called and name.kind.endswith("Loss") for name in names):
                return f"Run `%offload {path} {called} --keep-output` first."
            if called.rpartition(".")[2] in _LOSSES:
                code = statement.rewritten({call.args[1]: f"{as_receiver(statement, call.args[1])}.cpu()"})
                return f"{keep}, and replace {statement.place()} with `{code}`."
    return f"{keep}, and move what meets its output, such as the targets, to the CPU."


def repeated_blocks(names: Sequence[ModuleName], load: dict[int, Load], within: int = NO_MODULE) -> str | None:
    """The pattern for sibling blocks of one class that hold most of the activations, and are deep enough to gain."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        children[name.parent].append(index)
    scope = (
        load[within].work
        if within != NO_MODULE
        else sum(load[root].work for root in children[NO_MODULE] if root in load)
    )
    groups: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for parent, members in children.items():
        is_inside = parent != NO_MODULE and (within == NO_MODULE or within in lineage(names, parent))
        if is_inside and len(members) >= 2 and len({names[m].kind for m in members}) == 1 and children.get(members[0]):
            groups[names[members[0]].kind, len(list(lineage(names, parent)))].append(parent)
    for parents in sorted(groups.values(), key=lambda parents: len(list(lineage(names, parents[0])))):
        blocks = [load[m] for parent in parents for m in children[parent] if m in load and load[m].work]
        is_deep = sum(block.work for block in blocks) >= 1.9 * sum(block.largest for block in blocks)
        if blocks and is_deep and 2 * sum(block.work for block in blocks) >= scope:
            return " ".join(f"{names[parent].path}.*" for parent in parents)
    return None
