"""Measure a block of code."""

import dataclasses
import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Literal

from torch import nn

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.api.report import Report
from gpumagic.api.watching_host import WatchedHost
from gpumagic.capture.budget import DEFAULT_STEPS, Budget
from gpumagic.capture.calls.measured_code import MeasuredCode
from gpumagic.capture.gpu import oom_errors
from gpumagic.capture.gpu.accelerator_meter import OtherAcceleratorMeter
from gpumagic.capture.gpu.cuda_meter import GpuMeter
from gpumagic.capture.host.host_meter import HostMeter
from gpumagic.capture.meter import Meter
from gpumagic.capture.recording import Observers, Recording
from gpumagic.diagnose.assemble import diagnose
from gpumagic.fixes.advise import advise
from gpumagic.internals import accelerator, call_stack, collector, cuda, modules, tensors
from gpumagic.libraries import known
from gpumagic.record.cell_syntax import parse
from gpumagic.record.census import Census, Storage, owners
from gpumagic.record.gaps import Gaps
from gpumagic.record.names import stored_names
from gpumagic.record.report import HOST, Record, Resident
from gpumagic.record.trace import Trace
from gpumagic.record.units import MiB, size
from gpumagic.retention import heap, roots
from gpumagic.retention.loss_graph import read_loss_graph
from gpumagic.retention.observers import VariableScanner
from gpumagic.retention.roots import Root
from gpumagic.retention.take_census import quick_census, take_census
from gpumagic.workspace import Workspace

_NO_CENSUS = Census()
_READ_AT_THE_START = 64 * MiB
_RESIDENT = "the process's resident memory"
_INTERRUPTED = "The measurement was interrupted while it started or stopped, or this is a forked copy of its process."
_RELEASED = "The failed call's variables were released. `--keep-frames` keeps them for `%debug`."


def measure(
    *, detail: int | Literal["all"] = DEFAULT_STEPS, keep_frames: bool = False
) -> AbstractContextManager[Report]:
    """Measure a `with` block. The report is filled in when the block ends, even if it raises.

    `detail` is how many optimizer steps to follow line by line. After an out-of-memory error the failed frames'
    variables are released, unless `keep_frames` is set.
    """
    return _Block(Measurement(Budget.of(detail), keep_frames))


class Measurement:
    """A fault in here never reaches the measured code."""

    def __init__(self, budget: Budget, keep_frames: bool = False) -> None:
        self.report = Report()
        self._budget, self._keep_frames = budget, keep_frames
        self._gaps = Gaps()
        self._recording: Recording | None = None
        self._host: WatchedHost | None = None
        self._borrowed: list[Storage] = []
        self._scanner = VariableScanner(list)
        self._reassigned, self._notices = Census(), list[str]()
        self._follows_shortage = False

    def start(self, code: MeasuredCode, frame: FrameType | None, workspace: Workspace) -> None:
        """`frame` is the measured code's, if that is already running."""
        Recording.check_thread()
        gaps, namespace = self._gaps, workspace.without_frame()
        scanner = self._scanner = VariableScanner(namespace.variables, namespace.imported, with_host=True)
        with gaps.guard("what earlier runs left behind"):
            self._follows_shortage = bool(_earlier_shortages(workspace))
            self._notices = [] if self._keep_frames else release_earlier_failure(workspace)
            self._reassigned = scanner.before(stored_names(parse(code.text.lines)[1]))
        meters: list[Meter] = [GpuMeter(gaps)]
        with gaps.guard(OtherAcceleratorMeter.subject):
            if kind := accelerator.kind():
                meters.append(OtherAcceleratorMeter(gaps, kind))
        with gaps.guard(HostMeter.subject):
            older = heap.survey(scanner.frozen)
            self._borrowed = [storage for storage in older if storage.device == HOST and not storage.tracked]
            meters.append(HostMeter(gaps, older, heap.survey))
        with gaps.guard(_RESIDENT):
            self._host = WatchedHost(code, gaps, scanner.while_running)
        with gaps.guard("everything"):
            host = self._host
            observers = Observers(
                scanner.while_running,
                read_loss_graph,
                lambda frames: known.read(frames, namespace.namespace),
                *((host.resident, host.at_rest) if host else ()),
            )
            self._recording = Recording(
                code, self._budget, meters, gaps, observers, host.in_background if host else bool
            )
            if host:
                host.attach(self._recording)
            with gaps.guard("what was trained"):
                self._recording.weights.before_cell(_small_models(workspace) if "(" in "".join(code.text.lines) else [])
            self._recording.undo.callback(scanner.watch_optimizers())
            self._recording.start(frame)

    def abandon(self) -> None:
        """After an interrupt, which may have come at any moment of starting or stopping."""
        if self._recording is not None:
            self._recording.abandon()
        self._recording = None
        self.report._finished = self.report._finished or _empty_record(self._gaps, _INTERRUPTED)

    @keeps_nothing_on_failure
    def stop(self, workspace: Workspace, error: BaseException | None) -> None:
        try:
            self._stop(workspace, error)
        finally:
            self.abandon()

    def _stop(self, workspace: Workspace, error: BaseException | None) -> None:
        gaps, recording, record, trace = self._gaps, self._recording, None, None
        if recording is not None and recording.is_running:
            # The collector would hide leaks through cycles.
            with gaps.guard("everything"), collector.collector_paused():
                recording.stop(error)
                host, resident, limit = None, None, None
                with gaps.guard(_RESIDENT):  # Before the search for holders, which takes memory itself.
                    host, resident, limit = self._host.finish() if self._host else (None, None, None)
                census = self._look(recording, workspace, error)
                trace = self._with_host(recording.trace(census.modules, census.storages, host), census, resident, limit)
                trace = dataclasses.replace(
                    trace,
                    reassigned=self._reassigned,
                    earlier=workspace.earlier_cells(),
                    follows_shortage=self._follows_shortage,
                )
                record = advise(diagnose(trace, census, gaps), gaps)
        record = record or _empty_record(gaps, *([] if list(gaps) else [_INTERRUPTED]))
        if error is not None and oom_errors.refusal_in(error) and not self._keep_frames:
            release_frames(error)
            self._notices.append(_RELEASED)
        record = dataclasses.replace(record, notices=(*record.notices, *self._notices))
        self.report._finished, self.report._trace = record, trace

    def _look(self, recording: Recording, workspace: Workspace, error: BaseException | None) -> Census:
        with self._gaps.guard("who holds the memory"):
            host = recording.figures(HOST)
            tracked = host.end - _total(self._borrowed) if host and host.end is not None and host.exact else None
            try:
                found = [*roots.of_error(error, workspace.frame), *workspace.roots()]
                return take_census(
                    found,
                    cuda.live_blocks(),
                    tracked,
                    recording.steps.optimized,
                    once_frozen=self._scanner.frozen,
                    with_host=True,
                )
            except KeyboardInterrupt:
                self._gaps.add("Missing from this report: who holds the memory (the search was interrupted).")
        return _NO_CENSUS

    def _with_host(self, trace: Trace, census: Census, resident: Resident | None, limit: int | None) -> Trace:
        host = trace.devices.get(HOST)
        if host is None or host.end is None:
            return trace
        alive = {storage.address for storage in census.storages if storage.device == HOST}
        # No allocator reports the end of borrowed memory.
        if census is not _NO_CENSUS:
            gone = _total([storage for storage in self._borrowed if storage.address not in alive])
        else:
            gone = 0
        host = dataclasses.replace(host, end=max(host.end - gone, min(host.end, census.total(HOST))))
        host = dataclasses.replace(host, rss=resident, capacity=limit)
        return dataclasses.replace(trace, devices=trace.devices | {HOST: host})


