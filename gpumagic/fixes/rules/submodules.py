"""Recompute parts of a model, or run them on the CPU."""

import ast
import math
import re

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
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
from gpumagic.diagnose.program import as_receiver
from gpumagic.diagnose.shares import lineage
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.rules import batches, intermediates, library_settings
from gpumagic.fixes.strain import Strain, strain_of
from gpumagic.record.changes import Change, Edit
from gpumagic.record.trace import NO_MODULE
from gpumagic.record.units import amount, listing, plural

_PARALLEL = ("DataParallel", "DistributedDataParallel")
_LOSS = re.compile(r"(cross_entropy|_loss|kl_div|_with_logits)$")
_FUSED = (
    "For a softmax over many classes, PyTorch 2.13 has a loss that never builds all the logits: "
    "`F.linear_cross_entropy(hidden, weight, target, options=nn.LinearCrossEntropyOptions())`."
)
_LONG_SEQUENCE = 4
_MANY_CLASSES, _SOFTMAX = 1000, re.compile(r"softmax|cross_?entropy|nll|criterion|loss_f", re.I)


def recompute(strain: Strain, within: int = NO_MODULE) -> Advice:
    names = strain.evidence.trace.activity.modules
    saved = [each for each in strain.instant.blocks if each[1] == "activations"] if strain.instant else []
    load = loads(names, saved)
    blocks = repeated_blocks(names, load, within) if strain.is_training else []
    if not blocks or 4 * sum(load[each].saved for each in blocks) < strain.demand:
        return Advice()
    if own := strain.ask(lambda each: each.recompute(strain)):
        return own
    counts = [len(blocks)]
    if strain.evidence.shortage is None and strain.evidence.is_short(strain.device):  # It is known how much must go.
        totals = [sum(load[each].saved for each in blocks[:count]) for count in range(len(blocks) + 1)]
        least = next((count for count, total in enumerate(totals) if total >= strain.evidence.shortfall), len(blocks))
        steps = (least, least + 1, least + 2, math.ceil(1.3 * least), (least + len(blocks)) // 2, len(blocks))
        counts = sorted({min(max(1, each), len(blocks)) for each in steps})
    changes = []
    for count in counts:
        which = "They are" if count == len(blocks) else f"The first {count:,} are" if count > 1 else "The first is"
        reason = f"{plural(len(blocks), 'block')} kept their activations for backward. {which} now recomputed."
        edit = strain.editor.command("%recompute", patterns(names, blocks[:count]))
        changes += change("recompute", "slower", reason, edit)
    return Advice(changes, "The results are the same, and it keeps fewer activations." * bool(changes))


def recompute_any(strain: Strain) -> Advice:
    """For a model without equal blocks, or several models. A long flat `Sequential` goes in runs of layers."""
    names = strain.evidence.trace.activity.modules
    load = loads(names, strain.instant.blocks if strain.instant and strain.is_training else [])
    chosen = holders_of_activations(names, load)
    total = sum(load[each].work for each in chosen)
    if not chosen or 4 * total < strain.demand:
        return Advice()
    lengths = {each: len(parts_of(names, each)) for each in chosen if names[each].kind == "Sequential"}
    flat = [each for each, length in lengths.items() if length >= _LONG_SEQUENCE and 4 * load[each].work > total]
    whole = [each for each in chosen if each not in flat]
    if (
        not flat
        and len(whole) == 1
        and sum(each.module == whole[0] for each in strain.evidence.trace.activity.calls) == 1
    ):
        return Advice()  # It would need all of them again at once.
    edits = [strain.editor.command("%recompute", patterns(names, whole))] if whole else []
    if flat:
        length = math.ceil(math.sqrt(max(lengths[each] for each in flat)))
        edits.append(strain.editor.command("%recompute", [names[each].path for each in flat], layers=length))
    paths = listing([f"`{each}`" for each in patterns(names, chosen)])
    return Advice(
        change("recompute", "slower", f"The activations of {paths} were kept. They are now recomputed.", *edits)
    )


def idle_weights(strain: Strain) -> Advice:
    """Of models that do not learn here: each of several as a whole, or else the parts of one."""
    evidence, names = strain.evidence, strain.evidence.trace.activity.modules
    is_too_early = strain.is_building and evidence.shortage is not None
    if not strain.on_gpu or is_too_early or any(each.places_the_model for each in strain.setups):
        return Advice()
    learning = {each.model for each in evidence.census.weights if each.optimized or each.gradients}
    learning |= {
        each.model for each in evidence.census.weights if each.trainable and strain.is_training and not learning
    }
    models = [each for each in evidence.census.holdings if each.kind == "model" and each.path.isidentifier()]
    sizes = {
        each.path: evidence.bytes_by_device(each.storages)[strain.device]
        for each in models
        if each.path not in learning
    }
    owned = owned_weights(evidence)
    sizes |= {names[at].path: owned[at].weights for at in parts_of(names, NO_MODULE) if names[at].path not in learning}
    large = [path for path, count in sizes.items() if 20 * count >= strain.demand]
    if 5 * sum(sizes[each] for each in large) < strain.demand:
        return Advice()
    called = [at for at in parts_of(names, NO_MODULE) if names[at].path in large]
    parts = [part for at in called for part in parts_of(names, at)]
    options = [large] if len(large) > 1 or not called or learning else []
    options += [patterns(names, parts)] if len(parts) > 1 else []
    changes = []
    for paths in options:
        reason = f"The weights of {listing([f'`{each}`' for each in paths])} now wait on the CPU between calls."
        changes += change("idle-weights", "slower", reason, strain.editor.command("%offload", paths, idle=True))
    return Advice(changes)


def offload_saved(strain: Strain, module: int | None = None) -> Advice:
    """By default, of every model that holds a fair share. A search also tries it where it can gain only a little."""
    names, saved = strain.evidence.trace.activity.modules, strain.parts.activations
    least = (0.1 if strain.evidence.trace.goal else 0.5) * strain.demand
    if not strain.call or not strain.on_gpu or not strain.is_training or saved < least:
        return Advice()
    if strain.evidence.shortage and 2 * saved > strain.host_room:  # More was still to come.
        return Advice()
    load = loads(names, strain.instant.blocks if strain.instant else [])
    models = [each for each in parts_of(names, NO_MODULE) if 10 * load[each].work >= saved] or [strain.call.module]
    paths = [names[each].path for each in (models if module is None else [module])]
    reason = f"The activations of {listing([f'`{each}`' for each in paths])} now wait on the CPU."
    return Advice(change("offload-activations", "slower", reason, strain.editor.command("%offload", paths, saved=True)))


def offload_weights(strain: Strain) -> Advice:
    """Ever larger parts, short of most of the model: that would be training on the CPU."""
    evidence, names = strain.evidence, strain.evidence.trace.activity.modules
    if (
        strain.on_gpu
        and 3 * strain.weights >= strain.demand
        and (own := strain.ask(lambda each: each.offload_weights(strain)))
    ):
        return own
    if not strain.on_gpu or strain.instant is None or strain.call is None or 2 * strain.weights < strain.demand:
        return Advice()
    load, root = loads(names, strain.instant.blocks), strain.call.module
    parts = [
        m
        for m in load
        if root in lineage(names, m) and 0 < load[m].weights < 0.8 * load[root].weights and _can_move(strain, m)
    ]
    enough = sorted((m for m in parts if load[m].weights >= evidence.shortfall), key=lambda m: load[m].weights)
    chosen = (
        [enough[0], enough[-1]]
        if enough and evidence.shortage is None
        else sorted(parts, key=lambda m: -load[m].weights)[:1]
    )
    return Advice([each for module in dict.fromkeys(chosen) for each in _offloaded(strain, module).changes])


def _offloaded(strain: Strain, module: int) -> Advice:
    path = strain.evidence.trace.activity.modules[module].path
    edit = strain.editor.command("%offload", [path]) if _can_move(strain, module) else None
    return Advice(change("offload", "slower", f"`{path}` now runs on the CPU, with its weights.", edit))


def _can_move(strain: Strain, module: int) -> bool:
    names = strain.evidence.trace.activity.modules
    is_ours = strain.on_gpu and not any(each.places_the_model for each in strain.setups)
    return is_ours and not any(names[each].kind in _PARALLEL for each in lineage(names, module))


def dominant(evidence: Evidence, cause: Cause) -> Advice:
    module, load, echo = (cause.facts[name] for name in ("module", "load", "echo"))
    strain, names = strain_of(evidence, cause.finding.device), evidence.trace.activity.modules
    if strain is None:
        return Advice()
    if any(own := library_settings.own(strain)) or (own := intermediates.known_shapes(strain)).changes:
        return own
    if load.weights >= load.work + echo:
        return _for_weights(strain, module)
    smaller = batches.in_pieces(strain)
    if load.largest * 6 < load.total + echo:
        options = (
            recompute(strain, module),
            _recompute_whole(strain, module, load),
            offload_saved(strain, module),
            smaller,
        )
    elif is_head(names, owned_weights(evidence), module):
        if any(own := library_settings.loss_in_pieces(strain)):
            return Advice([*smaller.changes, *own.changes], smaller.words or own.words)
        head, fused = (
            _offload_head(strain, module),
            _FUSED * bool(strain.is_training and not strain.setups and _has_many_classes(strain, module)),
        )
        words = f"{smaller.words} {fused}".strip() or "Make its output smaller." * (not smaller.changes)
        return Advice([*head, *smaller.changes], fused if head else words)
    else:
        # A single layer's large tensor is its output, which would come back to the GPU.
        moved = _offloaded(strain, module) if any(each.parent == module for each in names) else Advice()
        options = (smaller, offload_saved(strain, module), moved, batches.smaller_images(strain))
    return next(
        (each for each in options if each.changes or each.words), Advice(words="Make its input or its output smaller.")
    )


def _has_many_classes(strain: Strain, module: int) -> bool:
    """Its output is not seen where that is what did not fit."""
    widths = [form.shape[-1] for owner, form in strain.evidence.trace.activity.forms if owner == module and form.shape]
    activity = strain.evidence.trace.activity
    texts = [*(each.kind for each in activity.modules), *(each.source.text for each in strain.evidence.program.simple)]
    return (not widths or max(widths) >= _MANY_CLASSES) and any(map(_SOFTMAX.search, texts))


def _recompute_whole(strain: Strain, module: int, load: Load) -> Advice:
    """That helps only where the peak is not in its own backward pass, and a single layer has nothing to drop."""
    names = strain.evidence.trace.activity.modules
    if (
        strain.on_gpu
        or not strain.is_training
        or 2 * load.saved < load.work
        or not any(each.parent == module for each in names)
    ):
        return Advice()
    edit = strain.editor.command("%recompute", [names[module].path])
    return Advice(change("recompute", "slower", f"`{names[module].path}` kept its activations for backward.", edit))


def _for_weights(strain: Strain, module: int) -> Advice:
    evidence, path = strain.evidence, strain.evidence.trace.activity.modules[module].path
    count = owned_weights(evidence)[module].weights // (2 if "float32" not in strain.weight_dtypes else 4)
    learns = strain.is_training or strain.parts.gradients
    freeze = strain.editor.written("%freeze", path)
    frozen = f" If it need not learn, {freeze} drops its gradients and optimizer state." * bool(learns)
    return Advice(
        _offloaded(strain, module).changes,
        f"It has about {amount(count)} weights, whatever the batch. A smaller layer needs less.{frozen}",
    )


def _offload_head(strain: Strain, module: int) -> list[Change]:
    """The loss has to follow the output to the CPU."""
    names, editor = strain.evidence.trace.activity.modules, strain.editor
    path, edits = names[module].path, list[Edit | None]()
    for statement in strain.evidence.program.simple if _can_move(strain, module) else ():
        for call in (
            node
            for node in ast.walk(statement.node)
            if isinstance(node, ast.Call) and len(node.args) >= 2 and not edits
        ):
            called = ast.unparse(call.func)
            if any(name.path == called and name.kind.endswith("Loss") for name in names):
                edits = [editor.command("%offload", [path, called], keep_output=True)]
            elif _LOSS.search(called):
                code = statement.rewritten(
                    {call.args[1]: f'{as_receiver(statement, call.args[1])}.to(torch.device("cpu"))'}
                )
                edits = [editor.command("%offload", [path], keep_output=True), editor.replace(statement, code)]
    return change(
        "offload", "slower", f"The output of `{path}` was too large. It and the loss now run on the CPU.", *edits
    )
