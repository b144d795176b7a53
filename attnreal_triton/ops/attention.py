"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout
from . import checks, dispatch
from .call import BOTTOM_RIGHT, NOT_CAUSAL, TOP_LEFT, Call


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
        layout: The role of each key.
        alpha, threshold: A float, or a tensor with one value per sequence.
        backend: "auto" chooses; "triton", "torch" and "reference" run or raise.
        prefix: Keys and values `[prompts, kv heads, length, dim]` that stand before `key` and
            `value`. Each prompt serves `batch / prompts` neighbouring sequences and is read once
            for all of them. Masks, roles and lengths count from the start of the prefix.
        key_lengths: How many keys each sequence has, read on the device. Later slots may hold
            anything. `causal_lower_right` aligns with these lengths.
        softcap: If not 0, scores become `softcap * tanh(score / softcap)`.
        sink_logits: One logit per head that joins the softmax and has no value.
        visual_boost: Visual scores become `score + visual_boost * abs(score)`, as in PAI.
    """
    checks.backend(backend)
    if layout is None:
        if backend == "auto" and prefix is None and key_lengths is None and sink_logits is None:
            checks.inert(alpha, threshold, visual_boost)
            if not softcap:
                return torch.nn.functional.scaled_dot_product_attention(
                    query, key, value, attn_mask, dropout_p, is_causal,
                    scale=scale, enable_gqa=enable_gqa,
                )  # fmt: skip
        return _without_layout(
            query, key, value, attn_mask, dropout_p, is_causal,
            scale=scale, enable_gqa=enable_gqa, alpha=alpha, threshold=threshold, backend=backend,
            prefix=prefix, key_lengths=key_lengths, softcap=softcap, sink_logits=sink_logits,
            visual_boost=visual_boost,
        )  # fmt: skip

    if dispatch.is_autocasting():
        query, key, value = dispatch.autocast(query, key, value)
    checks.alike(query, key, value)
    query, key, value = _broadcast(query, key, value, enable_gqa)
    batch, heads, queries, dim = query.shape
    keys, prompts, prefix_key, prefix_value = key.shape[2], 1, None, None
    if prefix is not None:
        prefix_key, prefix_value = _checked_prefix(prefix, key, value)
        prompts, keys = prefix_key.shape[0], keys + prefix_key.shape[2]
    causal = TOP_LEFT if is_causal else NOT_CAUSAL
    if attn_mask is not None:
        attn_mask, causal = _checked_mask(attn_mask, causal, query, keys)
    if key_lengths is not None:
        key_lengths = checks.indices("key_lengths", key_lengths, (batch,), query)
        checks.within("key_lengths", key_lengths, keys)
    if sink_logits is not None:
        if sink_logits.shape != (heads,):
            raise ValueError(f"sink_logits must be [{heads}], one per head")
        sink_logits = sink_logits.to(query.device, torch.promote_types(query.dtype, torch.float32))
    call = Call(
        query,
        key,
        value,
        checks.layout_for(layout, batch, query, prompts),
        1 / math.sqrt(dim) if scale is None else float(scale),
        checks.per_sequence("alpha", alpha, batch, query),
        checks.per_sequence("threshold", threshold, batch, query),
        NOT_CAUSAL if causal == BOTTOM_RIGHT and queries == 1 else causal,
        attn_mask,
        prefix_key,
        prefix_value,
        key_lengths,
        checks.number("softcap", softcap) if softcap else 0.0,
        checks.number("visual_boost", visual_boost) if visual_boost else 0.0,
        sink_logits,
        checks.number("dropout_p", dropout_p, 1, "between 0 and 1") if dropout_p else 0.0,
    )
    return dispatch.run(call, backend)


def _without_layout(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Plain attention on a backend of ours, for any number of batch dimensions."""
    checks.inert(kwargs["alpha"], kwargs["threshold"], kwargs["visual_boost"])
    rank = max(query.ndim, key.ndim, value.ndim)
    outer = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def folded(tensor: Tensor) -> Tensor:
        inner = (1, *tensor.shape)[-3:]
        return tensor.expand(*outer, *inner).reshape(math.prod(outer), *inner)

    if rank > 4 and attn_mask is not None and attn_mask.ndim > 3:
        attn_mask = folded(attn_mask)
    no_image = TokenLayout.without_image(query)
    out = scaled_dot_product_attention(
        folded(query), folded(key), folded(value), attn_mask, *args, layout=no_image, **kwargs
    )
    return out.reshape((*outer, *out.shape[1:])[-rank:])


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


def _checked_prefix(
    prefix: tuple[Tensor, Tensor], key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    shared_key, shared_value = dispatch.autocast(*prefix) if dispatch.is_autocasting() else prefix
    checks.alike(key, shared_key, shared_value)
    k, v = shared_key.shape, shared_value.shape
    batch, kv_heads, _, dim = key.shape
    fits = len(k) == 4 and k[1::2] == (kv_heads, dim) and v == (*k[:3], value.shape[3])
    if not fits or not k[0] or batch % k[0]:
        raise ValueError(
            f"prefix has shapes {list(k)} and {list(v)}; give [prompts, {kv_heads}, length, dim] "
            f"with the dims of key and value, and a number of prompts that divides {batch}"
        )
    return shared_key, shared_value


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
