"""PEFT's adapters."""

from dataclasses import dataclass

from gpumagic.diagnose.cause import Cause
from gpumagic.diagnose.evidence import Evidence
from gpumagic.fixes.advice import Advice, change
from gpumagic.fixes.arguments import Maker, set_arguments
from gpumagic.fixes.setup import Setup
from gpumagic.internals import modules
from gpumagic.libraries.running import Running, is_a


@dataclass(frozen=True)
class FrozenAdapter(Setup):
    """A model in which nothing requires a gradient, with an adapter that was loaded for inference."""

    loaders: tuple[Maker, ...]

    def explain(self, evidence: Evidence, causes: list[Cause]) -> list[Cause]:
        trace, idle = evidence.trace, [each for each in causes if each.facts.get("reason") == "frozen"]
        is_refused = trace.error_site is not None and trace.error_site.phase == "backward" and not trace.shortage
        called = [each for each in trace.activity.calls if self in each.setups and each.with_grad]
        if not called or not (idle or is_refused) or any(each.idle_steps < each.steps for each in trace.optimizers):
            return causes
        message = (
            f"Nothing was trained, because no weight of {f'`{self.name}`' if self.name else 'the model'} requires a "
            "gradient. PEFT loads a saved adapter frozen, for inference."
        )
        site = idle[0].site if idle else trace.error_site
        finding = evidence.finding("nothing-trained", "problem", message, site=site, holder=self.name or None)
        return [Cause("library", finding, site, facts={"setup": self}), *(each for each in causes if each not in idle)]

    def fix(self, evidence: Evidence, cause: Cause) -> Advice | None:
        if cause.facts.get("setup") is not self:
            return None
        options = (set_arguments(evidence, (each, {"is_trainable": "True"})) for each in self.loaders)
        edits = next(filter(all, options), [None])
        changes = change("trainable-adapter", "numbers", "The adapter was loaded frozen.", *edits)
        return Advice(changes, "" if changes else "Load it with `is_trainable=True`, and make the optimizer again.")


def read(running: Running) -> list[FrozenAdapter]:
    called = running.objects("torch", "Module")[:1]
    parts = [each for root in called for _, _, each in modules.tree(root)]
    model = next((each for each in parts if "peft_config" in vars(each) or is_a(each, "peft", "PeftModel")), None)
    configs = getattr(model, "peft_config", {}).values()
    if (
        model is None
        or not all(each.inference_mode for each in configs)
        or any(p.requires_grad for p in model.parameters())
    ):
        return []
    classes = [each.__name__ for each in type(model).__mro__ if each.__module__.startswith("peft")]
    classes += [f"Auto{each}" for each in classes] + [
        name for each in type(model).__mro__ for name in running.names_of(each)
    ]
    loaders = [tuple(f"{each}.from_pretrained" for each in classes), ("load_adapter",)]
    return [FrozenAdapter(running.name_of(model), tuple(Maker(each, running.names_of(model)) for each in loaders))]
