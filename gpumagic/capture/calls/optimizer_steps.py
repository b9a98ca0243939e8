"""Optimizer steps, for the whole of a cell."""

import dataclasses
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpumagic.capture.calls.sites import Sites, running
from gpumagic.internals import autograd, call_stack, modules
from gpumagic.internals.dynamo import hide_from_compiler
from gpumagic.record.gaps import Gaps
from gpumagic.record.trace import IdleCause, OptimizerRun

_REMEMBERED = 4096
Listener = Callable[[torch.optim.Optimizer], None]


class _Run:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.reference = weakref.ref(optimizer)
        self.record = OptimizerRun(id(optimizer), type(optimizer).__name__, 0)
        self.steps = self.idle_steps = 0


class _Thread(threading.local):
    depth = 0
    had_gradients = True


class OptimizerSteps:
    def __init__(self, sites: Sites, gaps: Gaps, before_step: Listener, on_step: Listener) -> None:
        self.count = 0
        self.nodes = deque([autograd.next_node_number()], maxlen=_REMEMBERED)
        self.optimized: set[int] = set()
        """The parameters of every optimizer that stepped."""
        self._sites, self._gaps, self._before_step, self._on_step = sites, gaps, before_step, on_step
        self._runs: dict[int, _Run] = {}
        self._thread = _Thread()

    def watch(self) -> Callable[[], None]:
        """Returns the undo."""
        handles = [register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)]

        def undo() -> None:
            for handle in handles:
                handle.remove()

        return undo

    def runs(self) -> list[OptimizerRun]:
        runs = list(self._runs.values())
        return [dataclasses.replace(run.record, steps=run.steps, idle_steps=run.idle_steps) for run in runs]

    def live_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for run in list(self._runs.values()) if (optimizer := run.reference()) is not None]

    @hide_from_compiler
    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._thread.depth += 1
            self._thread.had_gradients = _has_gradients(optimizer)
            self._before_step(optimizer)

    @hide_from_compiler
    def _after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            # One optimizer may wrap another. A step that raised also leaves the depth too high, hence the stack.
            if self._thread.depth > 1 and self._nesting() > 1:
                self._thread.depth -= 1
                self._note(optimizer, counts=False)
                return
            self._thread.depth = 0
            self._note(optimizer, counts=True)
            self.count += 1
            self.nodes.append(autograd.next_node_number())
            self._on_step(optimizer)
        except Exception as error:
            self._gaps.fault("optimizer steps", error)

    def _nesting(self) -> int:
        return sum(frame.f_code is self._sites.optimizer_step for frame in call_stack.stack(sys._getframe()))

    def _note(self, optimizer: torch.optim.Optimizer, counts: bool) -> None:
        run = self._runs.get(id(optimizer))
        if run is None or run.reference() is not optimizer:
            run = self._runs[id(optimizer)] = _Run(optimizer)
            self.optimized.update(map(id, modules.parameters_of(optimizer)))
        if counts:
            run.steps += 1
            if not (self._thread.had_gradients or _has_gradients(optimizer)):  # A closure makes them during the step.
                run.idle_steps += 1
                if run.idle_steps == 1:
                    site, cause = self._sites.of_stack(running(sys._getframe())), self._why_idle(optimizer)
                    run.record = dataclasses.replace(
                        run.record, first_idle=self.count + 1, idle_site=site, idle_cause=cause
                    )

    def _why_idle(self, optimizer: torch.optim.Optimizer) -> IdleCause:
        models, parameters = self._sites.models, modules.parameters_of(optimizer)
        if not any(parameter.requires_grad for parameter in parameters):
            return "frozen"
        if not models.had_gradients.isdisjoint(map(id, parameters)):
            return "cleared"
        if models.had_gradients and not any(id(parameter) in models.owners for parameter in parameters):
            return "other-model"
        return "unknown"


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """True where it cannot be told."""
    try:
        for group in optimizer.param_groups:
            for parameter in reversed(group["params"]):
                if parameter.grad is not None:
                    return True
    except (AttributeError, KeyError, TypeError):
        return True
    return False
