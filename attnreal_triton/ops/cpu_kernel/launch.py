"""From a call to a plan: divide the work, lay out the scratch memory, and fill in the arguments."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import threads as pool
from ..call import Call, Layer, Result
from . import build, decode
from .arguments import (
    ADDRESSES,
    BFLOAT16,
    BLOCK,
    BOOL,
    FLOAT16,
    FLOAT32,
    Addresses,
    Arguments,
    Scratch,
    View,
    packed,
)  # fmt: skip
from .products import LINE, padded

KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.bool: BOOL}
UNIT_ROWS = 48  # for each KV head, where several queries allow a choice
UNITS_PER_THREAD = 8  # with this many, it does not matter how evenly they divide
RUN_BYTES = 4096  # where heads lie side by side, a unit takes this much of each key
# Costs count the bytes that a core could read in the time: about 40,000 a microsecond.
THREAD_COST = 2**17  # of waking a thread
SPLIT_COST = 2**19  # of threads meeting between the stages
_ABSENT = View()


class Division(NamedTuple):
    heads_per_unit: int
    queries_per_unit: int
    units: int
    splits: int
    threads: int


def divide(call: Call, copies: int) -> Division:
    _, kv_heads, _, dim = call.key.shape
    rows, keys = call.query.shape[1] // kv_heads * copies, call.most_keys
    prompts, queries, size = call.sequences // copies, call.most_queries, call.key.itemsize
    queries_per_unit, heads_per_unit = min(max(UNIT_ROWS // rows, 1), queries), 1
    if call.key.stride(1) < call.key.stride(2) and queries_per_unit == queries:
        heads_per_unit = _ceil(kv_heads, _ceil(kv_heads * dim * size, RUN_BYTES))
    units = prompts * _ceil(kv_heads, heads_per_unit) * _ceil(queries, queries_per_unit)
    unit_cost = heads_per_unit * keys * dim * (2 * size + rows * queries_per_unit)
    threads = max(min(pool.available(), units * unit_cost // THREAD_COST), 1)
    if heads_per_unit > 1 and units < threads and unit_cost < 2 * SPLIT_COST:
        heads_per_unit = _ceil(heads_per_unit, _ceil(threads, units))
        units, unit_cost = prompts * _ceil(kv_heads, heads_per_unit), 0
    idle, splits = -units % threads / threads, threads // math.gcd(units, threads)
    if prompts > 1 and (call.key_lengths is not None or call.key_starts is not None):
        idle, splits = max(idle, 0.5), threads  # the longest sequence may be all the work
    if units >= UNITS_PER_THREAD * threads or idle * unit_cost < SPLIT_COST:
        splits = 1
    splits = min(splits, _ceil(keys, 2 * BLOCK))
    return Division(heads_per_unit, queries_per_unit, units, splits, min(threads, units * splits))


@functools.lru_cache(maxsize=8)
def _scratch(rows: int, copies: int, columns: int, splits: int, dim: int, width: int) -> Scratch:
    def laid_out(*sizes: int) -> Iterable[int]:
        """Where each array starts, and then where the last ends. No two share a cache line."""
        return itertools.accumulate((_ceil(size, LINE) * LINE for size in sizes), initial=0)

    return Scratch(
        *laid_out(
            8,
            copies * columns * 4,
            rows * columns * 4,
            splits * 2 * rows * decode.STATISTICS.itemsize,
            splits * rows * padded(width) * 4,
        ),
        *laid_out(
            rows * padded(dim) * 4,
            (columns + BLOCK) * 8,
            rows * 2 * decode.RULE.itemsize,
            rows * BLOCK * 4,
            BLOCK * max(dim, width) * 4,
        ),
    )


def plan(call: Call) -> Plan:
    return Plan(call)


class Plan:
    """It owns its scratch memory, so one thread runs it at a time."""

    def __init__(self, call: Call) -> None:
        query, layout, mask, table = call.query, call.layout, call.mask, call.block_table
        batch, heads, tokens, dim = query.shape
        pages, kv_heads, page_size, value_dim = call.value.shape
        kind, sequences, keys = KINDS[query.dtype], call.sequences, call.most_keys
        kernel, prefix_length = build.kernel(kind, dim, value_dim), call.prefix_length
        copies = 1 if call.prefix_key is None else sequences // call.prefix_key.shape[0]
        division = divide(call, copies)
        rows = division.heads_per_unit * copies * division.queries_per_unit * heads // kv_heads
        # One more cache line keeps the rows of scores from meeting in the same cache sets.
        columns = (_ceil(prefix_length, BLOCK) + _ceil(keys - prefix_length, BLOCK)) * BLOCK + 16
        scratch = _scratch(rows, copies, columns, division.splits, dim, value_dim)
        units_at_once = division.threads if division.splits == 1 else division.units
        unit_bytes = units_at_once * scratch.unit_bytes
        size = (unit_bytes + division.threads * scratch.worker_bytes) // 4
        memory = query.new_empty(size, dtype=torch.float32)

        is_packed = call.query_starts is not None
        self.result = Result.of(query, call.value, is_packed)
        query_view, out_view = _view(query), _in_bytes(self.result.strides, query.itemsize)
        if is_packed:  # queries and results all lie in one row
            query_view, out_view = query_view._replace(batch=0), out_view._replace(batch=0)
        roles, bounds = layout.snapshot().roles, layout.bounds
        ends_in_prefix = prefix_length > 0 and call.key_lengths is not None
        alpha, alphas = _setting(call.alpha)
        threshold, thresholds = _setting(call.threshold)
        args = Arguments(
            Addresses(), query_view, _view(call.key), _view(call.value),
            _view(call.prefix_key), _view(call.prefix_value), out_view,
            _view(None if mask is None else mask.expand(batch, heads, tokens, keys)),
            kind=kind, mask_kind=BOOL if mask is None else KINDS[mask.dtype],
            query_kind=kind if kind == BFLOAT16 and build.machine().has_bfloat16 else FLOAT32,
            dim=dim, value_dim=value_dim, kv_heads=kv_heads, group=heads // kv_heads,
            queries=call.most_queries, keys=keys, prefix_length=prefix_length, copies=copies,
            causal=call.causal, roles=roles.data_ptr(), roles_stride=roles.stride(0) * 4,
            layout_length=layout.length, sequences_per_role_row=sequences // layout.batch,
            has_hidden=bounds.has_hidden or table is not None or ends_in_prefix,
            tail_start=bounds.first_output, scale=call.scale, alpha=alpha, alphas=alphas,
            threshold=threshold, thresholds=thresholds, softcap=call.softcap,
            visual_boost=call.visual_boost, mask=_address(mask), mask_floor=call.mask_floor,
            sink_logits=_address(call.sink_logits), key_lengths=_address(call.key_lengths),
            block_table=_address(table), table_stride=0 if table is None else table.stride(0),
            page_size=page_size, pages=pages,
            query_starts=_address(call.query_starts), query_tokens=tokens,
            key_starts=_address(call.key_starts), key_tokens=page_size,
            heads_per_unit=division.heads_per_unit, queries_per_unit=division.queries_per_unit,
            units=division.units, splits=division.splits, threads=division.threads,
            columns=columns, scratch=scratch,
            unit_memory=memory.data_ptr(), worker_memory=memory.data_ptr() + unit_bytes,
            score=kernel.score, mix=kernel.mix, work=kernel.work, parallel_for=kernel.parallel_for,
        )  # fmt: skip
        self.kept = (memory, call.without_layer())  # the arguments point into these
        self.record = packed(args)
        self.address, self.launch = ctypes.addressof(self.record), kernel.launch

    def __call__(self, layer: Layer) -> Tensor:
        query, key, value, prefix_key, prefix_value = layer
        out = self.result.allocate(query)
        ADDRESSES.pack_into(
            self.record, 0, query.data_ptr(), key.data_ptr(), value.data_ptr(),
            _address(prefix_key), _address(prefix_value), out.data_ptr(),
        )  # fmt: skip
        self.launch(self.address)  # ctypes lets go of the GIL
        return out


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _view(tensor: Tensor | None) -> View:
    return _ABSENT if tensor is None else _in_bytes(tensor.stride(), tensor.itemsize)


def _in_bytes(strides: tuple[int, ...], size: int) -> View:
    batch, head, token, column = strides
    return View(batch * size, head * size, token * size, column * size)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _setting(setting: float | Tensor) -> tuple[float, int]:
    """The one value, or the address of each sequence's."""
    return (1.0, setting.data_ptr()) if isinstance(setting, Tensor) else (setting, 0)
