"""Which of `generate`'s sequences each row of the decoder's batch runs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .branches import map_masks


class Rows(NamedTuple):
    source: Tensor  # [rows]: the sequence that each row is fed
    branches: Tensor  # [branches, sequences]: each sequence's row in each branch
    shift: Tensor | None = None  # [..., rows, 1]: added to the position ids

    @staticmethod
    def ordered(groups: int, branches: int, copies: int, device: Any) -> Rows:
        """Rows in the order (group, branch, copy), for sequences in the order (group, copy)."""
        index = torch.arange(groups * branches * copies, device=device)
        source = index // (branches * copies) * copies + index % copies
        return Rows(source, index.view(groups, branches, copies).transpose(0, 1).flatten(1))

    def fed(self, argument: Any, axis: int = 0) -> Any:
        """One of the decoder's arguments, with a row for each of ours."""
        if isinstance(argument, dict):
            return map_masks(argument, self.fed)
        is_batch = isinstance(argument, Tensor) and argument.ndim > 1
        if not is_batch or argument.shape[axis] not in (1, self.branches.shape[1]):
            return argument
        return argument.index_select(axis, self.source.to(argument.device) % argument.shape[axis])

    def positions(self, ids: Tensor | None, cache: Any) -> Tensor | None:
        if self.shift is None:
            return self.fed(ids, -2)
        if ids is None:
            return self.shift + cache.get_seq_length()
        return self.fed(ids, -2) + self.shift.to(ids.device)

    def following(self, beam_idx: Tensor) -> Tensor:
        """The order of the rows when the beams take this one: each takes its branches along."""
        rows = self.branches.to(beam_idx.device)
        return rows.new_empty(rows.numel()).index_put_((rows,), rows[:, beam_idx])

    def only(self, is_kept: Tensor) -> Rows:
        """A sequence that loses its row reads a neighbour's logits, which `generate` ignores."""
        places = (is_kept.cumsum(0) - 1).clamp(min=0)
        shift = None if self.shift is None else self.shift[..., is_kept, :]
        return Rows(self.source[is_kept], places[self.branches], shift)
