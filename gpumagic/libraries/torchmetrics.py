"""The metrics of torchmetrics that keep every prediction, or that count every pair of classes."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.libraries.running import Running
from gpumagic.record.changes import Change
from gpumagic.record.report import HOST
from gpumagic.record.units import size

_COUNT_BYTES = 8
_THRESHOLDS = {"thresholds": "200"}


@dataclass(frozen=True)
class Metric(LibraryObject):
    maker: Maker
    takes_thresholds: bool
    is_on_cpu: bool

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        holdings = [holding for holding in evidence.census.holdings if self._has(holding.example)]
        piles = [cause for cause in causes if cause.kind == "pile" and cause.holding in holdings]
        device, count = evidence.main_device(evidence.freed_by(holdings))
        severity = evidence.severity(device, count)
        is_culprit = evidence.is_short(device) and severity == "problem"  # An earlier run may have filled it.
        if not piles and not is_culprit:
            return causes
        holding = max(holdings, key=lambda holding: holding.shown_bytes)
        grown = evidence.grown_at(holding.path)
        site = piles[0].site if piles else None
        whole = dataclasses.replace(grown, rate=grown.rate * count // grown.held.bytes) if grown else None
        message = (
            f"`{self.name}` ({self.maker.callees[0]}) keeps every prediction and target until its `reset()`, and has "
            f"{size(count)}."
        )
        finding = evidence.finding(
            "tensors-retained",
            severity,
            message,
            device=device,
            site=site,
            holder=holding.path,
            count=count,
            growth=evidence.growth_of(whole) if whole else None,
        )
        own = Cause("library", finding, site, holding, library_object=self)
        return [own, *(cause for cause in causes if cause not in piles)]

    def _has(self, path: str) -> bool:
        return path.startswith(f"{self.name}.")

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.library_object is not self or cause.holding is None:
            return None
        editor, changes, words = Editor(evidence), self._reset(evidence), []
        if cause.finding.device != HOST and not self.is_on_cpu:
            # A run that failed has left its batches, which would count again.
            is_stale = any(map(evidence.is_older, cause.holding.storages))
            code = (f"{self.name}.reset()\n" if is_stale else "") + f"{self.name}.compute_on_cpu = True"
            reason = f"`{self.name}` kept every prediction on the GPU. Now it keeps them on the CPU."
            changes += change(
                "keep-on-cpu", "numbers" if is_stale else "slower", reason, editor.before_use(self.name, code)
            )
            if len(changes) != 1:
                words.append("`compute_on_cpu=True` keeps them on the CPU.")
        if self.takes_thresholds:
            reason = f"`{self.name}` now counts predictions in 200 bins, and keeps none."
            caveat = "It then keeps only counts, and its result is approximate."
            edits = set_arguments(evidence, (self.maker, _THRESHOLDS))
            changes += change("thresholds", "numbers", reason, *edits, caveat=caveat)
            is_said = bool(changes) and changes[0].kind == "thresholds"
            if not is_said:
                words.append("With `thresholds=200` it keeps only counts, and its result is approximate.")
        if not changes or changes[0].kind != "reset":
            words.append(f"Call `{self.name}.reset()` once you have its result.")
        return Advice(changes, " ".join(words))

    def _reset(self, evidence: Evidence) -> list[Change]:
        """Where a result is read again and again, while the state was seen never to shrink."""
        program = evidence.program

        def calls(method: str) -> list[Any]:
            found = [
                (statement, ast.unparse(call.func).removesuffix(f".{method}"))
                for statement, call in program.calls(method)
            ]
            return [pair for pair in found if f".{self.name}".endswith(f".{pair[1].removeprefix('self.')}")]

        updates = {id(update.loops[-1]) for update, _ in calls("update") if update.loops}
        reads = [pair for pair in calls("compute") if pair[0].function or pair[0].loops]
        if len(reads) != 1 or calls("reset") or isinstance(reads[0][0].node, ast.Return):
            return []
        statement, name = reads[0]
        if statement.loops and id(statement.loops[-1]) in updates:  # A running result.
            return []
        reason = f"`{self.name}` was never reset, so each result also counted all earlier batches."
        return change("reset", "numbers", reason, Editor(evidence).insert(statement, f"{name}.reset()"))


@dataclass(frozen=True)
class ClassCounts(LibraryObject):
    """A metric at work that counts for each class."""

    classes: int
    has_average: bool

    def first(self, peak: MemoryPeak) -> Advice | None:
        requested = (peak.evidence.shortage and peak.evidence.shortage.requested) or 0
        if not 0.99 * requested <= self.classes**2 * _COUNT_BYTES <= 1.01 * requested:
            return None
        fix = 'With `average="micro"` it needs no matrix, but frequent classes then weigh more in the result.'
        return Advice(
            words=f"{f'`{self.name}`' if self.name else 'The metric'} builds a confusion matrix of `num_classes` by "
            f"`num_classes` ({self.classes:,}). {fix if self.has_average else 'Compute it on the CPU.'}"
        )


def read(running: Running) -> Sequence[LibraryObject]:
    if running.objects("torch", "Module"):  # Lists are read at the end, and not at each call of a model.
        return [
            ClassCounts(running.name_of(metric), metric.num_classes, "average" in vars(metric))
            for metric in running.objects("torchmetrics", "Metric")
            if type(vars(metric).get("num_classes")) is int
        ]
    metrics = [metric for metric in running.variables("torchmetrics", "Metric") if "_defaults" in vars(metric)]
    return [_read(running, metric) for metric in metrics if list in map(type, metric._defaults.values())]


def _read(running: Running, metric: Any) -> Metric:
    maker = running.maker(metric)
    # `AUROC(task="binary")` makes a `BinaryAUROC`.
    general = maker.callees[0].removeprefix("Binary").removeprefix("Multiclass").removeprefix("Multilabel")
    maker = dataclasses.replace(maker, callees=(*maker.callees, general), positions=())
    return Metric(running.name_of(metric), maker, vars(metric).get("thresholds", 0) is None, metric.compute_on_cpu)
