"""Where a GPU chooses other kernels than the CPU, and so keeps other tensors for backward."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gpumagic.dryrun.compute import operators, refusals
from gpumagic.dryrun.gpu.tensor import Simulated, memory_of
from gpumagic.dryrun.proof.numbering import as_one_operator
from gpumagic.dryrun.world import world
from gpumagic.internals import dispatch
from gpumagic.internals.dispatch import map_tensors, tensors_in
from gpumagic.internals.patches import surround

aten: Any = torch.ops.aten
_GROUPED_SINCE: Any = (2, 14)
"""The first release in which the memory-efficient kernel was seen to take fewer heads for keys than for queries."""
_libraries: list[torch.library.Library] = []
_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


def install() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    operators.overrides |= {
        aten.dropout.default: _dropout,
        aten.scaled_dot_product_attention.default: _attention,
        aten.isfinite.default: _is_finite,
        aten.rms_norm.default: _rms_norm,
        aten.prod.dim_int: lambda x, dim, keepdim=False, dtype=None: _Product.apply(x, dim, keepdim, dtype),
        aten.prod.default: lambda x, dtype=None: _Product.apply(x.flatten(), 0, False, dtype),
        aten.cumprod.default: lambda x, dim, dtype=None: _Product.apply(x, dim, None, dtype),
        aten.softmax.int: functools.partial(_softmax, aten._softmax),
        aten.log_softmax.int: functools.partial(_softmax, aten._log_softmax),
        aten.ctc_loss.Tensor: _ctc_loss,
        aten.lstm_cell.default: _lstm_cell,
        aten.gru_cell.default: _gru_cell,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator, kernel in operators.overrides.items():
            library.impl(operator, kernel, "AutogradMeta")
        for overload in (aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor):
            library.impl(overload, lambda gradient, log_probs, *_: torch.empty_like(log_probs), "Meta")
        for operator in dispatch.decomposed_only_on_meta():
            dispatch.keep_whole(library, operator)
        for operator, shapes in _SHAPES.items():
            library.impl(operator, shapes, "Meta", allow_override=True)  # Some releases have their own.
        # PyTorch's own autocast kernels cast only tensors that C++ takes for CUDA tensors.
        for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
            for operator in dispatch.autocast_operators(policy):
                library.impl(operator, _autocasting(operator, policy), "AutocastCUDA")
    surround(torch, "clear_autocast_cache", _casts.clear)
    dispatch.enable_autocast_kernels()


def _is_finite(x: torch.Tensor) -> torch.Tensor:
    return ~x.isnan()


def _softmax(kernel: Any, x: Any, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A GPU's kernel reads float16 and writes float32, without a copy in between."""
    widens = x.is_cuda and x.dtype == torch.half and dtype == torch.float
    return kernel(x if widens or dtype is None else x.to(dtype), dim, widens)


def _ctc_loss(scores: Any, targets: Any, input_lengths: Any, target_lengths: Any, *rest: Any) -> Any:
    """A GPU reads the lengths, wherever they are. For a subclass PyTorch keeps them as tensors."""
    lengths = (input_lengths, target_lengths)
    if all(type(length) is not Simulated or memory_of(length).values is not None for length in lengths):
        return aten.ctc_loss.IntList(scores, targets, *(length.flatten().tolist() for length in lengths), *rest)
    return dispatch.decompose(
        aten.ctc_loss.Tensor, scores, targets, *(length.to(scores.device) for length in lengths), *rest
    )


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if not x.is_cuda or x.is_complex() or (weight is not None and weight.dtype != x.dtype):
        return dispatch.decompose(aten.rms_norm.default, x, shape, weight, eps)
    return _FusedRmsNorm.apply(x, weight, len(shape))


class _FusedRmsNorm(torch.autograd.Function):
    """Its operator is decomposed wherever there is no CUDA kernel."""

    @staticmethod
    @as_one_operator
    def forward(context: Any, x: Any, weight: Any, dimensions: int) -> Any:
        output = torch.empty_like(x.contiguous())
        context.save_for_backward(x, weight, x.new_empty(x.shape[:-dimensions], dtype=torch.float))
        return output

    @staticmethod
    @as_one_operator
    def backward(context: Any, gradient: Any) -> Any:
        x, weight, _ = context.saved_tensors
        copies = x.contiguous(), gradient.contiguous()
        wanted = zip((copies[0], weight), context.needs_input_grad, strict=False)
        return *(torch.empty_like(tensor) if is_wanted else None for tensor, is_wanted in wanted), None


