"""One measurement from start to stop. Whatever goes wrong in here becomes a gap in the report."""

import dataclasses
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, ClassVar, NamedTuple

import torch

from gpumagic.capture.budget import Budget
from gpumagic.capture.calls.called_modules import Models
from gpumagic.capture.calls.detail_window import REPEATS, SUBJECT, Window
from gpumagic.capture.calls.dozing import Dozing
from gpumagic.capture.calls.late_calls import LateCalls
from gpumagic.capture.calls.measured_code import MeasuredCode
from gpumagic.capture.calls.optimizer_steps import OptimizerSteps
from gpumagic.capture.calls.sites import Sites
from gpumagic.capture.calls.tracer import Listeners
from gpumagic.capture.failure_watch import FailureWatch
from gpumagic.capture.meter import Meter
from gpumagic.capture.probes import Probes
from gpumagic.capture.ticker import Ticker
from gpumagic.capture.weights.freeze_faults import FreezeFaults
from gpumagic.capture.weights.untrained import Untrained
from gpumagic.capture.weights.weight_watch import WeightWatch
from gpumagic.internals import autograd, call_stack, clock, collector, cuda, interrupts, user_code
from gpumagic.internals.dynamo import has_compiled, hide_from_compiler
from gpumagic.record.census import Census, ModuleNames, Storage
from gpumagic.record.gaps import Gaps, faults_ignored
from gpumagic.record.trace import (
    BEFORE,
    NEVER,
    Boundary,
    DeviceTrace,
    HostTrace,
    Label,
    LibraryState,
    LossGraph,
    Site,
    Trace,
    Watched,
)
from gpumagic.record.units import MiB

_LATER_STEP, _LATER_STEPS = Budget(1, 0.3), Budget(2, 0.3)
_MOST_RISES, _RISE, _LEAST_RISE = 3, 1.5, 8 * MiB
_STEPS_CHECKED = 3
_SLOW_WALK, _COST_RATIO = 0.004, 20
_STEP = Boundary("step")
_TRAINING = "what was trained"


class Observers(NamedTuple):
    """Looks at the program's objects, from the frame that is running and from a backward pass's losses."""

    look: Callable[[FrameType], Census]
    read_graph: Callable[[Sequence[Any]], LossGraph | None]
    read_library_state: Callable[[Sequence[FrameType]], LibraryState]
    """From running frames, outermost first."""
    resident: Callable[[], int] = int
    at_rest: Callable[[], None] = lambda: None
    """Called often in the cell's thread, at moments when it is safe to look."""


