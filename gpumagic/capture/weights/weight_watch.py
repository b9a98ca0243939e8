"""Watch every weight of the models that run: whether its values change, and what training did for it."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gpumagic.capture.calls.called_modules import Models
from gpumagic.capture.weights.fingerprints import Fingerprint, fingerprint, first_values, scratch_bytes
from gpumagic.capture.weights.flag_lines import FlagLines
from gpumagic.internals import autograd, modules, tensors, user_code
from gpumagic.record.census import FREEZE_NOTE
from gpumagic.record.trace import Watched

_STEPS_IN_FULL = (1, 3)
_FEWEST_VALUES = 16


@dataclass
class _Start:
    module: weakref.ref[nn.Module]
    values: Fingerprint | None
    version: int


class WeightWatch:
    """It holds no tensor and no model."""

    def __init__(self, models: Models, flags: FlagLines) -> None:
        self._models, self._flags = models, flags
        self._starts: dict[tuple[int, str], _Start] = {}
        self._looks: dict[tuple[int, str], Watched] = {}
        self._known_early: set[int] = set()
        self._groups: dict[int, list[float]] = {}
        """By weight: its group's highest learning rate so far, and the rate that its schedule leads to."""
        self._rates: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[list[float]]] = weakref.WeakKeyDictionary()
        self._gradients: dict[int, bool] = {}
        """By weight: whether a gradient that it had at a step was seen to be other than zero."""
        self._steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()

    def before_cell(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            self._known_early.add(id(model))
            self._note(model, is_room_coming=True)

    def before_first_call(self, model: nn.Module) -> None:
        """A model that cannot learn waits for the first step, so that inference costs nothing."""
        if torch.is_grad_enabled() and modules.trainable_ids(model):
            self._note(model, is_room_coming=True)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """At every step it reads the rates. It goes through the weights ever more seldom."""
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        groups, rates = vars(optimizer).get("param_groups", ()), self._rates.setdefault(optimizer, [])
        is_due = step in _STEPS_IN_FULL or not step & (step - 1) or len(rates) != len(groups)
        rates += ([0.0, 0.0] for _ in groups[len(rates) :])
        for group, rate in zip(groups, rates, strict=False):
            now = group.get("lr")
            rate[0] = max(rate[0], now) if isinstance(now, int | float) else float("nan")
        if is_due:
            self._look_at(groups, rates, step)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A function's own model may be gone by the end of the cell."""
        if self._steps.get(optimizer) in _STEPS_IN_FULL:
            self._compare(module for module in self._models.live_roots() if id(module) not in self._known_early)

    def results(self, has_trained: bool) -> list[Watched]:
        if not has_trained:
            return []
        self._looks = {key: seen if seen.changed else seen._replace(changed=None) for key, seen in self._looks.items()}
        self._compare(self._models.live_roots())
        return sorted(self._looks.values(), key=lambda seen: seen.module)

    def _look_at(self, groups: Any, rates: list[list[float]], step: int) -> None:
        if step in _STEPS_IN_FULL:
            for model in self._models.live_roots():
                self._note(model, is_room_coming=False)
        with self._models.alone() as is_alone, tensors.undisturbed():
            for group, rate in zip(groups, rates, strict=True):
                rate[1] = planned if isinstance(planned := group.get("initial_lr"), float) else 0.0
                for weight in group["params"]:
                    self._groups[id(weight)] = rate
                    gradient = tensors.gradient(weight) if is_alone and not self._gradients.get(id(weight)) else None
                    if gradient is not None:
                        self._gradients[id(weight)] = step in _STEPS_IN_FULL and any(first_values(gradient))

    def _note(self, model: nn.Module, is_room_coming: bool) -> None:
        with tensors.undisturbed():
            reader = _Reader(is_room_coming)
            for module, name, tensor in _tensors_of(model):
                known = self._starts.get(key := (id(module), name))
                if known is None or known.module() is not module:
                    self._starts[key] = _Start(weakref.ref(module), reader.read(tensor), tensors.version(tensor))

    def _compare(self, models: Iterable[nn.Module]) -> None:
        with self._models.alone() as is_alone, tensors.undisturbed():
            reader, seen = _Reader(is_room_coming=False), set[int]()
            if is_alone:
                for model in models:
                    found = [(module, name, tensor, reader.read(tensor)) for module, name, tensor in _tensors_of(model)]
                    # A device that computes nothing reads as zeros all over.
                    is_readable = any(values and any(values.sums) for *_, tensor, values in found if tensor.dim())
                    is_in_a_library = _is_a_librarys(model)
                    for module, name, tensor, values in found:
                        start = self._starts.get((id(module), name))
                        if start and start.module() is module and id(tensor) not in seen:
                            seen.add(id(tensor))
                            watched = self._watched(module, name, tensor, start, values if is_readable else None)
                            self._looks[watched.module, name] = watched._replace(is_in_a_library=is_in_a_library)

    def _watched(self, module: nn.Module, name: str, tensor: Any, start: _Start, values: Fingerprint | None) -> Watched:
        is_parameter = name in modules.parameters(module)
        rate, planned = self._groups.get(id(tensor), (None, 0.0))
        has_gradient = id(tensor) in self._gradients or id(tensor) in self._models.ever_had_gradients
        return Watched(
            module=self._models.index(module),
            name=name,
            kind="parameter" if is_parameter else "buffer" if name in modules.buffers(module) else "plain",
            elements=tensors.element_count(tensor),
            changed=values.differs_from(start.values) if values and start.values else None,
            moved=values.distance_from(start.values) if values and start.values else None,
            was_written=tensors.version(tensor) != start.version,
            is_trainable=tensors.requires_grad(tensor),
            has_gradient=has_gradient or tensors.gradient(tensor) is not None,
            has_signal=self._gradients.get(id(tensor), False),
            rate=rate,
            is_warming_up=planned > 0,
            is_statistic=isinstance(module, nn.modules.batchnorm._NormBase) and not is_parameter,
            is_ours=FREEZE_NOTE in tensors.attributes(tensor),
            looks_random=not is_parameter and _looks_random(tensor),
            flags=self._flags.history(tensor),
        )


class _Reader:
    """On a GPU it reads only where that cannot raise the peak."""

    def __init__(self, is_room_coming: bool) -> None:
        self._is_room_coming, self._room = is_room_coming, dict[torch.device, int]()

    def read(self, tensor: Any) -> Fingerprint | None:
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            return None
        if tensor.is_cuda and not self._is_room_coming:
            if (device := tensor.device) not in self._room:
                self._room[device] = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
            if scratch_bytes(tensor) > self._room[device]:
                return None
        try:
            return fingerprint(tensor)
        except torch.OutOfMemoryError:
            return None


def _tensors_of(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for _, _, module in modules.tree(model):
        for table in ("_parameters", "_buffers"):
            yield from (
                (module, name, tensor)
                for name, tensor in modules.table(module, table)
                if not nn.parameter.is_lazy(tensor)
            )
        for name, value in modules.state(module).items():
            if type(value) is torch.Tensor and value.is_floating_point() and _may_be_a_weight(value):
                yield module, name, value


def _may_be_a_weight(tensor: Any) -> bool:
    """A result that a layer keeps has a graph. `nn.Parameter(...).cuda()` has one too, which leads straight to it."""
    if not tensors.has_graph(tensor):
        return tensors.requires_grad(tensor) or tensors.element_count(tensor) >= _FEWEST_VALUES
    if type(node := autograd.node_of(tensor)).__name__ != "ToCopyBackward0":
        return False
    return type(autograd.leaf_of(autograd.next_nodes(node)[0])) is nn.Parameter


def _looks_random(tensor: Any) -> bool:
    """A mask or a table of positions repeats values, and a schedule only rises or falls."""
    values = first_values(tensor) if tensor.dim() > 1 and tensor.is_floating_point() else []
    turns = sum((a < b) != (b < c) for a, b, c in zip(values, values[1:], values[2:], strict=False))
    return len(set(values)) == len(values) >= _FEWEST_VALUES and 2 * turns > len(values)


def _is_a_librarys(model: nn.Module) -> bool:
    kinds = {type(module) for _, _, module in modules.tree(model)}
    forwards = (
        getattr(modules.forward_of(kind), "__code__", None)
        for kind in kinds
        if not kind.__module__.startswith("torch.")
    )
    return any(code and not user_code.is_user_file(code.co_filename) for code in forwards)
