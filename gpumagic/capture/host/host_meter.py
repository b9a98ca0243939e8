"""Host memory: every allocation and free of PyTorch's CPU allocator."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import indexOf
from typing import ClassVar, Literal

import torch

from gpumagic.capture.host.host_threads import Event, ThreadRecorders
from gpumagic.capture.ledger import UNKNOWN, Ledger
from gpumagic.capture.meter import Meter
from gpumagic.capture.series import Series
from gpumagic.internals import clock, collector, cuda, interrupts, profiler
from gpumagic.record.census import Storage
from gpumagic.record.gaps import CLOCKS_DIFFER, Gaps, UnavailableError
from gpumagic.record.report import HOST
from gpumagic.record.trace import DeviceTrace

_EVERY_STEP_UNTIL = 32
"""Short loops get a timeline point per step. Longer ones are read less often, which costs less."""
_NANOSECONDS_UNREAD = 250_000_000
_STEPS_UNREAD = 1000
"""The profiler keeps a kilobyte for each event until it is read, and very short steps make many."""
_TICKS_BETWEEN_SLOW_READS = 5
_NO_ADDRESS = 1


class HostMeter(Meter):
    """`survey` lists the storages that exist now."""

    subject = "the CPU's figures"
    _innermost: ClassVar["HostMeter | None"] = None
    _gpus_are_fixed: ClassVar[bool] = False

    def __init__(self, gaps: Gaps, older: Sequence[Storage], survey: Callable[[], Sequence[Storage]]) -> None:
        super().__init__(gaps)
        self._survey = survey
        on_host = (storage for storage in older if storage.device == HOST)
        self._older = sorted(on_host, key=lambda storage: (storage.role == "gradients", storage.role != "parameters"))
        self._ledger: Ledger | None = Ledger((storage.address, storage.size) for storage in self._older)
        self.ledgers[HOST] = self._ledger
        self._lenders = [storage for storage in self._older if storage.lent]
        self._start = self._level = self._peak = self._ledger.level
        self._peak_after_steps = 0
        self._peak_before: int | None = None
        """The peak when the window last opened again.

        From then on the ledger may lack a block, so it is not counted.
        """
        self._exact = True
        self._mode: Literal["addresses", "sizes"] | None = None
        self._thread = threading.get_ident()
        self._threads = ThreadRecorders()
        self._steps = 0
        self._step_times: list[int] = []
        self._read_at = 0
        self._ticks_unread = 0
        self._series = Series()
        self._outer: HostMeter | None = None
        self._yielded = False
        self._profiling_threads: set[int] = set()

    def start(self) -> None:
        clock.recalibrate()
        self._outer, HostMeter._innermost = HostMeter._innermost, self
        self.undo.callback(self._hand_back)
        if self._outer:
            self._outer._pause()
        self.undo.callback(profiler.silence_unknown_frees())
        for undo in profiler.watch_other_profilers(self._yield_trace, self._yield_to_user, self._take_over_again):
            self.undo.callback(undo)
        for undo in profiler.watch_execution_traces():
            self.undo.callback(undo)
        self.undo.callback(self._threads.watch())
        self.undo.callback(self._pause)
        if profiler.is_in_use():
            self._yield_to_user()
        else:
            self._announce(self._older)
            self._resume()

    def step(self) -> None:
        self._step_times.append(now := clock.now())
        self._steps += 1
        is_overdue = now - self._read_at > _NANOSECONDS_UNREAD or len(self._step_times) >= _STEPS_UNREAD
        if self._ledger is None and (is_overdue or self._steps <= _EVERY_STEP_UNTIL):
            self._drain()

    def tick(self) -> None:
        # In a training loop the next step does the reading, so that timeline points are comparable.
        self._ticks_unread += 1
        if self._ticks_unread > (_TICKS_BETWEEN_SLOW_READS if self._mode == "addresses" else 1):
            self._drain()

    def before_backward(self) -> None:
        # The autograd engine counts the GPUs, so from here on Kineto has nothing left to spoil.
        HostMeter._gpus_are_fixed = True
        if self._mode == "sizes" and self._ledger is not None:
            self._drain()

    def close_window(self) -> None:
        self._drain(closing=True)

    def reopen(self, time: int) -> bool:
        if self._mode is None or any(cuda.counters(gpu).allocated for gpu in range(cuda.gpu_count())):
            return False  # The GPU is what matters then, and finding the CPU's blocks takes a scan of the heap.
        self._pause()
        try:
            blocks = [(storage.address, storage.size) for storage in self._survey() if storage.device == HOST]
            unseen = self._level - sum(size for _, size in blocks)
            self.ledgers[HOST].catch_up(time, [*blocks, *([(_NO_ADDRESS, unseen)] if unseen > 0 else [])])
            self._ledger, self._peak_before, self._lenders = self.ledgers[HOST], self._peak, []
        finally:
            self._resume()
        return True

    def level(self) -> int:
        self._drain()
        return self._level

    def rise(self) -> int:
        return self._peak - self._start

    def peaks(self) -> dict[str, int]:
        return {HOST: self._peak}

    def stop(self) -> None:
        self.undo.close()
        if self._yielded:
            self._recount()

    def abandon(self) -> None:
        mode, self._mode, self._outer = self._mode, None, None
        if mode and profiler.is_running():
            if mode == "sizes":
                profiler.stop_sizes_only()
            else:
                profiler.stop_with_addresses()
        super().abandon()

    def can_close_window(self) -> bool:
        """Kineto has one session for all threads, so stopping ours would end the user's too."""
        return self._mode != "addresses" or not self._profiling_threads

    def devices(self) -> dict[str, DeviceTrace]:
        if self.ledgers and self.ledgers[HOST].guessed:
            self.gaps.add(
                "Before CUDA starts, CPU tensors are seen by size alone. So a tensor may be listed under the line of "
                "another one of the same size. The totals are exact."
            )
        figures = (self._start, self._peak, self._level, self._peak_after_steps if self._exact else None)
        older = frozenset(storage.address for storage in self._older)
        return {HOST: DeviceTrace(*figures, exact=self._exact, later=self._series.samples(), older=older)}

    def _announce(self, storages: Sequence[Storage]) -> None:
        blocks = [(storage.address, storage.whole_size) for storage in storages if storage.device == HOST]
        if blocks and not profiler.announce_blocks(blocks):
            self._approximate("This PyTorch does not report frees of CPU tensors that are older than the cell.")

    def _approximate(self, reason: str) -> None:
        self._exact = False
        self.gaps.add(reason)

    def _drain(self, closing: bool = False) -> None:
        if threading.get_ident() != self._thread:  # A profiler belongs to the thread that started it.
            return
        if not (closing or self.can_close_window()):
            return
        with interrupts.interrupts_deferred(), collector.collector_paused():
            running = self._mode is not None
            self._pause()
            if closing and self._ledger is not None:
                self._ledger = None
                self.window_peaks[HOST] = self._peak if self._peak > (self._peak_before or -1) else None
            if running:
                self._resume()

    def _resume(self) -> None:
        may_touch_cuda = HostMeter._gpus_are_fixed or torch.cuda.is_initialized() or not cuda.has_driver()
        if self._ledger is not None and may_touch_cuda:
            try:
                profiler.start_with_addresses()
                self._mode = "addresses"
                return
            except Exception as error:
                self.gaps.fault("the addresses of CPU blocks", error)
        profiler.start_sizes_only()
        self._mode = "sizes"

    def _pause(self) -> None:
        mode, self._mode = self._mode, None
        if mode is None:
            return
        if not profiler.is_running():
            raise UnavailableError("Something in the cell stopped PyTorch's profiler.")
        sizes = profiler.stop_sizes_only() if mode == "sizes" else None
        others = self._threads.take()
        if sizes is not None and self._ledger is None and not others:
            self._count(sizes.sizes, sizes.time)
        else:
            self._enter(sizes.timed() if sizes is not None else profiler.stop_with_addresses(), others)
        if mode == "addresses" and self._profiling_threads:  # Ours has just stopped their trace.
            profiler.prepare_trace()
        if self._ledger is not None and not profiler.clocks_agreed():
            self.gaps.add(CLOCKS_DIFFER)
        self._step_times.clear()
        self._read_at, self._ticks_unread = clock.now(), 0

    def _enter(self, events: list[Event], others: list[Event]) -> None:
        if others:
            if min(others)[0] < self._read_at:
                self._approximate("A thread's CPU allocations were counted late, so the CPU's peak may be off.")
            events = sorted(events + others, key=lambda event: event[0])
        is_counted = (ledger := self._ledger) is None or self._peak_before is not None
        if is_counted:
            self._count([size for _, size, _ in events], lambda index: events[index][0])
        if ledger is None:
            return
        for at, size, address in events:
            if size > 0:
                ledger.allocate(at, size, address)
                if ledger.level > self._peak and not is_counted:
                    self._raise_peak(ledger.level, at)
            elif not (self._lenders and self._free_lender(ledger, at, -size, address)):
                ledger.free(at, -size, address)
        if not is_counted:
            self._level = ledger.level

    def _free_lender(self, ledger: Ledger, at: int, size: int, address: int) -> bool:
        """A block from before the cell takes the storages that lay inside it along."""
        for lender in self._lenders:
            if lender.whole_size == size and address in (lender.address, UNKNOWN):
                self._lenders.remove(lender)
                for start, part in ((lender.address, lender.size), *lender.lent):
                    ledger.free(at, part, start)
                return True
        return False

    def _count(self, sizes: list[int], time_of: Callable[[int], int]) -> None:
        if (high := max(accumulate(sizes, initial=self._level))) > self._peak:
            self._raise_peak(high, time_of(indexOf(accumulate(sizes, initial=self._level), high) - 1))
        self._level = max(0, self._level + sum(sizes))
        self._series.add(self._steps_by(clock.now()) or None, self._level, high)

    def _raise_peak(self, level: int, at: int) -> None:
        self._peak, self._peak_after_steps = level, self._steps_by(at)

    def _steps_by(self, at: int) -> int:
        return self._steps - len(self._step_times) + bisect_right(self._step_times, at)

    def _yield_to_user(self) -> None:
        if threading.get_ident() != self._thread:
            with self.gaps.guard(self.subject):
                self._profiling_threads.add(threading.get_ident())
                self._threads.make_way()
                self._approximate("A thread ran your own profiler, so the CPU's figures lack its later allocations.")
            return
        if self._yielded or HostMeter._innermost is not self:
            return
        with self.gaps.guard(self.subject):
            self._yielded = True
            self._pause()
            self.close_window()
            self._approximate("PyTorch's profiler was in your hands for part of the cell: the CPU's peak is a minimum.")

    def _yield_trace(self) -> None:
        self._yield_to_user()
        if self._mode == "addresses":  # Still, so the user's profiler is in another thread.
            with self.gaps.guard(self.subject):
                profiler.let_trace_be_cancelled()

    def _take_over_again(self) -> None:
        self._profiling_threads.discard(threading.get_ident())
        if self._mode == "addresses" and not self._profiling_threads:
            with self.gaps.guard(self.subject):
                profiler.prepare_trace()
        if self._yielded and threading.get_ident() == self._thread and not profiler.is_running():
            with self.gaps.guard(self.subject):
                self._yielded = False
                self._announce(self._recount())
                self._resume()

    def _recount(self) -> Sequence[Storage]:
        storages = self._survey()
        self._level = sum(storage.size for storage in storages if storage.device == HOST)
        self._peak = max(self._peak, self._level)
        return storages

    def _hand_back(self) -> None:
        """A measurement inside another has the profiler to itself, and then passes on what it saw."""
        HostMeter._innermost = outer = self._outer
        if outer and not outer._yielded:
            rise = self._peak - self._start
            outer._count([rise, self._level - self._peak], lambda _: clock.now())
            outer._exact &= self._exact
            outer._resume()