class Recording:
    """`in_background` is called from another thread a few times a second. Without it, meters get no ticks either.

    Without `observers` it only counts, and there is no detailed window.
    """

    _running: ClassVar[list["Recording"]] = []

    def __init__(
        self,
        code: MeasuredCode,
        budget: Budget,
        meters: Iterable[Meter],
        gaps: Gaps,
        observers: Observers | None,
        in_background: Callable[[], object] | None = None,
    ) -> None:
        self._code, self._meters, self._gaps, self._in_background = code, list(meters), gaps, in_background
        self._models = Models()
        self._sites = Sites(code, self._models)
        listeners = Listeners(
            before_backward=lambda: self._tell("before_backward"),
            after_backward=self._after_backward,
            on_boundary=self._on_boundary,
            on_fault=functools.partial(gaps.fault, SUBJECT),
            read_graph=observers.read_graph if observers else lambda losses: None,
            read_settings=lambda frame: self._library_state_in(list(call_stack.stack(frame))[::-1]),
            after_line=next((meter.after_line for meter in self._meters if meter.reads_lines), None),
        )
        self._observers = observers
        self._window = Window(self._sites, budget, gaps, listeners)
        self._dozing = Dozing(self._window, self._events, lambda: self.steps.count)
        self._budget, self._next_tick = budget, 0.0
        self.steps = OptimizerSteps(self._sites, gaps, self._before_step, self._on_step)
        self._probes = observers and Probes(observers.look, self._level, lambda: self.steps.count, observers.resident)
        self._late_calls, self._freeze_faults = LateCalls(self._on_late_call), FreezeFaults(self._models)
        self._untrained = Untrained(self._window.tracer.unregistered)
        self.weights = WeightWatch(self._models, self._window.tracer.flags)
        self._models.on_first_call = self._before_first_call if observers else lambda model: None
        self._rises_left, self._rise_to_beat = _MOST_RISES, 0.0
        self._first_node = autograd.next_node_number()
        self._thread = threading.get_ident()
        self.undo = ExitStack()
        self._ticker: Ticker | None = None
        self._failure = FailureWatch(self._sites, lambda: self.steps.count)
        self._devices: dict[str, DeviceTrace] = {}
        self._idle_gpus: dict[str, int] = {}
        self._seconds = 0.0

    @classmethod
    def check_thread(cls) -> None:
        if any(other._thread != threading.get_ident() for other in cls._running):
            raise RuntimeError(
                "Another thread is already measuring, and PyTorch has one peak counter per device. "
                "Measure once around both threads, or wait for that measurement to end."
            )

    def start(self, frame: FrameType | None = None) -> None:
        """`frame` is the measured code's, if that is already running."""
        with interrupts.interrupts_deferred(), collector.collector_paused():
            for outer in self._running:
                outer._close_window("when a measurement inside this one began")
            self._running.append(self)
            self.undo.callback(self._running.remove, self)
            with self._gaps.guard("optimizer steps"):
                self.undo.callback(self.steps.watch())
            with self._gaps.guard("readings between optimizer steps"):
                is_main = threading.current_thread() is threading.main_thread()
                if self._in_background:
                    self._ticker = Ticker(self._in_background, self._on_tick if is_main else None)
                    self.undo.callback(self._ticker.stop)
            for meter in self._meters:
                meter.on_shortage = self._failure.on_shortage
            self._tell("start")
            self._seconds = -time.perf_counter()
            self.undo.callback(self._late_calls.stop)
            self.undo.callback(self._freeze_faults.stop)
            if self._observers:
                self._window.open([frame] if frame else [])
            else:
                self._close_window("at the start")

    def stop(self, error: BaseException | None) -> None:
        with interrupts.interrupts_deferred(), collector.collector_paused():
            self._seconds += time.perf_counter()
            self._wake()
            self._close_window(None, isinstance(error, KeyboardInterrupt))
            self._tell("stop")
            self.undo.close()
            if error is not None:
                with self._gaps.guard("where the cell failed"):
                    self._failure.read(error, self._library_state_in)
            shortage = self._failure.shortage
            for meter in self._meters:
                with self._gaps.guard(meter.subject):
                    meter.failed = shortage.device if shortage else None
                    self._devices |= meter.devices()
                    if shortage or meter.is_simulated:
                        self._idle_gpus |= meter.idle_gpus()

    @property
    def is_running(self) -> bool:
        return self in self._running

    def abandon(self) -> None:
        """Take everything away, from whatever state it is in, and read nothing."""
        with interrupts.interrupts_deferred():
            for undo in (self._window.abandon, *(meter.abandon for meter in self._meters[::-1]), self.undo.close):
                with faults_ignored():
                    undo()

    @classmethod
    def abandon_all(cls) -> None:
        for recording in cls._running[::-1]:
            recording.abandon()

    def figures(self, device: str) -> DeviceTrace | None:
        return self._devices.get(device)

    def trace(self, names: ModuleNames, storages: Sequence[Storage], host: HostTrace | None = None) -> Trace:
        """`names` and `storages` are from a look at the variables after `stop`."""
        watched: list[Watched] = []
        with self._gaps.guard(_TRAINING):
            watched = self.weights.results(bool(self.steps.count or self._window.tracer.calls.backwards))
        activity = self._window.activity(
            self._models.names(names), [*self._freeze_faults.found.values(), *self._untrained.faults()]
        )
        devices = dict(self._devices)
        for meter in self._meters:
            for device in meter.ledgers.keys() & meter.window_peaks.keys() & devices.keys():
                with self._gaps.guard(f"what the peak on {device} is made of"):
                    devices[device] = self._with_detail(meter, device, storages)
        runs, failure = self.steps.runs(), self._failure
        sites = [*activity.sites, *failure.sites(), *(run.idle_site for run in runs)]
        sites += [flag.site for seen in watched for flag in seen.flags]
        if host:
            sites += [host.site, *(child.site for child in host.children)]
        files = {site.file for site in sites if site and site.file} | {self._code.text.file}
        return Trace(
            devices=devices,
            optimizer_steps=self.steps.count,
            activity=activity,
            cell=self._code.text,
            sources={file: self._code.source(file) for file in files},
            seconds=self._seconds,
            detail_ended=self._window.ended,
            error=failure.error,
            step_nodes=list(self.steps.nodes),
            first_node=self._first_node,
            optimizers=runs,
            weights=watched,
            shortage=failure.shortage,
            was_caught=failure.was_caught,
            caught=failure.survived,
            error_site=failure.error_site,
            idle_gpus=self._idle_gpus,
            refused_flag=failure.refused_flag,
            rounds=self._probes.rounds() if self._probes else (),
            scene=failure.scene,
            libraries=self._library_state_in(()),
            allocator_function=cuda.allocator_settings_function(),
            host=host or HostTrace(),
        )

    def _with_detail(self, meter: Meter, device: str, storages: Sequence[Storage]) -> DeviceTrace:
        ledger, window, known = meter.ledgers[device], self._window, self._devices[device]
        for tag in self._models.tags:
            if tag.device == device:
                ledger.label(tag.time, tag.address, tag.size, tag.label)
        for storage in storages:
            # Of an older lender, the ledger has only the part that no weight lies in.
            if storage.device == device and storage.role and not (storage.lent and storage.address in known.older):
                if meter.closed_at is None or storage.role == "other":  # A workspace stays where it is.
                    ledger.label(NEVER - 1, storage.address, storage.size, Label(storage.role))
                elif storage.address in known.older and storage.role != "gradients":
                    ledger.label(BEFORE, storage.address, storage.size, Label(storage.role))
        if ledger.lacks_addresses:
            for storage in storages:
                if storage.device == device and storage.address:
                    ledger.label(NEVER - 1, storage.address, storage.size, None)
        site_at = functools.partial(window.tracer.site_at, device)
        if window.cut_short:
            detail, end = ledger.detail(site_at, None, window.end), window.end
        else:
            detail, end = ledger.detail(site_at, meter.window_peaks[device]), meter.closed_at or NEVER
        return dataclasses.replace(known, detail=dataclasses.replace(detail, end=end))

    def _tell(self, event: str) -> None:
        for meter in self._meters:
            try:
                getattr(meter, event)()
            except Exception as error:
                self._gaps.fault(meter.subject, error)
                self._meters = [other for other in self._meters if other is not meter]
                with self._gaps.guard(meter.subject):
                    meter.abandon()

    def _before_first_call(self, model: torch.nn.Module) -> None:
        with self._gaps.guard(_TRAINING):
            self.weights.before_first_call(model)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._wake()
        if self._observers:
            with self._gaps.guard(_TRAINING):
                self.weights.before_step(optimizer)
        if self._window.is_open and self.steps.count < _STEPS_CHECKED:
            with self._gaps.guard("the checks of frozen weights"), self._models.alone() as is_alone:
                if is_alone:
                    self._freeze_faults.before_step(optimizer)
                    self._untrained.before_step(optimizer)

    def _after_backward(self) -> None:
        if self.steps.count < _STEPS_CHECKED and len(self._window.tracer.calls.backwards) <= 8 * _STEPS_CHECKED:
            with self._models.alone() as is_alone:
                if is_alone:
                    self._freeze_faults.after_backward()

    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._tell("step")
        self.weights.after_step(optimizer)
        self._on_boundary(_STEP)
        if self._window.is_open:
            self._window.step_times.append(clock.now())
            self._models.label_optimizer(optimizer)
            self._review_window()
        elif self._window.ended == REPEATS and not self._window.step_times:
            self._reopen(self._budget)  # Training has begun only now.
        else:
            self._reopen_if_risen()
            if self._ticker:
                self._ticker.may_ease = True  # The steps do the reading.
        self._tell_of_rest()

    def _tell_of_rest(self) -> None:
        if self._observers and self._is_at_rest():
            self._observers.at_rest()

    def peaks(self) -> dict[str, int]:
        """As of the last reading. Any thread may ask."""
        return {device: peak for meter in self._meters for device, peak in meter.peaks().items() if peak}

    def _is_at_rest(self) -> bool:
        """Whether the profiler may be restarted here."""
        return threading.get_ident() == self._thread and not autograd.is_in_backward() and self._running[-1:] == [self]

    def _level(self) -> int:
        return sum(meter.level() for meter in self._meters)

    def _on_boundary(self, boundary: Boundary) -> None:
        if self._probes and self._probes.is_due(boundary) and self._is_at_rest():
            with self._gaps.guard("how holders grow"):
                self._probes.read(boundary)

    def _on_late_call(self, model: int, is_new: bool) -> None:
        if is_new:
            self._reopen(_LATER_STEP if self.steps.count else self._budget)
        else:
            self._on_boundary(_call_of(model))

    def _reopen_if_risen(self) -> None:
        if self._rises_left and sum([meter.rise() for meter in self._meters]) > self._rise_to_beat:
            self._rises_left -= 1
            self._reopen(_LATER_STEPS)

    def _reopen(self, budget: Budget) -> None:
        if self._probes and self._window.can_reopen and self._is_at_rest():
            with (
                self._gaps.guard("the later breakdowns"),
                interrupts.interrupts_deferred(),
                collector.collector_paused(),
            ):
                self._late_calls.stop()
                now = clock.now()
                for meter in self._meters:
                    if meter.reopen(now):
                        meter.closed_at = None
                self._window.reopen(now, self.steps.count, self._events(), budget)

    @hide_from_compiler
    def _on_tick(self) -> None:
        # The call arrives between any two bytecodes: perhaps our own, or those of code that ours has called.
        if (began := time.monotonic()) < self._next_tick:
            return
        frames = call_stack.stack(sys._getframe(2))
        is_safe = not any(_is_recording(frame) for frame in frames) and not autograd.is_in_backward()
        if (spent := time.monotonic() - began) > _SLOW_WALK:  # The stack is very deep.
            self._next_tick = began + _COST_RATIO * spent
        if self._ticker:  # While lines are traced, most calls land in the tracer.
            self._ticker.is_impatient = self._window.is_open and not is_safe
        if is_safe:
            with self._gaps.guard("readings between optimizer steps"):
                self._tell("tick")
                if self._window.is_open:
                    self._review_window()
                else:
                    self._reopen_if_risen()
                self._tell_of_rest()
                if self._window.is_open and self._running[-1:] == [self] and self._dozing.on_tick():
                    self._after_statement(self._wake)

    def _events(self, is_exact: bool = False) -> int:
        if is_exact:
            self._level()
        return sum(meter.events() for meter in self._meters)

    def _wake(self) -> None:
        if self._window.is_dozing and self._is_at_rest():
            with self._gaps.guard(SUBJECT), interrupts.interrupts_deferred():
                self._dozing.wake()

    def _review_window(self) -> None:
        if threading.get_ident() == self._thread and not autograd.is_in_backward():
            reason = self._window.reason_to_close(self._events())
            if reason and all(meter.can_close_window() for meter in self._meters):
                self._close_window(reason)
                if reason == REPEATS:
                    self._after_statement(self._reopen_for_statement)

    def _reopen_for_statement(self) -> None:
        """What follows a loop of calls, such as joining its results, often makes the peak."""
        self._reopen(_LATER_STEP)

    def _after_statement(self, method: Callable[[], None]) -> None:
        frames = [frame for frame in call_stack.stack(sys._getframe()) if self._code.shift_of(frame.f_code) is not None]
        if frames and self._code.has_more_after(frames[-1]):
            reference = weakref.WeakMethod(method)
            call_stack.when_statement_ends(lambda: (alive := reference()) and alive())

    def _close_window(self, reason: str | None, interrupted: bool = False) -> None:
        if self._window.is_open:
            with interrupts.interrupts_deferred(), collector.collector_paused():
                self._window.close(reason, interrupted)
                self._window.tracer.flags.running = None
                with self._gaps.guard("which blocks are parameters, gradients and optimizer state"):
                    self._models.label_all()
                    for optimizer in self.steps.live_optimizers():
                        self._models.label_optimizer(optimizer)
                for meter in self._meters:
                    if meter.closed_at is None:
                        with self._gaps.guard(meter.subject):
                            meter.close_window()
                            meter.closed_at = self._window.end if reason else None
                self._freeze_faults.stop()
                self._rise_to_beat = _RISE * sum(meter.rise() for meter in self._meters) + _LEAST_RISE
                if reason and self._probes and self._window.can_reopen and not has_compiled():
                    with self._gaps.guard("the later breakdowns"):
                        self._late_calls.watch(self._models.weighted_roots(), self._window.tracer.calls.calls)

    def _library_state_in(self, frames: Sequence[FrameType]) -> LibraryState:
        with self._gaps.guard("the settings of libraries"):
            return self._observers.read_library_state(frames) if self._observers else LibraryState()
        return LibraryState()


@functools.cache
def _call_of(model: int) -> Boundary:
    return Boundary("call", Site(module=model))


if hasattr(os, "register_at_fork"):  # A DataLoader's workers would keep the tracer and the profiler for life.
    os.register_at_fork(after_in_child=Recording.abandon_all)


def _is_recording(frame: FrameType) -> bool:
    """Other parts of gpumagic do run the user's code: a line magic, `chunked`, a recomputed module."""
    return user_code.is_own_file(frame.f_code.co_filename, "capture", "internals", "retention")
