"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import TokenLayout
from ..reference import MASK_FLOOR
from . import checks, dispatch, recent
from .call import BOTTOM_RIGHT, NOT_CAUSAL, TOP_LEFT, Call, Layer, Plan


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    layout: TokenLayout | None = None,
    alpha: float | Tensor = 1.0,
    threshold: float | Tensor = 1.0,
    backend: str = "auto",
    prefix: tuple[Tensor, Tensor] | None = None,
    key_lengths: Tensor | None = None,
    softcap: float = 0.0,
    sink_logits: Tensor | None = None,
    visual_boost: float = 0.0,
) -> Tensor:
    """Attention that moves weight from sink output tokens to the image.

    Without `layout` this is torch's function. With it, tensors are `[batch, heads, length, dim]`.
    An OUTPUT key with more than `threshold` times the mean weight keeps `alpha` of it, and the
    visible VISUAL keys share the rest equally:

        role      TEXT  VISUAL VISUAL HIDDEN OUTPUT OUTPUT
        softmax   0.20   0.05   0.05    -     0.60   0.10     mean 1/5, so 0.60 is a sink
        alpha=0.5 0.20   0.20   0.20    -     0.30   0.10

    Args:
        attn_mask: With a layout, a float at or below -8192 excludes its key, as False does.
        layout: The role of each key.
        alpha, threshold: A float, or a tensor with one value per sequence.
        backend: "auto" chooses; "triton", "cpu", "torch" and "reference" run or raise.
        prefix: Keys and values `[prompts, kv heads, length, dim]` that stand before `key` and
            `value`. Each prompt serves `batch / prompts` neighbouring sequences and is read once
            for all of them. Masks, roles and lengths count from the start of the prefix.
        key_lengths: How many keys each sequence has, read on the device. Later slots may hold
            anything. `causal_lower_right` aligns with these lengths.
        softcap: Unless 0 or infinite, scores become `softcap * tanh(score / softcap)`.
        sink_logits: One logit per head that joins the softmax and has no value.
        visual_boost: Visual scores become `score + visual_boost * abs(score)`, as in PAI.
    """
    if layout is None:
        checks.inert(alpha, threshold, visual_boost)
        has_extras = prefix is not None or key_lengths is not None or sink_logits is not None
        if backend == "auto" and not has_extras and not checks.softcap(softcap):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal,
                scale=scale, enable_gqa=enable_gqa,
            )  # fmt: skip
        shape, (query, key, value, attn_mask) = _folded(query, key, value, attn_mask)
    prefix_key, prefix_value = (None, None) if prefix is None else prefix
    layer = (query, key, value, prefix_key, prefix_value)
    settings = (
        attn_mask, dropout_p, is_causal, scale, enable_gqa, layout, alpha, threshold, backend,
        key_lengths, softcap, sink_logits, visual_boost,
    )  # fmt: skip
    out = recent.plan(_planned, layer, settings)(layer)
    return out if layout is not None else out.reshape((*shape.outer, *out.shape[1:])[-shape.rank :])


def _planned(
    given: Layer,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    layout: TokenLayout | None,
    alpha: float | Tensor,
    threshold: float | Tensor,
    backend: str,
    key_lengths: Tensor | None,
    softcap: float,
    sink_logits: Tensor | None,
    visual_boost: float,
) -> tuple[Call, Plan]:
    layer = _checked_layer(given, enable_gqa)
    query, key, value, prefix_key, prefix_value = layer
    batch, heads, _, dim = query.shape
    keys, prompts = key.shape[2], 1
    if prefix_key is not None:
        prompts, keys = prefix_key.shape[0], keys + prefix_key.shape[2]
    causal, mask_floor = TOP_LEFT if is_causal else NOT_CAUSAL, MASK_FLOOR
    if attn_mask is not None:
        attn_mask, causal = _checked_mask(attn_mask, causal, query, keys)
    if layout is None:
        layout = TokenLayout.without_image(query)
        if attn_mask is not None and attn_mask.is_floating_point():  # to torch, -1e4 is a bias
            mask_floor = torch.finfo(attn_mask.dtype).min
    if key_lengths is not None:
        key_lengths = checks.indices("key_lengths", key_lengths, (batch,), query)
        checks.within("key_lengths", key_lengths, keys)
    if sink_logits is not None:
        if not isinstance(sink_logits, Tensor) or sink_logits.shape != (heads,):
            raise ValueError(f"sink_logits must be a tensor of shape [{heads}], one per head")
        dtype = torch.promote_types(query.dtype, torch.float32)
        sink_logits = sink_logits.to(query.device, dtype).contiguous()
    call = Call(
        query, key, value, checks.layout_for(layout, batch, query, prompts),
        1 / math.sqrt(dim) if scale is None else float(scale),
        checks.per_sequence("alpha", alpha, batch, query),
        checks.per_sequence("threshold", threshold, batch, query),
        causal, attn_mask, prefix_key, prefix_value, key_lengths, checks.softcap(softcap),
        checks.number("visual_boost", visual_boost, 1e6, "between 0 and 1e6"), sink_logits,
        checks.number("dropout_p", dropout_p, 1, "between 0 and 1"), mask_floor=mask_floor,
    )  # fmt: skip
    plan = dispatch.plan(call, backend)
    if all(one is other for one, other in zip(layer, given, strict=True)):
        return call, plan
    return call, lambda later: plan(_checked_layer(later, enable_gqa))


