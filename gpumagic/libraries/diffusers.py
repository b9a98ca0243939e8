"""The pipelines, autoencoders and denoisers of diffusers."""

import ast
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.torch_version import TorchVersion

from gpumagic.diagnose.program import calls_in, receiver_of
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.internals import modules
from gpumagic.libraries.running import Running, half_precision
from gpumagic.record.changes import Change, Edit
from gpumagic.record.units import size

_OFFLOADS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")


@dataclass(frozen=True)
class Model(LibraryObject):
    can_slice: bool
    """And does not yet. The same goes for the next two."""
    can_tile: bool
    can_checkpoint_layers: bool
    is_checkpointed: bool
    kind: str

    def first(self, peak: MemoryPeak) -> Advice | None:
        if peak.is_training or 4 * peak.per_batch < peak.demand:
            return None
        changes: list[Change] = []
        if self.can_slice and (peak.batch or 0) > 1:
            reason = f"The autoencoder took {peak.batch:,} images at once. With slicing it takes one at a time."
            changes += change("vae-slicing", "slower", reason, self._call(peak, "enable_slicing"))
        if self.can_tile:
            reason = "The autoencoder took each image whole. Now it takes overlapping tiles."
            caveat = "It then works on overlapping tiles, which changes the pixels a little."
            changes += change("vae-tiling", "numbers", reason, self._call(peak, "enable_tiling"), caveat=caveat)
        would_slice = self.can_slice and (peak.batch or 0) > 1
        sliced = "With slicing, the autoencoder takes one image at a time." if would_slice else ""
        return Advice(changes, sliced) if changes else None

    def has_layer(self, kind: str) -> bool:
        return kind == self.kind

    def recompute(self, peak: MemoryPeak) -> Advice | None:
        if not self.can_checkpoint_layers or not self.name:
            return Advice() if self.is_checkpointed else None
        reason = "Every block kept its activations for backward. They are now recomputed."
        edit = self._call(peak, "enable_gradient_checkpointing")
        return Advice(change("recompute", "slower", reason, edit), "It then keeps fewer activations.")

    def _call(self, peak: MemoryPeak, method: str) -> Edit | None:
        return peak.editor.before_use(self.name, f"{self.name}.{method}()")


class Twin(NamedTuple):
    """Another pipeline, with its own copy of the same checkpoint on a GPU."""

    name: str
    maker: str
    """The class of the new pipeline."""
    is_named: bool
    """Whether the user's variables have that class."""
    components: tuple[str, ...]
    dtype_argument: str

    def sharing(self, *arguments: str) -> str:
        # Without the type, it converts the shared weights to float32.
        dtype = f"{self.dtype_argument}={self.name}.dtype"
        return f"{self.maker}.from_pipe({', '.join([self.name, *arguments, dtype])})"


@dataclass(frozen=True)
class Pipeline(LibraryObject):
    loader: Maker
    parts: tuple[int, ...]
    """The bytes of each model's weights."""
    float32_bytes: int
    is_offloaded: bool
    is_offloaded_by_layer: bool
    twin: Twin | None
    half: str
    dtype_argument: str
    places_the_model = True

    def first(self, peak: MemoryPeak) -> Advice | None:
        return self._without_moving(peak) or self._shared(peak)

    def _without_moving(self, peak: MemoryPeak) -> Advice | None:
        """The cell would have offloaded it, had the move before that not failed."""
        if not peak.is_building or (statement := peak.statement) is None:
            return None
        later = (
            following
            for following in peak.evidence.program.simple
            if following.source.file == statement.source.file and following.node.lineno > statement.last_line
        )
        offloads = [call for statement in later for call in calls_in(statement.node, *_OFFLOADS)]
        moves = calls_in(statement.node, "to")
        if not offloads or len(moves) != 1:
            return None
        receiver, targets = receiver_of(moves[0]), getattr(statement.node, "targets", [])
        names = {ast.unparse(node) for node in (receiver, *targets)}
        if ast.unparse(receiver_of(offloads[0])) not in names:
            return None
        edit = peak.editor.replace(statement, statement.rewritten({moves[0]: statement.code(receiver)}))
        if len(names) == 1:
            edit = peak.editor.remove(statement)
        reason = f"`.to(...)` puts all weights on the GPU before `{ast.unparse(offloads[0])}` can keep them off it."
        is_plain = len(moves[0].args + moves[0].keywords) == 1
        changes = change("no-move", "none", reason, edit if is_plain else None)
        return Advice(changes, f"{reason} Leave the move out: offloading moves each part when it is needed.")

    def _shared(self, peak: MemoryPeak) -> Advice | None:
        twin = self.twin
        statement = peak.statement if peak.is_building else None
        if twin is None or 3 * peak.weights < peak.demand:
            return None
        if peak.evidence.program.assigning(twin.name):
            return None  # It is left from an earlier run of this cell.
        cause = f"`{twin.name}` was loaded from the same checkpoint, so this is a second copy of the weights."
        loads = calls_in(statement.node, *self.loader.callees) if statement and twin.is_named else []
        if statement and len(loads) == 1:
            given = [statement.code(keyword) for keyword in loads[0].keywords if keyword.arg in twin.components]
            edit = peak.editor.replace(statement, statement.rewritten({loads[0]: twin.sharing(*given)}))
            caveat = f"{cause} With this change they share their models, and so also any adapter that you load."
            reason = f"`{twin.name}` already had these weights. Now they are shared."
            if changes := change("share-pipeline", "variables", reason, edit, caveat=caveat):
                return Advice(changes)
        return Advice(words=f"{cause} To share them, make this pipeline with `{twin.sharing()}`.")

    def offload_weights(self, peak: MemoryPeak) -> Advice:
        if self.is_offloaded_by_layer:
            return Advice()
        total, largest = sum(self.parts), max(self.parts, default=0)
        reason = f"All of the pipeline's {size(total)} of weights were on the GPU. Now they wait on the CPU."
        forms = [("enable_sequential_cpu_offload", "Only one layer at a time is then on the GPU, which is very slow.")]
        if not self.is_offloaded and largest < total:
            forms.insert(
                0, ("enable_model_cpu_offload", f"Only the part at work is then on the GPU, {size(largest)} at most.")
            )
        changes = [
            option
            for method, caveat in forms
            for option in change(
                "offload-parts", "slower", reason, self._instead_of_moving(peak, method), caveat=caveat
            )
        ]
        return Advice(
            changes, "" if changes else f"Call `{forms[0][0]}()` on the pipeline, in place of moving it to the GPU."
        )

    def _instead_of_moving(self, peak: MemoryPeak, method: str) -> Edit | None:
        """Moving all of it to the GPU may be what fails."""
        statement = peak.statement if peak.is_building else None
        name = self.name or next(
            (ast.unparse(target) for target in getattr(statement and statement.node, "targets", ())), ""
        )
        code = f"{name}.{method}()"
        own = [statement for statement in peak.evidence.program.simple if statement.in_cell]
        candidates = [statement] if statement else own
        for candidate in candidates:
            for call in calls_in(candidate.node, "to"):
                receiver = receiver_of(call)
                names = [ast.unparse(one) for one in (receiver, *getattr(candidate.node, "targets", ()))]
                is_whole_value = call is getattr(candidate.node, "value", None)
                if name in names and is_whole_value and len(call.args + call.keywords) == 1:
                    kept = "" if names[0] == name else candidate.rewritten({call: candidate.code(receiver)}) + "\n"
                    return peak.editor.replace(candidate, kept + code)
        return peak.editor.before_use(name, code)

    def half_weights(self, peak: MemoryPeak) -> Advice:
        if 2 * self.float32_bytes < sum(self.parts):
            return Advice()
        facts = f"The weights take {size(self.float32_bytes)} in float32, and half of that in {self.half}."
        edits = set_arguments(peak.evidence, (self.loader, {self.dtype_argument: f"torch.{self.half}"}))
        caveat = "That changes the numbers." + (
            " Some pipelines then give black images." if self.half == "float16" else ""
        )
        changes = change("half-weights", "numbers", facts, *edits, caveat=caveat)
        return Advice(changes, facts) if changes else Advice()  # Offloading needs no new pipeline.


