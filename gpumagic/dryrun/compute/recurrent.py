"""cuDNN's recurrent networks: one call for the whole sequence, where the CPU makes several for each time step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpumagic.dryrun.compute import refusals
from gpumagic.dryrun.compute.kernels import cast
from gpumagic.dryrun.gpu.tensor import Simulated, for_real, readable
from gpumagic.dryrun.proof.numbering import as_one_operator
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch
from gpumagic.internals.patches import replace

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def install() -> None:
    functions: Any = vars(torch)["_VF"]
    for name, gates in _GATES.items():
        setattr(functions, name, functools.partial(_sequence, getattr(functions, name), gates))
    functions._pack_padded_sequence = functools.partial(_pack, functions._pack_padded_sequence)
    replace(nn.RNNBase, flatten_parameters=lambda self: None)


def _pack(plain: Callable[..., Any], x: Any, lengths: torch.Tensor, batch_first: bool) -> Any:
    """The batch sizes stay on the CPU, and need real values."""
    if not isinstance(x, Simulated):
        return plain(x, lengths, batch_first)
    known = readable(lengths).clone()
    with for_real():
        known = known.where(known > 0, x.size(int(batch_first)))  # Unknown lengths count as full.
        sizes = (known[None] > torch.arange(int(known.max()))[:, None]).sum(1)
    return _Packed.apply(x, int(known.sum())), sizes


class _Packed(torch.autograd.Function):
    @staticmethod
    @as_one_operator
    def forward(ctx: Any, x: Any, rows: int) -> Any:
        ctx.shape = x.shape
        return x.new_empty(rows, *x.shape[2:])

    @staticmethod
    @as_one_operator
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient.new_zeros(ctx.shape), None


def _sequence(plain: Callable[..., Any], gates: int, *args: Any) -> Any:
    if not args[0].is_cuda:
        return plain(*args)
    is_packed = not isinstance(args[3], bool)
    x, state, weights, _, _, _, train, is_bidirectional = (args[0], *args[2:]) if is_packed else args[:-1]
    states = list(state) if isinstance(state, tuple | list) else [state]
    if torch.is_autocast_enabled("cuda"):
        x = cast(x, torch.half)
        states = [cast(state, torch.half) for state in states]
        weights = [cast(weight, torch.half) for weight in weights]
    refusals.require_one_device("rnn", [x, *states, *weights])
    refusals.require_one_dtype("rnn", [x, *states, *weights])
    is_transposed = not is_packed and args[-1]
    x.detach()[..., :0].cumsum(int(is_transposed))  # It takes no memory, and shows `--rows` which way time runs.
    world.note("Estimated cuDNN's reserve space for an RNN")
    width = states[0].size(-1) * (2 if is_bidirectional else 1)
    reserve = x.numel() // x.size(-1) * len(states[0]) * states[-1].size(-1) * (gates + 2) * x.element_size() * train
    output, *last = _Sequence.apply(x, is_transposed, width, reserve, len(states), *states, *weights)
    return output, *last


class _Sequence(torch.autograd.Function):
    @staticmethod
    @as_one_operator
    def forward(ctx: Any, x: Any, is_transposed: bool, width: int, reserve: int, states: int, *rest: Any) -> Any:
        steps = (x.transpose(0, 1) if is_transposed else x).contiguous()
        output = steps.new_empty(*steps.shape[:-1], width)
        if is_transposed:
            output = output.transpose_(0, 1)
        last = [torch.empty_like(state) for state in rest[:states]]
        ctx.save_for_backward(x, output, x.new_empty(reserve, dtype=torch.uint8), *rest)
        ctx.is_transposed, ctx.states = is_transposed, states
        return output, *last

    @staticmethod
    @as_one_operator
    def backward(ctx: Any, gradient: Any, *_: Any) -> Any:
        x, output, _reserve, *rest = ctx.saved_tensors
        steps, *compact = (
            (tensor.transpose(0, 1) if ctx.is_transposed else tensor).contiguous() for tensor in (x, gradient, output)
        )
        inputs = torch.empty_like(steps)
        states = [torch.empty_like(state) for state in rest[: ctx.states]]
        weights = rest[ctx.states :]
        del compact[0]
        flat = x.new_empty(sum(weight.numel() for weight in weights))
        return (
            inputs.transpose(0, 1) if ctx.is_transposed else inputs,
            *[None] * 4,
            *states,
            *dispatch.unflatten(flat, weights),
        )
