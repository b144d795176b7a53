"""The row map: which prompt, branch and copy each row of the decoder's batch runs.

Copies are beams, samples or the settings of a sweep. `generate` knows one *sequence* for each
prompt and copy; a second branch gives each sequence another row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    prompt: Tensor  # these three are [rows], on the host
    branch: Tensor
    copy: Tensor
    copies: int
    source: Tensor  # [rows]: the sequence that each row is fed
    branches: Tensor  # [branches, sequences]: each sequence's row in each branch
    shift: Tensor | None = None  # [..., rows, 1]: added to the position ids

    @staticmethod
    def of(prompts: int, branches: int, copies: int, device: torch.device) -> Rows:
        """In that order, so that the rows of a prompt, and of a branch of it, are neighbours."""
        index = torch.arange(prompts * branches * copies)
        prompt, copy = index // (branches * copies), index % copies
        by_branch = index.view(prompts, branches, copies).transpose(0, 1).flatten(1)
        source = (prompt * copies + copy).to(device)
        return Rows(prompt, index // copies % branches, copy, copies, source, by_branch.to(device))

    @property
    def are_sequences(self) -> bool:
        """Whether they are `generate`'s own, so that nothing needs mapping."""
        return len(self.branches) == 1 and len(self.source) == self.branches.shape[1]

    def feed(self, args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any) -> Any:
        """The decoder's arguments, with a row for each of ours."""
        fed = {name: self._fed(one) for name, one in kwargs.items() if name != "position_ids"}
        ids = self._fed(kwargs.get("position_ids"), -2)
        if self.shift is not None:
            ids = (
                self.shift + cache.get_seq_length()
                if ids is None
                else ids + self.shift.to(ids.device)
            )
        return tuple(map(self._fed, args)), {**fed, "position_ids": ids}

    def _fed(self, argument: Any, axis: int = 0) -> Any:
        if isinstance(argument, dict):
            return map_masks(argument, self._fed)
        is_batch = isinstance(argument, Tensor) and argument.ndim > 1
        if not is_batch or argument.shape[axis] not in (1, self.branches.shape[1]):
            return argument
        return argument.index_select(axis, self.source.to(argument.device) % argument.shape[axis])

    def following(self, beam_idx: Tensor) -> Tensor:
        """The order of the rows when the beams take this one: each takes its branches along."""
        rows = self.branches.to(beam_idx.device)
        return rows.new_empty(rows.numel()).index_put_((rows,), rows[:, beam_idx])

    def only(self, is_kept: Tensor) -> Rows:
        """A sequence that loses its row reads a neighbour's logits, which `generate` ignores."""
        places = (is_kept.cumsum(0) - 1).clamp(min=0)
        return Rows(
            self.prompt[is_kept], self.branch[is_kept], self.copy[is_kept], self.copies,
            self.source[is_kept], places[self.branches],
            None if self.shift is None else self.shift[..., is_kept, :],
        )  # fmt: skip


def map_masks(masks: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A decoder takes no mask, one, or one for each kind of layer."""
    if isinstance(masks, dict):
        return {kind: map_masks(mask, change) for kind, mask in masks.items()}
    return None if masks is None else change(masks)
