"""What a card's kernels hold beside their results while they run."""

import math
from typing import Any

import torch

from gpumagic.dryrun.tensor import Memory
from gpumagic.dryrun.world import world
from gpumagic.internals import autograd, cuda
from gpumagic.record.trace import WORKSPACE
from gpumagic.record.units import MiB

aten: Any = torch.ops.aten
_USES_BLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten._euclidean_dist}
_NEEDS_CONTIGUOUS = {
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
    aten.convolution,
    aten.convolution_backward,
}
_NEEDS_CONTIGUOUS |= {aten._softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data}
_SORTED_IN_PLACE = 4096
_BLOCKS_AT_ONCE = 82 * 12
"""An RTX 3090's. Other cards are within a factor of two."""


def use(packet: Any, args: Any, inputs: list[Any], card: int) -> None:
    """Allocate it, and free it again."""
    sizes = []
    if packet in _USES_BLAS:
        matrices = (each for each in inputs[-2:] if each.dim() >= 2)
        sizes = [each.nbytes for each in matrices if 1 not in each.stride()[-2:] or 0 in each.stride()[-2:]]
    elif packet in _NEEDS_CONTIGUOUS:
        sizes = [each.nbytes for each in inputs[:2] if not each.is_contiguous() and not is_channels_last(each)]
    elif packet in (aten.sum, aten.mean) and len(args) > 1 and args[1] and args[0].is_contiguous():
        sizes = [_partial_sums(args[0].shape, args[1])]
    elif packet is aten.sort and args[0].dim() > 1 and args[0].size(-1) > _SORTED_IN_PLACE:
        sizes = [args[0].numel() * width for width in (8, 8, args[0].element_size())]  # Two sets of indices, and keys.
    elif packet is aten._ctc_loss_backward:
        sizes = [inputs[-1].nbytes]  # The betas, beside the alphas.
    held = [Memory(card, size) for size in sizes]
    if packet in _USES_BLAS:
        _take_workspace(card, adds_bias=packet is aten.addmm and inputs[0].dim() == 1)
    held.clear()


def _take_workspace(card: int, adds_bias: bool) -> None:
    """A fused bias goes through cuBLASLt, which needs less."""
    usual = 32 * MiB if world.models[card].capability >= (9, 0) else 8_519_680
    if not cuda.keeps_workspaces():
        Memory(card, MiB if adds_bias else usual)
        if (ledger := world.cards[card].ledger) is not None:
            ledger.label_newest(WORKSPACE)
        return
    for size in (usual, MiB) if adds_bias and not cuda.shares_workspaces() else (usual,):
        if (key := (card, size, autograd.is_in_backward())) not in world.workspaces:  # Backward has its own thread.
            world.workspaces[key] = Memory(card, size)


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _partial_sums(shape: torch.Size, dimensions: list[int]) -> int:
    """A sum down long columns, like a bias's gradient, is split among blocks, which each stage 128 floats an output."""
    rows, columns = math.prod(shape[: len(dimensions)]), math.prod(shape[len(dimensions) :])
    per_thread, blocks = -(-rows // 4), -(-columns // 128)
    if (
        sorted(dimensions) != list(range(len(dimensions)))
        or columns % 128
        or per_thread < 256
        or not 0 < blocks <= _BLOCKS_AT_ONCE
    ):
        return 0
    splits = min(max(-(-_BLOCKS_AT_ONCE // blocks), -(-per_thread // 256)), -(-per_thread // 16))
    return columns * splits * 128 * 4
