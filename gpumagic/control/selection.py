"""The parameters and modules that some paths cover."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from gpumagic.control.module_tree import descendants, weights_of
from gpumagic.control.paths import Target
from gpumagic.internals import modules


@dataclass(frozen=True)
class Selection:
    targets: Sequence[Target]
    weights: dict[int, Any]
    members: Sequence[nn.Module]
    """The modules that are covered whole."""
    has_exceptions: bool = False

    @classmethod
    def of(cls, targets: Sequence[Target], excepted: Sequence[Target] = ()) -> "Selection":
        members, weights = _cover(targets)
        if not excepted:
            return cls(targets, weights, members)
        spared_members, spared = _cover(excepted)
        left_out = set(map(id, spared_members))
        members = [module for module in members if id(module) not in left_out]
        return cls(targets, {key: weight for key, weight in weights.items() if key not in spared}, members, True)

    @property
    def models(self) -> list[Target]:
        return list(
            {
                id(target.model.value): target.model for target in self.targets if modules.is_module(target.model.value)
            }.values()
        )

    def everything_in(self, model: Target) -> Sequence[nn.Module]:
        """All of one model's modules. A selection that is exactly that model has walked them already."""
        is_whole = len(self.targets) == 1 and self.targets[0].value is model.value and not self.has_exceptions
        return self.members if is_whole else descendants([model.value])

    @property
    def paths(self) -> list[str]:
        """Without those that lie under another."""
        chosen = {id(target.value) for target in self.targets}
        return [
            target.path
            for target in self.targets
            if not any(id(above.value) in chosen for above in target.modules_above() if above is not target)
        ]


def _cover(targets: Sequence[Target]) -> tuple[list[nn.Module], dict[int, Any]]:
    members = descendants(target.value for target in targets if modules.is_module(target.value))
    loose = {id(target.value): target.value for target in targets if not modules.is_module(target.value)}
    return members, weights_of(members) | loose
