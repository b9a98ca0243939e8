"""The mixtures of dtypes and devices that a GPU's kernels refuse. Most kernels for shapes alone do not check them."""

from typing import Any

import torch

aten: Any = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv, aten.dot, aten.convolution}
_NEED_FLOATS = {*_PRODUCTS, aten._softmax, aten._log_softmax}
_ONE_DTYPE: dict[Any, tuple[int, ...]] = dict.fromkeys(_PRODUCTS, (0, 1, 2)) | {
    aten.native_layer_norm: (0, 2, 3),
    aten.native_group_norm: (0, 1, 2),
    aten.binary_cross_entropy: (0, 1, 2),
    aten.nll_loss_forward: (0, 2),
    aten.nll_loss2d_forward: (0, 2),
    aten.grid_sampler_2d: (0, 1),
    aten.grid_sampler_3d: (0, 1),
    aten.index_add: (0, 3),
    aten.index_add_: (0, 3),
    aten.index_put: (0, 2),
    aten.index_put_: (0, 2),
}
"""The positions of the arguments that must have the same dtype."""
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_JOINS = {aten.cat, aten.stack}


def check_dtypes(packet: Any, args: Any) -> None:
    given = (args[at] for at in _ONE_DTYPE.get(packet, ()) if at < len(args))
    require_one_dtype(packet.__name__, [tensor for tensor in given if isinstance(tensor, torch.Tensor)])
    is_refused = packet in _NEED_FLOATS and not (args[0].is_floating_point() or args[0].is_complex())
    if packet in (aten.nll_loss_forward, aten.nll_loss2d_forward) and args[1].dtype not in (torch.long, torch.uint8):
        raise RuntimeError(f"The target of `{packet.__name__}` must be int64, but it is {args[1].dtype}")
    if packet is aten.native_batch_norm and args[1] is not None and args[0].element_size() > 2:
        require_one_dtype("batch_norm", args[:2])  # 16-bit inputs may have float32 weights.
    if is_refused:
        raise RuntimeError(f"`{packet.__name__}` is not implemented for {args[0].dtype} on a GPU")


def require_one_dtype(name: str, tensors: Any) -> None:
    if len(dtypes := dict.fromkeys(tensor.dtype for tensor in tensors)) > 1:
        raise RuntimeError(f"Expected the tensors of `{name}` to have the same dtype, but found {list(dtypes)}")


def check_devices(packet: Any, inputs: list[Any]) -> None:
    """A single number on the CPU goes with any device, and indices on the CPU do."""
    if packet in _COPIES or "foreach" in packet.__name__:
        return
    if packet in _INDEXING:
        inputs = [inputs[0], *(tensor for tensor in inputs[1:] if tensor.is_cuda and tensor.dim())]
    placed = [
        tensor for tensor in inputs if (tensor.dim() or tensor.is_cuda or packet in _JOINS) and not tensor.is_meta
    ]
    require_one_device(packet.__name__, placed)


def require_one_device(name: str, tensors: Any) -> None:
    if len(devices := sorted({str(tensor.device) for tensor in tensors})) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {' and '.join(devices)} ({name})")