def read(running: Running) -> list[LibraryObject]:
    pipelines = [
        pipeline for pipeline in running.objects("diffusers", "DiffusionPipeline") if "_internal_dict" in vars(pipeline)
    ]
    models = running.objects("diffusers", "ModelMixin")[:1]
    return [
        *(_model(running, model) for model in models),
        *(_pipeline(running, pipeline) for pipeline in pipelines[:1]),
    ]


def _model(running: Running, model: Any) -> Model:
    own = vars(model)
    is_checkpointed = any(vars(module).get("gradient_checkpointing") is True for _, _, module in modules.tree(model))
    return Model(
        name=running.name_of(model),
        can_slice=own.get("use_slicing") is False,
        can_tile=own.get("use_tiling") is False,
        can_checkpoint_layers=bool(model._supports_gradient_checkpointing) and not is_checkpointed,
        is_checkpointed=is_checkpointed,
        kind=type(model).__name__,
    )


def _pipeline(running: Running, pipeline: Any) -> Pipeline:
    models = _models_of(pipeline).values()
    weights = [weight for model in models for weight in model.parameters()]
    hooks = [vars(model)["_hf_hook"] for model in models if "_hf_hook" in vars(model)]
    return Pipeline(
        name=running.name_of(pipeline),
        loader=Maker(("from_pretrained", "from_single_file"), running.names_of(pipeline)),
        parts=tuple(sum(weight.nbytes for weight in model.parameters()) for model in models),
        float32_bytes=sum(weight.nbytes for weight in weights if weight.dtype == torch.float32),
        is_offloaded=bool(hooks),
        is_offloaded_by_layer=any(type(hook).__name__ != "CpuOffload" for hook in hooks),
        twin=_twin(running, pipeline),
        half=half_precision(torch.nn.ModuleList(models)),
        dtype_argument=_dtype_argument(),
    )


def _twin(running: Running, pipeline: Any) -> Twin | None:
    ours = _models_of(pipeline)
    if pipeline.config.get("_name_or_path"):
        for other in running.variables("diffusers", "DiffusionPipeline"):
            theirs = _models_of(other)
            is_copy = ours.keys() == theirs.keys() and all(_is_copy(ours[key], theirs[key]) for key in ours)
            if is_copy and any(weight.is_cuda for model in theirs.values() for weight in model.parameters()):
                name, kind = running.name_of(other), type(pipeline)
                names = [*running.names_of(kind), *([f"type({name})"] if kind is type(other) else [])]
                return Twin(
                    name, names[0] if names else kind.__name__, bool(names), tuple(pipeline.config), _dtype_argument()
                )
    return None


def _dtype_argument() -> str:
    return "dtype" if TorchVersion(sys.modules["diffusers"].__version__) >= "0.43.0.dev0" else "torch_dtype"


def _models_of(pipeline: Any) -> dict[str, Any]:
    return {name: module for name, module in vars(pipeline).items() if modules.is_module(module)}


def _is_copy(one: Any, other: Any) -> bool:
    sources = [getattr(getattr(model, "config", None), "_name_or_path", None) for model in (one, other)]
    return one is not other and bool(sources[0]) and sources[0] == sources[1]