class _Product(torch.autograd.Function):
    """Backward divides unless there are zeros. For a subclass PyTorch always takes the long way round them."""

    @staticmethod
    def forward(context: Any, x: Any, dim: int, keepdim: bool | None, dtype: torch.dtype | None) -> Any:
        """Without `keepdim` it is cumulative."""
        with dispatch.below_autograd():
            result = x.cumprod(dim, dtype=dtype) if keepdim is None else x.prod(dim, keepdim, dtype=dtype)
        context.save_for_backward(x, result)
        context.dim, context.keepdim = dim, keepdim
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (x, result), dim = context.saved_tensors, context.dim
        zeros = x == 0
        if context.keepdim is None:
            weighted = result * gradient
            sums = (flipped := weighted.flip(dim)).cumsum(dim)
            found = sums.flip(dim)
            del flipped
            found = found / x
        else:
            gradient, result = (
                tensor if context.keepdim or not x.dim() else tensor.unsqueeze(dim) for tensor in (gradient, result)
            )
            found = gradient * (result / x)
        del zeros
        return found, None, None, None


def _lstm_cell(x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    if not x.is_cuda:
        return dispatch.decompose(aten.lstm_cell.default, x, state, w_ih, w_hh, b_ih, b_hh)
    return aten._thnn_fused_lstm_cell(x @ w_ih.T, state[0] @ w_hh.T, state[1], b_ih, b_hh)[:2]


def _gru_cell(x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    if not x.is_cuda:
        return dispatch.decompose(aten.gru_cell.default, x, state, w_ih, w_hh, b_ih, b_hh)
    return aten._thnn_fused_gru_cell(x @ w_ih.T, state @ w_hh.T, state, b_ih, b_hh)[0]


def _gru_cell_backward(gradient: Any, workspace: Any, has_bias: bool) -> Any:
    rows, width = len(gradient), gradient.size(1)
    biases = [gradient.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return (
        gradient.new_empty(rows, 3 * width),
        gradient.new_empty(rows, 3 * width),
        gradient.new_empty(rows, width),
        *biases,
    )


_SHAPES: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_gru_cell.default: lambda gates, _, state, *__: (
        torch.empty_like(state),
        state.new_empty(len(state), 5 * state.size(1)),
    ),
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.multi_margin_loss.default: lambda x, *rest: x.new_empty(x.shape[:-1] if rest[4:] == (0,) else ()),
    aten.multi_margin_loss_backward.default: lambda gradient, x, *_: torch.empty_like(x),
    aten.multilabel_margin_loss_forward.default: lambda x, _, reduction: (
        x.new_empty(() if reduction else x.shape[:-1]),
        torch.empty_like(x),
    ),
    aten.multilabel_margin_loss_backward.default: lambda gradient, x, *_: torch.empty_like(x),
    aten.fractional_max_pool3d_backward.default: lambda gradient, x, *_: torch.empty_like(x),
}
"""For operators that PyTorch cannot run on shapes alone."""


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
    refusals.require_one_dtype("scaled_dot_product_attention", (q, k, v))
    backends, is_recent = torch.backends.cuda, world.models[max(0, q.get_device())].capability >= (8, 0)
    is_half = q.dtype == torch.half or (q.dtype == torch.bfloat16 and is_recent)
    is_fusable = q.is_cuda and q.dim() == 4 and all(tensor.stride(-1) == 1 for tensor in (q, k, v))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(float("-inf"), dtype=q.dtype, device=q.device))
    has_flash = is_half and is_recent and backends.flash_sdp_enabled()
    if is_fusable and has_flash and mask is None and q.size(-1) == v.size(-1) <= 256:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    is_aligned = q.size(-1) % (8 if is_half else 4) == 0 and (is_half or q.dtype == torch.float)
    has_heads = not is_fusable or q.size(1) == k.size(1) or (enable_gqa and torch.__version__ >= _GROUPED_SINCE)
    if is_fusable and is_aligned and has_heads and backends.mem_efficient_sdp_enabled():
        if mask is not None:
            length = mask.size(-1)
            if length % 8:
                mask = F.pad(mask, (0, -length % 8))[..., :length]
            mask = mask.expand(*q.shape[:3], k.size(2))
        for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v))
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
                and any(_is_castable(tensor) and tensor.dtype == torch.float for tensor in tensors_in(args))
            )
            dtype = torch.float if is_wide else torch.get_autocast_dtype("cuda")
            # The C++ casts its arguments from right to left, and the order decides which blocks they get.
            return operator(*map_tensors(lambda tensor: cast(tensor, dtype), args[::-1])[::-1], **kwargs)

    return kernel
