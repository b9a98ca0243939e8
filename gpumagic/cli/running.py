"""Measure a script from its start to its end."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from gpumagic.api.report import Report
from gpumagic.capture.calls.main_function import MainFunction
from gpumagic.capture.host.progress_file import take_killed_here
from gpumagic.cli import output, ranks, watcher
from gpumagic.cli.late_start import LateStart
from gpumagic.cli.script import Script
from gpumagic.internals import call_stack, user_code
from gpumagic.record.gaps import faults_ignored

if TYPE_CHECKING:
    from gpumagic.api.measuring import Measurement


def measure(script: Script, detail: int | str, finish: Callable[[Report, bool], None]) -> None:
    """It ends as the script does. `finish` gets the report, and whether the script failed."""
    with faults_ignored():
        for progress in take_killed_here():
            output.write(f"gpumagic, about an earlier run in this folder:\n{output.of_kill(progress)}\n")
    with watcher.watching(ranks.label()):
        _Run(script, detail).run(finish)


class _Run:
    def __init__(self, script: Script, detail: int | str) -> None:
        self._script, self._detail, self._process = script, detail, os.getpid()
        self._namespace = script.become_main()
        self._start, self._main = LateStart(script, self._begin), MainFunction(script.source, script.text.file)
        self._measurement: Measurement | None = None

    def run(self, finish: Callable[[Report, bool], None]) -> None:
        try:
            self._start.watch()
            self._script.run(self._namespace)
            self._wait_for_threads()
        except BaseException as error:
            if os.getpid() == self._process:  # Not in a copy that the script has forked.
                self._end(error, finish)
            if not isinstance(error, SystemExit):
                self._print_once(error)
            raise
        if os.getpid() == self._process:
            self._end(None, finish)

    def _begin(self, frame: FrameType | None) -> None:
        with faults_ignored():
            from gpumagic.api.measuring import Measurement
            from gpumagic.capture.budget import Budget
            from gpumagic.capture.calls.measured_code import MeasuredCode
            from gpumagic.workspace import Workspace

            self._measurement = Measurement(Budget.of(self._detail), keep_frames=True)
            self._measurement.start(MeasuredCode(self._script.text), frame, Workspace(self._namespace))
            self._main.watch()

    def _wait_for_threads(self) -> None:
        """As Python does before it exits. They may be doing the work."""
        if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
            self._main.release()  # A thread may be waiting for one of its variables to go.
            vars(threading)["_shutdown"]()

    def _end(self, error: BaseException | None, finish: Callable[[Report, bool], None]) -> None:
        has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))
        if has_failed:
            self._start.cancel()
        else:
            self._start.now()
        if error is not None and not has_failed:
            self._wait_for_threads()
        if self._measurement:
            from gpumagic.workspace import FinishedScript

            frames = [frame for frame, _ in call_stack.frames_of(error)] if error and not has_failed else []
            workspace = FinishedScript(self._namespace, [*frames, None if has_failed else self._main.frame])
            self._measurement.stop(workspace, error if has_failed else None)
        self._main.release()
        if error is not None and not isinstance(error, SystemExit):
            self._print_once(error)
        if self._measurement:
            finish(self._measurement.report, has_failed)
        elif not has_failed:
            finish(Report._without_figures("The measurement could not start."), False)

    def _print_once(self, error: BaseException) -> None:
        """Without our own frames. Raising it again then gives Python's exit status, and prints nothing more."""
        hook, sys.excepthook = sys.excepthook, _say_nothing
        trace = error.__traceback__
        while trace and user_code.is_own_file(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        hook(type(error), error.with_traceback(trace), trace)


def _say_nothing(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
    pass