def _small_models(workspace: Workspace) -> Iterator[nn.Module]:
    """Those that are quick to read. The others are read when they are first called, if they are."""
    left = _READ_AT_THE_START
    for model in filter(modules.is_module, (root.value for root in workspace.visible())):
        with tensors.undisturbed():
            count = sum(
                tensors.element_bytes(weight) for _, _, part in modules.tree(model) for weight in modules.weights(part)
            )
        if count <= left:
            left -= count
            yield model


def _empty_record(gaps: Gaps, *notes: str) -> Record:
    return Report._without_figures(*gaps, *notes, faults=tuple(gaps.faults))._record


def _total(storages: Sequence[Storage]) -> int:
    return sum(storage.size for storage in storages)


def release_frames(error: BaseException) -> None:
    """The traceback still prints, but its frames no longer hold tensors."""
    for cause in call_stack.causes(error):
        call_stack.clear_frames(cause)
    gc.collect()


def _earlier_shortages(workspace: Workspace) -> list[BaseException]:
    return [
        error for error in workspace.last_errors() if isinstance(error, BaseException) and oom_errors.refusal_in(error)
    ]


def release_earlier_failure(workspace: Workspace) -> list[str]:
    """An out-of-memory error that IPython keeps still fills the device. Returns what to tell the user."""
    errors = _earlier_shortages(workspace)
    held = quick_census([Root("", errors, "traceback"), *workspace.variables()]) if errors else Census()
    count = sum(
        held.storages[number].size for number, (holding, _) in owners(held).items() if holding.kind == "traceback"
    )
    for error in errors:
        release_frames(error)
    told = f"The traceback of an earlier out-of-memory error held {size(count)}, which was released first."
    return [f"{told} `--keep-frames` keeps it."] if count else []


class _Block(AbstractContextManager[Report]):
    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._is_used = False

    @keeps_nothing_on_failure
    def __enter__(self) -> Report:
        if self._is_used:
            raise RuntimeError("This measurement has been used. Call `gpumagic.measure()` again for each block.")
        self._is_used = True
        workspace = Workspace.of_caller()
        try:
            if workspace.frame:
                # A recording lives until the collector runs, and the frame's tensors must not.
                code = MeasuredCode.around(workspace.frame, workspace.without_frame().read)
                self._measurement.start(code, workspace.frame, workspace)
            return self._measurement.report
        except BaseException:
            self._measurement.abandon()
            raise

    @keeps_nothing_on_failure
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            self._measurement.stop(Workspace.of_caller(), error)
        finally:
            self._measurement.abandon()
