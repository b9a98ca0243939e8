"""What a report says, and in what order, apart from how it looks."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from gpumagic.display.host_outline import host_rows, host_verdict
from gpumagic.record.report import (
    CATEGORIES,
    HOST,
    Device,
    Failure,
    Finding,
    Group,
    LineShare,
    ModuleShare,
    Moment,
    Parts,
    Record,
    Shaped,
    Source,
    WholeGpu,
)
from gpumagic.record.units import MiB, assuming, plural, shape, size

_STEP_NOUNS = {
    "optimizer": ("optimizer step", ""),
    "backward": ("backward pass", "backward passes"),
    "module": ("module call", ""),
}
_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer's update"}
_UNKNOWN = "Unknown whether it fits, because the simulation did not reach the end. Until it stopped, the peak was"
_MOST_CELL_LINES = 16
_ON_THE_HOST = ("host-retained", "host-growth", "loader-workers", "child-process")


@dataclass(frozen=True)
class Focus:
    """A device, with the instant that the report explains: the failure, the peak, or the fullest seen."""

    name: str
    device: Device
    moment: Moment | None
    when: str
    lines: tuple[LineShare, ...]
    modules: tuple[ModuleShare, ...]
    details: Device | Failure
    """Has the shapes and the inherited bytes of that instant."""

    @property
    def peak(self) -> str:
        return f"{'' if self.device.exact else '≥ '}{size(self.device.peak)}"

    @property
    def made(self) -> int | None:
        """The part of the instant that this run made."""
        if self.details.inherited is None or self.moment is None:
            return None
        return self.moment.bytes - self.details.inherited

    @property
    def shapes(self) -> list[tuple[str, str, str]]:
        """Size, shape and name of the largest tensors, and of the model's inputs."""
        least = 0.02 * (self.moment.bytes if self.moment else 0)
        details = self.details
        described = [
            (size(group.bytes), _shape_of_group(group), group.words.replace("`", "")) for group in details.groups
        ]
        rows = [(form, form.name) for form in details.tensors if form.bytes * form.count >= least and not described]
        rows += [(form, f"input {form.name}") for form in details.inputs[:4] if rows or described]
        rows += [(form, f"usual input {form.name}") for form in details.usual_inputs[:4]]
        return described + [(size(form.bytes * form.count), _shape_of(form), name.strip()) for form, name in rows]

    @property
    def change(self) -> str:
        device = self.device
        resident = f" · process RSS {size(device.rss.end)}" if device.rss else ""
        reserved = f" · reserved {size(device.reserved_peak)}" if device.reserved_peak is not None else ""
        return f"start {size(device.start)} · end {size(device.end)}{reserved}{resident}"


@dataclass(frozen=True)
class CellLine:
    """`number` is None for a run of lines that are left out."""

    number: int | None
    text: str
    parts: Parts | None = None
    is_marked: bool = False


