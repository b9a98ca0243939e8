"""Run a module's `forward` as it is, drop what it saved, and run it again when backward asks for that.

PyTorch's `checkpoint` repeats the call with whatever its arguments and the module have since become, and compares
only shapes. This starts from the same point as the first run, and checks that the values come out the same.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpumagic.control.offload_recompute import row_mixing
from gpumagic.control.offload_recompute.starting_point import StartingPoint
from gpumagic.internals import tensors

Call = Callable[..., Any]
_SAMPLES = 61


def recomputed(name: str, owner: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """`owner` is the module or the function whose state `call` reads."""
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(functools.partial(_compiled, name, owner, call), *args, use_reentrant=False, **kwargs)
    if row_mixing.is_recording():
        return call(*args, **kwargs)
    return _Run(name, call).first(owner, args, kwargs, True)


def in_runs(name: str, sequence: nn.Module, length: int, value: Any) -> Any:
    layers = list(vars(sequence)["_modules"].values())
    for start in range(0, len(layers), length):
        run = nn.Sequential(*layers[start : start + length])
        value = recomputed(name, run, run.forward, value)
    return value


def _compiled(name: str, owner: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler takes a checkpoint only if it has no side effects. Otherwise it leaves this to run as Python."""
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    return _Run(name, call).first(owner, args, kwargs, False)


class Saved:
    """One saved tensor. It lives as long as the node that saved it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version, self.form = tensors.version(tensor), _form(tensor)
        self.stays = tensors.is_weight(tensor)
        self.summary: torch.Tensor | None = None


class _Run:
    def __init__(self, name: str, call: Call) -> None:
        self._name, self._call = name, call
        self._saved: list[weakref.ref[Saved]] = []
        self._start: StartingPoint | None = None

    def first(self, owner: Call, args: tuple[Any, ...], kwargs: dict[str, Any], may_hand_on: bool) -> Any:
        start = StartingPoint(owner, args, kwargs)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            output = self._call(*args, **kwargs)
        # Only now, since `rrelu` saves a tensor first and fills it then.
        for saved in filter(None, (reference() for reference in self._saved)):
            if saved.tensor is not None and not saved.stays and tensors.version(saved.tensor) == saved.version:
                saved.summary, saved.tensor = _summary(saved.tensor), None
        start.settle(may_hand_on)
        self._start = start
        return output

    def _pack(self, tensor: torch.Tensor) -> Saved:
        self._saved.append(weakref.ref(saved := Saved(tensor)))
        return saved

    def _unpack(self, saved: Saved) -> Any:
        if saved.tensor is None:
            self._second()
        tensor = saved.tensor
        # Autograd skips this check where there are hooks.
        if tensor is None or tensors.version(tensor) != saved.version:
            raise RuntimeError(f"A tensor that {self._name} saved for backward has since been changed in place.")
        if saved.summary is not None:
            saved.tensor = None
        return tensor

    def _second(self) -> None:
        if self._start is None:
            self._refuse("its first run did not finish")
        again: list[torch.Tensor] = []

        def keep(tensor: torch.Tensor) -> int:
            again.append(tensor.detach())
            return len(again) - 1

        try:
            with (
                self._start.again() as (args, kwargs),
                torch.autograd.graph.saved_tensors_hooks(keep, again.__getitem__),
            ):
                self._call(*args, **kwargs)
            self._refill(again)
        except (RuntimeError, TypeError) as error:
            kept = self._start.kept.values()
            if isinstance(error, torch.OutOfMemoryError) or not any(tensor.has_changed for tensor in kept):
                raise
            self._refuse("a tensor that it read was changed in place afterwards, as by `x += block(x)`")
        finally:
            again.clear()  # The module may have kept part of this second graph.

    def _refill(self, again: list[torch.Tensor]) -> None:
        pairs = [
            (saved, tensor) for reference, tensor in zip(self._saved, again, strict=False) if (saved := reference())
        ]
        if len(again) != len(self._saved) or any(saved.form != _form(tensor) for saved, tensor in pairs):
            self._refuse("its second run took another path than its first")
        pairs = [(saved, tensor) for saved, tensor in pairs if saved.summary is not None]
        for device in {tensor.device for _, tensor in pairs}:
            here = [(saved.summary, tensor) for saved, tensor in pairs if tensor.device == device]
            if _differ([(summary, tensor) for summary, tensor in here if summary is not None and summary.numel()]):
                self._refuse(
                    "its second run gave other values than its first. It draws random numbers, or reads or changes "
                    "something, where gpumagic cannot put that back"
                )
        for saved, tensor in pairs:
            saved.tensor, saved.version = tensor, tensors.version(tensor)

    def _refuse(self, reason: str) -> NoReturn:
        advice = "Undo that with `%recompute --undo`, and recompute parts inside it, or use `%offload --saved`."
        if self._start and self._start.is_function:
            advice = "Call the function directly."
        raise RuntimeError(f"Cannot recompute {self._name}, because {reason}. The gradients would be wrong. {advice}")


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, None if tensor.is_nested else tensor.shape


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """The sum, and a few elements from all over it. Empty for a tensor whose values cannot be read."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_scratch = tensor.dtype == torch.uint8  # An RNN's workspace has bytes that nothing wrote.
    if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_complex() or is_scratch or not tensor.numel():
        return torch.empty(0, device="cpu")
    dense = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    while not dense.is_contiguous():
        dense = dense[-1]
    sample = dense.view(-1)[:: dense.numel() // _SAMPLES | 1].float()
    # Summing integers, or half precision on the CPU, would take a wider copy of the whole tensor.
    is_cheap = tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64) or tensor.numel() < 1 << 16
    return torch.cat([sample, (tensor.sum() if is_cheap else sample.sum()).float()[None] / tensor.numel() ** 0.5])


def _differ(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """A GPU adds numbers up in no fixed order, so there the last digits may differ."""
    if not pairs:
        return False
    before = torch.cat([summary for summary, _ in pairs])
    after = torch.cat([_summary(tensor) for _, tensor in pairs])
    if before.shape != after.shape:
        return True
    is_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for _, tensor in pairs)
    if before.device.type == "cpu":
        tolerance = 1e-6
    elif is_half:
        tolerance = 3e-2
    else:
        tolerance = 1e-3
    return bool(((before - after).abs() > tolerance * (before.abs() + before.abs().nanmedian())).any())
