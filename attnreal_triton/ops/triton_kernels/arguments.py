"""What a kernel is given: run-time arguments, and the configuration it was compiled for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

TOKEN_STRIDE_BITS = 20  # with a smaller stride, offsets within a tile fit in 32 bits


class View(NamedTuple):
    data: Any
    batch_stride: int
    head_stride: int
    token_stride: int
    column_stride: int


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
    first_outputs: Tensor | None  # a tighter bound for each row of roles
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
    prefix_length: int
    # Decode only; see `schedule.Schedule`.
    rows: int
    prefix_splits: int
    own_splits: int
    tail_splits: int
    tail_size: int
    tail_merges: int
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
    results: int  # how many of `own_rows` are queries, rounded up
    causal: int
    has_hidden: bool
    roles_per_row: bool  # the sequences on a prefix differ in their roles
    mask_dtype: Any
    mask_floor: float
    mask_per_row: bool
    mask_per_head: bool
    paged: bool
    aligned: bool  # rows of q, k, v and out are contiguous, close together, and start on 16 bytes


@dataclass(frozen=True)
class Config:
    """The compile-time constants of one kernel."""

    kernel: str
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
    mask_per_head: bool
    alpha_per_sequence: bool
    threshold_per_sequence: bool
    warps: int = 4
    resident: int = 1  # programs that a processor must hold
    stages: int = 1
    rows: int = 0
    block_keys: int = 0
    # The tiled kernel's passes other than the one over the prompt.
    short_block: int = 0
    # Decode only.
    shared_rows: int = 0
    merged_rows: int = 0
    merged_splits: int = 0
