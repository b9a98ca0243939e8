"""Memory in other processes that the cell started: loader-workers and child-process."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.record import python_commands
from gpumagic.record.report import HOST, Children
from gpumagic.record.trace import ChildTrace, DataObjects, Trace
from gpumagic.record.units import size


class Workers(NamedTuple):
    copied_data: DataObjects | None


class Child(NamedTuple):
    is_python: bool
    measuring_command: str | None


def listed_children(trace: Trace) -> tuple[Children, ...]:
    """Without shells and other small helpers."""
    return tuple(
        child.children
        for child in trace.host.children
        if child.children.peak >= thresholds.NOTEWORTHY_BYTES or child.children.gpu_peak or _is_users_python(child)
    )


def loader_workers(evidence: Evidence) -> Iterator[Cause]:
    for child in evidence.trace.host.children:
        if child.children.kind != "loader":
            continue
        workers, data = child.children, child.data
        if not replace(workers, start=0).is_large:  # Persistent workers may have filled up in an earlier cell.
            continue
        per_worker = (workers.peak if child.copied is None else child.copied) / workers.count
        is_copies = data is not None and 4 * data.bytes >= per_worker
        is_copies &= child.copied is None or 2 * child.copied >= workers.peak
        host = evidence.trace.devices.get(HOST)
        batches = (host.peak or 0) - (host.start or 0) if host else 0
        if not is_copies and workers.peak <= thresholds.BATCHES_IN_A_WORKER * batches * workers.count:
            continue
        where = f" started on {place}" if (place := evidence.place(child.site)) else ""
        message = f"The {workers.label}{where} took up to {size(workers.peak)} of host memory of their own."
        if data and is_copies:
            how = "Reading an object writes to its reference count, so" if child.copied else "In time,"
            message += (
                f" `{data.path}` has {data.entries:,} `{data.entry_type}` objects with about {size(data.bytes)}."
                f" {how} each worker gets its own copy of them."
            )
        elif child.copied is not None and 2 * child.copied < workers.peak:
            message += " Most of it is memory that they allocated themselves, as the data set's code ran."
        severity = evidence.severity_on_the_host(workers.peak)
        finding = evidence.finding(
            "loader-workers", severity, message, device=HOST, site=child.site, count=workers.peak
        )
        yield Cause("loader-workers", finding, child.site, details=Workers(data if is_copies else None))


def child_process(evidence: Evidence) -> Iterator[Cause]:
    found = [child for child in evidence.trace.host.children if child.children.kind != "loader"]
    launcher = next(
        (child for child in found if _is_users_python(child) and python_commands.is_launcher(child.command)), None
    )
    for child in found:
        children = child.children
        is_told_elsewhere = child is launcher or python_commands.is_measured(child.command)
        if is_told_elsewhere or not (children.is_large or _is_users_python(child)):
            continue
        gpu = f", and {size(children.gpu_peak)} of GPU memory" if children.gpu_peak else ""
        where = f", started on {place}," if not children.start and (place := evidence.place(child.site)) else ""
        message = (
            f"{children.label}{where} took at least {size(children.peak)} of host memory{gpu}. "
            "The tensors of another process are not in this report."
        )
        severity = evidence.severity_on_the_host(children.peak)
        finding = evidence.finding(
            "child-process", severity, message, device=HOST, site=child.site, count=children.peak
        )
        is_python = _is_users_python(child) or children.kind == "pool"
        command = python_commands.measuring((launcher or child).command) if _is_users_python(child) else None
        yield Cause("child-process", finding, child.site, details=Child(is_python, command))


def _is_users_python(each: ChildTrace) -> bool:
    is_python = each.children.kind == "command" and python_commands.is_python(each.command)
    return is_python and not python_commands.is_tool(each.command)
