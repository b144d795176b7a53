"""What a kernel is given: run-time arguments, and the configuration it was compiled for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

# A tensor and its strides: (tensor, batch, head, token, dim).
View = tuple[Any, ...]

TOKEN_STRIDE_BITS = 20  # with a smaller stride, offsets within a tile fit in 32 bits

# The decode kernel's workspace.
STATISTICS = 4
TAIL_UNIT = 64


class Arguments(NamedTuple):
    """Whatever a call does not use is None, and is compiled away."""

    query: View
    key: View
    value: View
    out: View
    prefix_key: View | None
    prefix_value: View | None
    workspace: Tensor | None
    roles: Tensor
    roles_stride: int
    layout_length: int
    sequences_per_role_row: int
    tail_start: int  # no OUTPUT key lies before this
    visual_start: int
    visual_end: int
    batch: int
    kv_heads: int
    group: int  # query heads per KV head
    queries: int  # per sequence, at most
    keys: int  # likewise, the prefix included
    scale: float
    alpha: float | Tensor
    threshold: float | Tensor
    own_splits: int
    own_chunk: int  # keys in a split
    prefix_length: int
    prefix_splits: int
    prefix_chunk: int | None
    copies: int | None  # sequences on each prefix
    mask: View | None
    key_lengths: Tensor | None
    block_table: Tensor | None
    table_stride: int | None
    pages: int | None  # in the pool
    page_bits: int | None  # the page size is page_factor << page_bits
    page_factor: int | None  # None for a power of two, which needs no division
    query_starts: Tensor | None
    query_tokens: int | None
    key_starts: Tensor | None
    key_tokens: int | None
    softcap: float | None
    visual_boost: float | None
    sink_logits: Tensor | None


class Problem(NamedTuple):
    """All that picks a compiled kernel. Nothing here changes as a sequence grows."""

    dtype: Any
    dim: int
    value_dim: int
    own_rows: int  # rows of one sequence and KV head, rounded up; 0 picks the tiled kernel
    shared_rows: int  # likewise for all the sequences on a prefix; 0 if there is none
    causal: int
    has_hidden: bool
    roles_per_row: bool  # the sequences on a prefix differ in their roles
    mask_dtype: Any
    mask_floor: float
    mask_per_row: bool
    paged: bool
    aligned: bool  # rows of q, k, v and out are contiguous, close together, and start on 16 bytes


@dataclass(frozen=True)
class Config:
    """The compile-time constants of one kernel."""

    dim: int
    value_dim: int
    block_dim: int
    block_value_dim: int
    causal: int
    has_hidden: bool
    roles_per_row: bool
    mask_is_bias: bool
    mask_floor: float
    mask_per_row: bool
    alpha_per_sequence: bool
    threshold_per_sequence: bool
    rows: int
    shared_rows: int
    block_keys: int
    warps: int
    stages: int
    # Decode only.
    scans: bool = False
    finishes: bool = False
    value_slice: int = 0
    block_splits: int = 0
