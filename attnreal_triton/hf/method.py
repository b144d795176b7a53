"""What a method may ask of a model. Importing this does not import transformers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from .branches import Branch
    from .request import Request

Ending = Literal["itself", "limit", "guard"]
GOES_ON = -1  # a guard's verdict on an answer that it lets be
BEYOND = -1  # stands in for the token after an answer's last


class UnsupportedError(ValueError):
    """The method cannot act on this model, or in this decoding mode."""


class Rule(NamedTuple):
    """What attention does in one layer. A tensor holds one value per sequence."""

    alpha: float | Tensor = 1.0
    threshold: float | Tensor = 1.0
    visual_boost: float = 0.0

    @property
    def reallocates(self) -> bool:
        return isinstance(self.alpha, Tensor) or self.alpha != 1

    @property
    def acts(self) -> bool:
        return self.reallocates or self.visual_boost != 0


class Answers(NamedTuple):
    """The text so far. Each tensor is `[sequences, tokens]`."""

    tokens: Tensor
    log_probs: Tensor  # of each token, in the main branch
    may_end: Tensor  # whether the end token was allowed in each token's place
    is_stock: bool  # the main branch is the stock model


class NextToken(NamedTuple):
    """What is known when a token is to be chosen. Each tensor has a row for each sequence."""

    answers: Answers
    scores: Tensor  # after generation's bans and penalties, and the user's logits processors
    main: Tensor  # each branch's own logits
    second: Tensor


class Guard(Protocol):
    def kept(self, answers: Answers) -> Tensor:
        """For each answer that must end now, how many of its tokens stay; else `GOES_ON`."""

    def settled(self, tokens: Tensor, known: int) -> int:
        """How many of one answer's tokens stay whatever follows, given that `known` do."""


class Method:
    """A method overrides the parts that it needs."""

    def rules(self, rules: list[Rule]) -> list[Rule]:
        """Change the rule of each decoder layer."""
        return rules

    def guard(self, request: Request) -> Guard | None:
        """What may end the answers of this call."""
        return None


class TwoBranchMethod(Method):
    """A method that decodes with a second row for each sequence, fed the same tokens."""

    def second_branch(self, request: Request) -> Branch | None:
        """None asks for the `one_row` form in this call."""
        raise NotImplementedError

    def second_rules(self, rules: list[Rule]) -> list[Rule]:
        """The second branch's rules, given the main one's."""
        return rules

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        """The model's logits, given each branch's in float32. Steps count from 0."""
        return main

    def choose(self, request: Request, token: NextToken) -> Tensor:
        """The scores to decode from. Temperature, top-k and top-p come after this."""
        return token.scores

    def one_row(self) -> Method:
        """What stands in where a second branch cannot run; this method itself if nothing can."""
        return self


def chosen_layers(layers: Iterable[int] | None, count: int) -> set[int]:
    """Layer numbers from 0, given ones that may count from the end; None means all."""
    if layers is None:
        return set(range(count))
    for layer in layers:
        if not -count <= layer < count:
            raise ValueError(f"layers holds {layer}, but the decoder's are 0 to {count - 1}")
    return {layer % count for layer in layers}
