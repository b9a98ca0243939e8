"""The models of transformers, under a trainer or in a loop of the user's own."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from gpumagic.diagnose import thresholds
from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, in_words, set_arguments
from gpumagic.fixes.library_object import LibraryObject, library_objects_of
from gpumagic.fixes.memory_peak import MemoryPeak, peak_of
from gpumagic.internals import modules
from gpumagic.libraries.language_model_jobs import RANK
from gpumagic.libraries.running import Running, half_precision, is_a, parameters_of
from gpumagic.libraries.trainer import NOT_REENTRANT, Trainer, checkpoints_reentrantly
from gpumagic.record.units import amount, size

_ENABLE = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
_NEED_SCORES = ("output_attentions", "attn_logit_softcapping")
"""`sdpa` may silently leave these out."""
_BYTES_IN_4_BITS = 0.53
_CACHE_ENTRY = re.compile(r"\.layers\[\d+\]\.(keys|values)$|\.(key|value)_cache\[\d+\]$")


@dataclass(frozen=True)
class WeightCounts:
    """Counts of weights, and their bytes as they are now."""

    count: int
    bytes: int
    trained: int
    trained_bytes: int
    linear: int
    """Those that QLoRA would quantise."""
    adapters: int
    """Those that LoRA would add."""
    float32_bytes: int


@dataclass(frozen=True)
class Model(LibraryObject):
    loader: Maker
    sizes: WeightCounts
    half: str
    dtype_argument: str
    can_checkpoint: bool
    is_checkpointing: bool
    skips_checkpointing: bool
    """It is on, but its layers are in eval mode."""
    enable_checkpointing: str
    has_dropout: bool
    can_use_sdpa: bool
    """And does not yet."""
    is_fused: bool
    can_switch_attention: bool
    vocabulary: int | None
    """Only where it has the library's own loss for next tokens."""
    has_adapter: bool
    has_adam: bool
    can_skip_logits: bool
    layers: frozenset[str]

    def has_layer(self, kind: str) -> bool:
        return kind in self.layers

    def recompute(self, peak: MemoryPeak) -> Advice | None:
        if self.skips_checkpointing:
            return self._train_mode(peak)
        if self.is_checkpointing or not self.can_checkpoint or not self.name:
            return Advice() if self.is_checkpointing else None
        call = peak.call
        needs_mode = call is not None and not call.training
        code = f"{self.name}.{self.enable_checkpointing}"
        if needs_mode:
            code += f"\n{self.name}.train()"
        reason = "Every layer kept its activations for backward. They are now recomputed."
        caveat = "That is gradient checkpointing, which only works in training mode."
        if needs_mode and self.has_dropout:  # `%recompute` works in either mode.
            return None
        return Advice(change("recompute", "slower", reason, peak.editor.before_use(self.name, code), caveat=caveat))

    def _last_logits(self, peak: MemoryPeak) -> Advice | None:
        """The logits of a single long row, which no smaller batch would shrink."""
        shape = peak.request.shape if peak.request else ()
        names = {form.name for form in peak.inputs}
        is_logits = len(shape) == 3 and shape[0] == 1 and shape[1] > 1 and shape[-1] == self.vocabulary
        if not (is_logits and self.can_skip_logits and peak.is_training is False and "labels" not in names):
            return None
        return Advice(
            words=f"The model computes logits for all {shape[1]:,} positions. If you need only those of the last one, "
            "call it with `logits_to_keep=1`."
        )

    def _train_mode(self, peak: MemoryPeak) -> Advice:
        code = f"{self.name or 'model'}.train()"
        stack = peak.call.stack if peak.call else ()
        statements = [each for place in stack if (each := peak.evidence.program.at(*place))]
        # Evaluation may switch the mode back in every epoch.
        looped = next((statement for statement in statements[::-1] if statement.loops and not statement.function), None)
        before = peak.evidence.program.of(looped.loops[-1]) if looped else next(iter(statements), None)
        edit = peak.editor.insert(before, code, "before") if before and self.name else None
        reason = "Checkpointing was on, but the model was in eval mode."
        caveat = "That also turns dropout on." if self.has_dropout else ""
        changes = change("train-mode", "numbers" if self.has_dropout else "slower", reason, edit, caveat=caveat)
        return Advice(changes, "" if changes else f"Call `{code}` before the training.")

    def fused_attention(self, peak: MemoryPeak) -> Advice | None:
        texts = (statement.source.text for statement in peak.evidence.program.simple)
        if not self.can_use_sdpa or any("output_attentions" in text for text in texts):
            return None
        edits = set_arguments(peak.evidence, (self.loader, {"attn_implementation": '"sdpa"'}))
        if not all(edits) and self.can_switch_attention:
            edits = [peak.editor.before_use(self.name, f'{self.name}.set_attn_implementation("sdpa")')]
        reason = "Eager attention built a score for every pair of positions. `sdpa` does not."
        changes = change("sdpa", "none", reason, *edits)
        return Advice(changes, "" if changes else in_words(self.loader, {"attn_implementation": '"sdpa"'}))

    def shorter_inputs(self, peak: MemoryPeak, length: int) -> Advice:
        return Advice(words=f"To cut long rows, pass `truncation=True, max_length={length}` to the tokenizer.")

    def half_weights(self, peak: MemoryPeak) -> Advice:
        wide, sizes = self.sizes.float32_bytes, self.sizes
        if 2 * wide < sizes.bytes or (peak.is_training and 10 * sizes.trained > sizes.count):
            return Advice()
        values = {self.dtype_argument: f"torch.{self.half}"}
        edits = set_arguments(peak.evidence, (self.loader, values))
        facts = f"The weights take {size(wide)} in float32, and half of that in {self.half}."
        changes = change("half-weights", "numbers", facts, *edits, saves=wide // 2, caveat="That changes the numbers.")
        return Advice(
            changes, facts if changes else f"{facts} {in_words(self.loader, values)} That changes the numbers."
        )

    def first(self, peak: MemoryPeak) -> Advice | None:
        return self._last_logits(peak) or self._train_fewer_weights(peak)

    def _train_fewer_weights(self, peak: MemoryPeak) -> Advice | None:
        """When the weights, their gradients and the optimizer's state cannot fit, whatever the batch."""
        trainer = next((trainer for trainer in library_objects_of(peak) if isinstance(trainer, Trainer)), None)
        sizes = self.sizes
        has_adam = trainer.has_adam if trainer else self.has_adam
        room = peak.evidence.capacity(peak.device)
        needed = sizes.bytes + sizes.trained_bytes * (3 if has_adam else 1)
        trains = peak.is_training or (trainer and trainer.stage in (None, "training"))
        if not (trains and peak.on_gpu and room and needed > thresholds.HEADROOM * room) or self.has_adapter:
            return None
        in_8_bits = sizes.bytes + sizes.trained_bytes + 2 * sizes.trained
        lora = min(sizes.bytes, 2 * sizes.count) + 16 * sizes.adapters
        qlora = int(_BYTES_IN_4_BITS * sizes.linear) + 4 * (sizes.count - sizes.linear) + 16 * sizes.adapters
        words = (
            f"Training {amount(sizes.trained)} weights takes {size(needed)} before any activations, and this GPU has "
            f"{size(room)}, so no batch size helps. "
            + (f"With an 8-bit optimizer it takes about {size(in_8_bits)}. " if has_adam else "")
            + f"With LoRA on 16-bit weights it takes about {size(lora)}, and with QLoRA about {size(qlora)}."
        )
        lighter = trainer.lighter_optimizer(peak) if trainer and in_8_bits < 0.8 * room else None
        config = f'peft.LoraConfig(r={RANK}, target_modules="all-linear")'
        return Advice(
            lighter.changes if lighter else (),
            f"{words} LoRA trains adapters in place of the weights: `peft.get_peft_model(model, {config})`.",
        )

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        causes = [
            _as_cache(cause) if cause.holding and _CACHE_ENTRY.search(cause.holding.example) else cause
            for cause in causes
        ]
        peaks = (peak_of(evidence, name) for name in evidence.histories) if self.skips_checkpointing else ()
        peak = max(filter(None, peaks), key=lambda peak: peak.parts.activations, default=None)
        if peak is None or not peak.is_training or self not in library_objects_of(peak):
            return causes
        count = peak.parts.activations
        name = f"`{self.name}`" if self.name else "the model"
        message = (
            f"Gradient checkpointing is on, but {name} is in eval mode, where it is skipped. `from_pretrained` leaves "
            f"a model in that mode. Its activations take {size(count)}."
        )
        finding = evidence.finding(
            "checkpointing-skipped",
            evidence.severity(peak.device, count),
            message,
            device=peak.device,
            site=peak.site,
            holder=self.name or None,
            count=count,
        )
        return [Cause("library", finding, peak.site, library_object=self), *causes]

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.finding.code == "key-value-cache" and cause.library_object is None:
            return Advice(words="Generate for fewer rows at a time, or fewer tokens, and drop the cache afterwards.")
        peak = peak_of(evidence, cause.finding.device) if cause.library_object is self else None
        return self._train_mode(peak) if peak else None


def _as_cache(cause: Cause) -> Cause:
    """In a loop of the user's own that generates."""
    if cause.kind != "pile":
        return cause
    message = (
        f"`{cause.finding.holder}` is the key-value cache, and has {size(cause.finding.bytes)}. It gains an entry for "
        "each token of each row, which is how generation works."
    )
    return Cause("library", dataclasses.replace(cause.finding, code="key-value-cache", message=message), cause.site)


def read(running: Running) -> list[Model]:
    called = running.objects("torch", "Module")[:1]
    inside = (module for root in called for _, _, module in modules.tree(root))
    found = next((module for module in inside if is_a(module, "transformers", "PreTrainedModel")), None)
    return [_read(running, found, called[0])] if found is not None and "config" in vars(found) else []


def _read(running: Running, model: Any, wrapper: object) -> Model:
    parts = [part for _, _, part in modules.tree(model)]
    checkpointed = [part for part in parts if vars(part).get("gradient_checkpointing") is True]
    rates = [part.p for part in parts if isinstance(part, nn.Dropout)]
    rates += [value for name, value in vars(model.config).items() if "drop" in name and type(value) is float]
    loss = getattr(model, "loss_function", None) if model.can_generate() else None
    is_own_loss = getattr(loss, "__name__", "") == "ForCausalLMLoss" and not getattr(
        model.config, "is_encoder_decoder", False
    )
    enable = next(method for method in _ENABLE if hasattr(model, method))
    configs = (model.config, model.config.get_text_config())
    needs_scores = any(getattr(config, name, None) for config in configs for name in _NEED_SCORES)
    return Model(
        name=running.name_of(model),
        loader=Maker(("from_pretrained", "from_config"), running.names_of(model, wrapper)),
        sizes=_sizes(model, parts),
        half=half_precision(model),
        dtype_argument="dtype" if hasattr(model.config, "dtype") else "torch_dtype",
        can_checkpoint=bool(model.supports_gradient_checkpointing),
        is_checkpointing=bool(checkpointed),
        skips_checkpointing=bool(checkpointed) and not any(part.training for part in checkpointed),
        enable_checkpointing=f"{enable}({NOT_REENTRANT if checkpoints_reentrantly() else ''})",
        has_dropout=any(rates),
        can_use_sdpa=bool(model._supports_sdpa) and not needs_scores and model.config._attn_implementation == "eager",
        is_fused=model.config._attn_implementation not in ("eager", None),
        can_switch_attention=hasattr(model, "set_attn_implementation"),
        vocabulary=getattr(model.config, "vocab_size", None) if is_own_loss else None,
        has_adapter=any(is_a(part, "peft", "BaseTunerLayer") for part in parts),
        has_adam=bool(running.variables("torch", "Adam", "AdamW")),
        can_skip_logits="logits_to_keep" in parameters_of(type(model).forward),
        layers=frozenset(type(part).__name__ for part in parts),
    )


def _sizes(model: Any, parts: list[Any]) -> WeightCounts:
    weights, head = list(model.parameters()), model.get_output_embeddings()
    trained = [weight for weight in weights if weight.requires_grad]
    layers = (part for part in parts if isinstance(part, nn.Linear) or is_a(part, "transformers", "Conv1D"))
    shapes = [layer.weight.shape for layer in layers if layer is not head]
    return WeightCounts(
        count=sum(weight.numel() for weight in weights),
        bytes=sum(weight.nbytes for weight in weights),
        trained=sum(weight.numel() for weight in trained),
        trained_bytes=sum(weight.nbytes for weight in trained),
        linear=sum(shape.numel() for shape in shapes),
        adapters=RANK * sum(sum(shape) for shape in shapes),
        float32_bytes=sum(weight.nbytes for weight in weights if weight.element_size() == 4),
    )
