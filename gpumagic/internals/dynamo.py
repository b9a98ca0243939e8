"""Keep our callbacks out of `torch.compile`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def has_compiled() -> bool:
    """Whether `torch.compile` has been at work in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and getattr(utilities, "curr_frame", 0))


def is_generated(module: object) -> bool:
    """A graph that the compiler made from the user's model. It has no name of the user's."""
    own = vars(module) if issubclass(type(module), torch.fx.GraphModule) else None
    return own is not None and has_compiled() and not own["_parameters"] and not own["_buffers"]


def hide_from_compiler(function: F) -> F:
    """Dynamo compiles any frame that starts under a compiled function, callbacks too, unless its code is marked.

    `torch.compiler.disable` does the same, but imports all of Dynamo and adds a frame to each call.
    """
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
