"""Where a card chooses other kernels than the CPU, and so keeps other tensors for backward."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gpumagic.dryrun import operators
from gpumagic.dryrun.tensor import each_tensor, tensors_in
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch
from gpumagic.internals.patches import surround

aten: Any = torch.ops.aten
_libraries: list[torch.library.Library] = []
_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


def install() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    operators.overrides |= {
        aten.dropout.default: _dropout,
        aten.scaled_dot_product_attention.default: _attention,
        aten.isfinite.default: _is_finite,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator, kernel in operators.overrides.items():
            library.impl(operator, kernel, "AutogradMeta")
        for overload in (aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor):
            library.impl(overload, lambda gradient, log_probs, *_: torch.empty_like(log_probs), "Meta")
        # PyTorch's own autocast kernels cast only tensors that C++ takes for CUDA tensors.
        for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
            for operator in dispatch.autocast_operators(policy):
                library.impl(operator, _autocasting(operator, policy), "AutocastCUDA")
    surround(torch, "clear_autocast_cache", _casts.clear)
    dispatch.enable_autocast_kernels()


def _is_finite(x: torch.Tensor) -> torch.Tensor:
    return ~x.isnan()


def _dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and x.numel():
        return aten.native_dropout(x, p, True)[0]
    return x * 0 if train and p == 1 else x


def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    backends, is_recent = torch.backends.cuda, world.models[max(0, q.get_device())].capability >= (8, 0)
    is_half = q.dtype == torch.half or (q.dtype == torch.bfloat16 and is_recent)
    is_fusable = q.is_cuda and q.dim() == 4 and all(each.stride(-1) == 1 for each in (q, k, v))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(float("-inf"), dtype=q.dtype, device=q.device))
    if (
        is_fusable
        and is_half
        and is_recent
        and mask is None
        and q.size(-1) == v.size(-1) <= 256
        and backends.flash_sdp_enabled()
    ):
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    is_aligned = q.size(-1) % (8 if is_half else 4) == 0 and (is_half or q.dtype == torch.float)
    if is_fusable and is_aligned and q.size(1) == k.size(1) and backends.mem_efficient_sdp_enabled():
        if mask is not None:
            length = mask.size(-1)
            mask = F.pad(mask, (0, -length % 8))[..., :length] if length % 8 else mask
            mask = mask.expand(*q.shape[:3], k.size(2))
        for_backward = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, for_backward, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _is_castable(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.is_floating_point() and tensor.dtype != torch.double


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not _is_castable(tensor) or tensor.dtype == dtype:
        return tensor
    is_weight = tensor.dtype == torch.float and tensor.requires_grad and tensor.is_leaf and tensor._base is None
    if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
        return tensor.to(dtype)
    if id(tensor) not in _casts:
        _casts[id(tensor)] = (tensor, tensor.to(dtype))
    return _casts[id(tensor)][1]


def _autocasting(operator: Any, policy: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with dispatch.no_autocast():
            if policy == "FP32_SET_OPT_DTYPE":
                is_unset = len(args) <= dispatch.argument_names(operator).index("dtype") and kwargs.get("dtype") is None
                return operator(
                    *args, **kwargs | ({"dtype": torch.float} if is_unset and _is_castable(args[0]) else {})
                )
            is_wide = policy == "FP32" or (
                policy == "PROMOTE"
                and any(_is_castable(each) and each.dtype == torch.float for each in tensors_in(args))
            )
            dtype = torch.float if is_wide else torch.get_autocast_dtype("cuda")
            # The C++ casts its arguments from right to left, and the order decides which blocks they get.
            return operator(*each_tensor(lambda each: cast(each, dtype), args[::-1])[::-1], **kwargs)

    return kernel
