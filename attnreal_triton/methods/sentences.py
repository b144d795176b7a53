"""The words and sentences of a batch of answers, found with no wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..hashing import place_weights
from .vocabulary import Marks


class Sentences:
    """Each attribute is `[answers, tokens]`.

    Only the next token tells "$12." from the start of "$12.50", so nothing ends at the last one.
    """

    def __init__(self, marks: Marks) -> None:
        self.counts = torch.arange(1, marks.key.shape[1] + 1, device=marks.key.device)
        depth = marks.brackets.cumsum(1)
        in_bracket = depth > depth.cummin(1).values.clamp(max=0)  # "1)" closes nothing
        in_row = self.latest(marks.marks_row | _next(marks.marks_row) & ~marks.has_newline)
        in_row = in_row > self.latest(marks.has_newline)
        is_open = in_bracket | in_row | (marks.backticks.cumsum(1) % 2 == 1)
        is_gap = (_next(marks.starts_word) | marks.ends_in_space) & ~is_open
        is_gap[:, -1] = False

        # An answer may end after these without ending in a number, a row or a bracket.
        self.ends_word = is_gap & ~marks.ends_in_digit & (marks.has_newline | ~marks.ends_in_space)
        self.ends = is_gap & (marks.ends_in_stop | marks.has_newline)
        self.start = _previous(self.latest(self.ends))
        self.has_letter = self.sums(marks.has_letter) > 0
        self.is_whole = self.ends & (self.has_letter | marks.has_newline)  # not a list's "3."
        self.before = _previous(self.latest(self.is_whole))  # the tokens left if this one goes
        self.hash = self.sums(marks.key * place_weights(self.sums(marks.key != 0)))
        self.words = self.sums(marks.starts_word | (self.start == self.counts - 1))

    def sums(self, values: Tensor) -> Tensor:
        """Running sums that begin again with each sentence."""
        totals = values.cumsum(1)
        return totals - _previous(totals).gather(1, self.start)

    def latest(self, flags: Tensor) -> Tensor:
        """The count of tokens up to the latest flagged one; 0 if there is none yet."""
        return (flags * self.counts).cummax(1).values


def _previous(values: Tensor) -> Tensor:
    return pad(values, (1, 0))[:, :-1]


def _next(values: Tensor) -> Tensor:
    return pad(values, (0, 1))[:, 1:]
