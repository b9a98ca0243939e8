"""The `Trainer` of transformers, and those of trl that are built on it."""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpumagic.control.freeze.optimizers import unwrapped
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, in_words, set_arguments
from gpumagic.fixes.edits import Editor
from gpumagic.fixes.library_object import LibraryObject, library_objects_of
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.internals.dispatch import tensors_in
from gpumagic.internals.host_limit import host_room
from gpumagic.libraries.batch_sizes import accumulated
from gpumagic.libraries.running import Running, half_precision
from gpumagic.record.changes import Change, Cost, Edit
from gpumagic.record.report import HOST, Stage
from gpumagic.record.units import listing, size

_STAGES: dict[str, Stage] = {"train": "training", "evaluate": "evaluation", "predict": "prediction"}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_LENGTH = ("max_length", "max_seq_length")
_BATCHES = ("per_device_train_batch_size", "per_device_eval_batch_size", "n_gpu")
_ACCUMULATION = ("gradient_accumulation_steps", "eval_accumulation_steps")
_READ = (*_CHECKPOINTING, *_LENGTH, *_BATCHES, *_ACCUMULATION, "fp16", "bf16", "optim", "use_liger_kernel", "loss_type")
_OUTPUTS = {"output_hidden_states": "hidden states", "output_attentions": "attention weights"}
_BATCH = "per_device_train_batch_size"
_READ_ONCE = ("fp16", "bf16", "optim")
"""Changing these on a trainer that exists has no effect."""
NOT_REENTRANT = '{"use_reentrant": False}'


