"""The PyTorch backend, for CPU, MPS and gradients. Memory is linear in the length.

Queries go in blocks. The recycled weight is added to the visual keys' weights in place, so the
one product with V also yields the mean visual value, and K and V are read once per block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from .. import reference
from . import eager
from .call import BOTTOM_RIGHT, OUTPUT, VISUAL, Call, empty_result, per_row

QUERY_BLOCK = 128
SCORE_BUDGET = 2**21  # scores alive at once, where whole heads allow it
WIDEN_BUDGET = 2**20  # elements of K or V widened to float32 at once: they stay in the CPU's cache


class Sight(NamedTuple):
    """What a block of queries sees. Each tensor broadcasts to [batch, heads, queries, keys]."""

    roles: Tensor
    unused: Tensor | None  # keys that may hold anything, NaN included
    excluded: Tensor | None
    blind_rows: Tensor | None
    bias: Tensor | None
    sink_limit: Tensor | float  # over the keys from the first output on
    visual_share: Tensor  # 1 / n_v on the visible visual keys, over the visual span

    def of_heads(self, heads: slice) -> Sight:
        parts = (part[:, heads] if _has_heads(part) else part for part in self)
        return Sight(*parts)  # type: ignore[arg-type]


def _has_heads(part: object) -> TypeGuard[Tensor]:
    return isinstance(part, Tensor) and part.shape[1] > 1


def attend(call: Call) -> Tensor:
    if call.query.shape[2] == 1 and call.query.dtype != torch.float64:
        return _attend_block(call, call.query, _decode_sight(call))
    return attend_in_blocks(call)


def attend_differentiably(call: Call) -> Tensor:
    """Plain differentiable ops. Backward recomputes each block, so no matrix is kept."""
    call, queries = call.unshared(), call.query.shape[2]
    blocks = [
        checkpoint(eager.attend_rows, call, start, stop, use_reentrant=False)
        for start, stop in query_blocks(queries) or [(0, 0)]
    ]
    return torch.cat(blocks, 2)


def attend_in_blocks(call: Call) -> Tensor:
    out = empty_result(call.query, call.value.shape[3])
    if call.query.dtype == torch.float64:
        return out.copy_(attend_differentiably(call))
    call = call.unshared()
    if call.layout.bounds.has_hidden or call.key_lengths is not None:
        unused = ~call.keys_in_use(call.total_keys)[1].mT
        call = call._replace(
            key=call.key.masked_fill(unused, 0), value=call.value.masked_fill(unused, 0)
        )
    batch, heads, queries, _ = call.query.shape
    kv_heads, widened = call.key.shape[1], None
    group = heads // kv_heads
    plain = _plain_rows(call)
    if plain:
        q, k, v = (part[:, :, :plain] for part in (call.query, call.key, call.value))
        out[:, :, :plain] = sdpa(q, k, v, is_causal=True, scale=call.scale, enable_gqa=True)
    for start, stop in query_blocks(queries, plain):
        keys = call.total_keys
        if call.causal:
            keys = min(keys, stop + (keys - queries if call.causal == BOTTOM_RIGHT else 0))
        if keys <= 0:
            out[:, :, start:stop] = 0
        elif call.has_plain_scores and not call.reallocates(keys):
            out[:, :, start:stop] = _attend_plainly(call, start, stop, keys)
        else:
            sight = _sight(call, start, stop, keys)._replace(unused=None)
            widened = widened or (call.key.float(), call.value.float())
            step = max(SCORE_BUDGET // (batch * group * (stop - start) * keys), 2)
            for first in range(0, kv_heads, step):
                own = slice(first * group, (first + step) * group)
                key, value = (part[:, first : first + step, :keys] for part in widened)
                logits = None if call.sink_logits is None else call.sink_logits[own]
                part = call._replace(key=key, value=value, sink_logits=logits)
                query = call.query[:, own, start:stop]
                out[:, own, start:stop] = _attend_block(part, query, sight.of_heads(own))
    return out


def query_blocks(queries: int, first: int = 0) -> list[tuple[int, int]]:
    return [(at, min(at + QUERY_BLOCK, queries)) for at in range(first, queries, QUERY_BLOCK)]


def _plain_rows(call: Call) -> int:
    """How many leading queries are an ordinary causal prefill."""
    queries, bounds = call.query.shape[2], call.layout.bounds
    is_square = call.causal and queries == call.total_keys and call.key_lengths is None
    is_plain = call.mask is None and not bounds.has_hidden and call.has_plain_scores
    return min(bounds.first_output, queries) if is_square and is_plain else 0


def _attend_plainly(call: Call, start: int, stop: int, keys: int) -> Tensor:
    visible, bias = call.visibility(call.keys_in_use(keys)[1], start, stop)
    mask = visible if bias is None else bias.masked_fill(~visible, -math.inf)
    query, key, value = call.query[:, :, start:stop], call.key[:, :, :keys], call.value[:, :, :keys]
    out = sdpa(query, key, value, mask, scale=call.scale, enable_gqa=True)
    return out.masked_fill_(~visible.any(-1, keepdim=True), 0)


def _decode_sight(call: Call) -> Sight:
    """Without a mask, all layers of a step see the same: the layout keeps it for them."""
    keys, threshold = call.total_keys, call.threshold
    if call.mask is not None or call.key_lengths is not None or isinstance(threshold, Tensor):
        return _sight(call, 0, 1, keys)
    step = (keys, call.query.shape[0], threshold, call.causal)
    kept_step, sight = call.layout.derived.get("sight", (None, None))
    if kept_step != step:
        sight = _sight(call, 0, 1, keys)
        limits = torch.as_tensor(sight.sink_limit)
        if limits.is_cpu and limits.numel() and torch.equal(*limits.aminmax()):
            sight = sight._replace(sink_limit=float(limits.max()))  # one pass finds the sinks
        call.layout.derived["sight"] = step, sight
    return sight


def _sight(call: Call, start: int, stop: int, keys: int) -> Sight:
    first_output, visual_start, visual_end, has_hidden = call.layout.bounds
    roles, in_use = call.keys_in_use(keys)
    visible, bias = call.visibility(in_use, start, stop)
    n = visible.sum(-1, keepdim=True, dtype=torch.float32)
    visual = (visible[..., visual_start:visual_end]) & (
        roles[..., visual_start:visual_end] == VISUAL
    )
    n_visual = visual.sum(-1, keepdim=True, dtype=torch.float32)
    can_sink = (roles[..., first_output:] == OUTPUT) & (n_visual > 0)
    limit = torch.where(can_sink, per_row(call.threshold) * reference.TIE_MARGIN / n, math.inf)
    has_unused = has_hidden or call.key_lengths is not None
    excludes = has_unused or call.causal or call.mask is not None
    blind_rows = n == 0
    return Sight(
        roles=roles,
        unused=~in_use if has_unused else None,
        excluded=~visible if excludes else None,
        blind_rows=blind_rows if excludes and (not n.is_cpu or blind_rows.any()) else None,
        bias=bias,
        sink_limit=limit,
        visual_share=visual / n_visual.clamp_(min=1),
    )


def _attend_block(call: Call, query: Tensor, sight: Sight) -> Tensor:
    is_float32 = query.dtype == torch.float32
    rows = (query if is_float32 else query.float()).mul(call.scale)
    scores = _product(rows, call.key, transposed=True)
    if call.prefix_key is not None:
        scores = torch.cat([_product(rows, call.prefix_key, transposed=True), scores], -1)
    if sight.bias is not None or not call.has_plain_scores:
        scores = reference.adjust_scores(
            scores, sight.roles, sight.bias, call.softcap, call.visual_boost
        )
    if sight.excluded is not None:
        scores.masked_fill_(sight.excluded, -math.inf)
    weights = scores.softmax(-1)
    if call.sink_logits is not None:
        weights *= (scores.logsumexp(-1, keepdim=True) - call.sink_logits.view(-1, 1, 1)).sigmoid_()
    if sight.blind_rows is not None:
        weights.masked_fill_(sight.blind_rows, 0)
    if call.reallocates(weights.shape[3]):
        _reallocate(call, weights, sight)

    # Clearing unused values would copy the cache. On a CPU it is free to look whether one got in.
    if sight.unused is None or weights.is_cpu:
        out = _mix_values(weights, call.prefix_value, call.value)
        if sight.unused is None or math.isfinite(out.sum()):
            return out if is_float32 else out.to(query.dtype)
    value = call.unshared().value.masked_fill(sight.unused.mT, 0)
    return _mix_values(weights, None, value).to(query.dtype)


def _reallocate(call: Call, weights: Tensor, sight: Sight) -> None:
    first_output, visual_start, _, _ = call.layout.bounds
    tail = weights.narrow(3, first_output, weights.shape[3] - first_output)
    if isinstance(sight.sink_limit, float):
        recycled = torch.threshold(tail, sight.sink_limit, 0.0)
    else:
        recycled = torch.where(tail > sight.sink_limit, tail, 0.0)
    if isinstance(call.alpha, Tensor):
        recycled *= 1 - per_row(call.alpha)
        share = 1.0
    else:
        share = 1 - call.alpha
    tail.sub_(recycled, alpha=share)
    delta = recycled.sum(-1, keepdim=True)
    visual = weights.narrow(3, min(visual_start, weights.shape[3]), sight.visual_share.shape[3])
    visual.addcmul_(delta, sight.visual_share, value=share)


def _mix_values(weights: Tensor, prefix: Tensor | None, value: Tensor) -> Tensor:
    if prefix is None:
        return _product(weights, value)
    shared, own = weights.tensor_split([prefix.shape[2]], -1)
    return _product(shared, prefix).add_(_product(own, value))


def _product(rows: Tensor, stored: Tensor, transposed: bool = False) -> Tensor:
    """`rows @ stored` in float32. The heads and sequences that share `stored` become more rows."""
    batch, heads, queries, inner = rows.shape
    prompts, kv_heads, keys, width = stored.shape
    span = WIDEN_BUDGET // (2 * width)
    if stored.dtype != torch.float32 and keys > 2 * span:  # even two heads would leave the cache
        spans = stored.split(span, 2)
        if transposed:
            return torch.cat([_product(rows, part, True) for part in spans], -1)
        return torch.stack(list(map(_product, rows.split(span, 3), spans))).sum(0)
    copies, group_rows = batch // prompts, heads // kv_heads * queries
    if copies > 1:
        rows = rows.reshape(prompts, copies, kv_heads, group_rows, inner).transpose(1, 2)
    rows = rows.reshape(prompts * kv_heads, copies * group_rows, inner)
    if stored.dtype != torch.float32 or not _is_one_stack(stored):
        parts = [
            torch.bmm(rows.narrow(0, at, part.shape[0]), part.mT if transposed else part)
            for at, part in _widen(stored)
        ]
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
    elif not transposed:
        out = torch.bmm(rows, stored.flatten(0, 1))
    elif 24 * copies * group_rows <= width:  # for few rows, BLAS streams K twice as fast this way
        out = torch.bmm(stored.flatten(0, 1), rows.mT).mT
    else:
        out = torch.bmm(rows, stored.flatten(0, 1).mT)
    columns = keys if transposed else width
    if copies > 1:
        out = out.view(prompts, kv_heads, copies, group_rows, columns).transpose(1, 2)
    return out.reshape(batch, heads, queries, columns)


def _is_one_stack(stored: Tensor) -> bool:
    shape, strides = stored.shape, stored.stride()
    return shape[0] == 1 or strides[0] == shape[1] * strides[1]


def _widen(stored: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of heads in float32, each with the index of its first; a run dies with the next."""
    step = max(WIDEN_BUDGET // max(stored.shape[2] * stored.shape[3], 1) // 2 * 2, 2)
    stacks = [stored.flatten(0, 1)] if _is_one_stack(stored) else stored.unbind()
    parts = [
        part for stack in stacks for part in (stack.split(step) if len(stack) > step else [stack])
    ]
    at, scratch = 0, None
    for part in parts:
        if scratch is None or part.dtype == torch.float32 or part.shape != scratch.shape:
            scratch = part.float()
        else:
            scratch.copy_(part)
        yield at, scratch
        at += part.shape[0]
