"""Rows on which no weight can move are plain attention, and torch's own kernels serve them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .call import BOTTOM_RIGHT, Call, Result, query_blocks


def leading_rows(call: Call) -> int:
    """How many of the first queries are plain attention."""
    queries, keys = call.query.shape[2], call.total_keys
    if not (call.is_dense and call.has_plain_scores):
        return 0
    if not call.reallocates(call.reach(queries)):
        return queries
    if call.causal == BOTTOM_RIGHT or (call.causal and is_square(call)):
        return max(call.layout.bounds.first_output - keys + queries, 0)
    return 0


def is_square(call: Call) -> bool:
    return call.query.shape[2] == call.total_keys and call.key_lengths is None


def needs_mask(call: Call) -> bool:
    """Whether SDPA must be told more than the caller's own mask and `is_causal`."""
    mask = call.mask
    return (
        call.layout.bounds.has_hidden
        or call.key_lengths is not None
        or (call.causal == BOTTOM_RIGHT and not is_square(call))
        # To torch a float mask is only a bias, so it would spread a blind row evenly.
        or (mask is not None and (mask.dtype != torch.bool or bool(call.causal)))
    )


def suits_sdpa(call: Call) -> bool:
    """Whether SDPA takes the call as it stands, with nothing built or copied."""
    # On a GPU, torch builds the whole matrix for GQA with a mask or in float32.
    is_grouped = call.query.is_cuda and call.query.shape[1] != call.key.shape[1]
    is_slow = is_grouped and (call.mask is not None or call.query.dtype == torch.float32)
    return not (is_slow or needs_mask(call)) and call.prefix_key is None


def attend(rows: int, call: Call) -> Tensor:
    """The result for the first `rows` queries, which must be plain."""
    call = call.unshared()
    keys = call.reach(rows)
    key, value = call.in_use(call.key, keys), call.in_use(call.value, keys)

    def block(start: int, stop: int, mask: Tensor | None, is_causal: bool) -> Tensor:
        query, seen = call.query[:, :, start:stop], call.reach(stop)
        return sdpa(
            query, key[:, :, :seen], value[:, :, :seen], mask, call.dropout, is_causal,
            scale=call.scale, enable_gqa=query.shape[1] != key.shape[1],
        )  # fmt: skip

    if not needs_mask(call):
        out = block(0, rows, call.mask, bool(call.causal))
        if call.mask is None or out.is_cpu:
            return out
        return out.masked_fill(~call.mask.any(-1, keepdim=True), 0)  # not every GPU kernel does
    out = Result.of(call.query[:, :, :rows], value).allocate(call.query)
    for start, stop in query_blocks(rows):
        visible, bias = call.visibility(call.keys_in_use(call.reach(stop))[1], start, stop)
        mask = visible if bias is None else bias.masked_fill(~visible, -math.inf)
        is_blind = ~visible.any(-1, keepdim=True)
        out[:, :, start:stop] = block(start, stop, mask, False).masked_fill_(is_blind, 0)
    return out
