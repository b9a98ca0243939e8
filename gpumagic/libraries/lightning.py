"""Lightning's `Trainer`."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, in_words, set_arguments
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.fixes.rules import graphs, keep_less
from gpumagic.libraries.batch_sizes import accumulated
from gpumagic.libraries.running import Running, half_precision
from gpumagic.record.changes import Change, Edit
from gpumagic.record.report import Stage

PACKAGES = ("lightning", "pytorch_lightning")
_KEPT = {"pile": keep_less.pile, "graphs": graphs.retained}
_STAGES: dict[str, tuple[Stage, str]] = {
    "train": ("training", "train_dataloader"),
    "sanity_check": ("evaluation", "val_dataloader"),
    "validate": ("evaluation", "val_dataloader"),
    "test": ("evaluation", "test_dataloader"),
    "predict": ("prediction", "predict_dataloader"),
}


@dataclass(frozen=True)
class Trainer(LibraryObject):
    stage: Stage | None
    maker: Maker
    loader: Maker | None
    batch: int
    accumulation: int | None
    """None where the module steps its optimizers itself, and Lightning cannot accumulate."""
    precision: str
    half: str
    module: str
    """The user's name for the `LightningModule`."""
    has_schedule: bool
    places_the_model = True

    def accumulate(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        loader, steps = self.loader, self.accumulation
        if loader is None or steps is None:
            return None

        def setting(rows: int) -> tuple[list[Edit | None], str]:
            total = str(steps * self.batch // rows)
            wanted = [(loader, {"batch_size": str(rows)}), (self.maker, {"accumulate_grad_batches": total})]
            edits: list[Edit | None] = [None] if self.has_schedule else set_arguments(peak.evidence, *wanted)
            if not all(edits) and not self.has_schedule and loader.variables and self.name:
                name, editor = loader.variables[0], peak.editor
                edits = [
                    editor.before_use(name, f"{name}.batch_sampler.batch_size = {rows}"),
                    editor.before_use(self.name, f"{self.name}.accumulate_grad_batches = {total}"),
                ]
            return edits, " ".join(in_words(*arguments) for arguments in wanted)

        also = "A schedule that counts batches must count optimizer steps instead." if self.has_schedule else ""
        return accumulated(peak, self.batch, self.batch * steps, sizes, setting, also)

    def fewer_rows(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        if self.stage == "training" or self.loader is None:
            return self.accumulate(peak, sizes)
        changes: list[Change] = []
        counts = [size for size in sizes if size < self.batch]
        for rows in counts:
            reason = f"The {self.stage} took {self.batch:,} rows at once. Now it takes {rows:,}."
            edits = set_arguments(peak.evidence, (self.loader, {"batch_size": str(rows)}))
            changes += change("in-pieces", "numbers", reason, *edits)
        return Advice(changes, in_words(self.loader, {"batch_size": counts[0]}) if counts and not changes else "")

    def mixed_precision(self, peak: MemoryPeak) -> Advice:
        if not self.precision.startswith("32"):
            return Advice()
        values = {"precision": '"bf16-mixed"' if self.half == "bfloat16" else '"16-mixed"'}
        reason = f"The activations were float32. With mixed precision most are {self.half}."
        edits = set_arguments(peak.evidence, (self.maker, values))
        changes = change("mixed-precision", "numbers", reason, *edits, caveat="That changes the numbers.")
        return Advice(changes, "" if changes else f"{in_words(self.maker, values)} That changes the numbers.")

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        return [self._named(cause) for cause in causes]

    def _named(self, cause: Cause) -> Cause:
        if self.stage != "prediction" or cause.kind != "pile" or ".predict_loop" not in (cause.finding.holder or ""):
            return cause
        message = f"`predict` keeps the result of every batch, to return them all at the end. {cause.finding.message}"
        return Cause("library", dataclasses.replace(cause.finding, message=message), cause.site, library_object=self)

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        holder = cause.finding.holder or ""
        is_in_the_module = bool(self.module) and holder.startswith(f"{self.module}.")
        if cause.kind in _KEPT and is_in_the_module and cause.holding and cause.holding.kind == "container":
            changes, words = _KEPT[cause.kind](evidence, cause)
            logged = (
                "If they are kept to be logged, `self.log(name, value, on_epoch=True)` averages a value over the epoch "
                "and keeps none. "
                f"Otherwise call `self.{holder.removeprefix(f'{self.module}.')}.clear()` at the epoch's end."
            )
            return Advice(changes, f"{words} {logged}".strip())
        if cause.library_object is not self:
            return None
        wanted = (Maker(("predict",)), {"return_predictions": "False"})
        is_unused = all(
            isinstance(statement.node, ast.Expr) and statement.node.value is call
            for statement, call in evidence.program.calls("predict")
        )
        writer = "Write each batch out with a `BasePredictionWriter`, or return less from `predict_step`."
        reason = "`predict` kept every result. Now it returns none."
        changes = change(
            "no-predictions", "none" if is_unused else "variables", reason, *set_arguments(evidence, wanted)
        )
        return Advice(changes, f"It then returns nothing. {writer}" if changes else f"{in_words(*wanted)} {writer}")


def read(running: Running) -> list[Trainer]:
    """After an error it has forgotten its stage and its loaders, so only a running one is read."""
    found = [trainer for package in PACKAGES for trainer in running.objects(package, "Trainer")]
    return [
        _read(running, trainer) for trainer in found if "state" in vars(trainer) and trainer.state.stage is not None
    ]


def _read(running: Running, trainer: Any) -> Trainer:
    stage, method = _STAGES.get(getattr(trainer.state.stage, "value", ""), (None, ""))
    loader = getattr(trainer, method + ("s" if stage != "training" else ""), None) if method else None
    has_batches = isinstance(loader, DataLoader) and loader.batch_size is not None
    return Trainer(
        name=running.name_of(trainer),
        stage=stage,
        maker=running.maker(trainer),
        loader=running.maker(loader, method=method) if has_batches else None,
        batch=getattr(loader.batch_sampler, "batch_size", 0) if loader is not None and has_batches else 0,
        accumulation=trainer.accumulate_grad_batches if trainer.lightning_module.automatic_optimization else None,
        precision=str(trainer.precision),
        half=half_precision(trainer.lightning_module),
        module=running.name_of(trainer.lightning_module),
        has_schedule=bool(trainer.lr_scheduler_configs),
    )
