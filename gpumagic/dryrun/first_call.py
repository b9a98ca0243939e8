"""Apply changes to a function's model when it is called, since the function itself may be what builds it."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

import gpumagic
from gpumagic.dryrun.world import world
from gpumagic.internals import call_stack, user_code
from gpumagic.internals.patches import replace


def install(lines: Sequence[str]) -> None:
    """A line is a command, or the head of a `with` statement that goes around each call."""
    contexts = [line.removeprefix("with ").removesuffix(":") for line in lines if line.startswith("with ")]
    pending = [line for line in lines if not line.startswith("with ")]
    call = nn.Module.__call__

    def with_changes(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as entered:
            if not world.depth:
                _run_those_that_can(pending)
                for context in contexts:
                    entered.enter_context(eval(context, {"torch": torch}))
            return call(module, *args, **kwargs)

    replace(nn.Module, __call__=with_changes)


def _run_those_that_can(pending: list[str]) -> None:
    frames = [frame for frame in call_stack.stack(sys._getframe()) if user_code.is_user_file(frame.f_code.co_filename)]
    for frame in frames:
        for line in list(pending):
            with suppress(ValueError, NameError):  # This frame does not have that variable, or not yet.
                exec(line, {**frame.f_globals, **call_stack.read_locals(frame), "gpumagic": gpumagic})
                pending.remove(line)
