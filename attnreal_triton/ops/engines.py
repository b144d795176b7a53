"""Functions shaped like flash-attn's, for inference engines: paged, ragged and packed caches.

Tensors are `[batch, length, heads, dim]`, and causality is aligned to the bottom right.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout
from . import checks, dispatch
from .call import BOTTOM_RIGHT, NOT_CAUSAL, Call

SMALLEST_PAGE = 16
# flash-attn's other arguments, each with the value at which it does nothing.
_INERT: dict[str, Any] = {
    "rotary_cos": None, "rotary_sin": None, "cache_batch_idx": None, "cache_leftpad": None,
    "alibi_slopes": None, "window_size": (-1, -1), "dropout_p": 0.0,
    "return_softmax_lse": False, "return_attn_probs": False,
}  # fmt: skip
_HARMLESS = ("num_splits", "rotary_interleaved", "deterministic")  # they change no result of ours


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    layout: TokenLayout | None = None,
    alpha: float | Tensor = 1.0,
    threshold: float | Tensor = 1.0,
    backend: str = "auto",
    **others: Any,
) -> Tensor:
    """Like `flash_attn_with_kvcache`, with AttnReal.

    With `block_table`, `[batch, pages per sequence]`, the caches are `[pages, page size, heads,
    dim]`. `cache_seqlens` is read on the device; later slots may hold anything, and a sequence of
    length 0 gives zeros. `k` and `v`, if given, are first written in place at `cache_seqlens`.
    """
    _check(q, k_cache, v_cache, 4, block_table, backend, others)
    batch, capacity = q.shape[0], k_cache.shape[1]
    if block_table is not None:
        block_table = _checked_table(block_table, batch, k_cache)
        capacity *= block_table.shape[1]
    elif k_cache.shape[0] != batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows for a batch of {batch}, and no block_table"
        )
    lengths = None
    if cache_seqlens is not None:
        if isinstance(cache_seqlens, int):
            cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
        lengths = checks.indices("cache_seqlens", cache_seqlens, (batch,), q)
        checks.within("cache_seqlens", lengths, capacity - (0 if k is None else k.shape[1]))
    call = Call(
        q.transpose(1, 2), k_cache.transpose(1, 2), v_cache.transpose(1, 2),
        *_method(q, batch, layout, softmax_scale, alpha, threshold),
        BOTTOM_RIGHT if causal and q.shape[1] > 1 else NOT_CAUSAL,
        key_lengths=lengths, softcap=checks.number("softcap", softcap),
        block_table=block_table, longest_key=capacity,
    )  # fmt: skip
    if k is not None or v is not None:
        if k is None or v is None or lengths is None:
            raise ValueError("to append to the cache, give k, v and cache_seqlens together")
        _append(k_cache, v_cache, k, v, lengths, block_table)
        call = call._replace(key_lengths=lengths + k.shape[1])
    return dispatch.run(call, backend).transpose(1, 2)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    layout: TokenLayout | None = None,
    alpha: float | Tensor = 1.0,
    threshold: float | Tensor = 1.0,
    backend: str = "auto",
    **others: Any,
) -> Tensor:
    """Like `flash_attn_varlen_func`, with AttnReal: `q`, `k` and `v` are `[tokens, heads, dim]`.

    With `block_table`, `k` and `v` are pools of pages. Each row of `layout` counts from the start
    of its own sequence.
    """
    _check(q, k, v, 3, block_table, backend, others)
    batch = len(cu_seqlens_q) - 1
    if batch < 1:
        raise ValueError("cu_seqlens_q must hold 0 and then the end of each sequence")
    query_starts = checks.indices("cu_seqlens_q", cu_seqlens_q, (batch + 1,), q)
    key_starts = checks.indices("cu_seqlens_k", cu_seqlens_k, (batch + 1,), q)
    _check_starts("q", query_starts, max_seqlen_q, len(q))
    _check_starts("k", key_starts, max_seqlen_k, len(k) if block_table is None else math.inf)
    keys: dict[str, Any] = {"key_starts": key_starts}
    if block_table is None:
        k, v = k[None], v[None]
    else:
        block_table = _checked_table(block_table, batch, k)
        max_seqlen_k = min(max_seqlen_k, k.shape[1] * block_table.shape[1])
        keys = {"block_table": block_table, "key_lengths": key_starts.diff()}
        checks.within("each length in cu_seqlens_k", keys["key_lengths"], max_seqlen_k)
    call = Call(
        q[None].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2),
        *_method(q, batch, layout, softmax_scale, alpha, threshold),
        BOTTOM_RIGHT if causal else NOT_CAUSAL, softcap=checks.number("softcap", softcap),
        query_starts=query_starts, longest_query=max(max_seqlen_q, 1),
        longest_key=max(max_seqlen_k, 1), **keys,
    )  # fmt: skip
    return dispatch.run(call, backend)[0].transpose(0, 1)


def _method(
    q: Tensor,
    batch: int,
    layout: TokenLayout | None,
    scale: float | None,
    alpha: float | Tensor,
    threshold: float | Tensor,
) -> tuple[TokenLayout, float, float | Tensor, float | Tensor]:
    if layout is None:
        checks.inert(alpha, threshold, 0.0)
    return (
        TokenLayout.without_image(q) if layout is None else checks.layout_for(layout, batch, q),
        q.shape[-1] ** -0.5 if scale is None else float(scale),
        checks.per_sequence("alpha", alpha, batch, q),
        checks.per_sequence("threshold", threshold, batch, q),
    )


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rank: int,
    table: Tensor | None,
    backend: str,
    others: dict[str, Any],
) -> None:
    for name, value in others.items():
        if name not in _INERT and name not in _HARMLESS:
            raise TypeError(f"unknown argument {name!r}")
        value = tuple(value) if isinstance(value, list) else value
        if name in _INERT and (isinstance(value, Tensor) or value != _INERT[name]):
            raise ValueError(f"{name} is not supported; leave it at {_INERT[name]}")
    checks.backend(backend)
    checks.alike(q, k, v)
    ranks_fit = q.ndim == rank and k.ndim == (rank if table is None else 4)
    if (
        not ranks_fit
        or k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] != k.shape[-1]
        or not k.shape[-2]
        or q.shape[-2] % k.shape[-2]
    ):
        raise ValueError(
            f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; they must end "
            "in [length, heads, dim], with q's heads a multiple of k's"
        )


def _checked_table(table: Tensor, batch: int, pool: Tensor) -> Tensor:
    size = pool.shape[1]
    if size < SMALLEST_PAGE or size & (size - 1):
        raise ValueError(f"the page size must be a power of two from {SMALLEST_PAGE}, not {size}")
    return checks.indices("block_table", table, (batch, table.shape[-1]), pool)


def _check_starts(name: str, starts: Tensor, longest: int, total: float) -> None:
    if checks.is_readable(starts):
        checks.within(f"cu_seqlens_{name}", starts, total)
        checks.within(f"by max_seqlen_{name}, each length", starts.diff(), longest)


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None
) -> None:
    checks.alike(k_cache, k, v)
    leading = (len(lengths), k.shape[1])
    if k.shape != (*leading, *k_cache.shape[2:]) or v.shape != (*leading, *v_cache.shape[2:]):
        raise ValueError(
            "k and v must be [batch, new tokens, heads, dim], with the caches' heads and dims"
        )
    slots = lengths[:, None].long() + torch.arange(k.shape[1], device=k.device)
    rows = torch.arange(len(k), device=k.device)[:, None]
    if table is not None:
        rows, slots = table.gather(1, slots // k_cache.shape[1]).long(), slots % k_cache.shape[1]
    k_cache[rows, slots], v_cache[rows, slots] = k, v
