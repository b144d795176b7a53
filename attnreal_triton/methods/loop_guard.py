"""Ending an answer when it starts to loop. This is our addition, not the paper's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .method import GOES_ON, Answers, Guard, Method
from .repeats import Repeats
from .request import Request
from .sentences import Sentences
from .settings import setting
from .vocabulary import vocabulary_of

SHORTEST_SENTENCE = 4  # words; "Yes." and short labels may come again
FEWEST_TOKENS = 5
READING = 0.7  # a model that copies text is at least this sure of a token, in the geometric mean


class LoopGuard(Method):
    """Ends an answer before a repeat that the model doubts, and lets a likely one go on.

    A repeat is a sentence that already came, or a cycle that has run twice more and for twice
    `tokens` tokens. It is doubted if its joint probability is below `likely`. Finding sentences
    takes the tokenizer of `processor=`, or else the one saved with the model; with neither, only
    cycles are caught.
    """

    tokens: int = setting(16, FEWEST_TOKENS)
    likely: float = setting(0.2, high=1, above=True)

    def guard(self, request: Request) -> Guard:
        return RepeatGuard(self, request.tokenizer)


class _Repeat(NamedTuple):
    """In each answer. All but `is_found` count tokens, and are `[answers, 1]` as it is."""

    is_found: Tensor
    start: Tensor
    stop: Tensor  # of the part that is judged
    kept: Tensor


@dataclass
class RepeatGuard:
    settings: LoopGuard
    tokenizer: Any

    def kept(self, answers: Answers) -> Tensor:
        tokens = answers.tokens
        verdict = tokens.new_full((len(tokens), 1), GOES_ON)
        if tokens.shape[1] <= SHORTEST_SENTENCE:
            return verdict[:, 0]
        sentences = self._sentences(tokens)
        repeats = [] if sentences is None else [_sentence(sentences)]
        if tokens.shape[1] > 2 * self.settings.tokens:
            repeats.append(_cycle(answers, sentences, self.settings.tokens))
        totals = torch.nn.functional.pad(answers.log_probs.cumsum(1), (1, 0))
        for is_found, start, stop, kept in repeats:
            earlier = totals.gather(1, start)
            is_doubted = totals.gather(1, stop) - earlier <= math.log(self.settings.likely)
            if not answers.is_stock:  # AttnReal makes its own loops likely
                is_doubted |= earlier < start * math.log(READING)
            is_allowed = (kept > 0) & answers.may_end.gather(1, kept)
            verdict = torch.where(is_found & is_doubted & is_allowed, kept, verdict)
        return verdict[:, 0]

    def settled(self, tokens: Tensor, known: int) -> int:
        repeats = self.repeats(tokens.device, known)
        *judged, last = tokens.tolist()  # the guard has yet to see the last token
        repeats.extend(judged)
        earlier = repeats.settled
        return earlier if repeats.add(last) else repeats.settled

    def repeats(self, device: torch.device, known: int = 0) -> Repeats:
        vocabulary = None if self.tokenizer is None else vocabulary_of(self.tokenizer, device)
        return Repeats(vocabulary, 2 * self.settings.tokens, known)

    def _sentences(self, tokens: Tensor) -> Sentences | None:
        if self.tokenizer is None:
            return None
        return Sentences(vocabulary_of(self.tokenizer, tokens.device)[tokens])


def _sentence(sentences: Sentences) -> _Repeat:
    """The sentence that ended just before the last token, if it had come already."""
    last, earlier = slice(-2, -1), slice(-2)
    is_same = sentences.ends[:, earlier] & (sentences.hash[:, earlier] == sentences.hash[:, last])
    is_sentence = sentences.is_whole & sentences.has_letter & (sentences.words >= SHORTEST_SENTENCE)
    start = sentences.start[:, last]
    stop = torch.full_like(start, len(sentences.counts) - 1)
    is_found = is_sentence[:, last] & is_same.any(1, keepdim=True)
    return _Repeat(is_found, start, stop, sentences.before[:, last])


def _cycle(answers: Answers, sentences: Sentences | None, probe: int) -> _Repeat:
    """The cycle whose period is the way back to where the last `probe` tokens last came."""
    tokens, length = answers.tokens, answers.tokens.shape[1]
    places = torch.arange(length, device=tokens.device)
    is_match = (tokens[:, :-1].unfold(1, probe, 1) == tokens[:, None, -probe:]).all(2)
    period = length - probe - (is_match * places[:-probe]).amax(1, keepdim=True)
    differs = (tokens != tokens.gather(1, (places - period).clamp(min=0))) | (places < period)
    start = (differs * places).amax(1, keepdim=True) + 1
    is_found = length - start >= 2 * period.clamp(min=probe)
    # A loop feeds itself, so only its first turn says whether the model meant it.
    stop = (start + period.clamp(min=probe)).clamp(max=length)

    may_cut = answers.may_end[:, 1:] & (places[1:] >= start)  # after each token
    if sentences is not None:
        at_sentence = may_cut & sentences.is_whole[:, :-1]
        at_word = may_cut & sentences.ends_word[:, :-1]
        may_cut = torch.where(at_sentence.any(1, keepdim=True), at_sentence, at_word)
    kept = may_cut.byte().argmax(1, keepdim=True) + 1
    return _Repeat(is_found & may_cut.any(1, keepdim=True), start, stop, kept)
