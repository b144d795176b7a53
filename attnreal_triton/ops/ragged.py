"""Paged and packed sequences for the PyTorch backends, which only take dense tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .call import Call, empty_result


def gathered(attend: Callable[[Call], Tensor], call: Call) -> Tensor:
    """Run `attend` on a dense form of `call`."""
    if call.block_table is None and call.query_starts is None:
        return attend(call)
    if call.query_starts is not None:
        return _packed(attend, call, call.query_starts.tolist())
    if not call.query.is_cpu:
        return attend(_unpaged(call))
    # One at a time, each sequence is copied at its own length, into memory that is still warm.
    out = empty_result(call.query, call.value.shape[3])
    for index in range(len(out)):
        out[index] = attend(_unpaged(_row(call, index, query=call.query[index, None])))[0]
    return out


def _unpaged(call: Call) -> Call:
    table, lengths, size = call.block_table, call.key_lengths, call.key.shape[2]
    if table is None:
        return call
    keys = table.shape[1] * size
    if lengths is not None and lengths.is_cpu and len(lengths) == 1 and lengths[0] > 0:
        keys, lengths = int(lengths), None
        table = table[:, : -(-keys // size)]
    elif lengths is not None:  # entries past a sequence's end may name any page, or none
        starts = torch.arange(0, keys, size, device=table.device)
        table = table.masked_fill(starts >= lengths[:, None], 0)

    def dense(pool: Tensor) -> Tensor:
        pages = pool.transpose(1, 2).index_select(0, table.flatten())
        return pages.reshape(len(table), -1, *pages.shape[2:])[:, :keys].transpose(1, 2)

    return call._replace(
        key=dense(call.key), value=dense(call.value), block_table=None, key_lengths=lengths
    )


def _row(call: Call, index: int, **parts: Any) -> Call:
    for name in ("alpha", "threshold", "key_lengths", "block_table"):
        if isinstance(field := getattr(call, name), Tensor):
            parts[name] = field[index, None]
    layout = call.layout.rows(slice(index, index + 1))
    return call._replace(layout=layout, query_starts=None, key_starts=None, **parts)


def _packed(attend: Callable[[Call], Tensor], call: Call, starts: list[int]) -> Tensor:
    out = empty_result(call.query, call.value.shape[3]).zero_()
    key_starts = None if call.key_starts is None else call.key_starts.tolist()
    for index in range(len(starts) - 1):
        queries = slice(*starts[index : index + 2])
        one = _row(call, index, query=call.query[:, :, queries])
        if key_starts is not None:
            keys = slice(*key_starts[index : index + 2])
            one = one._replace(key=call.key[:, :, keys], value=call.value[:, :, keys])
        if one.query.shape[2] and one.key.shape[2]:
            out[:, :, queries] = attend(_unpaged(one))
    return out
