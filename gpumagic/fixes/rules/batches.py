"""Work on a part of the batch at a time."""

import math
from collections.abc import Iterator

from gpumagic.diagnose import shapes
from gpumagic.diagnose.module_loads import loads, parts_of, patterns
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.library_object import ask
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.fixes.rules import library_settings
from gpumagic.record.changes import ROWS_REHEARSED, Change
from gpumagic.record.trace import NO_MODULE
from gpumagic.record.units import as_continuation, plural, quoted, size

_DEPTHS, _MOST_PIECES = 3, 32


def unusual_input(peak: MemoryPeak) -> Advice:
    inputs, usual = shapes.inputs_at(peak.evidence, peak.device)
    if not usual or not peak.is_training:
        return Advice()
    now, before = (form.shape for form in shapes.most_unusual(inputs, usual))
    if now[1:] == before[1:]:
        return Advice(
            words=f"This batch has {now[0]:,} rows, and the usual one has {before[0]:,}. Split it, "
            "or cap the number of rows."
        )
    own = library_settings.shorter_inputs(peak)
    if peak.sizes.is_area:
        return Advice(
            words="This input is much larger than the earlier ones, which fitted. Cap the size of the images."
        )
    words = (
        "This batch is much longer than the earlier ones, which fitted. Truncate long inputs, or batch by total length."
    )
    return Advice(own.changes, f"{words} {own.words}".strip())


def smaller_images(peak: MemoryPeak) -> Advice:
    """With a single row, no smaller batch can help."""
    if peak.batch != 1 or not peak.sizes.words or 2 * peak.per_batch < peak.demand:
        return Advice()
    if not peak.sizes.is_area:
        return Advice(words="The input is one long row. Cut it into shorter pieces.")
    return Advice(
        words="The input is one large image. Resize it, or work on tiles or crops of it. Half the "
        "height and width needs a quarter of the memory."
    )


def data_on_the_host(peak: MemoryPeak) -> Advice:
    evidence = peak.evidence
    if peak.on_gpu and peak.inputs:
        for holding in evidence.census.holdings:
            count = evidence.bytes_by_device(holding.storages)[peak.device]
            is_data = (
                holding.kind in ("tensor", "container")
                and not holding.attached
                and not evidence.made_here(holding.storages)
            )
            if is_data and 2 * count > peak.demand and count > 2 * shapes.total_bytes(peak.inputs):
                return Advice(
                    words=f"`{holding.path}` takes {size(count)}. Keep it on the CPU, and move one batch at a time."
                )
    return Advice()


def _scales(peak: MemoryPeak) -> bool:
    """A search also takes what is only a part of the way."""
    needed = 0 if peak.evidence.trace.goal else peak.evidence.shortfall
    is_enough = peak.per_batch >= max(needed, 0.25 * peak.demand)
    return is_enough and (peak.batch or 0) > 1


def _sizes(peak: MemoryPeak, share: float | None) -> list[int]:
    """The rows of a part, from the largest that may fit down. A failed run does not show how much more it needed."""
    batch, failed = peak.batch or 1, peak.evidence.shortage is not None
    share = share or min(1 - peak.evidence.shortfall / max(1, peak.per_batch), 0.5 if failed else 1)
    parts = max(2, math.ceil(1 / max(share, 1 / batch)))
    return list(dict.fromkeys(math.ceil(batch / count) for count in (parts, parts + 1, 2 * parts, 4 * parts, batch)))


def in_pieces(peak: MemoryPeak, share: float | None = None) -> Advice:
    """`share` is the part of the batch that fits, where that is known."""
    if peak.is_training is None or (peak.batch or 0) < 2 or not (share or _scales(peak)):
        return Advice()
    batch, sizes, changes = peak.batch or 0, _sizes(peak, share), list[Change]()
    own = ask(peak, lambda library: (library.accumulate if peak.is_training else library.fewer_rows)(peak, sizes))
    if own is not None and not any(own) and not peak.is_training:
        return own
    # The module's input and its joined output stay whole. A failed run does not show what the pieces would save.
    has_failed = peak.evidence.shortage is not None
    margins = (3, 8, _MOST_PIECES) if has_failed else (1, 4 / 3, 2, 3, 5, 8, _MOST_PIECES)
    # The rehearsal saves nothing for backward. So it is small beside training, but sets the peak of inference.
    fewest = 1 if peak.is_training else ROWS_REHEARSED
    pieces = dict.fromkeys(math.ceil(max(sizes[0] / margin, batch / _MOST_PIECES, fewest)) for margin in margins)
    can_help = fewest <= sizes[0] if has_failed else fewest < batch
    takers = _takers_of_rows(peak) if can_help else ()
    for modules in takers:
        paths = patterns(peak.modules, modules)
        names = quoted(paths)
        for rows in pieces:
            reason = f"The whole batch went through {names} at once. Now it goes {plural(rows, 'row')} at a time."
            edit = peak.editor.command("%recompute", paths, rows=rows)
            saves = peak.per_batch * (batch - rows) // batch
            changes += change(
                "rows", "slower", reason, edit, saves=None if has_failed else saves, target=" ".join(paths)
            )
    if own and own.changes:
        return Advice([*own.changes, *changes], own.words)
    if changes:
        other = f" Or {as_continuation(own.words)}" if own and own.words else ""
        return Advice(
            changes, f"It then takes the batch in pieces, and the code around it still sees all of it.{other}"
        )
    then = "accumulate gradients to make up for it" if peak.is_training else "join the results"
    words = f"Use a smaller batch, such as {sizes[0]:,} instead of {batch:,}, and {then}."
    return Advice(words=(own and own.words) or f"{words} {within_a_batch(peak, sizes[0], batch)}".strip())


def within_a_batch(peak: MemoryPeak, rows: int, batch: int) -> str:
    """What a smaller batch changes in this program, where its rows were seen to affect each other."""
    widths = peak.evidence.layer_widths | {size for form in peak.inputs for size in form.shape[1:]}
    forms, pairs = peak.evidence.activity.forms, (NO_MODULE, (peak.batch, peak.batch))
    if peak.batch not in widths and any((module, form.shape) == pairs for module, form in forms):
        return f"Each row is then compared with {rows - 1:,} others, not {batch - 1:,}."
    if peak.call and peak.call.mixes_rows:
        return f"BatchNorm then takes its statistics from {plural(rows, 'row')}, not {batch:,}."
    return ""


def _takers_of_rows(peak: MemoryPeak) -> Iterator[list[int]]:
    """The models that hold the memory, and then their parts, since a model that works out its own loss is refused."""
    call, names = peak.call, peak.modules
    if call is None or call.mixes_rows or call.stage == "generation":
        return
    load = loads(names, peak.wanted_blocks)
    parents = {name.parent for name in names}

    def heavy_parts(parent: int) -> list[int]:
        is_listed = [
            (at, names[at].parent != parent) for at in parts_of(names, parent) if at in parents or parent == NO_MODULE
        ]
        return [at for at, is_member in is_listed if is_member or 10 * load[at].work >= peak.per_batch]

    losses = {
        model_call.module
        for model_call in peak.evidence.activity.calls
        if model_call.output and not model_call.output.shape
    }
    level = heavy_parts(NO_MODULE) or [call.module]
    level = [model for model in level if model not in losses] or level
    has_loss = any(form.name == "labels" for form in call.inputs) or losses.issuperset(level)
    for depth in range(_DEPTHS):
        if level and (depth or not has_loss):
            yield level
        level = [part for module in level for part in heavy_parts(module)]
