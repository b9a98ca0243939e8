"""Results that depend on values which a simulation does not have."""

import itertools
import linecache
import re
import sys
from typing import Any

import torch

from gpumagic.dryrun.flow import conditions
from gpumagic.dryrun.gpu.tensor import META
from gpumagic.dryrun.proof import numbering
from gpumagic.dryrun.world import world
from gpumagic.internals import call_stack, dispatch, user_code

aten: Any = torch.ops.aten
# Assertions hold, and LBFGS's curvature is positive, so that its history fills as it would.
_EXPECTS_TRUE = re.compile(r"\s*(assert (?!not )|if ys > )")
_LARGER, _SMALLER = 3.7, 0.37
"""Than the usual guess of a float. They are not round, so that whatever rests on it changes."""
NMS = "torchvision::nms"
_readings: dict[int, int] = {}
"""The order in which floats were first read, by their numbers."""
_askers: dict[tuple[str, str], dict[int, int]] = {}
"""By function and line: a number for each place in it that asks."""


def guess(operator: Any, args: Any) -> Any:
    """`args` are meta tensors."""
    packet, first = operator.overloadpacket, args[0]
    if packet is aten._local_scalar_dense:
        return _scalar(first.dtype, args[:1])
    if packet in (aten.equal, aten.allclose):
        return _scalar(torch.bool, args[:2])
    if packet is aten._ctc_loss:
        longest = args[1].size(-1) if isinstance(args[3], torch.Tensor) else max(args[3])
        alphas = _empty(first.size(1), first.size(0), 2 * longest + 1, dtype=first.dtype)
        return _empty(first.size(1), dtype=first.dtype), alphas
    if packet is aten.bincount:
        given = dispatch.by_name(operator, args, {})
        count, weights = max(given.get("minlength", 0), int(_scalar(torch.long, [first])) + 1), given.get("weights")
        return _empty(count, dtype=torch.long if weights is None else weights.dtype)
    if packet is aten.repeat_interleave:
        return _empty(len(first) * int(_scalar(torch.long, [first])), dtype=first.dtype)
    world.note(f"Guessed the largest possible result for `{packet.__name__}`")
    if operator.name() == NMS:
        return _empty(len(first))
    if packet is aten.nonzero:
        return _empty(first.numel(), first.dim())
    if packet is aten.masked_select:
        return _empty(torch.broadcast_shapes(first.shape, args[1].shape).numel(), dtype=first.dtype)
    if packet in (aten._unique2, aten.unique_consecutive):
        return _empty(first.numel(), dtype=first.dtype), _empty(*first.shape), _empty(first.numel())
    if packet is aten._unique:
        return _empty(first.numel(), dtype=first.dtype), _empty(*first.shape)
    if packet is aten.unique_dim:
        return _empty(*first.shape, dtype=first.dtype), _empty(first.size(args[1])), _empty(first.size(args[1]))
    if packet is aten.index:
        spread = ([_empty(index.numel())] * index.dim() if is_mask(index) else [index] for index in args[1])
        return operator(first, list(itertools.chain.from_iterable(spread)))
    raise NotImplementedError(f"the size of what `{packet.__name__}` returns depends on values")


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def _scalar(dtype: torch.dtype, sources: Any) -> bool | float:
    number = hash(tuple(map(numbering.number_of, sources))) if world.is_numbered else len(_readings)
    numbering.note_read(number, "a value that is read")
    if dtype == torch.bool:
        return _condition()
    world.note("Guessed a number")
    world.guess_number(dtype.is_floating_point)
    other = world.course.guess
    if dtype.is_floating_point:
        falling = 1 + 1 / _readings.setdefault(number, len(_readings) + 1)  # A steady loss would look converged.
        return falling if other is None else falling * (_LARGER if other else _SMALLER)
    return 1 if other is None else other


def _condition() -> bool:
    """The user's own are simulated both ways. A library's check for trouble is taken to find none."""
    frames = call_stack.stack(sys._getframe())
    asker = next(frame for frame in frames if not user_code.is_own_file(frame.f_code.co_filename))
    code = asker.f_code
    line = linecache.getline(code.co_filename, asker.f_lineno).strip()
    answer, world.has_guessed = bool(_EXPECTS_TRUE.match(line)), True
    if not user_code.is_user_file(code.co_filename) or line.startswith("assert"):
        world.note(f"Guessed {answer} for a condition")
        return answer
    on_line = _askers.setdefault((code.co_name, line), {})
    name = f"{line} #{on_line.setdefault(asker.f_lasti, len(on_line))}"
    words = f"the condition on {world.name_place(code.co_filename, asker.f_lineno)}"
    return conditions.decide(name, words, False, line.startswith("while"))


def _empty(*shape: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=META)