class Outline:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.devices = [_focus(record, name, device) for name, device in record.devices.items()]
        self.main = max(self.devices, key=self._interest, default=None)
        self.out_of_memory = next((finding for finding in record.findings if finding.is_failure), None)
        self.host_verdict = "" if self.out_of_memory else host_verdict(record)
        self.host_rows = host_rows(record)

    def _interest(self, focus: Focus) -> tuple[bool, int, bool, float]:
        """A GPU that the cell worked on comes before the CPU, even if it never rose above its start."""
        device, failure = focus.device, self.record.failure
        peak, rise = device.peak or 0, (device.peak or 0) - (device.start or 0)
        if focus.name == HOST:
            gpus = max((device.peak or 0 for name, device in self.record.devices.items() if name != HOST), default=0)
            if rise > max(20 * gpus, 64 * MiB):
                rank = 4
            elif rise >= min(MiB, gpus):
                rank = 2
            else:
                rank = 0
        else:
            rank = 1 if device.is_idle else 3
        return failure is not None and failure.device == focus.name, rank, rise > 0, peak / (device.capacity or 1)

    def matters(self, focus: Focus) -> bool:
        """Whether a device deserves more than its one line of totals."""
        rises = [(shown.device.peak or 0) - (shown.device.start or 0) for shown in (focus, self.main or focus)]
        return focus is self.main or rises[0] > (0.05 * rises[1] if focus.name == HOST else 0)

    @property
    def verdict(self) -> str:
        if self.out_of_memory:
            headline = self.out_of_memory.message.partition(". It asked")[0]
            return f"Predicted: {headline[:1].lower()}{headline[1:]}" if self.record.simulated else headline
        if self.host_verdict:
            return self.host_verdict
        if self.main is None or self.main.device.peak is None:
            if self.record.simulated and self.record.is_complete:
                return "Predicted: no GPU is used"
            return "No prediction" if self.record.simulated else "Nothing could be measured"
        name, device = self.main.name, self.main.device
        capacity = f" of {size(device.capacity)}" if device.capacity and name != HOST else ""
        if device.peak == device.start and not self.record.simulated:
            if name != HOST and not device.is_idle:
                return f"Peak {size(device.peak)}{capacity} on {name}. No rise above what it had at the start"
            return f"No rise above the {size(device.start)} already on {name}"
        when = device.fullest_seen.when if device.at_peak and device.fullest_seen else ""
        if not when and device.peak_step:
            when = f"step {device.peak_step:,}"
        where = [f"in {when}"] if when else []
        if device.peak_line:
            where.append(f"at line {device.peak_line}")
        if self.record.assumptions and self.record.is_complete:
            peak = f"{self.main.peak}{capacity} on {name}"
            return f"Unknown whether it fits: the predicted peak is {peak}. {assuming(self.record.assumptions)}"
        opening = "Peak"
        if self.record.simulated:
            opening = "Predicted to fit: peak" if self.record.is_complete else _UNKNOWN
        own, old = self.main.made, device.inherited
        if own and old and 10 * old >= (device.peak or 0):
            split = f" ({size(own)} made by this run, {size(old)} inherited)"
        else:
            split = ""
        if name.startswith("cuda") and device.capacity and (device.peak or 0) > device.capacity:
            room = size(device.capacity)
            return f"Peak {self.main.peak} on {name}, which has only {room}. The rest spilled into host memory"
        words = f"{opening} {self.main.peak}{capacity} on {name}{split}"
        return f"{words}, {' '.join(where)}" if where else words

    @property
    def verdict_code(self) -> str:
        failure = self.record.failure
        if failure and failure.moment.source:
            return failure.moment.source.text
        line = failure.moment.line if failure else self.main and self.main.device.peak_line
        is_about_a_line = not (self.host_verdict or self.record.assumptions)
        return self.text_of(line).strip() if line and is_about_a_line else ""

    @property
    def summary(self) -> str:
        record = self.record
        if self.out_of_memory:
            old = self.main.details.inherited if self.main and self.main.moment else None
            is_much = old and self.main and self.main.moment and 10 * old >= self.main.moment.bytes
            inherited = f" {size(old)} was there before the cell began." if is_much else ""
            return "It asked" + self.out_of_memory.message.partition(". It asked")[2] + inherited
        facts = []
        device = self.main.device if self.main and not self.host_verdict else None
        if device and device.start and (rise := (device.peak or 0) - device.start):
            facts.append(f"{size(rise)} above the start")
        if record.step_kind and record.steps is not None:
            facts.append(plural(record.steps, *_STEP_NOUNS[record.step_kind]))
        if record.seconds is not None and not record.simulated:
            facts.append(f"{record.seconds:,.1f} s" if record.seconds >= 1 else f"{record.seconds * 1000:.0f} ms")
        return " · ".join([*facts, *([f"stopped by {record.error}"] if record.error else [])])

    @property
    def findings(self) -> list[Finding]:
        """After a failure the cause with the fix to try comes first, and no fix is given twice."""
        failed = self.out_of_memory
        others = [finding for finding in self.record.findings if finding is not failed]
        if failed is None and self.host_verdict:  # What explains the headline comes first.
            return sorted(others, key=lambda finding: (finding.severity != "problem", finding.code not in _ON_THE_HOST))
        if failed is None:
            return others
        cause = next((finding for finding in others if finding.fix and failed.fix.startswith(finding.fix)), None)
        first = dataclasses.replace(cause, fix=failed.fix) if cause else dataclasses.replace(failed, message="")
        return [first, *(finding for finding in others if finding is not cause)]

    @property
    def caveat(self) -> str:
        focus = self.main
        if focus is None or focus.moment is None or focus.device.at_peak or self.record.failure:
            return ""
        return (
            f"The peak came outside the detailed window, which first closed {self.record.detail_ended or 'early'}. The "
            f"breakdown is of {size(focus.moment.bytes)}, {focus.when}. `--detail all` follows the whole cell."
        )

    @property
    def next_step(self) -> str:
        has_fix = any(finding.changes and finding.is_fault for finding in self.record.findings)
        has_run_out = self.out_of_memory and self.out_of_memory.device != HOST
        if self.record.cell.is_script:
            return ""
        return "`%gpufix` writes the corrected cell, and checks it in a simulation." if has_fix or has_run_out else ""

    def text_of(self, line: int) -> str:
        cell = self.record.cell
        return cell.lines[line - cell.first] if 0 <= line - cell.first < len(cell.lines) else ""

    def cell_lines(self, focus: Focus) -> list[CellLine]:
        """A long cell keeps the lines that matter, and their neighbours."""
        made: defaultdict[int | None, list[Parts]] = defaultdict(list)
        for share in focus.lines:
            made[share.line].append(share.parts)
        cell = self.record.cell
        marked = focus.moment.line if focus.moment else None
        numbers = range(cell.first, cell.first + len(cell.lines))
        parts = {line: _sum(shares) for line, shares in made.items() if line in numbers}
        if not parts:
            return []
        chief = sorted(parts, key=lambda line: (line != marked, -parts[line].total))[: _MOST_CELL_LINES // 2]
        near = {line + step for line in (*chief, marked) if line for step in (-1, 0, 1)}
        rows: list[CellLine] = []
        for number in numbers:
            if len(numbers) <= _MOST_CELL_LINES or number in near:
                rows.append(
                    CellLine(number, shortened(self.text_of(number), 2000), parts.get(number), number == marked)
                )
            elif not rows or rows[-1].number is not None:
                rows.append(CellLine(None, "…"))
        return rows

    def before_cell(self, focus: Focus) -> Parts | None:
        return next((share.parts for share in focus.lines if share.line is None and share.source is None), None)

    def other_lines(self, focus: Focus) -> list[tuple[str, Source, Parts]]:
        """The user's lines in earlier cells and in their own modules."""
        made: defaultdict[Source, list[Parts]] = defaultdict(list)
        cell = self.record.cell
        for share in focus.lines:
            if share.source and (share.source.file != cell.file or share.source.line != share.line):
                made[share.source].append(share.parts)
        sums = {source: _sum(shares) for source, shares in made.items()}
        largest_first = sorted(sums, key=lambda source: -sums[source].total)
        return [(label_of(source), source, sums[source]) for source in largest_first]


def shortened(code: str, most: int) -> str:
    """Both ends of a line say more than its middle."""
    return code if len(code) <= most else f"{code[: most // 2 - 2]} … {code[-(most // 2 - 1) :]}"


def _shape_of(form: Shaped) -> str:
    one = f"{shape(form.shape)} {form.dtype}"
    return f"{form.count:,} x {one}" if form.count > 1 else one


def _shape_of_group(group: Group) -> str:
    if group.shape is None:
        return plural(group.count, "copy", "copies") if group.is_copy else plural(group.count, "tensor")
    one = f"{shape(group.shape)} {group.dtype}"
    return f"{group.count:,} x {one}" if group.count > 1 else one


def label_of(source: Source) -> str:
    name = source.file.replace("\\", "/").rpartition("/")[2] if source.cell is None else f"cell {source.cell}"
    return f"{name}, line {source.line}"


def gpu_parts(gpu: WholeGpu) -> list[tuple[str, str, int | None]]:
    """Colour, name and bytes. They add up to the GPU, with whatever cannot be told apart as one part."""
    parts = [("tensors", "tensors", gpu.tensors), ("cache", "cache", gpu.cache)]
    if gpu.this_process is not None:
        parts += [
            ("context", "context and libraries", gpu.context),
            ("others", "other processes", gpu.other_processes),
        ]
    else:
        rest = None if gpu.used is None else max(0, gpu.used - (gpu.tensors or 0) - (gpu.cache or 0))
        parts.append(("context", "context, libraries and other processes", rest))
    if gpu.total is not None and gpu.used is not None and gpu.free is not None and gpu.total > gpu.used + gpu.free:
        parts.append(("driver", "reserved by the driver", gpu.total - gpu.used - gpu.free))
    return [*parts, ("free", "free", gpu.free)]


def chief_modules(modules: tuple[ModuleShare, ...], most: int) -> list[ModuleShare]:
    """The largest, in tree order. A parent is at least as large as its child, so none is left without one."""
    kept = set(sorted(modules, key=lambda module: (-module.bytes, module.depth))[:most])
    return [module for module in modules if module in kept]


def _focus(record: Record, name: str, device: Device) -> Focus:
    if record.failure and record.failure.device == name:
        return Focus(
            name=name,
            device=device,
            moment=record.failure.moment,
            when="at the failure",
            lines=record.failure.lines,
            modules=record.failure.modules,
            details=record.failure,
        )
    moment = device.fullest_seen
    when = "at the peak"
    if moment and device.at_peak is None:
        when = f"at the fullest moment{f' of {moment.when}' if moment.when else ' seen in detail'}"
    elif moment and moment.phase:
        when += f", in {_PHASES[moment.phase]}"
    return Focus(name, device, moment, when, device.lines, device.modules, device)


def _sum(many: list[Parts]) -> Parts:
    return Parts(*(sum(getattr(parts, category) for parts in many) for category in CATEGORIES))