@dataclass(frozen=True)
class Trainer(LibraryObject):
    stage: Stage | None
    values: dict[str, Any]
    """Those of its arguments that the installed version has."""
    arguments: Maker
    maker: Maker
    model: str
    """The user's own variable for it, if there is one."""
    half: str
    makes_optimizer: bool
    logit_bytes: int | None
    """Of the whole data set, where it gathers them."""
    further_outputs: tuple[str, ...]
    """The switches in the model's config that make it return more than its logits."""
    reduces_logits: bool
    host_room: int
    adds_losses_up: bool
    """It leaves the division by the accumulation steps to the model, and only the loss for next tokens does that."""
    is_reentrant: bool
    places_the_model = True

    def setting(
        self, peak: MemoryPeak, kind: str, cost: Cost, reason: str, values: dict[str, str], caveat: str = ""
    ) -> Advice:
        changes = change(kind, cost, reason, *self._set(peak.evidence, values), caveat=caveat)
        return Advice(changes, "" if changes else f"{in_words(self.arguments, values)} {caveat}".strip())

    def _set(self, evidence: Evidence, values: dict[str, str]) -> list[Edit | None]:
        """A trainer from an earlier cell may have trained already, so it is changed, and not made again."""
        edits = set_arguments(evidence, (self.arguments, values))
        if all(edits) or not values.keys().isdisjoint(_READ_ONCE):
            return edits
        lines = [f"{self.name}.args.{name} = {value}" for name, value in values.items()]
        if _BATCH in values:
            lines.append(f"{self.name}._train_batch_size = {self.name}.args.train_batch_size")
        return [Editor(evidence).before_use(self.name, "\n".join(lines))]

    def accumulate(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice:
        batch, steps = self.values[_BATCH], self.values["gradient_accumulation_steps"]
        divide = f"{self.name or 'trainer'}.model_accepts_loss_kwargs = False"

        def setting(rows: int) -> tuple[list[Edit | None], str]:
            values = {_BATCH: str(rows), "gradient_accumulation_steps": str(steps * batch // rows)}
            edits, words = self._set(peak.evidence, values), in_words(self.arguments, values)
            if not self.adds_losses_up:
                return edits, words
            return [*edits, peak.editor.before_use(self.name, divide)], f"{words} Then set `{divide}`."

        also = "KTO estimates its KL term from those rows alone." if self.maker.callees[0] == "KTOTrainer" else ""
        if self.adds_losses_up:
            also += "Without the last line, it would add this model's losses up, not average them."
        return accumulated(peak, batch, batch * steps * max(1, self.values["n_gpu"]), sizes, setting, also)

    def fewer_rows(self, peak: MemoryPeak, sizes: Sequence[int]) -> Advice | None:
        if self.stage == "training":  # Such as the pass of a reference model.
            return self.accumulate(peak, sizes)
        if self._gathers_too_much(peak.evidence):
            return Advice()
        name, changes = "per_device_eval_batch_size", list[Change]()
        batch = self.values[name]
        counts = [rows for fitting in sizes if (rows := max(1, fitting * batch // (peak.batch or batch))) < batch]
        for rows in dict.fromkeys(counts):
            reason = f"The {self.stage} took {batch:,} rows at once. Now it takes {rows:,}."
            changes += change("in-pieces", "numbers", reason, *self._set(peak.evidence, {name: str(rows)}))
        return Advice(changes, in_words(self.arguments, {name: counts[0]}) if counts and not changes else "")

    def recompute(self, peak: MemoryPeak) -> Advice | None:
        name = next(key for key in _CHECKPOINTING if key in self.values)
        models = [library for library in library_objects_of(peak) if getattr(library, "can_checkpoint", False)]
        if not models:
            return None
        if self.values[name] or any(getattr(library, "is_checkpointing", False) for library in models):
            return Advice()
        reason = "Every layer kept its activations for backward. They are now recomputed."
        values = {name: "True"} | ({f"{name}_kwargs": NOT_REENTRANT} if self.is_reentrant else {})
        changes, words = self.setting(peak, "recompute", "slower", reason, values)
        older = f" Older versions call it `{_CHECKPOINTING[1]}`." if name != _CHECKPOINTING[1] else ""
        return Advice(changes, f"{words} It then keeps fewer activations.{older}".strip())

    def mixed_precision(self, peak: MemoryPeak) -> Advice:
        if self.values["fp16"] or self.values["bf16"]:
            return Advice()
        reason = f"The activations were float32. With mixed precision most are {self.half}."
        values = {"bf16" if self.half == "bfloat16" else "fp16": "True"}
        advice = self.setting(peak, "mixed-precision", "numbers", reason, values, "That changes the numbers.")
        if not self.model or peak.evidence.program.assigning(self.model):
            return advice
        # Accelerate sets the precision when it prepares a model, and never prepares one twice.
        code = f"{self.model}._is_accelerate_prepared = False"
        if not advice.changes:
            return Advice(words=f"{advice.words} Run `{code}` before you make the trainer again.")
        edit = peak.editor.at_top(code)
        return Advice([dataclasses.replace(change, edits=(*change.edits, edit)) for change in advice.changes])

    @property
    def has_adam(self) -> bool:
        """With its full state."""
        name = self.values["optim"]
        return self.makes_optimizer and name.startswith("adamw") and "bit" not in name

    def lighter_optimizer(self, peak: MemoryPeak) -> Advice | None:
        if not self.has_adam:
            return Advice() if self.makes_optimizer else None
        values = {"optim": '"adamw_bnb_8bit"'}
        caveat = "That keeps Adam's state in 8 bits, which changes the numbers a little."
        if importlib.util.find_spec("bitsandbytes") is None:
            return Advice(words=f"Install bitsandbytes. {in_words(self.arguments, values)} {caveat}")
        reason = "Adam kept two full-size numbers for each weight. Now each takes 8 bits."
        return self.setting(peak, "8-bit-optimizer", "numbers", reason, values, caveat)

    def loss_in_pieces(self, peak: MemoryPeak) -> Advice | None:
        is_in_pieces = self.values.get("use_liger_kernel") or self.values.get("loss_type") == "chunked_nll"
        return Advice() if is_in_pieces else None

    def shorter_inputs(self, peak: MemoryPeak, length: int) -> Advice | None:
        name = next((key for key in _LENGTH if key in self.values), None)
        if name is None or self.stage != "training":
            return None
        if (self.values[name] or length + 1) <= length:
            return Advice()
        return Advice(words=f"{in_words(self.arguments, {name: length})} Longer rows then lose their ends.")

    def _gathers_too_much(self, evidence: Evidence) -> bool:
        capacity = evidence.capacity(evidence.short_device) if evidence.short_device else None
        is_gathering = self.values["eval_accumulation_steps"] is None and self in evidence.library_objects_at(
            evidence.short_device or ""
        )
        return capacity is not None and is_gathering and 4 * (self.logit_bytes or 0) > capacity

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        piles = [cause for cause in causes if (cause.finding.holder or "").endswith(" (in evaluation_loop)")]
        device = evidence.short_device or next((cause.finding.device for cause in piles), None)
        if not self.logit_bytes or not (piles or self._gathers_too_much(evidence)):
            return causes
        piles += [cause for cause in causes if cause.kind == "oversized-temporary"]
        kept = listing(["logits", *(_OUTPUTS[output] for output in self.further_outputs)])
        message = (
            f"The {self.stage} keeps the {kept} of every batch, and joins them on {device}: about "
            f"{size(self.logit_bytes)} for the whole data set, and twice that while it joins. A smaller batch does not "
            "change that."
        )
        count = 2 * self.logit_bytes
        site = piles[0].site if piles else None
        if evidence.shortage:
            site = evidence.shortage.site
        severity = evidence.severity(device or HOST, count)
        finding = evidence.finding(
            "tensors-retained", severity, message, device=device, site=site, holder=self.name or None, count=count
        )
        return [
            Cause("library", finding, site, library_object=self),
            *(cause for cause in causes if cause not in piles),
        ]

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.library_object is not self:
            return None
        total, device = self.logit_bytes or 0, cause.finding.device or HOST
        less = []
        if self.further_outputs:
            switches = listing(
                [f"`{self.model or 'model'}.config.{output} = False`" for output in self.further_outputs]
            )
            unwanted = listing([_OUTPUTS[output] for output in self.further_outputs])
            less.append(f"If you do not need the {unwanted}, set {switches}.")
        if not self.reduces_logits:
            less.append(
                "`preprocess_logits_for_metrics` can reduce each batch's logits before they are kept, for example "
                "with `argmax(-1)`."
            )
        if device == HOST or self.values["eval_accumulation_steps"] is not None:
            return Advice(words=" ".join(less))
        if 2 * total >= self.host_room:
            crowded = "They would not fit in the host's memory either, so `eval_accumulation_steps` is not enough."
            return Advice(words=" ".join([*less, crowded]))
        # Each move joins all that is on the CPU again, so few moves are faster.
        steps = max(1, (evidence.capacity(device) or total) // 6 * self.values["batches"] // total)
        reason = "The logits of all batches were gathered on the GPU. Now they are gathered on the CPU."
        edits = self._set(evidence, {"eval_accumulation_steps": str(steps)})
        moved = change("keep-on-cpu", "slower", reason, *edits, caveat=f"The CPU then needs {size(2 * total)}.")
        return Advice(moved, " ".join(less))


def read(running: Running) -> list[Trainer]:
    return [
        _read(running, trainer) for trainer in running.objects("transformers", "Trainer") if "model" in vars(trainer)
    ]


def _read(running: Running, trainer: Any) -> Trainer:
    """It may be half made, if moving the model to the GPU is what failed."""
    calls, arguments = running.calls("transformers.trainer"), trainer.args
    values = {name: getattr(arguments, name) for name in _READ if hasattr(arguments, name)}
    values["optim"] = str(getattr(values["optim"], "value", values["optim"]))
    loop = next((names for function, names in calls if function == "evaluation_loop"), {})
    values["batches"], logit_bytes = _gathered(loop)
    given = getattr(trainer, "optimizer_cls_and_kwargs", None) or running.names_of(
        unwrapped(vars(trainer).get("optimizer")) or ...
    )
    return Trainer(
        name=running.name_of(trainer),
        stage=next((_STAGES[function] for function, _ in calls[::-1] if function in _STAGES), None),
        values=values,
        arguments=running.maker(arguments, trainer),
        maker=running.maker(trainer),
        model=next(iter(running.names_of(trainer.model)), ""),
        half=half_precision(trainer.model),
        makes_optimizer=not given,
        logit_bytes=logit_bytes,
        further_outputs=tuple(
            output for output in _OUTPUTS if getattr(getattr(trainer.model, "config", None), output, False)
        ),
        reduces_logits=vars(trainer).get("preprocess_logits_for_metrics") is not None,
        host_room=host_room()[1],
        adds_losses_up=_adds_losses_up(trainer),
        is_reentrant=checkpoints_reentrantly(),
    )


def checkpoints_reentrantly() -> bool:
    """That is the default before version 5. An adapter then gets no gradients."""
    return int(sys.modules["transformers"].__version__.partition(".")[0]) < 5


def _adds_losses_up(trainer: Any) -> bool:
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    is_for_next_tokens = getattr(model, "loss_type", None) == "ForCausalLM" or type(model).__name__.endswith(
        "LMHeadModel"
    )
    has_own_loss = vars(trainer).get("compute_loss_func") is not None
    return bool(vars(trainer).get("model_accepts_loss_kwargs")) and not is_for_next_tokens and not has_own_loss


def _gathered(loop: dict[str, Any]) -> tuple[int, int | None]:
    """The batches of an evaluation, and what their logits come to, from the latest batch's."""
    try:
        batches, logits = len(loop["dataloader"]), loop["logits"]
    except (KeyError, TypeError):  # It has only begun, or the data set has no length.
        return 0, None
    return batches, batches * sum(tensor.nbytes for tensor in tensors_in(logits)) or None
