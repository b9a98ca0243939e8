"""The rows of `%%gpufit`'s table: each remedy, with the trial that shows what it saves."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumagic.api.simulating import cell_of, record_of
from gpumagic.api.workspace import Workspace
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.module_loads import loads, patterns, repeated_blocks
from gpumagic.diagnose.shares import lineage
from gpumagic.display.batch_table import Option
from gpumagic.dryrun.job import Remedy, Result, Setting, Trial
from gpumagic.fixes import patching, wording
from gpumagic.fixes.advice import Advice
from gpumagic.fixes.setup import Setup
from gpumagic.fixes.strain import Strain, strain_of
from gpumagic.record.report import CellText


class Row(NamedTuple):
    option: Option
    trial: Trial
    value: int | None = None
    """Where the row is about another value of the variable. No largest value is looked for then."""


class Rows:
    """Without a `workspace` there is no cell to edit, and only the general remedies are tried."""

    def __init__(self, workspace: Workspace | None, setting: Setting, base: Trial, first: Result) -> None:
        self._workspace, self._setting, self._base, self._first = workspace, setting, base, first

    def all(self, variable: str | None, start: int, largest: int | None) -> Iterator[Row]:
        trace = self._first.trace
        if trace is None or not trace.activity.calls or not trace.devices:
            return
        fullest = max(trace.devices, key=lambda name: trace.devices[name].peak or 0)
        strain = strain_of(Evidence(trace, self._first.census), trace.shortage.device if trace.shortage else fullest)
        if strain is None:
            return
        trains = strain.is_training is not False or bool(trace.activity.backwards)
        yield from self._own(strain, "mixed precision", lambda each: each.mixed_precision(strain), self._autocast)
        yield from self._own(strain, "fused attention", lambda each: each.fused_attention(strain))
        yield from self._own(strain, "16-bit weights", lambda each: each.half_weights(strain))
        if trains:
            yield from self._own(strain, "recompute the blocks", lambda each: each.recompute(strain), self._recompute)
            yield from self._own(strain, "the loss in pieces", lambda each: each.loss_in_pieces(strain))
            yield from self._own(strain, "an 8-bit optimizer", lambda each: each.lighter_optimizer(strain))
        yield from self._own(strain, "offload the weights", lambda each: each.offload_weights(strain), self._offload)
        if variable and start > 1 and trains:
            yield from self._accumulate(strain, variable, start, min(start // 2, largest or start))

    def _own(
        self,
        strain: Strain,
        name: str,
        question: Callable[[Setup], Advice | None],
        general: Callable[[Strain], Iterator[Row]] = lambda strain: iter(()),
    ) -> Iterator[Row]:
        """The library's setting, or the general remedy where no library has a say."""
        advice = strain.ask(question) if self._workspace else None
        if advice is None or self._workspace is None:
            yield from general(strain)
            return
        text = self._setting.cells[-1].text
        for change in advice.changes[:1]:
            if version := patching.patched(text, change.edits, self._workspace.read):
                cell = cell_of(self._workspace, CellText(f"{text.file[:-1]}-{change.kind}>", 1, version.lines), None)
                line, where = wording.line_and_place(change)
                numbers = (
                    _of_accumulation(strain)
                    if change.kind == "accumulate"
                    else "yes"
                    if change.cost == "numbers"
                    else "no"
                )
                trial = dataclasses.replace(self._base, cells=(cell,), files=version.files)
                yield Row(Option(name, line, None, None, numbers, where=where), trial)

    def _general(self, strain: Strain, remedy: Remedy, name: str, line: str, numbers: str = "no") -> Row:
        edit = strain.editor.before_use(_model(strain)[1], "pass") if self._workspace else None
        where = f"after {edit.place}" if edit and edit.place else "at the top of the cell" if edit else ""
        option = Option(name, line, None, None, numbers, where=where or "once the model is built")
        return Row(option, dataclasses.replace(self._base, remedy=remedy))

    def _autocast(self, strain: Strain) -> Iterator[Row]:
        _, model, kind = _model(strain)
        half = "bfloat16" if self._setting.cards[0].capability >= (8, 0) else "float16"
        line = f'{model}.forward = torch.autocast("cuda", torch.{half})({model}.forward)'
        line += "  # and use a GradScaler" * (half == "float16")
        yield self._general(strain, Remedy("autocast", kind), "mixed precision", line, "yes")

    def _recompute(self, strain: Strain) -> Iterator[Row]:
        _, model, kind = _model(strain)
        if found := _blocks(strain):
            remedy = Remedy("recompute", kind, tuple(path.removeprefix(model) for path in found))
            yield self._general(strain, remedy, "recompute the blocks", f"%recompute {' '.join(found)}")

    def _offload(self, strain: Strain) -> Iterator[Row]:
        (root, model, kind), names = _model(strain), strain.evidence.trace.activity.modules
        load = loads(names, strain.instant.blocks if strain.instant else [])
        findings = record_of(self._setting, self._first).findings
        dominant = next((each.holder for each in findings if each.code == "dominant-module"), None)
        # Offloading the trunk would be training on the CPU.
        blocks = _blocks(strain)
        trunk = {above for m in load if f"{names[m].path}.*" in blocks for above in lineage(names, m)}
        inside = (m for m in load if m not in trunk and root in lineage(names, m))
        parts = [m for m in inside if 0 < 4 * load[m].weights < 3 * load[root].weights]
        part = dominant or (names[max(parts, key=lambda m: load[m].total)].path if parts else None)
        if part and part.startswith(model) and not any(each.places_the_model for each in strain.setups):
            remedy = Remedy("offload", kind, (part.removeprefix(model),))
            yield self._general(strain, remedy, "offload the largest part", f"%offload {part}")

    def _accumulate(self, strain: Strain, variable: str, start: int, rows: int) -> Iterator[Row]:
        name = "half the batch, accumulated" if rows == start // 2 else "a smaller batch, accumulated"

        def general(strain: Strain) -> Iterator[Row]:
            line = f"{variable} = {rows}  # and step every {-(-start // rows)} batches"
            option = Option(name, line, None, None, _of_accumulation(strain), where=f"where `{variable}` is set")
            yield Row(option, dataclasses.replace(self._base, remedy=Remedy("accumulate")), rows)

        for row in self._own(strain, name, lambda each: each.accumulate(strain, [rows]), general):
            yield row._replace(value=row.value or start)


def _of_accumulation(strain: Strain) -> str:
    if strain.call and strain.call.mixes_rows:
        return "yes, because BatchNorm then sees fewer rows"
    return "yes, unless each row counts equally in the loss"


def _model(strain: Strain) -> tuple[int, str, str]:
    """The heaviest that was called, with its path and its class."""
    activity = strain.evidence.trace.activity
    root = max(activity.calls, key=lambda call: call.weight).module
    return root, activity.modules[root].path, activity.modules[root].kind


def _blocks(strain: Strain) -> list[str]:
    names = strain.evidence.trace.activity.modules
    load = loads(names, strain.instant.blocks if strain.instant else [])
    return patterns(names, repeated_blocks(names, load, within=_model(strain)[0]))
