"""Ending answers for a guard, taking out what it refused, and saying why each answer ended."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..methods.method import GOES_ON, Answers, Ending, UnsupportedError, is_banned
from .history import History
from .request import Request

if TYPE_CHECKING:
    from .cast import Cast

# A token outside the likeliest five counts as the fifth, which is 0.2 at most.
LIKELIEST = 5


class Outcome(NamedTuple):
    ending: Ending
    length: int  # without the end token


class Endings:
    def __init__(self, request: Request, cast: Cast) -> None:
        config = request.config
        guards = [guard for method in cast.methods if (guard := method.guard(request))]
        if len(guards) > 1:
            raise UnsupportedError("only one method at a time can end answers")
        # A draft is judged by the model that it is for.
        self.guard = guards[0] if guards and not config.is_assistant else None
        self.request, self.is_stock = request, cast.has_stock_row
        self.ends = request.end_tokens
        self.start = 0  # of the answers, in the ids that `generate` passes around
        self.pad = int(
            (self.ends or [0])[0] if config.pad_token_id is None else config.pad_token_id
        )
        self.history = History(request.beams)

    def observe(self, answers: Tensor, logits: Tensor) -> None:
        top = logits.topk(min(LIKELIEST, logits.shape[1]))
        log_probs = top.values - logits.logsumexp(1, keepdim=True)
        self.history.note(answers, likeliest=top.indices, log_probs=log_probs)

    def recall(self, answers: Tensor, scores: Tensor) -> Answers:
        """`scores` show whether the user allows an end here."""
        may_end = (
            ~is_banned(scores)[:, self.ends[0]] if self.ends else answers.new_ones(len(answers))
        )
        self.history.add(answers.shape[1], may_end=may_end.bool())
        return self._recalled(answers)

    def enforce(self, answers: Answers, scores: Tensor) -> Tensor:
        """Force the end token where the guard says so."""
        if self.guard is None:
            return scores
        kept = self.guard.kept(answers)
        self.history.add(answers.tokens.shape[1], kept=kept)
        if not self.ends:
            return scores
        return torch.where(kept[:, None] == GOES_ON, scores, self._only_the_end(scores))

    def has_ended(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """The stopping criterion for a model with no end token to force."""
        answers = input_ids[:, self.start :]
        if not 0 < answers.shape[1] <= self.history.length:  # a draft, or a loop with no processors
            return answers.new_zeros(len(answers), dtype=torch.bool)
        [kept] = self.history.along(answers, "kept")
        return (kept != GOES_ON).any(1)

    def outcomes(self, answers: Tensor, is_final: bool = True) -> list[Outcome]:
        """Until `is_final`, an answer that is still going on counts as at its limit."""
        found, width = [], answers.shape[1]
        for tokens in answers.tolist():
            length = next((at for at, token in enumerate(tokens) if token in self.ends), width)
            found.append(Outcome("itself" if length < width else "limit", length))
        if self.guard is None or not width:
            return found
        if self.history.length < width:
            warnings.warn(
                "the decoding loop ran no logits processors, and so no guard", stacklevel=2
            )
            return found
        recalled, [verdicts] = self._recalled(answers), self.history.along(answers, "kept")
        for row, ((ending, length), noted) in enumerate(zip(found, verdicts.tolist(), strict=True)):
            kept = next((kept for kept in noted[: length + 1] if kept != GOES_ON), GOES_ON)
            if kept == GOES_ON and (is_final or ending == "itself"):
                kept = int(self.guard.kept(recalled.closed(row, length)))
            if kept != GOES_ON:
                found[row] = Outcome("guard", kept)
        return found

    def cleaned(self, answers: Tensor, outcomes: list[Outcome]) -> Tensor:
        """With the end token where the guard cut, and padding after it."""
        answers = answers.clone()
        for row, (ending, length) in enumerate(outcomes):
            if ending == "guard":
                answers[row, length:] = self.pad
                answers[row, length] = (self.ends or [self.pad])[0]
        return answers

    def width(self, outcomes: list[Outcome]) -> int:
        return max(length + (end != "limit" and bool(self.ends)) for end, length in outcomes)

    def trimmed(self, result: Any, outcomes: list[Outcome], width: int) -> Any:
        """What `generate` returned, as if each answer had ended where the guard cut it."""
        start, sequences = self.start, getattr(result, "sequences", result)
        answers = self.cleaned(sequences[:, start:], outcomes)[:, :width]
        sequences = torch.cat([sequences[:, :start], answers], 1)
        if isinstance(result, Tensor):
            return sequences
        result["sequences"] = sequences
        for name in ("scores", "logits", "hidden_states"):
            if result.get(name) is not None:
                result[name] = result[name][:width]
        beam_indices = result.get("beam_indices")
        if beam_indices is not None:
            result["beam_indices"] = beam_indices = beam_indices[:, :width].clone()
        for row, (ending, length) in enumerate(outcomes):
            if ending == "guard" and beam_indices is not None:
                beam_indices[row, length + 1 :] = -1
            elif ending == "guard" and self.ends and result.get("scores") is not None:
                result.scores[length][row] = self._only_the_end(result.scores[length])
        return result

    def _only_the_end(self, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores[0], -math.inf)
        forced[self.ends[0]].fill_(0)
        return forced

    def _recalled(self, answers: Tensor) -> Answers:
        likeliest, log_probs, may_end = self.history.along(
            answers, "likeliest", "log_probs", "may_end"
        )
        own = torch.where(likeliest == answers[..., None], log_probs, log_probs[..., -1:]).amax(2)
        return Answers(answers, own, may_end, self.is_stock)


class HeldStream:
    """Passes tokens on to a streamer once the guard can no longer take them back."""

    def __init__(self, streamer: Any, endings: Endings) -> None:
        self.streamer, self.endings = streamer, endings
        self.answers: Tensor | None = None
        self.sent = 0

    def put(self, tokens: Tensor) -> None:
        if self.answers is None:  # the prompt comes first
            self.answers = tokens[:, :0].to(self.endings.request.device)
            self.streamer.put(tokens)
            return
        new = tokens.to(self.answers.device).view(len(self.answers), -1)
        self.answers = torch.cat([self.answers, new], 1)
        self._send(is_final=False)

    def end(self) -> None:
        self._send(is_final=True)
        self.streamer.end()

    def _send(self, is_final: bool) -> None:
        endings, answers = self.endings, self.answers
        assert answers is not None and endings.guard is not None
        outcomes = endings.outcomes(answers, is_final)
        unsettled = [
            endings.guard.settled(answer, self.sent)
            for answer, outcome in zip(answers, outcomes, strict=True)
            if outcome.ending == "limit" and not is_final
        ]
        ready = min([endings.width(outcomes), *unsettled])
        for column in endings.cleaned(answers, outcomes)[:, self.sent : ready].cpu().T:
            self.streamer.put(column)
        self.sent = max(self.sent, ready)
