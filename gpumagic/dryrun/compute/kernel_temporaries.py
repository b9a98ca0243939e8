"""What a GPU's kernels hold beside their results while they run."""

import math
from typing import Any

import torch

from gpumagic.dryrun.compute import kernel_table
from gpumagic.dryrun.gpu.tensor import Memory
from gpumagic.dryrun.world import world
from gpumagic.internals import autograd, cuda, dispatch
from gpumagic.record.trace import WORKSPACE
from gpumagic.record.units import KiB, MiB

aten: Any = torch.ops.aten
_USES_BLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten._euclidean_dist}
_NEEDS_CONTIGUOUS = {
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
    aten.convolution,
    aten.convolution_backward,
}
_SOFTMAX = {aten._softmax, aten._log_softmax, aten._log_softmax_backward_data}
_ACCUMULATORS = dict.fromkeys([aten.sum, aten.mean, aten.amax, aten.amin], 1)
_ACCUMULATORS |= dict.fromkeys([aten.std, aten.var, aten.std_mean, aten.var_mean], 4)
"""The floats that a reduction keeps for each result."""
_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
)
GROUP_NORM = (aten.native_group_norm, aten.native_group_norm_backward)
COPIES = (aten._to_copy, aten.copy_)
_SORTED_IN_PLACE = 4096
_THREADS_AT_ONCE = 82 * 1536
"""An RTX 3090's. Other GPUs are within a factor of two."""
_benchmarked: set[tuple[object, ...]] = set()


def use(operator: Any, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any], gpu: int) -> None:
    """Allocate it, and free it again."""
    packet = operator.overloadpacket
    held = [Memory(gpu, size) for size in _sizes(operator, args, kwargs, inputs, outputs) if size]
    if packet in _USES_BLAS:
        _take_workspace(gpu, adds_bias=packet is aten.addmm and inputs[0].dim() == 1)
    held.clear()
    if packet in (aten.convolution, aten.convolution_backward) and torch.backends.cudnn.benchmark:
        _try_algorithms((packet, gpu, *(tensor.shape for tensor in inputs)), gpu)


