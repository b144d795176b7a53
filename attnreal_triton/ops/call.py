"""One checked attention call, in the form that every backend takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from ..reference import MASK_FLOOR

NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT = 0, 1, 2
HIDDEN, VISUAL, OUTPUT = int(Role.HIDDEN), int(Role.VISUAL), int(Role.OUTPUT)
QUERY_BLOCK = 128
FEW_QUERIES = 16  # a decode step, or a draft

# What differs from one layer of a step to the next: query, key, value, prefix key, prefix value.
Layer = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
# Runs any layer with the shapes, strides, dtype and device of the call that it was made for.
Plan = Callable[[Layer], Tensor]
_NO_LAYER: Any = (None,) * 5


class Call(NamedTuple):
    """Key positions count from the start of the prefix, then run on through `key`."""

    query: Tensor  # [batch, heads, queries, dim]
    key: Tensor  # [batch, kv heads, keys, dim]
    value: Tensor  # [batch, kv heads, keys, value dim]
    layout: TokenLayout  # each row serves batch / layout.batch neighbouring sequences
    scale: float
    alpha: float | Tensor = 1.0  # or float32 [batch]
    threshold: float | Tensor = 1.0
    causal: int = NOT_CAUSAL
    mask: Tensor | None = None  # four dimensions, each full or 1
    prefix_key: Tensor | None = None  # [prompts, ...]; each serves batch / prompts sequences
    prefix_value: Tensor | None = None
    key_lengths: Tensor | None = None  # int32 [batch], the prefix included
    softcap: float = 0.0
    visual_boost: float = 0.0
    sink_logits: Tensor | None = None  # [heads]
    dropout: float = 0.0
    # With a block table, key and value are pools of pages: [pages, kv heads, page size, dim].
    # A key whose entry names no page of the pool is hidden.
    block_table: Tensor | None = None
    # With int32 [batch + 1] offsets, the sequences lie end to end along the token dimension.
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    longest_query: int = 0
    longest_key: int = 0
    mask_floor: float = MASK_FLOOR
    # A promise that saves workspace: no sequence has more keys from its own first output on.
    longest_tail: int = 0

    @property
    def layer(self) -> Layer:
        return self.query, self.key, self.value, self.prefix_key, self.prefix_value

    def with_layer(self, layer: Layer) -> Call:
        query, key, value, prefix_key, prefix_value = layer
        return self._replace(
            query=query, key=key, value=value, prefix_key=prefix_key, prefix_value=prefix_value
        )

    def without_layer(self) -> Call:
        """What a plan may keep: holding on to a cache would keep it from being freed."""
        return self.with_layer(_NO_LAYER)

    @property
    def sequences(self) -> int:
        return self.query.shape[0] if self.query_starts is None else len(self.query_starts) - 1

    @property
    def most_queries(self) -> int:
        """Of any one sequence."""
        return self.longest_query or self.query.shape[2]

    @property
    def most_keys(self) -> int:
        return self.longest_key or self.total_keys

    @property
    def is_dense(self) -> bool:
        return self.block_table is None and self.query_starts is None

    @property
    def prefix_length(self) -> int:
        return 0 if self.prefix_key is None else self.prefix_key.shape[2]

    @property
    def total_keys(self) -> int:
        return self.prefix_length + self.key.shape[2]

    @property
    def trains(self) -> bool:
        """Whether it has dropout, or needs gradients."""
        if self.dropout or not torch.is_grad_enabled():
            return self.dropout > 0
        inputs = (*self[:3], self.alpha, self.mask, self.prefix_key, self.prefix_value)
        return any(getattr(field, "requires_grad", False) for field in (*inputs, self.sink_logits))

    @property
    def has_plain_scores(self) -> bool:
        return not (self.softcap or self.visual_boost) and self.sink_logits is None

    def reallocates(self, keys: int) -> bool:
        """Whether weight can move among the first `keys` keys."""
        first_output, visual_start, visual_end, _ = self.layout.bounds
        is_on = isinstance(self.alpha, Tensor) or self.alpha != 1
        return is_on and first_output < keys and visual_start < visual_end

    def unshared(self) -> Call:
        """The same call with the prefix copied in front of each sequence's own keys."""
        if self.prefix_key is None or self.prefix_value is None:
            return self
        return self._replace(
            key=join(self.prefix_key, self.key),
            value=join(self.prefix_value, self.value),
            prefix_key=None,
            prefix_value=None,
        )

    def last_queries(self, count: int) -> Call:
        """The same call for its last `count` queries. It must not be top-left causal."""
        mask = None if self.mask is None else self.mask[:, :, -count:]
        return self._replace(query=self.query[:, :, -count:], mask=mask)

    def reach(self, stop: int) -> int:
        """No query before `stop` sees more keys than this."""
        keys = self.total_keys
        if self.causal == BOTTOM_RIGHT:
            return max(keys - self.query.shape[2] + stop, 0)
        return min(keys, stop) if self.causal else keys

    def keys_in_use(self, keys: int) -> tuple[Tensor, Tensor]:
        """Roles of the first `keys` keys, and which hold data; each [batch or 1, 1, 1, keys]."""
        roles = self.layout.key_roles(keys, self.query.shape[0])[:, None, None]
        in_use = roles != HIDDEN
        if self.key_lengths is not None:
            positions = torch.arange(keys, device=roles.device)
            in_use = in_use & (positions < self.key_lengths.view(-1, 1, 1, 1))
        return roles, in_use

    def in_use(self, stored: Tensor, keys: int) -> Tensor:
        """The first `keys` keys or values, with zeros where they may hold anything."""
        stored = stored[:, :, :keys]
        if self.layout.bounds.has_hidden or self.key_lengths is not None:
            return stored.masked_fill(~self.keys_in_use(keys)[1].mT, 0)
        return stored

    def visibility(self, in_use: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Which keys the queries `start:stop` see, and the bias on their scores."""
        visible, bias, keys = in_use, None, in_use.shape[-1]
        if self.causal:
            last_seen = torch.arange(start, stop, device=in_use.device)[:, None]
            if self.causal == BOTTOM_RIGHT:
                lengths = self.key_lengths
                length = self.total_keys if lengths is None else lengths.view(-1, 1, 1, 1)
                last_seen = last_seen + (length - self.query.shape[2])
            visible = visible & (torch.arange(keys, device=in_use.device) <= last_seen)
        if self.mask is not None:
            mask = self.mask if self.mask.shape[2] == 1 else self.mask[:, :, start:stop]
            mask = mask[..., :keys]
            if mask.dtype != torch.bool:
                bias, mask = mask, ~(mask <= self.mask_floor)
            visible = visible & mask
        return visible, bias


def join(prefix: Tensor, own: Tensor) -> Tensor:
    """Each sequence's keys or values, with its prompt's in front."""
    own = own.unflatten(0, (len(prefix), -1))
    shared = prefix[:, None].expand(-1, own.shape[1], -1, -1, -1)
    return torch.cat([shared, own], 3).flatten(0, 1)


def per_row(setting: float | Tensor) -> float | Tensor:
    """A per-sequence setting, shaped to broadcast over [batch, heads, queries, keys]."""
    return setting.view(-1, 1, 1, 1) if isinstance(setting, Tensor) else setting


def query_blocks(queries: int) -> list[tuple[int, int]]:
    """(start, stop) of blocks that keep the memory for scores linear in the length."""
    return [(at, min(at + QUERY_BLOCK, queries)) for at in range(0, queries, QUERY_BLOCK)]


class Result(NamedTuple):
    """The shape and memory layout of a call's result."""

    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    has_gaps: bool  # packed rows that belong to no sequence, which must be zeros

    @staticmethod
    def of(query: Tensor, value: Tensor, has_gaps: bool = False) -> Result:
        """Like SDPA, keep tokens outside heads in memory where the query has them so."""
        batch, heads, queries, _ = query.shape
        width = value.shape[3]
        strides = (heads * queries * width, queries * width, width, 1)
        if queries > 1 and query.stride(1) < query.stride(2):
            strides = (heads * queries * width, width, heads * width, 1)
        return Result((batch, heads, queries, width), strides, has_gaps)

    def allocate(self, query: Tensor) -> Tensor:
        out = query.new_empty_strided(self.shape, self.strides)
        return out.zero_() if self.has_gaps else out
