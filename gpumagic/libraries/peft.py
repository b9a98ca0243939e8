"""PEFT's adapters."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.diagnose.findings.nothing_trained import IdleOptimizer
from gpumagic.diagnose.program import calls_in
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.internals import modules
from gpumagic.libraries.running import Running, is_a
from gpumagic.record.units import quoted

_NEW_HEAD = "The checkpoint had no such head, so it keeps its random weights."


@dataclass(frozen=True)
class FrozenAdapter(LibraryObject):
    """A model in which nothing requires a gradient, with an adapter that was loaded for inference."""

    loaders: tuple[Maker, ...]

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        trace = evidence.trace
        idle = [cause for cause in causes if cause.details == IdleOptimizer("frozen")]
        is_refused = trace.error_site is not None and trace.error_site.phase == "backward" and not trace.shortage
        called = [call for call in trace.activity.calls if self in call.library_objects and call.with_grad]
        if not called or not (idle or is_refused) or any(run.idle_steps < run.steps for run in trace.optimizers):
            return causes
        message = (
            f"Nothing was trained, because no weight of {f'`{self.name}`' if self.name else 'the model'} requires a "
            "gradient. PEFT loads a saved adapter frozen, for inference."
        )
        site = idle[0].site if idle else trace.error_site
        finding = evidence.finding("nothing-trained", "problem", message, site=site, holder=self.name or None)
        return [Cause("library", finding, site, library_object=self), *(cause for cause in causes if cause not in idle)]

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.library_object is not self:
            return None
        options = (set_arguments(evidence, (maker, {"is_trainable": "True"})) for maker in self.loaders)
        edits = next(filter(all, options), [None])
        changes = change("trainable-adapter", "numbers", "The adapter was loaded frozen.", *edits)
        return Advice(changes, "" if changes else "Load it with `is_trainable=True`, and make the optimizer again.")


@dataclass(frozen=True)
class Adapter(LibraryObject):
    """One that trains. PEFT has frozen everything else, also the parts that may be new."""

    head: tuple[str, ...]
    """The frozen layers that a model for classification adds to its trunk."""
    embeddings: tuple[str, ...]
    """The frozen layers with a row for each token."""
    is_head_new: bool = False

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        is_trained = any(self in call.library_objects and call.with_grad for call in evidence.activity.calls)
        if not is_trained or not evidence.trace.optimizer_steps:
            return causes
        statements = (*evidence.program.simple, *(statement for statement in evidence.earlier if statement.is_simple))
        resize = next(
            (statement for statement in statements if calls_in(statement.node, "resize_token_embeddings")), None
        )
        found: list[tuple[tuple[str, ...], str]] = []
        if self.head:
            found.append(
                (self.head, _NEW_HEAD if self.is_head_new else "If that head is new, it keeps its random weights.")
            )
        if self.embeddings and resize:
            rows = "so the rows of any new tokens keep their first values."
            found.append((self.embeddings, f"The embeddings were resized on {resize.place()}, {rows}"))
        for layers, effect in found:
            names = quoted(layers)
            message = f"{names} did not train, because PEFT freezes what is not in the adapter. {effect}"
            finding = evidence.finding(
                "not-trained", "problem" if effect == _NEW_HEAD else "note", message, holder=self.name or None
            )
            causes = [*causes, Cause("library", finding, paths=layers, library_object=self)]
        return causes

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.library_object is not self:
            return None
        layers = json.dumps(cause.paths)
        edits = set_arguments(evidence, (Maker(("LoraConfig",)), {"modules_to_save": layers}))
        is_loaded_here = any(statement.in_cell for statement, _ in evidence.program.calls("from_pretrained"))
        changes = change("modules-to-save", "numbers", f"{layers} did not train.", *edits) if is_loaded_here else []
        words = f"To train and save that part too, pass `modules_to_save={layers}` to the adapter's config."
        return Advice(changes, "" if changes else f"{words} Then load the base model again, and wrap it again.")


def read(running: Running) -> list[LibraryObject]:
    called = running.objects("torch", "Module")[:1]
    parts = [part for root in called for _, _, part in modules.tree(root)]
    model = next((part for part in parts if "peft_config" in vars(part) or is_a(part, "peft", "PeftModel")), None)
    if model is None:
        return []
    if any(weight.requires_grad for weight in model.parameters()):
        return [_adapter(running.name_of(model), parts)]
    if not all(config.inference_mode for config in getattr(model, "peft_config", {}).values()):
        return []
    classes = [cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("peft")]
    classes += [f"Auto{cls}" for cls in classes] + [
        name for cls in type(model).__mro__ for name in running.names_of(cls)
    ]
    loaders = [tuple(f"{cls}.from_pretrained" for cls in classes), ("load_adapter",)]
    return [FrozenAdapter(running.name_of(model), tuple(Maker(loader, running.names_of(model)) for loader in loaders))]


def _adapter(name: str, parts: list[Any]) -> Adapter:
    base = next((part for part in parts if is_a(part, "transformers", "PreTrainedModel")), None)
    if base is None:
        return Adapter(name, (), ())
    is_classifier = type(base).__name__.endswith("Classification")
    head = [part for part in base.children() if is_classifier and part is not base.base_model]
    rows = []
    with suppress(NotImplementedError):
        if base.main_input_name == "input_ids":
            rows += [base.get_input_embeddings(), base.get_output_embeddings()]
    keys = {id(part): path.rpartition(".")[2] for path, part in base.named_modules()}

    def frozen(layers: list[Any]) -> tuple[str, ...]:
        """None of them where one trains, since that shows that the user has chosen."""
        flags = {
            keys[id(layer)]: [weight.requires_grad for weight in layer.parameters()]
            for layer in layers
            if id(layer) in keys
        }
        return () if any(map(any, flags.values())) else tuple(key for key in flags if flags[key])

    saved_as = base.config.architectures or [type(base).__name__]
    return Adapter(name, frozen(head), frozen(rows), not any(kind.endswith("Classification") for kind in saved_as))
