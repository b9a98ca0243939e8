"""The looks that a recording takes at the user's variables, from when the cell begins to when it ends."""

import functools
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

from gpumagic.internals.patches import surround
from gpumagic.record.census import Census
from gpumagic.retention import heap, roots
from gpumagic.retention.roots import Root
from gpumagic.retention.take_census import quick_census

_MOST_OPTIMIZERS = 2


class VariableScanner:
    def __init__(
        self, variables: Callable[[], list[Root]], imported: Callable[[], list[Root]] = list, with_host: bool = False
    ) -> None:
        self._with_host = with_host
        # Going through all modules would be a third of a look, so it is done again only after an import.
        self._imported = functools.lru_cache(1)(lambda module_count: imported())
        self._variables, self._optimizers_left = variables, _MOST_OPTIMIZERS
        self.frozen: set[int] = set()
        """The parameters that were frozen when the cell began, or when it made an optimizer."""

    def before(self, names: Collection[str]) -> Census:
        """What these variables hold, with what they share with IPython's own references."""
        found = [root for root in self._roots() if root.path in names]
        return quick_census(found) if found else Census()

    def while_running(self, frame: FrameType) -> Census:
        return quick_census(roots.while_running(frame, self._roots()), self._with_host)

    def _roots(self) -> list[Root]:
        return [*self._variables(), *self._imported(len(sys.modules))]

    def watch_optimizers(self) -> Callable[[], None]:
        """Returns the undo. An optimizer that is built from the trainable weights lacks those that thaw later."""

        def note_frozen(*_: Any, **__: Any) -> None:
            if self._optimizers_left:
                self._optimizers_left -= 1
                self.frozen |= heap.frozen_among(heap.all_tensors())

        return surround(torch.optim.Optimizer, "__init__", note_frozen)