def _checked_layer(layer: Layer, enable_gqa: bool) -> Layer:
    query, key, value, prefix_key, prefix_value = checks.autocast(layer)
    checks.alike(query, key, value)
    query, key, value = _broadcast(query, key, value, enable_gqa)
    if prefix_key is not None or prefix_value is not None:
        _check_prefix(prefix_key, prefix_value, key, value)
    return query, key, value, prefix_key, prefix_value


class _Unfolded(NamedTuple):
    outer: torch.Size
    rank: int


def _folded(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[_Unfolded, tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Any number of batch dimensions as one, which is what our backends take."""
    rank = max(query.ndim, key.ndim, value.ndim)
    outer = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def folded(tensor: Tensor) -> Tensor:
        inner = (1, *tensor.shape)[-3:]
        return tensor.expand(*outer, *inner).reshape(math.prod(outer), *inner)

    if rank > 4 and mask is not None and mask.ndim > 3:
        mask = folded(mask)
    return _Unfolded(outer, rank), (folded(query), folded(key), folded(value), mask)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Check the shapes, and expand the batches and heads that torch would broadcast."""
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        raise ValueError(
            f"with a layout, tensors are [batch, heads, length, dim]; {_shapes(q, k, v)}"
        )
    if q[3] != k[3] or k[2] != v[2]:
        raise ValueError(
            f"key must have the query's dim and the value's length; {_shapes(q, k, v)}"
        )
    heads_fit = k[1] == v[1] and (q[1] == k[1] or (enable_gqa and k[1] and q[1] % k[1] == 0))
    if heads_fit and q[0] == k[0] == v[0]:
        return query, key, value
    batches = {q[0], k[0], v[0]} - {1}
    if len(batches) > 1:
        raise ValueError(f"the batch sizes must be equal or 1; {_shapes(q, k, v)}")
    heads = q[1] if enable_gqa else max(q[1], k[1], v[1])
    for count in (q[1], k[1], v[1]):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            mend = "a multiple of" if enable_gqa else "equal to (or pass enable_gqa=True)"
            raise ValueError(f"query heads must be {mend} key and value heads; {_shapes(q, k, v)}")
    batch, kv_heads = batches.pop() if batches else 1, math.lcm(k[1], v[1])

    def expanded(tensor: Tensor, count: int) -> Tensor:
        if tensor.shape[1] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[1], 1)
        return tensor.expand(batch, count, -1, -1)

    return expanded(query, heads), expanded(key, kv_heads), expanded(value, kv_heads)


def _shapes(*shapes: torch.Size) -> str:
    return "got query {}, key {} and value {}".format(*map(list, shapes))


def _check_prefix(shared_key: Any, shared_value: Any, key: Tensor, value: Tensor) -> None:
    if not isinstance(shared_key, Tensor) or not isinstance(shared_value, Tensor):
        raise TypeError("prefix must be a pair of tensors: (keys, values)")
    checks.alike(key, shared_key, shared_value)
    k, v = shared_key.shape, shared_value.shape
    batch, kv_heads, _, dim = key.shape
    fits = len(k) == 4 and k[1::2] == (kv_heads, dim) and v == (*k[:3], value.shape[3])
    if not fits or not k[0] or batch % k[0]:
        raise ValueError(
            f"prefix has shapes {list(k)} and {list(v)}; give [prompts, {kv_heads}, length, dim] "
            f"with the dims of key and value, and a number of prompts that divides {batch}"
        )


def _checked_mask(mask: Tensor, causal: int, query: Tensor, keys: int) -> tuple[Tensor | None, int]:
    full = (*query.shape[:3], keys)
    # Known by its attribute, because importing torch.nn.attention.bias loads all of dynamo.
    if hasattr(mask, "seq_len_kv"):
        bias: Any = mask
        if causal or (bias.seq_len_q, bias.seq_len_kv) != full[2:]:
            raise ValueError(
                f"a causal attn_mask must be made for {full[2]} queries and {keys} keys, "
                "and excludes is_causal=True"
            )
        return None, BOTTOM_RIGHT if bias.variant.name == "LOWER_RIGHT" else TOP_LEFT
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attn_mask must be bool, float32 or {query.dtype}, not {mask.dtype}")
    if mask.device != query.device:
        raise ValueError(f"attn_mask is on {mask.device}; move it to {query.device}")
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if len(shape) > 4 or any(size not in (1, to) for size, to in zip(shape, full, strict=True)):
        raise ValueError(f"attn_mask of shape {list(mask.shape)} must broadcast to {list(full)}")
    return mask.expand(*shape[:3], keys), causal
