"""What the kernel is given: one flat record, filled in once for each plan."""

from __future__ import annotations

import ctypes
import struct
import typing
from typing import Any, NamedTuple

import numpy

BLOCK = 32  # keys in one call of a product
FLOAT32, BFLOAT16, FLOAT16, BOOL = range(4)


class View(NamedTuple):
    """Strides count bytes, and are 0 along an axis that broadcasts."""

    batch: int = 0
    head: int = 0
    token: int = 0
    column: int = 0


class Addresses(NamedTuple):
    """The part of the arguments that changes from layer to layer."""

    query: int = 0
    key: int = 0
    value: int = 0
    prefix_key: int = 0
    prefix_value: int = 0
    out: int = 0


class Scratch(NamedTuple):
    """Where each array starts, in bytes from the start of its unit's or worker's memory."""

    # For each unit in progress.
    splits_done: int
    roles: int  # [copies, columns]
    scores: int  # [rows, columns]
    statistics: int  # [splits, shared or own, rows]
    sums: int  # [splits, rows, value width]
    unit_bytes: int
    # For each worker.
    queries: int  # [rows, width]
    offsets: int  # of each key in a piece
    rules: int  # [rows]
    weights: int  # [rows, BLOCK]
    gathered: int  # [BLOCK, dim]
    worker_bytes: int


class Arguments(NamedTuple):
    """An address of 0 stands for a tensor that the call does not have."""

    data: Addresses
    query: View
    key: View
    value: View
    prefix_key: View
    prefix_value: View
    out: View
    mask_strides: View
    kind: int
    query_kind: int  # as the product takes it
    mask_kind: int
    dim: int
    value_dim: int
    kv_heads: int
    group: int  # query heads per KV head
    queries: int  # per sequence, at most
    keys: int  # likewise, the prefix included
    prefix_length: int
    copies: int  # sequences on each prefix
    causal: int
    roles: int
    roles_stride: int
    layout_length: int
    sequences_per_role_row: int
    has_hidden: int
    tail_start: int  # no sink lies before this
    scale: float
    alpha: float
    alphas: int  # one for each sequence, in its place
    threshold: float
    thresholds: int
    softcap: float
    visual_boost: float
    mask: int
    mask_floor: float
    sink_logits: int
    key_lengths: int
    block_table: int
    table_stride: int
    page_size: int
    pages: int
    query_starts: int
    query_tokens: int
    key_starts: int
    key_tokens: int
    # How the work is divided.
    heads_per_unit: int
    queries_per_unit: int
    units: int
    splits: int
    threads: int
    columns: int  # of a row of scores: the prefix and the own keys, each in whole blocks
    scratch: Scratch
    unit_memory: int
    worker_memory: int
    # Compiled functions.
    score: int
    mix: int
    work: int
    parallel_for: int
    # Set by the kernel.
    stage: int = 0
    next_unit: int = 0


def _record(kind: Any) -> Any:
    if kind in (int, float):
        return numpy.dtype(kind)
    fields = typing.get_type_hints(kind).items()
    return numpy.dtype([(name, _record(part)) for name, part in fields], align=True)


def _format(record: Any) -> str:
    if record.names is None:
        return "d" if record.kind == "f" else "q"
    return "".join(_format(record[name]) for name in record.names)


RECORD = _record(Arguments)
ADDRESSES = struct.Struct(_format(RECORD["data"]))
_WHOLE = struct.Struct(_format(RECORD))
_Memory = ctypes.c_int64 * (RECORD.itemsize // 8)


def packed(args: Arguments) -> Any:
    """The record, in memory of its own."""
    values: list[Any] = []
    for field in args:
        if isinstance(field, tuple):
            values += field
        else:
            values.append(field)
    return _Memory.from_buffer_copy(_WHOLE.pack(*values))
