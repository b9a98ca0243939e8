"""The Transformer's fast path for inference. It is one operator, which would hide its intermediates."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpumagic.dryrun.proof.numbering import as_one_operator
from gpumagic.internals.patches import replace


def install() -> None:
    replace(torch, _transformer_encoder_layer_fwd=_layer, _native_multi_head_attention=_attention)
    replace(torch, _nested_tensor_from_mask_left_aligned=lambda *_: False)  # Padding is kept, as if there were none.
    for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer):
        replace(kind, forward=_numbered_alike_on_both_paths(kind.forward))


def _numbered_alike_on_both_paths(forward: Any) -> Any:
    """In eval mode, `no_grad` alone decides which is taken."""
    whole = as_one_operator(forward)
    return functools.wraps(forward)(
        lambda self, *args, **kwargs: (forward if self.training else whole)(self, *args, **kwargs)
    )


def _attention(
    x: Any, _key: Any, _value: Any, width: int, heads: int, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    qkv_weight, qkv_bias, weight, bias, mask, needs_weights, averages = rest[:7]
    parts = F.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if mask is None and not needs_weights and width // heads % 8 == 0:
        return F.linear(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2), weight, bias), None
    parts = parts.contiguous()
    scores = parts[0] @ parts[1].mT
    if mask is not None:  # Without one, the softmax is in place.
        mask = mask.bool()
        scores = scores.softmax(-1)
    del mask
    output = F.linear(parts[0].transpose(1, 2).flatten(2), weight, bias)  # The queries' memory is used again.
    return output, (scores.mean(1) if averages else scores) if needs_weights else None


def _layer(source: Any, width: int, heads: int, *rest: Any) -> torch.Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias, _uses_gelu, is_norm_first, _epsilon = rest[:7]
    first_norm, second_norm, widening, narrowing = (rest[at : at + 2] for at in (7, 9, 11, 13))  # Weight and bias.
    mask = rest[15]
    x = F.layer_norm(source, (width,), *first_norm) if is_norm_first else source
    x = _attention(x, x, x, width, heads, qkv_weight, qkv_bias, out_weight, out_bias, mask, False, False)[0]
    x = residual = x if is_norm_first else F.layer_norm(x, (width,), *first_norm)
    if is_norm_first:
        x = F.layer_norm(x, (width,), *second_norm)
    x = F.linear(F.linear(x, *widening), *narrowing).add_(residual)
    return x if is_norm_first else F.layer_norm(x, (width,), *second_norm)
