"""One checked attention call, in the form that every backend takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import Role, TokenLayout

NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT = 0, 1, 2
HIDDEN, VISUAL, OUTPUT = int(Role.HIDDEN), int(Role.VISUAL), int(Role.OUTPUT)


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
    block_table: Tensor | None = None
    # With int32 [batch + 1] offsets, the sequences lie end to end along the token dimension.
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    longest_query: int = 0
    longest_key: int = 0

    @property
    def prefix_length(self) -> int:
        return 0 if self.prefix_key is None else self.prefix_key.shape[2]

    @property
    def total_keys(self) -> int:
        return self.prefix_length + self.key.shape[2]

    @property
    def needs_gradient(self) -> bool:
        if not torch.is_grad_enabled():
            return False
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

    def keys_in_use(self, keys: int) -> tuple[Tensor, Tensor]:
        """Roles of the first `keys` keys, and which hold data; each [batch or 1, 1, 1, keys]."""
        roles = self.layout.key_roles(keys, self.query.shape[0])[:, None, None]
        in_use = roles != HIDDEN
        if self.key_lengths is not None:
            positions = torch.arange(keys, device=roles.device)
            in_use = in_use & (positions < self.key_lengths.view(-1, 1, 1, 1))
        return roles, in_use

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
                bias, mask = mask, ~(mask <= torch.finfo(mask.dtype).min)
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


def empty_result(query: Tensor, width: int) -> Tensor:
    """Like SDPA, keep tokens outside heads in memory where the query has them so."""
    batch, heads, queries, _ = query.shape
    if queries > 1 and query.stride(1) < query.stride(2):
        return query.new_empty((batch, queries, heads, width)).transpose(1, 2)
    return query.new_empty((batch, heads, queries, width))
