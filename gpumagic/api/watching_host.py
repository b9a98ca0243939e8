"""What a measurement does for the host: it samples, warns of steady growth, and keeps the file for a kill."""

import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import PurePath
from types import FrameType

from gpumagic.capture.calls.called_modules import Models
from gpumagic.capture.calls.measured_code import MeasuredCode
from gpumagic.capture.calls.sites import Sites
from gpumagic.capture.host.host_warning import Pressure
from gpumagic.capture.host.host_watch import HostWatch
from gpumagic.capture.host.progress_file import ProgressWriter
from gpumagic.capture.recording import Recording
from gpumagic.capture.timed_scans import TimedScans
from gpumagic.diagnose.growth import Rising, rising_holders
from gpumagic.diagnose.program import statements_in
from gpumagic.diagnose.shares import line_in
from gpumagic.diagnose.stores import filled_at
from gpumagic.internals.host_limit import host_room
from gpumagic.record.census import Census
from gpumagic.record.gaps import Gaps, faults_ignored
from gpumagic.record.progress import GrowingHolder, Progress
from gpumagic.record.report import HOST, Resident, Source
from gpumagic.record.trace import HostTrace, Site
from gpumagic.record.units import plural
from gpumagic.retention.data_set_objects import largest_container

_FIRST_WRITE, _SECONDS_BETWEEN_WRITES = 2, 0.5
_MOST_LISTED = 4


class WatchedHost:
    def __init__(self, code: MeasuredCode, gaps: Gaps, look: Callable[[FrameType], Census]) -> None:
        self._code, self._gaps = code, gaps
        self._watch = HostWatch(Sites(code, Models()), gaps, largest_container)
        self._scans, self._pressure, self._writer = TimedScans(look), Pressure(host_room), ProgressWriter()
        self._recording: Recording | None = None
        self._began = self._written_at = time.monotonic()
        self._rooms: deque[tuple[float, int]] = deque(maxlen=6)
        self._growing: tuple[GrowingHolder, ...] = ()
        self._sources: dict[str, Source | None] = {}
        self.resident = self._watch.resident.sample

    def attach(self, recording: Recording) -> None:
        """Before the recording starts, so that the file is removed only when its thread has stopped."""
        self._recording = recording
        recording.undo.callback(setattr, self, "_recording", None)
        recording.undo.callback(self._writer.remove)
        self._watch.watch_loaders(recording.undo)

    def in_background(self) -> None:
        with faults_ignored():
            if recording := self._recording:
                resident, now = self._watch.sample(), time.monotonic()
                if warning := self._pressure.observe(resident, recording.steps.count):
                    print(warning, file=sys.stderr, flush=True)
                if now - self._began >= _FIRST_WRITE and now - self._written_at >= _SECONDS_BETWEEN_WRITES:
                    self._written_at = now
                    self._writer.write(self._progress(recording, resident, now))

    def at_rest(self) -> None:
        if self._scans.is_due and self._recording:
            with self._gaps.guard("how holders grow"):
                resident, peaks = self._watch.resident, self._recording.peaks()
                if self._scans.read(resident.peak - resident.start + sum(peaks.values()) - peaks.get(HOST, 0)):
                    self._growing = tuple(map(self._described, rising_holders(self._scans.readings)[:_MOST_LISTED]))

    def finish(self) -> tuple[HostTrace, Resident, int]:
        """With the host's limit."""
        resident, limit = self._watch.resident.finish()
        return self._watch.finish()._replace(readings=self._scans.readings), resident, limit

    def _described(self, rising: Rising) -> GrowingHolder:
        held, path = rising.held, rising.held.holding.path
        if self._sources.get(path) is None:
            sites = (self._watch.rising_site, self._watch.where())
            files = dict.fromkeys([self._code.text.file, *(site.file for site in sites if site and site.file)])
            found = filled_at(
                (statement for file in files for statement in statements_in(file, self._code.source(file))), path
            )
            self._sources[path] = found.source if found else None
        graphs = " and their autograd graphs" if 2 * held.graph_bytes > held.bytes else ""
        contents = held.holding.contents or plural(held.holding.tensors, "tensor") + graphs
        return GrowingHolder(
            path, rising.device, held.bytes, rising.rise, rising.seconds, contents, self._sources[path]
        )

    def _progress(self, recording: Recording, resident: int, now: float) -> Progress:
        (limit, left), text = host_room(), self._code.text
        self._rooms.append((now, left))
        then, left_then = self._rooms[0]
        number = self._code.source(text.file).cell
        large = [child.children for child in self._watch.children() if child.children.is_large]
        return Progress(
            name=f"`{PurePath(text.file).name}`" if number is None else f"cell {number}",
            seconds=now - self._began,
            steps=recording.steps.count,
            start=self._watch.resident.start,
            resident=resident,
            limit=limit,
            left=left,
            rate=max(0, round((left_then - left) / (now - then))) if now > then else 0,
            running=self._source(self._watch.where()),
            rising=self._source(self._watch.rising_site),
            tensors=recording.peaks(),
            growing=self._growing,
            children=tuple(large[:_MOST_LISTED]),
        )

    def _source(self, site: Site | None) -> Source | None:
        return line_in(site.file, self._code.source(site.file), site.file_line) if site and site.file else None
