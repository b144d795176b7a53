"""What a method with a search of its own may ask of an engine, for one prompt."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor


class Glimpse(NamedTuple):
    """What the model makes of the last token of each row."""

    logits: Tensor  # [rows, vocabulary], in float32
    attention: Tensor  # [rows, heads, keys], in the last layer


class Hypothesis(NamedTuple):
    score: float
    tokens: Tensor


class Explorer(ABC):
    """Rows of answers on one prompt, which is stored and read once for all of them."""

    first_logits: Tensor  # [vocabulary]
    is_visual: Tensor  # [prompt length]
    length_penalty: float

    @abstractmethod
    def extend(self, parents: Tensor, tokens: Tensor) -> Glimpse:
        """Replace the rows by `parents`, each one token longer. At first there is one, empty."""

    @abstractmethod
    def restore(self, answers: Tensor) -> None:
        """Replace the rows by `answers`, `[rows, tokens]`. Only what differs is run again."""

    @abstractmethod
    def allowed(self, answers: Tensor, log_probs: Tensor) -> Tensor:
        """Each beam's `log_probs` after generation's bans, penalties and logits processors."""

    @abstractmethod
    def has_ended(self, answers: Tensor) -> Tensor:
        """Whether each answer has an end token, is at the limit, or meets a stopping criterion."""
