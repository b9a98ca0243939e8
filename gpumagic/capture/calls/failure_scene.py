"""What the frames of a failed call show about the allocation that failed."""

import dataclasses
from collections.abc import Sequence
from types import FrameType

import torch

from gpumagic.capture.calls import shapes
from gpumagic.internals import autograd, call_stack, modules, tensors, user_code
from gpumagic.record.report import Shaped
from gpumagic.record.trace import Scene

_INNERMOST = 4


def read_scene(frames: Sequence[FrameType]) -> Scene:
    """`frames` are outermost first."""
    frames = [caller for caller in frames if not user_code.is_own_file(caller.f_code.co_filename)]
    calls = [call_stack.read_locals(caller) for caller in frames if caller.f_code is autograd.module_call_code()]
    operands: list[tuple[Shaped, ...]] = []
    with tensors.undisturbed():
        for frame in frames[: -_INNERMOST - 1 : -1]:
            variables = shapes.variables_of(frame)
            found = [
                tensors.shaped(tensor, name)
                for key in variables
                for name, tensor in shapes.tensors_in(key, variables[key], 1)
            ]
            if modules.is_module(owner := variables.get("self")):
                found += [tensors.shaped(weight, name) for name, weight in modules.table(owner, "_parameters")]
            is_torch = str(frame.f_globals.get("__name__")).startswith("torch.")  # Its names mean nothing to the user.
            operands.append(tuple(dataclasses.replace(form, name="") if is_torch else form for form in found if form))
        inputs = shapes.of_arguments(calls[0].get("args"), calls[0].get("kwargs")) if calls else ()
    asked = call_stack.read_locals(frames[-1]).get("dtype") if frames else None
    dtype = asked if isinstance(asked, torch.dtype) else torch.get_default_dtype()
    return Scene(inputs, tuple(operands), str(dtype).removeprefix("torch."))
