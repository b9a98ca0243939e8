"""Recompute parts of a model, or run them on the CPU."""

import itertools
import math

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.findings.dominant_module import Dominant
from gpumagic.diagnose.module_loads import (
    Load,
    holders_of_activations,
    is_head,
    loads,
    owned_weights,
    parts_of,
    patterns,
    repeated_blocks,
)
from gpumagic.diagnose.shares import lineage
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.library_object import ask, library_objects_of
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.record.changes import Change
from gpumagic.record.trace import NO_MODULE
from gpumagic.record.units import amount, plural, quoted

_PARALLEL = ("DataParallel", "DistributedDataParallel")
_LONG_SEQUENCE = 4
_MANY_CLASSES = 1000
_FOR_GAPS = 0.05
"""The share of a GPU that a first try leaves for the gaps between blocks."""


def recompute(peak: MemoryPeak) -> Advice:
    names = peak.modules
    load = loads(names, [(block, category) for block, category in peak.blocks if category == "activations"])
    blocks = repeated_blocks(names, load) if peak.is_training else []
    if not blocks or 4 * sum(load[block].saved for block in blocks) < peak.demand:
        return Advice()
    if _is_the_librarys(peak, blocks[0]) and (own := ask(peak, lambda library: library.recompute(peak))) is not None:
        return own
    counts, totals = [len(blocks)], [0, *itertools.accumulate(_freed_by_recomputing(peak, load, blocks))]
    if peak.evidence.shortage is None and peak.evidence.is_short(peak.device):  # It is known how much must go.
        needed = peak.evidence.shortfall + _FOR_GAPS * (peak.demand - peak.evidence.shortfall)
        least = next((count for count, total in enumerate(totals) if total >= needed), len(blocks))
        counts = [*range(max(1, least), len(blocks), 1 + len(blocks) // 32), len(blocks)]
    changes, whole_list = [], " ".join(patterns(names, blocks))
    for count in counts:
        if count == len(blocks):
            which = "They are"
        elif count > 1:
            which = f"The first {count:,} are"
        else:
            which = "The first is"
        reason = f"{plural(len(blocks), 'block')} kept their activations for backward. {which} now recomputed."
        edit = peak.editor.command("%recompute", patterns(names, blocks[:count]))
        changes += change("recompute", "slower", reason, edit, saves=totals[count], target=whole_list)
    return Advice(changes, "The results are the same, and it keeps fewer activations." if changes else "")


def _freed_by_recomputing(peak: MemoryPeak, load: dict[int, Load], blocks: list[int]) -> list[int]:
    """A block's output stays, since the next block starts again from it."""
    forms = sorted(peak.evidence.activity.forms, key=lambda pair: pair[1].bytes)
    outputs = {module: form.bytes for module, form in forms}
    return [max(0, load[block].saved - outputs.get(block, 0)) for block in blocks]


def _is_the_librarys(peak: MemoryPeak, module: int) -> bool:
    """Whether a library's own checkpointing reaches it."""
    names = peak.modules
    return any(
        library_object.has_layer(names[above].kind)
        for library_object in library_objects_of(peak)
        for above in lineage(names, module)
    )


def recompute_any(peak: MemoryPeak) -> Advice:
    """For a model without equal blocks, or several models. A long flat `Sequential` goes in runs of layers."""
    names = peak.modules
    load = loads(names, peak.blocks if peak.is_training else [])
    chosen = [module for module in holders_of_activations(names, load) if not _is_the_librarys(peak, module)]
    total = sum(load[module].work for module in chosen)
    if not chosen or 4 * total < peak.demand:
        return Advice()
    if peak.evidence.shortage:  # Their like were still to run.
        alike = {(names[module].parent, names[module].kind) for module in chosen if names[module].parent != NO_MODULE}
        chosen = sorted({*chosen, *(at for at, name in enumerate(names) if (name.parent, name.kind) in alike)})
    lengths = {module: len(parts_of(names, module)) for module in chosen if names[module].kind == "Sequential"}
    flat = [module for module, length in lengths.items() if length >= _LONG_SEQUENCE and 4 * load[module].work > total]
    calls = peak.evidence.activity.calls
    # A single call of a single module would need all its activations again at once.
    can_be_whole = len(chosen) > 1 or sum(call.module == chosen[0] for call in calls) != 1
    paths = quoted(patterns(names, chosen))
    changes = list[Change]()
    if flat:
        whole = [module for module in chosen if module not in flat]
        length = math.ceil(math.sqrt(max(lengths[module] for module in flat)))
        edits = [peak.editor.command("%recompute", patterns(names, whole))] if whole else []
        edits.append(peak.editor.command("%recompute", [names[module].path for module in flat], layers=length))
        reason = f"The activations of all layers of {paths} were kept. They are now recomputed."
        changes += change("recompute", "slower", reason, *edits, saves=total, target=f"the layers of {paths}")
    if can_be_whole and (not flat or (len(chosen) > 1 and peak.evidence.trace.goal)):
        reason = f"The activations of {paths} were kept. They are now recomputed."
        edit = peak.editor.command("%recompute", patterns(names, chosen))
        changes += change("recompute", "slower", reason, edit, saves=total, target=paths)
    return Advice(changes)


def idle_weights(peak: MemoryPeak) -> Advice:
    """Of models that do not learn here: each of several as a whole, or else the parts of one."""
    evidence, names = peak.evidence, peak.modules
    is_too_early = peak.is_building and evidence.shortage is not None
    if not peak.on_gpu or is_too_early or any(library.places_the_model for library in library_objects_of(peak)):
        return Advice()
    learning = {weights.model for weights in evidence.census.weights if weights.optimized or weights.gradients}
    learning |= {
        weights.model for weights in evidence.census.weights if weights.trainable and peak.is_training and not learning
    }
    models = [
        holding for holding in evidence.census.holdings if holding.kind == "model" and holding.path.isidentifier()
    ]
    sizes = {
        holding.path: evidence.bytes_by_device(holding.storages)[peak.device]
        for holding in models
        if holding.path not in learning
    }
    owned = owned_weights(evidence)
    sizes |= {names[at].path: owned[at].weights for at in parts_of(names, NO_MODULE) if names[at].path not in learning}
    large = [path for path, count in sizes.items() if 20 * count >= peak.demand]
    if 5 * sum(sizes[path] for path in large) < peak.demand:
        return Advice()
    called = [at for at in parts_of(names, NO_MODULE) if names[at].path in large]
    parts = [part for at in called for part in parts_of(names, at)]
    options = [large] if len(large) > 1 or not called or learning else []
    if len(parts) > 1:
        options.append(patterns(names, parts))
    changes = []
    for paths in options:
        reason = f"The weights of {quoted(paths)} now wait on the CPU between calls."
        edit = peak.editor.command("%offload", paths, idle=True)
        changes += change("idle-weights", "slower", reason, edit, target=" ".join(paths))
    return Advice(changes)


def offload_weights(peak: MemoryPeak) -> Advice:
    """Ever larger parts, short of most of the model: that would be training on the CPU."""
    evidence, names = peak.evidence, peak.modules
    is_much = peak.on_gpu and 3 * peak.weights >= peak.demand
    if is_much and (own := ask(peak, lambda library: library.offload_weights(peak))):
        return own
    if not peak.on_gpu or peak.call is None or 2 * peak.weights < peak.demand:
        return Advice()
    load, root = loads(names, peak.blocks), peak.call.module
    inside = [part for part in load if root in lineage(names, part) and _can_move(peak, part)]
    weights = {part: load[part].weights for part in inside if 0 < load[part].weights < 0.8 * load[root].weights}
    enough = sorted((part for part in weights if weights[part] >= evidence.shortfall), key=weights.__getitem__)
    chosen = sorted(weights, key=lambda part: -weights[part])[:1]
    if enough and evidence.shortage is None:
        chosen = [enough[0], enough[-1]]
    return Advice([option for module in dict.fromkeys(chosen) for option in _offloaded(peak, module).changes])


def _offloaded(peak: MemoryPeak, module: int) -> Advice:
    path = peak.modules[module].path
    edit = peak.editor.command("%offload", [path]) if _can_move(peak, module) else None
    return Advice(change("offload", "slower", f"`{path}` now runs on the CPU, with its weights.", edit, target=path))


def _can_move(peak: MemoryPeak, module: int) -> bool:
    names = peak.modules
    is_ours = peak.on_gpu and not any(library.places_the_model for library in library_objects_of(peak))
    return is_ours and not any(names[above].kind in _PARALLEL for above in lineage(names, module))


def about_weights(peak: MemoryPeak, cause: Cause) -> str:
    """Where a module is large because of them."""
    module, load, echo = cause.details_as(Dominant)
    if load.weights < load.work + echo:
        return ""
    count = owned_weights(peak.evidence)[module].weights // (4 if "float32" in peak.weight_dtypes else 2)
    words = (
        f"`{cause.finding.holder}` has about {amount(count)} weights, whatever the batch. A smaller layer needs less."
    )
    if peak.is_training or peak.parts.gradients:
        freeze = peak.editor.written("%freeze", cause.finding.holder or "")
        words += f" If it need not learn, {freeze} drops its gradients and optimizer state."
    return words


def logits_in_pieces(peak: MemoryPeak) -> Advice:
    """Where a last layer has a number for each of many classes, and a loss makes about three tensors of that size."""
    activity, weights = peak.evidence.activity, peak.weight_shapes
    classes = max((max(shape) for shape in weights if len(shape) == 2), default=0)
    seen = [(peak.site.module, peak.request), *activity.forms, *((NO_MODULE, form) for form in peak.tensors)]
    logits = [
        (module, form)
        for module, form in seen
        if form and form.shape[-1:] == (classes,) and form.shape not in weights and form.shape[::-1] not in weights
    ]
    in_float32 = max((4 * math.prod(form.shape) for _, form in logits), default=0)
    if classes < _MANY_CLASSES or in_float32 < thresholds.LOGITS_SHARE * peak.demand or peak.call is None:
        return Advice()
    makers = [module for module, _ in logits if module != NO_MODULE and owned_weights(peak.evidence)[module].weights]
    heads = [module for module, _ in logits if module != NO_MODULE and activity.modules[module].kind == "Linear"]
    module = max(
        heads or makers or [peak.call.module], key=lambda candidate: len(list(lineage(activity.modules, candidate)))
    )
    is_last = is_head(activity.modules, owned_weights(peak.evidence), module)
    is_last |= peak.call.output is not None and peak.call.output.shape[-1:] == (classes,)
    if not is_last or peak.call.stage == "generation":
        return Advice()
    if own := ask(peak, lambda library: library.loss_in_pieces(peak)):
        return own
    path, count, changes = activity.modules[module].path, in_float32 // (4 * classes), list[Change]()
    for rows in dict.fromkeys(1 << max(0, (count // pieces).bit_length() - 1) for pieces in (16, 64)):
        reason = f"`{path}` made {classes:,} logits for each of {count:,} rows. The loss now takes {rows:,} at a time."
        edit = peak.editor.command("%recompute", [path], logits=rows)
        changes += change("logits", "slower", reason, edit, saves=3 * in_float32, target=path)
    return Advice(changes, f"The loss then takes the {classes:,} logits of each row in pieces." if changes else "")
