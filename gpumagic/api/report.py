"""The handle that users hold."""

import json
import os
import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpumagic.display import html, text
from gpumagic.display.comparison import Comparison
from gpumagic.display.shown import Shown
from gpumagic.display.snapshot import viewer_snapshot
from gpumagic.record.codec import encode
from gpumagic.record.files import read_record
from gpumagic.record.report import FORMAT, Baseline, Device, Finding, Holder, Record, Weight
from gpumagic.record.trace import Trace

_UNFINISHED = "This report is filled in when the measured block ends. Read it after the `with` block."
SUFFIXES = (".json", ".html", ".pickle")


class Report(Shown):
    """What a measurement found. It displays itself, and holds no tensors."""

    def __init__(self) -> None:
        self._finished: Record | None = None
        self._trace: Trace | None = None
        self._cells: tuple[Any, ...] = ()
        """For a prediction: the cells that led to it, which `--after` replays."""
        self._machine: tuple[str | None, int | str | None] | None = None
        """For a prediction: its `on` and `context`."""
        self._is_of_function = self._is_full = False

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Open a report that was saved as `.json`."""
        return cls._of(read_record(Path(path).expanduser()))

    @property
    def devices(self) -> Mapping[str, Device]:
        """Each device's figures, by name. The attributes are the keys of `to_dict()`."""
        return dict(self._record.devices)

    @property
    def holders(self) -> tuple[Holder, ...]:
        """Who held tensor memory at the end, largest first."""
        return self._record.holders

    @property
    def host_holders(self) -> tuple[Holder, ...]:
        """Who held host memory outside tensors at the end, largest first."""
        return self._record.host_holders

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Most important first."""
        return self._record.findings

    @property
    def training(self) -> tuple[Weight, ...]:
        """For a cell that trained: whether each weight changed, and why."""
        return self._record.training

    @property
    def steps(self) -> int | None:
        """Optimizer steps, or else backward passes, or else calls of the outermost module."""
        return self._record.steps

    @property
    def fits(self) -> bool | None:
        """True if the whole cell ran, False if it ran out of memory, and None if that is not known."""
        record = self._record
        if record.failure or any(finding.is_failure for finding in record.findings):
            return False
        is_known = record.is_complete and not record.assumptions and record.error is None
        return True if is_known and record.devices else None

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as plain JSON values."""
        return dict(encode(self._record))

    def full_text(self) -> str:
        """`str(report)` leaves the details out after an out-of-memory error. This has them."""
        return text.report_text(self._record, is_full=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json` for `Report.load`, a standalone `.html`, or a `.pickle` for PyTorch's memory viewer."""
        target = writable(path)
        content = self._content(Path(path).suffix.lower())
        draft = target.with_name(f".{target.name}.{os.getpid()}")  # An earlier report survives a failed write.
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _save_and_tell(self, target: Path) -> tuple[bool, str]:
        """For after a run, which a failure to save must not spoil."""
        try:
            self.save(target)
        except (OSError, ValueError) as error:
            return False, f"gpumagic could not save the report: {error}"
        return True, f"Saved the report as {target}."

    @classmethod
    def _of(cls, record: Record, trace: Trace | None = None) -> "Report":
        report = cls()
        report._finished, report._trace = record, trace
        return report

    @classmethod
    def _without_figures(cls, *gaps: str, faults: tuple[str, ...] = ()) -> "Report":
        return cls._of(Record(FORMAT, False, None, {}, (), (), gaps=gaps, faults=faults))

    def _compare_with(self, earlier: "Report", name: str) -> None:
        """From now on it is shown and saved with the comparison."""
        self._finished = replace(self._record, baseline=Baseline(name, replace(earlier._record, baseline=None)))

    @property
    def _comparison(self) -> Comparison | None:
        baseline = self._record.baseline
        return Comparison(baseline.report, self._record, baseline.name) if baseline else None

    @property
    def _record(self) -> Record:
        if self._finished is None:
            raise RuntimeError(_UNFINISHED)
        return self._finished

    def _content(self, suffix: str) -> bytes:
        record = self._record
        if suffix == ".json":
            return json.dumps(encode(record)).encode() + b"\n"
        if suffix == ".html":
            return html.standalone(self._repr_html_()).encode(errors="replace")
        if self._trace is None:
            raise ValueError(
                "This report does not have its single allocations. Run the cell again with `--save FILE.pickle`."
            )
        return pickle.dumps(viewer_snapshot(self._trace), protocol=4)

    def _text(self) -> str:
        if not self._finished:
            return _UNFINISHED
        return (f"{self._comparison!r}\n\n" if self._finished.baseline else "") + text.report_text(
            self._finished, self._is_full
        )

    def _repr_html_(self) -> str:
        if not self._finished:
            return str(html.with_code(_UNFINISHED))
        return (f"{each._repr_html_()}<hr>" if (each := self._comparison) else "") + html.report_html(self._finished)


def writable(path: str | os.PathLike[str]) -> Path:
    """Check, without touching it, that a report can be saved at `path`."""
    target = Path(path).expanduser().resolve()
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"Cannot save a report as {os.fspath(path)!r}: end the name in .json, .html or .pickle.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}. Create it first.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Choose another name.")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
        if target.exists():
            target.open("ab").close()
    except OSError as error:
        raise OSError(error.errno, f"Cannot save to {path}: {error.strerror}. Choose another place.") from None
    return target
