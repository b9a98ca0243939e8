"""Which lines and modules made the memory of one instant."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.timeline import Instant, parts_of
from gpumagic.record.report import Category, LineShare, ModuleShare, Source
from gpumagic.record.trace import NO_MODULE, Block, ModuleName, Site, SourceFile, Trace

Sizes = list[tuple[int, Category]]


def source_at(trace: Trace, file: str | None, line: int) -> Source | None:
    return line_in(file, trace.sources[file], line) if file in trace.sources and file is not None else None


def line_in(file: str, known: SourceFile, line: int) -> Source:
    return Source(file, known.cell, line, known.lines[line - 1].strip() if 0 < line <= len(known.lines) else "")


def source_of(trace: Trace, site: Site | None) -> Source | None:
    return source_at(trace, site.file, site.file_line) if site else None


def by_line(trace: Trace, instant: Instant) -> tuple[LineShare, ...]:
    """Largest first. Memory from before the cell has neither line nor source."""
    made: defaultdict[Site, Sizes] = defaultdict(list)
    for block, category in instant.blocks:
        made[block.site.lines_only if block.site else Site()].append((block.size, category))
    parts = {site: parts_of(iter(sizes)) for site, sizes in made.items()}
    shares = [LineShare(site.line, source_of(trace, site), share.total, share) for site, share in parts.items()]
    return tuple(sorted(shares, key=lambda share: -share.bytes)[: thresholds.MOST_LINES])


def module_of(block: Block) -> int:
    if block.label:
        return block.label.module
    return block.site.module if block.site else NO_MODULE


def lineage(names: Sequence[ModuleName], module: int) -> Iterator[int]:
    """The module, then its ancestors."""
    for _ in names:
        if module == NO_MODULE:
            return
        yield module
        module = names[module].parent


def by_module(trace: Trace, instant: Instant) -> tuple[ModuleShare, ...]:
    names = trace.activity.modules
    own: defaultdict[int, Sizes] = defaultdict(list)
    for block, category in instant.blocks:
        own[module_of(block)].append((block.size, category))
    inclusive: defaultdict[tuple[int, ...], Sizes] = defaultdict(list)
    for module, sizes in own.items():
        line = tuple(lineage(names, module))[::-1]
        for depth in range(len(line)):
            inclusive[line[: depth + 1]] += [(count, category) for category, count in parts_of(iter(sizes)).items()]
    parts = {line: parts_of(iter(sizes)) for line, sizes in inclusive.items()}
    kept = sorted(parts, key=lambda line: (-parts[line].total, len(line)))[: thresholds.MOST_MODULES]
    kept.sort(key=lambda line: [(-parts[line[: depth + 1]].total, line[depth]) for depth in range(len(line))])
    named = ((names[line[-1]], len(line) - 1, parts[line]) for line in kept)
    return tuple(ModuleShare(name.path, name.kind, depth, held.total, held) for name, depth, held in named)
