"""After the detailed window, notice when a model is called in a new way: in eval mode, or on a larger input."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from gpumagic.capture.calls import shapes
from gpumagic.internals import modules, tensors
from gpumagic.record.trace import Call

_MOST_MODELS = 8
_LARGER = 1.25


class LateCalls:
    """`on_call` gets the model's number, and whether the call is unlike all before it."""

    def __init__(self, on_call: Callable[[int, bool], None]) -> None:
        self._on_call, self._thread = on_call, threading.get_ident()
        self._undo: list[Callable[[], None]] = []
        self._largest: dict[tuple[int, bool, bool], float] = {}

    def watch(self, models: Iterable[tuple[int, nn.Module]], seen: Iterable[Call]) -> None:
        for call in seen:
            key = (call.module, call.training, call.with_grad)
            self._largest[key] = max(self._largest.get(key, 0), _LARGER * sum(form.bytes for form in call.inputs))
        for index, model in list(models)[:_MOST_MODELS]:
            self._undo.append(modules.announce_calls(model, self._listener(index, weakref.ref(model))))

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _listener(self, index: int, model: Callable[[], Any]) -> Callable[[Any, Any], None]:
        def before(args: Any, kwargs: Any) -> None:
            if threading.get_ident() != self._thread:
                return
            if not kwargs and len(args) == 1 and type(args[0]) is torch.Tensor and args[0].layout is torch.strided:
                size = args[0].nbytes  # By far the commonest call.
            else:
                size = sum(tensors.element_bytes(tensor) for _, tensor in shapes.tensors_in("", (args, kwargs), 4))
            key = (index, model().training, torch.is_grad_enabled())
            if is_new := size > self._largest.get(key, -1):
                self._largest[key] = _LARGER * size
            self._on_call(index, is_new)

        return before
