"""Functions shaped like flash-attn's, for inference engines: paged, ragged and packed caches.

Tensors are `[batch, length, heads, dim]`, and causality is aligned to the bottom right.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout, as_python
from . import checks, dispatch, recent
from .call import BOTTOM_RIGHT, NOT_CAUSAL, Call, Layer, Plan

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
    A table entry that names no page, such as -1, is neither read nor written.
    """
    _check_others(others)
    appended = 0
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append to the cache, give k, v and cache_seqlens together")
        _check_new(q, k_cache, v_cache, k, v)
        appended = k.shape[1]
    layer = (q, k_cache, v_cache, None, None)
    settings = (
        cache_seqlens, block_table, appended,
        softmax_scale, causal, softcap, layout, alpha, threshold, backend,
    )  # fmt: skip
    plan = recent.plan(_plan_cached, layer, settings)
    if k is not None and v is not None:
        _append(k_cache, v_cache, k, v, _lengths(cache_seqlens, q), _table(block_table, len(q), q))
    return plan(layer)


def _plan_cached(
    layer: Layer, lengths: Any, table: Any, appended: int, *method: Any
) -> tuple[Call, Plan]:
    q, k_cache, v_cache, _, _ = layer
    _check(q, k_cache, v_cache, 4, table)
    batch, capacity, table = q.shape[0], k_cache.shape[1], _table(table, len(q), q)
    if table is not None:
        capacity *= table.shape[1]
    elif k_cache.shape[0] < batch:
        raise ValueError(
            f"k_cache has {len(k_cache)} rows for a batch of {batch}, and no block_table"
        )
    if lengths is not None:
        lengths = _lengths(lengths, q)
        checks.within("cache_seqlens", lengths, capacity - appended)
        lengths = lengths + appended if appended else lengths
    has_spare_rows = table is None and k_cache.shape[0] > batch

    def heads_first(layer: Layer) -> Layer:
        q, k, v, _, _ = layer
        if has_spare_rows:
            k, v = k[:batch], v[:batch]
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, None

    keys = {"key_lengths": lengths, "block_table": table, "longest_key": capacity}
    call, plan = _planned(heads_first(layer), batch, keys, *method)
    return call, lambda layer: plan(heads_first(layer)).transpose(1, 2)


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
    of its own sequence. Rows of `q` that belong to no sequence give zeros.
    """
    _check_others(others)
    layer = (q, k, v, None, None)
    settings = (
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table,
        softmax_scale, causal, softcap, layout, alpha, threshold, backend,
    )  # fmt: skip
    return recent.plan(_plan_packed, layer, settings)(layer)


def _plan_packed(
    layer: Layer,
    query_starts: Any,
    key_starts: Any,
    longest_query: int,
    longest_key: int,
    table: Any,
    *method: Any,
) -> tuple[Call, Plan]:
    q, k, v, _, _ = layer
    _check(q, k, v, 3, table)
    query_starts = checks.indices("cu_seqlens_q", query_starts, (None,), q)
    batch = len(query_starts) - 1
    if batch < 1:
        raise ValueError("cu_seqlens_q must hold 0 and then the end of each sequence")
    key_starts = checks.indices("cu_seqlens_k", key_starts, (batch + 1,), q)
    table, is_paged = _table(table, batch, q), table is not None
    longest_query = min(checks.whole_number("max_seqlen_q", longest_query), len(q))
    capacity = k.shape[1] * table.shape[1] if is_paged else len(k)
    longest_key = min(checks.whole_number("max_seqlen_k", longest_key), capacity)
    _check_starts("q", query_starts, longest_query, len(q))
    _check_starts("k", key_starts, longest_key, math.inf if is_paged else capacity)
    fields: dict[str, Any] = {"key_starts": key_starts}
    if is_paged:
        fields = {"block_table": table, "key_lengths": key_starts.diff()}
    fields.update(
        query_starts=query_starts,
        longest_query=max(longest_query, 1),
        longest_key=longest_key or min(capacity, 1),
    )

    def heads_first(layer: Layer) -> Layer:
        q, k, v, _, _ = layer
        if not is_paged:
            k, v = k[None], v[None]
        return q[None].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, None

    call, plan = _planned(heads_first(layer), batch, fields, *method)
    return call, lambda layer: plan(heads_first(layer))[0].transpose(0, 1)


def _planned(
    layer: Layer,
    batch: int,
    fields: dict[str, Any],
    scale: float | None,
    causal: bool,
    softcap: float,
    layout: TokenLayout | None,
    alpha: float | Tensor,
    threshold: float | Tensor,
    backend: str,
) -> tuple[Call, Plan]:
    q, k, v, _, _ = layer
    if layout is None:
        checks.inert(alpha, threshold, 0.0)
    call = Call(
        q, k, v,
        TokenLayout.without_image(q) if layout is None else checks.layout_for(layout, batch, q),
        q.shape[-1] ** -0.5 if scale is None else float(scale),
        checks.per_sequence("alpha", alpha, batch, q),
        checks.per_sequence("threshold", threshold, batch, q),
        BOTTOM_RIGHT if causal else NOT_CAUSAL, softcap=checks.softcap(softcap), **fields,
    )  # fmt: skip
    return call, dispatch.plan(call, backend)


def _check_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _INERT and name not in _HARMLESS:
            raise TypeError(f"unknown argument {name!r}")
        value = tuple(value) if isinstance(value, list) else value
        if name in _INERT and (isinstance(value, Tensor) or value != _INERT[name]):
            raise ValueError(f"{name} is not supported; leave it at {_INERT[name]}")


def _check(q: Tensor, k: Tensor, v: Tensor, rank: int, table: Any) -> None:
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


def _table(table: Any, batch: int, like: Tensor) -> Any:
    return None if table is None else checks.indices("block_table", table, (batch, None), like)


def _lengths(lengths: Any, q: Tensor) -> Tensor:
    if not isinstance(lengths, Tensor) and isinstance(same := as_python(lengths), int):
        lengths = torch.full((len(q),), same, device=q.device)
    return checks.indices("cache_seqlens", lengths, (len(q),), q)


def _check_starts(name: str, starts: Tensor, longest: int, total: float) -> None:
    if checks.is_readable(starts):
        checks.within(f"cu_seqlens_{name}", starts, total)
        checks.within(f"by max_seqlen_{name}, each length", starts.diff(), longest)


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> None:
    checks.alike(k_cache, k, v)
    leading = (len(q), *k.shape[1:2])
    if k.shape != (*leading, *k_cache.shape[2:]) or v.shape != (*leading, *v_cache.shape[2:]):
        raise ValueError(
            "k and v must be [batch, new tokens, heads, dim], with the caches' heads and dims"
        )


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None
) -> None:
    size = k_cache.shape[1]
    capacity = size if table is None else size * table.shape[1]
    if not (k.numel() and k_cache.numel() and capacity):
        return
    slots = lengths[:, None].long() + torch.arange(k.shape[1], device=k.device)
    exists = (lengths[:, None] >= 0) & (slots < capacity)
    rows = torch.arange(len(k), device=k.device)[:, None].expand_as(slots)
    if table is not None:
        rows, slots = table.gather(1, (slots * exists) // size).long(), slots % size
        exists &= (rows >= 0) & (rows < len(k_cache))
    # Leaving tokens out would wait for the GPU. So one that has no slot repeats the write of one
    # that has; if none has, they all write back what slot 0 holds.
    exists = exists.flatten()
    source = torch.where(exists, torch.arange(len(exists), device=k.device), exists.byte().argmax())
    writes = exists[source]
    rows, slots = (index.flatten()[source] * writes for index in (rows, slots))
    for cache, new in ((k_cache, k), (v_cache, v)):
        tokens = new.flatten(0, 1)[source]
        cache[rows, slots] = torch.where(writes[:, None, None], tokens, cache[0, 0])
