"""Reports as plain text."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from gpumagic.display import training_table
from gpumagic.display.outline import Focus, Outline, chief_modules, gpu_parts, shortened
from gpumagic.record.report import CATEGORIES, Finding, Holder, Record
from gpumagic.record.units import size

_WIDTH = 110
_REST = "`--full` or `report.full_text()` adds the lines, the modules and the holders."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def table(rows: Iterable[Sequence[str]], right: Sequence[int] = (), indent: str = "") -> list[str]:
    """`right` has the columns that align to the right."""
    listed = list(rows)
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    aligned = ([f"{cell:{'>' if i in right else '<'}{widths[i]}}" for i, cell in enumerate(row)] for row in listed)
    return [(indent + "  ".join(cells)).rstrip() for cells in aligned]


def paragraph(text: str, indent: str = "") -> list[str]:
    """Code between backticks stays on one line, so that it can be pasted."""
    glued = re.sub(r"`[^`]*`|\d [KMGT]?i?B\b", lambda found: found[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        glued, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def joined(blocks: Iterable[Iterable[str]]) -> str:
    """Names and source come from the user or from a file, and must not reach a terminal as commands."""
    return _CONTROL.sub("?", "\n\n".join(filter(None, map("\n".join, blocks))))


def report_text(record: Record, is_full: bool = False) -> str:
    outline = Outline(record)
    opening = [
        outline.verdict + (f":  {outline.verdict_code}" if outline.verdict_code else ""),
        *paragraph(outline.summary),
    ]
    detail = [_lines(outline, outline.main), _modules(outline.main), _shapes(outline.main)] if outline.main else []
    notes = [line for note in (outline.caveat, *record.notices, *record.gaps) for line in paragraph(note)]
    if outline.out_of_memory and not is_full:
        first, *others = outline.findings
        faults = [finding for finding in others if finding.severity == "problem" and finding.is_fault]
        return joined(
            [
                opening,
                *map(finding_lines, [first, *faults[:1]]),
                paragraph(f"{outline.next_step} {_REST}".strip()),
                notes,
            ]
        )
    held = [holder for holder in record.holders if outline.main and holder.device == outline.main.name][:5]
    holders = ["Held at the end:", *holder_rows(held)] if held else []
    return joined(
        [
            opening,
            *map(finding_lines, outline.findings),
            paragraph(outline.next_step),
            table([[cell.replace("`", "") for cell in row] for row in training_table.rows(record.training)], right=[1]),
            table(outline.host_rows, right=[1, 2, 3, 4]) if outline.host_rows else [],
            _devices(outline),
            *detail,
            holders,
            ["Held outside tensors:", *holder_rows(record.host_holders[:5])] if record.host_holders else [],
            notes,
        ]
    )


def finding_lines(finding: Finding) -> list[str]:
    message = f"{finding.severity.capitalize()} ({finding.code}): {finding.message}" if finding.message else ""
    return [*paragraph(message), *paragraph(f"Fix: {finding.fix}" if finding.fix else "")]


def holder_rows(holders: Iterable[Holder]) -> list[str]:
    rows = [(size(holder.bytes), holder.path, holder_remark(holder)) for holder in holders]
    return table(rows, right=[0], indent="  ")


def holder_remark(holder: Holder) -> str:
    graphs = "more may be in its graphs" if holder.graph_bytes is None else f"{size(holder.graph_bytes)} through graphs"
    also = f"also held by {', '.join(holder.shared_with)}" if holder.shared_with else ""
    return "; ".join(filter(None, [holder.what, graphs if holder.graph_bytes != 0 else "", also]))


def _devices(outline: Outline) -> Iterator[str]:
    rows = [("device", "peak", "of", *CATEGORIES)]
    for focus in outline.devices:
        parts = (
            [size(count) for _, count in focus.moment.parts.items()] if focus.moment else ["unknown"] * len(CATEGORIES)
        )
        rows.append((focus.name, focus.peak, size(focus.device.capacity), *parts))
    if outline.devices:
        yield from table(rows)
    for focus in outline.devices:
        is_peak = focus.moment is None or focus.moment.bytes == focus.device.peak
        yield f"{focus.name}: {focus.change}" + ("" if is_peak else f" · breakdown {focus.when}")
        if gpu := focus.device.card:
            whole = ", ".join(f"{name} {size(count)}" for _, name, count in gpu_parts(gpu))
            yield from paragraph(
                f"whole GPU now: {whole}{f' ({gpu.unknown_because})' if gpu.unknown_because else ''}", "  "
            )


def _lines(outline: Outline, focus: Focus) -> list[str]:
    rows = [(row.parts.total, f"line {row.number}", row.text.strip()) for row in outline.cell_lines(focus) if row.parts]
    rows += [(parts.total, label, source.text) for label, source, parts in outline.other_lines(focus)[:3]]
    if not rows:
        return []
    if before := outline.before_cell(focus):
        rows.append((before.total, "from earlier", ""))
    least = 0.01 * (focus.moment.bytes if focus.moment else 0)
    shown = [
        (size(count), label, shortened(text, 160))
        for count, label, text in sorted(rows, reverse=True)[:8]
        if count >= least
    ]
    return [f"Lines, on {focus.name} {focus.when}:", *table(shown, right=[0], indent="  ")]


def _shapes(focus: Focus) -> list[str]:
    rows = table(focus.shapes, right=[0], indent="  ")
    return ["Largest tensors:", *rows, *paragraph(focus.details.grows_with, "  ")] if rows else []


def _modules(focus: Focus) -> list[str]:
    rows = [
        (size(share.bytes), "  " * share.depth + share.path, share.kind) for share in chief_modules(focus.modules, 8)
    ]
    return ["Modules:", *table(rows, right=[0], indent="  ")] if rows else []
