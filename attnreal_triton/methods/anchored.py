"""AttnReal anchored to the stock model. This is our addition, not the paper's."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .attnreal import AttnReal, Setting
from .loop_guard import READING
from .method import Branch, Method, NextToken
from .request import Request
from .settings import layer_numbers, per_prompt, setting
from .vocabulary import vocabulary_of

CANDIDATES = 10
PHRASE = 4  # tokens


class Anchored(Method):
    """An AttnReal row ranks the words that a stock row finds plausible. Both get the same tokens.

    Numbers, structured output and text that is being read stay as the stock row gives them.

    Args:
        alpha, threshold, layers: Those of the AttnReal row.
        strength: Words rank by `l + strength * (l - l0)`, for AttnReal's logits and stock's.
        plausibility: A word needs this share of the stock row's top probability.
        reading: An answer whose tokens are this likely, in the geometric mean, is being read.
        one_row_alpha: The plain AttnReal that stands in where two rows cannot run. On
            SmolVLM-256M every lower one failed the harm check.
    """

    alpha: Setting = per_prompt("alpha", 0.8)
    threshold: Setting = per_prompt("threshold", 1.0)
    layers: Iterable[int] | None = layer_numbers()
    strength: float = setting(1.0)
    plausibility: float = setting(0.03, high=1)
    reading: float = setting(READING, high=1)
    one_row_alpha: float = setting(1.0, high=1)

    def second_branch(self, request: Request) -> Branch | None:
        own = AttnReal(self.alpha, self.threshold, self.layers)
        return None if request.tokenizer is None else Branch(methods=[own])

    def one_row(self) -> Method:
        return AttnReal(self.one_row_alpha)

    def choose(self, request: Request, token: NextToken) -> Tensor:
        """The candidates swap their stock scores, so sampling stays exactly as varied."""
        answers, scores = token.answers.tokens, token.scores
        if answers.shape[1] < 2:
            return scores
        vocabulary = vocabulary_of(request.tokenizer, scores.device)
        best, tokens = scores.topk(min(CANDIDATES, scores.shape[1]))
        is_free, said = vocabulary[tokens].is_prose, vocabulary[answers]
        is_fixed = said.is_structure.any(1) | said.ends_in_digit[:, -1] | ~is_free[:, 0]
        # The first token chooses a format, and so is unsure even where the rest is copied.
        is_fixed |= token.answers.log_probs[:, 1:].mean(1).exp() > self.reading
        for end in request.end_tokens:
            is_free |= (tokens == end) & said.ends_in_stop[:, -1:]
        is_plausible = (best - best[:, :1]).exp() >= max(self.plausibility, 1e-30)
        is_candidate = is_free & is_plausible & ~_repeats_a_phrase(answers, tokens)
        is_candidate &= ~is_fixed[:, None]
        is_candidate[:, 0] = True

        pull = token.second.gather(1, tokens) - token.main.gather(1, tokens)
        merit = (best + (1 + self.strength) * pull).masked_fill(~is_candidate, -math.inf)
        ranked = tokens.gather(1, merit.argsort(dim=1, descending=True, stable=True))
        given = best.gather(1, (~is_candidate).byte().argsort(dim=1, stable=True))
        # Half-precision logits often tie, and the first in rank must still win.
        raised = given[:, 0].nextafter(given[:, 0] + 1)
        given[:, 0] = torch.where(is_candidate[:, 1:].any(1), raised, given[:, 0])
        return scores.scatter(1, ranked, given)


def _repeats_a_phrase(answers: Tensor, tokens: Tensor) -> Tensor:
    """Whether each of `tokens` would complete a phrase that its answer already holds."""
    if answers.shape[1] < PHRASE:
        return torch.zeros_like(tokens, dtype=torch.bool)
    phrases = answers.unfold(1, PHRASE, 1)
    has_begun = (phrases[..., :-1] == answers[:, None, 1 - PHRASE :]).all(2, keepdim=True)
    return (has_begun & (phrases[..., -1:] == tokens[:, None])).any(1)
