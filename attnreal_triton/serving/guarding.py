"""The guard for one answer whose tokens arrive from an engine that does not wait for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..methods.loop_guard import RepeatGuard
from ..methods.method import GOES_ON, Answers, Ending

HOST = torch.device("cpu")


class Release(NamedTuple):
    """What the client gets now."""

    tokens: list[int]
    is_cut: bool = False  # the answer ends after these


class GuardedAnswer:
    def __init__(self, guard: RepeatGuard, is_stock: bool, fewest_tokens: int) -> None:
        self._guard, self._is_stock, self._fewest_tokens = guard, is_stock, fewest_tokens
        self._repeats = guard.repeats(HOST)
        self._tokens: list[int] = []
        self._log_probs: list[float] = []
        self._sent = 0

    def add(
        self, tokens: Sequence[int], log_probs: Sequence[float], ending: Ending | None
    ) -> Release:
        """With the ending "itself", the last of `tokens` is the end token."""
        end = tokens[len(tokens) - 1 :] if ending == "itself" else []
        last = len(self._tokens) + len(tokens)
        for token, log_prob in zip(tokens[: len(tokens) - len(end)], log_probs, strict=False):
            self._tokens.append(token)
            self._log_probs.append(log_prob)
            # As in `generate`, a verdict is reached only where another token is to follow.
            is_judged = self._repeats.add(token) and not (ending and len(self._tokens) == last)
            if is_judged and (kept := int(self._guard.kept(self._answers()))) != GOES_ON:
                return self._released(kept, is_cut=True)
        if ending is None:
            return self._released(self._repeats.settled)
        if self._repeats.may_repeat_a_sentence:
            kept = int(self._guard.kept(self._answers().closed(0, len(self._tokens))))
            if kept != GOES_ON:
                return self._released(kept, is_cut=True)
        self._tokens += end
        return self._released(len(self._tokens))

    def _released(self, stop: int, is_cut: bool = False) -> Release:
        start, self._sent = self._sent, stop
        return Release(self._tokens[start:stop], is_cut)

    def _answers(self) -> Answers:
        may_end = torch.arange(len(self._tokens))[None] >= self._fewest_tokens
        return Answers(
            torch.tensor([self._tokens]), torch.tensor([self._log_probs]), may_end, self._is_stock
        )
