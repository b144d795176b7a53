"""Paged and packed sequences for the PyTorch backends, which only take dense tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .call import Call, empty_result


def gathered(attend: Callable[[Call], Tensor], call: Call) -> Tensor:
    """Run `attend` on a dense form of `call`."""
    if call.block_table is None and call.query_starts is None:
        return attend(call)
    if call.query_starts is None:
        return attend(_unpaged(call))
    return _one_by_one(attend, call, call.query_starts.tolist())


def _unpaged(call: Call) -> Call:
    table, lengths = call.block_table, call.key_lengths
    if table is None:
        return call
    if lengths is not None:  # entries past a sequence's end may name any page, or none
        page_size = call.key.shape[2]
        if lengths.is_cpu:
            table = table[:, : max(-(-int(lengths.max()) // page_size), 1)]
        starts = torch.arange(table.shape[1], device=table.device) * page_size
        table = table.masked_fill(starts >= lengths[:, None], 0)
    key, value = (
        pool.transpose(1, 2)[table].flatten(1, 2).transpose(1, 2) for pool in (call.key, call.value)
    )
    return call._replace(key=key, value=value, block_table=None)


def _one_by_one(attend: Callable[[Call], Tensor], call: Call, starts: list[int]) -> Tensor:
    out = empty_result(call.query, call.value.shape[3]).zero_()
    key_starts = None if call.key_starts is None else call.key_starts.tolist()
    for index in range(len(starts) - 1):
        queries, row = slice(*starts[index : index + 2]), slice(index, index + 1)
        own = {
            name: field[row]
            for name in ("alpha", "threshold", "key_lengths", "block_table")
            if isinstance(field := getattr(call, name), Tensor)
        }
        if key_starts is not None:
            keys = slice(*key_starts[index : index + 2])
            own.update(key=call.key[:, :, keys], value=call.value[:, :, keys])
        one = call._replace(
            query=call.query[:, :, queries],
            layout=call.layout.rows(row),
            query_starts=None,
            key_starts=None,
            **own,  # type: ignore[arg-type]
        )
        if one.query.shape[2] and one.key.shape[2]:
            out[:, :, queries] = attend(_unpaged(one))
    return out
