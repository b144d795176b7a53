"""The reference backend: the definition, applied to a call with the whole matrix in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .call import Call, per_row


class Weights(NamedTuple):
    """Each broadcasts to [batch, heads, queries, keys]."""

    before: Tensor
    after: Tensor
    sinks: Tensor
    roles: Tensor
    visible: Tensor


def weights(call: Call, start: int, stop: int) -> Weights:
    """The weights of the queries `start:stop`, on the keys within their reach."""
    dtype, keys = torch.promote_types(call.query.dtype, torch.float32), call.reach(stop)
    roles, in_use = call.keys_in_use(keys)
    visible, bias = call.visibility(in_use, start, stop)
    scores = _products(call, call.query[:, :, start:stop].to(dtype), keys) * call.scale
    scores = reference.adjust_scores(scores, roles, bias, call.softcap, call.visual_boost)
    before = reference.softmax(scores, visible, call.sink_logits)
    sinks = reference.find_sinks(before, roles, visible, per_row(call.threshold))
    after = reference.reallocate(before, roles, visible, per_row(call.alpha), sinks)
    return Weights(before, after, sinks, roles, visible)


def _products(call: Call, query: Tensor, keys: int) -> Tensor:
    """`q.k` for the first `keys` keys. A prefix is not copied for its sequences."""
    if call.prefix_key is None:
        return grouped_matmul(query, call.in_use(call.key, keys).to(query.dtype).mT)
    together = query.unflatten(0, (len(call.prefix_key), -1)).transpose(1, 2)
    shared = grouped_matmul(together.flatten(2, 3), call.prefix_key.to(query.dtype).mT)
    shared = shared.unflatten(2, together.shape[2:4]).transpose(1, 2).flatten(0, 1)
    return torch.cat([shared, grouped_matmul(query, call.key.to(query.dtype).mT)], 3)[..., :keys]


def attend_rows(call: Call, start: int, stop: int) -> Tensor:
    after = weights(call, start, stop).after
    if call.dropout:
        after = torch.nn.functional.dropout(after, call.dropout)
    value = call.in_use(call.value, after.shape[3]).to(after.dtype)
    return grouped_matmul(after, value).to(call.query.dtype)


def attend(call: Call) -> Tensor:
    return attend_rows(call.unshared(), 0, call.query.shape[2])


def grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """A matrix product in which the heads of a GQA group are rows, so that nothing is repeated."""
    batch, heads, rows, inner = per_head.shape
    kv_heads, columns = per_kv_head.shape[1], per_kv_head.shape[3]
    packed = per_head.reshape(batch, kv_heads, heads // kv_heads * rows, inner)
    return (packed @ per_kv_head).view(batch, heads, rows, columns)
