"""Paged and packed sequences for the PyTorch backends, which only take dense tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layout import Snapshot, TokenLayout
from . import checks
from .call import HIDDEN, Call, Result


def gathered(attend: Callable[[Call], Tensor], call: Call) -> Tensor:
    """Run `attend` on a dense form of `call`."""
    if call.key_lengths is not None:
        call = call._replace(key_lengths=call.key_lengths.clamp(0, call.most_keys))
    if call.query_starts is None:
        return attend(_unpaged(call))
    out = Result.of(call.query, call.value, has_gaps=True).allocate(call.query)
    queries = _spans(call.query_starts, call.longest_query)
    keys = None if call.key_starts is None else _spans(call.key_starts, call.longest_key)
    for index, own in enumerate(queries):
        one = _row(call, index, query=call.query[:, :, own])
        if keys is not None:
            one = one._replace(key=call.key[:, :, keys[index]], value=call.value[:, :, keys[index]])
        if one.query.shape[2] and one.key.shape[2]:
            out[:, :, own] = attend(_unpaged(one))
    return out


def _spans(starts: Tensor, longest: int) -> list[slice]:
    ends = starts.clamp(min=0).tolist()
    return [slice(start, min(end, start + longest)) for start, end in itertools.pairwise(ends)]


def _row(call: Call, index: int, **parts: Any) -> Call:
    for name in ("alpha", "threshold", "key_lengths", "block_table"):
        if isinstance(field := getattr(call, name), Tensor):
            parts[name] = field[index, None]
    layout = call.layout.rows(slice(index, index + 1))
    return call._replace(layout=layout, query_starts=None, key_starts=None, **parts)


def _unpaged(call: Call) -> Call:
    table, size = call.block_table, call.key.shape[2]
    if table is None:
        return call
    keys = call.most_keys
    if call.key_lengths is not None and checks.is_readable(call.key_lengths):
        keys = max(call.key_lengths.tolist(), default=0)  # a table may be far longer than its use
    table = table[:, : -(-keys // size)]
    is_missing = (table < 0) | (table >= len(call.key))

    def dense(pool: Tensor) -> Tensor:
        pages = pool.transpose(1, 2)[table.masked_fill(is_missing, 0)]
        return pages.flatten(1, 2)[:, :keys].transpose(1, 2)

    hidden = is_missing.repeat_interleave(size, 1)[:, :keys]
    roles = torch.where(hidden, HIDDEN, call.layout.key_roles(keys))
    return call._replace(
        key=dense(call.key),
        value=dense(call.value),
        layout=TokenLayout(Snapshot(roles, call.layout.bounds._replace(has_hidden=True))),
        block_table=None,
    )
