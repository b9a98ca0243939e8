"""What trl's trainers add to the `Trainer` of transformers: a reference model."""

from dataclasses import dataclass

from gpumagic.fixes.advice import Advice
from gpumagic.fixes.arguments import Maker, in_words
from gpumagic.fixes.library_object import LibraryObject
from gpumagic.fixes.memory_peak import MemoryPeak
from gpumagic.internals import modules
from gpumagic.libraries.running import Running, is_a
from gpumagic.record.units import size


@dataclass(frozen=True)
class SpareReference(LibraryObject):
    """A reference model beside a model with an adapter, which is its own reference when that is switched off."""

    maker: Maker
    weights: int

    def first(self, peak: MemoryPeak) -> Advice | None:
        if not peak.on_gpu or 5 * self.weights < peak.demand:
            return None
        return Advice(
            words=f"The reference model takes {size(self.weights)}. {in_words(self.maker, {'ref_model': None})} The "
            "trainer then uses the model as it is at the start as the reference. That is another objective, unless the "
            "adapter is new and the reference has the base model's weights."
        )


def read(running: Running) -> list[SpareReference]:
    """The trainer may be half made, since it moves the reference to the GPU."""
    found = []
    for trainer in running.objects("trl", "DPOTrainer", "KTOTrainer"):
        reference, model = vars(trainer).get("ref_model"), vars(trainer).get("model")
        if modules.is_module(reference) and is_a(model, "peft", "PeftModel"):
            weights = sum(weight.nbytes for weight in reference.parameters())
            found.append(SpareReference(running.name_of(trainer), running.maker(trainer), weights))
    return found
