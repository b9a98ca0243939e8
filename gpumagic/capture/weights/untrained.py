"""Modules that run inside a model without being part of it, so that no optimizer gets their weights."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from gpumagic.internals import modules
from gpumagic.record.trace import FreezeFault, Site


class UnregisteredModule(NamedTuple):
    """A module that ran inside a model, and is not one of its submodules."""

    module: weakref.ref[nn.Module]
    site: Site
    trainable: frozenset[int]


class Untrained:
    def __init__(self, unregistered: Mapping[int, UnregisteredModule]) -> None:
        self._unregistered = unregistered
        self._optimized: set[int] = set()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimized.update(map(id, modules.parameters_of(optimizer)))

    def faults(self) -> list[FreezeFault]:
        """After the last step that was looked at, since another optimizer may have had the weights."""
        if not self._optimized:
            return []
        found = []
        unregistered = {index: seen for index, seen in self._unregistered.items() if seen.trainable}
        gone = Counter(seen.site for seen in unregistered.values() if seen.module() is None)
        for index, found_module in unregistered.items():
            if gone[found_module.site] > 1 or (gone[found_module.site] and found_module.module() is not None):
                found.append(FreezeFault("made-in-forward", index, site=found_module.site))
            elif found_module.module() is not None and found_module.trainable.isdisjoint(self._optimized):
                found.append(FreezeFault("unregistered", index, site=found_module.site))
        return found
