"""Plain attention by every route, and the other ways to get AttnReal.

The rivals are told that the image is one span, pack GQA heads into rows, and get the mean visual
value for free: they are as fast as we know how to make them.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .shapes import ALPHA, Shape

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(is_gpu: bool, causal: bool, mask: Tensor | None = None) -> dict[str, Attention]:
    def default(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return sdpa(
            query, key, value, mask, is_causal=causal, enable_gqa=query.shape[1] != key.shape[1]
        )

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return sdpa(_packed(query, key), key, value, mask).reshape(query.shape)

    def forced(backend: SDPBackend) -> Attention:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return default(query, key, value)

        return attend

    routes: dict[str, Attention] = {"sdpa": default}
    if not causal and (mask is None or mask.shape[2] == 1):
        routes["sdpa packed"] = packed
        routes["sdpa math"] = forced(SDPBackend.MATH)
    if is_gpu:
        routes["sdpa flash"] = forced(SDPBackend.FLASH_ATTENTION)
        routes["sdpa efficient"] = forced(SDPBackend.EFFICIENT_ATTENTION)
        routes["sdpa cudnn"] = forced(SDPBackend.CUDNN_ATTENTION)
    if is_gpu and mask is None and importlib.util.find_spec("flash_attn"):
        flash = importlib.import_module("flash_attn").flash_attn_func
        routes["flash-attn"] = lambda *qkv: flash(
            *(x.transpose(1, 2) for x in qkv), causal=causal
        ).transpose(1, 2)
    return routes


def flex(visible: Tensor, compiled: bool) -> Attention:
    """Causal attention over the `visible` keys. FlexAttention cannot express the reallocation."""
    length = len(visible)
    padded = torch.nn.functional.pad(visible, (0, -length % 128))
    blocks = flex_attention.create_block_mask(
        lambda b, h, query, key: (key <= query) & padded[key],
        None,
        None,
        length,
        length,
        visible.device,
    )
    attend: Any = (
        torch.compile(flex_attention.flex_attention) if compiled else flex_attention.flex_attention
    )
    return lambda query, key, value: attend(query, key, value, block_mask=blocks, enable_gqa=True)


def attnreal(shape: Shape, value: Tensor, compiled: bool) -> dict[str, Attention]:
    mean = value[:, :, shape.span].mean(2, keepdim=True)
    routes: dict[str, Attention] = {
        "sdpa + correction": lambda q, k, v: corrected(q, k, v, shape.prompt, mean)
    }
    if shape.queries or shape.keys <= 4096:  # beyond that the matrix is too large
        routes["eager"] = lambda q, k, v: eager(q, k, v, shape.prompt, shape.span)
        if compiled:
            torch._dynamo.reset()
            fused = torch.compile(eager, dynamic=False)
            routes["eager compiled"] = lambda q, k, v: fused(q, k, v, shape.prompt, shape.span)
    return routes


def eager(query: Tensor, key: Tensor, value: Tensor, prompt: int, visual: slice) -> Tensor:
    scores, n = _scores(query, key, 0)
    weights = scores.softmax(-1, dtype=torch.float32)
    tail = weights[..., prompt:]
    recycled = (1 - ALPHA) * tail * (tail > 1 / n)
    tail -= recycled
    weights[..., visual] += recycled.sum(-1, keepdim=True) / (visual.stop - visual.start)
    return (_packed(weights.to(value.dtype), key) @ value).view(query.shape)


def corrected(query: Tensor, key: Tensor, value: Tensor, prompt: int, mean: Tensor) -> Tensor:
    """A fused kernel's result and log-sum-exp, plus the sinks' part worked out on the tail."""
    aten, causal = torch.ops.aten, query.shape[2] > 1
    fused = (
        aten._scaled_dot_product_flash_attention
        if query.is_cuda
        else aten._scaled_dot_product_flash_attention_for_cpu
    )
    out, normaliser = fused(query if causal else _packed(query, key), key, value, is_causal=causal)[
        :2
    ]
    out, normaliser = out.reshape(query.shape), normaliser.reshape(*query.shape[:3], 1)
    rows = slice(prompt, None) if causal else slice(None)
    scores, n = _scores(query[:, :, rows], key[:, :, prompt:], prompt)
    weights = (scores - normaliser[:, :, rows]).exp_()
    recycled = _packed((weights * (weights > 1 / n)).to(value.dtype), key)
    change = recycled.sum(-1, keepdim=True) * mean - recycled @ value[:, :, prompt:]
    out[:, :, rows].add_(change.view(*weights.shape[:3], -1), alpha=1 - ALPHA)
    return out


def _scores(query: Tensor, key: Tensor, skipped: int) -> tuple[Tensor, Any]:
    """Causal scores, and how many keys each row sees, counting `skipped` earlier ones."""
    queries, keys = query.shape[2], key.shape[2]
    scores = (_packed(query * query.shape[3] ** -0.5, key) @ key.mT).view(*query.shape[:3], keys)
    if queries == 1:
        return scores, skipped + keys
    index = torch.arange(keys, device=key.device)
    return scores.masked_fill_(index > index[:, None], -torch.inf), skipped + 1 + index[:, None]


def _packed(rows: Tensor, key: Tensor) -> Tensor:
    return rows.reshape(*key.shape[:2], -1, rows.shape[3])