def _sizes(operator: Any, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any]) -> list[int]:
    """The rules here are for kernels that the table cannot describe."""
    packet = operator.overloadpacket
    if packet in _USES_BLAS:
        matrices = (tensor for tensor in inputs[-2:] if tensor.dim() >= 2)
        return [matrix.nbytes for matrix in matrices if 1 not in matrix.stride()[-2:] or 0 in matrix.stride()[-2:]]
    if packet in (aten.native_batch_norm, aten.native_batch_norm_backward):
        is_backward = packet is aten.native_batch_norm_backward
        uses_cudnn = args[0].dim() > 2 and args[1 + is_backward] is not None and (not is_backward or args[7])
        return _copies(inputs[:2]) if uses_cudnn else []
    if packet in _ATTENTION_BACKWARD:
        return _attention_backward(packet is aten._scaled_dot_product_flash_attention_backward, args)
    if packet in GROUP_NORM:
        return _group_norm(args, outputs[0], is_backward=packet is aten.native_group_norm_backward)
    if packet is aten._softmax_backward_data:  # The product of the gradient and the result, in the gradient's layout.
        is_permuted = not args[0].is_contiguous() and 0 not in args[0].stride()
        return [args[1].nbytes] * (2 if is_permuted else 1)
    if packet in _SOFTMAX:
        return [tensor.nbytes for tensor in inputs if not tensor.is_contiguous()]
    if packet in _NEEDS_CONTIGUOUS:
        return _copies(inputs[:2])
    if packet in _ACCUMULATORS and _is_plain_reduction(args, outputs[0]):
        return [_partial_sums(args[0].shape, args[1]) * _ACCUMULATORS[packet]]
    if packet is aten.sort:  # Two sets of indices, and the keys.
        length = args[0].size(dispatch.by_name(operator, args, kwargs).get("dim", -1)) if args[0].dim() else 1
        return [args[0].numel() * width for width in (8, 8, args[0].element_size()) if length > _SORTED_IN_PLACE]
    if packet is aten._cdist_backward:  # Every pair's difference.
        return [inputs[0].nbytes * inputs[1].size(-1)]
    if packet is aten._embedding_bag_backward:  # A partial sum for every ten indices, and the sorted indices.
        return [(inputs[1].numel() // 10 + len(outputs[0])) * outputs[0].size(1) * 4, 4 * inputs[1].nbytes]
    if packet is aten._pdist_backward:
        return [inputs[1].nbytes * (len(inputs[1]) - 1)]
    if packet.__name__ == "nms":  # A bit for each pair of boxes, and the boxes in order.
        return [len(inputs[0]) * -(-len(inputs[0]) // 64) * 8, 2 * inputs[0].nbytes]
    if packet is aten._ctc_loss_backward:
        return [inputs[-1].nbytes]  # The betas, beside the alphas.
    return [] if packet in COPIES else [kernel_table.temporaries(operator, args, kwargs, inputs, outputs)]


def use_for_a_copy(source: Any, target: Any, is_non_blocking: bool) -> None:
    """Only plain bytes travel to and from the host. They are converted on the GPU if the copy need not wait."""
    is_plain = source.dtype == target.dtype and (source.stride() == target.stride() or source.numel() < 2)
    if source.is_cuda == target.is_cuda or is_plain:
        return
    on_gpu, on_host = (source, target) if source.is_cuda else (target, source)
    sent = on_host.dtype if is_non_blocking else on_gpu.dtype
    if sent != on_gpu.dtype or not on_gpu.is_contiguous():
        Memory(on_gpu.get_device(), target.numel() * sent.itemsize)


def _try_algorithms(problem: tuple[object, ...], gpu: int) -> None:
    """PyTorch then empties its cache, which changes where later blocks come to lie."""
    if problem not in _benchmarked:
        _benchmarked.add(problem)
        world.gpus[gpu].empty_cache()


def _copies(inputs: list[Any]) -> list[int]:
    return [tensor.nbytes for tensor in inputs if not tensor.is_contiguous() and not is_channels_last(tensor)]


def _group_norm(args: Any, result: Any, is_backward: bool) -> list[int]:
    """Inputs in the layout of the result, and a few floats for each channel of each row."""
    large = args[:2] if is_backward else args[:1]
    has_layout = is_channels_last if is_channels_last(result) else torch.Tensor.is_contiguous
    channels = 4 * math.prod(args[0].shape[:2])
    return [*(tensor.nbytes for tensor in large if not has_layout(tensor)), *[channels] * (3 if is_backward else 2)]


def _is_plain_reduction(args: Any, result: Any) -> bool:
    has_dimensions = len(args) > 1 and isinstance(args[1], list)
    return bool(has_dimensions and args[0].is_contiguous() and args[0].dtype == result.dtype)


def _attention_backward(is_flash: bool, args: Any) -> list[int]:
    """The queries' gradient is added up in float32, in whole tiles. Shared keys get a gradient for each head first."""
    gradient, q, k, v = args[:4]
    rows, width = (128, 32) if is_flash else (64, 64)
    tiles = q.size(0) * q.size(1) * -(-q.size(2) // rows) * rows
    laid_out = [gradient, args[4]] if is_flash else [gradient]
    copies = [tensor.nbytes for tensor in laid_out if not _is_by_position(tensor)]
    expanded = [tensor.nbytes * (q.size(1) // k.size(1)) for tensor in (k, v) if q.size(1) != k.size(1)]
    is_wide = not is_flash and q.element_size() == 2 and q.size(3) > 64  # Then the keys' sums leave the registers too.
    if is_wide:
        expanded.append(q.size(0) * q.size(1) * -(-q.size(3) // 128) * 192 * KiB)
    return [*copies, 4 * tiles, 4 * tiles * -(-q.size(3) // width) * width, *expanded]


def _is_by_position(x: Any) -> bool:
    """The kernels want a position's heads beside each other."""
    return bool(x.stride(3) == 1 and (x.size(1) == 1 or x.stride(1) == x.size(3)))


def as_on_a_gpu(packet: Any, args: Any, results: Any) -> Any:
    """Where a GPU's results have another layout or size than the meta kernel's."""
    if packet is aten.convolution and any(map(is_channels_last, args[:2])):
        return results.contiguous(memory_format=torch.channels_last)
    return (results[0], results[1].new_empty(0)) if packet is aten.log_sigmoid_forward else results


def with_spare_room(packet: Any, args: Any, results: Any) -> Any:
    """These reduce their elements' losses into the start of the same memory."""
    if packet not in (aten.mse_loss, aten.smooth_l1_loss) or results.dim():
        return results
    count = math.prod(torch.broadcast_shapes(args[0].shape, args[1].shape))
    return torch.empty(max(1, count), dtype=results.dtype, device=results.device)[0]


def _take_workspace(gpu: int, adds_bias: bool) -> None:
    """A fused bias goes through cuBLASLt, which needs less."""
    usual = 32 * MiB if world.models[gpu].capability >= (9, 0) else 8_519_680
    if not cuda.keeps_workspaces():
        Memory(gpu, MiB if adds_bias else usual)
        if (ledger := world.gpus[gpu].ledger) is not None:
            ledger.label_newest(WORKSPACE)
        return
    for size in (usual, MiB) if adds_bias and not cuda.shares_workspaces() else (usual,):
        if (key := (gpu, size, autograd.is_in_backward())) not in world.workspaces:  # Backward has its own thread.
            world.workspaces[key] = Memory(gpu, size)


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _partial_sums(shape: torch.Size, dimensions: list[int]) -> int:
    """A sum down long columns, like a bias's gradient, is split among blocks, which each stage floats for an output."""
    rows, columns = math.prod(shape[: len(dimensions)]), math.prod(shape[len(dimensions) :])
    if sorted(dimensions) != list(range(len(dimensions))) or columns < 2 or not rows:
        return 0
    in_a_thread = math.gcd(columns, 4)
    width, threads = min(32, 1 << (columns // in_a_thread).bit_length() - 1), 512 // in_a_thread
    per_thread, blocks = math.ceil(rows / (threads // width)), math.ceil(columns / (in_a_thread * width))
    if per_thread < 256 or blocks > _THREADS_AT_ONCE // threads:
        return 0
    to_fill_the_gpu = min(math.ceil(_THREADS_AT_ONCE // threads / blocks), math.ceil(per_thread / 16))
    splits = max(to_fill_the_gpu, math.ceil(per_thread / 256))
    return 4 * columns * splits * width * in_a_thread if splits > 1 else 0
