"""From the logits of the decoder's rows to the scores that `generate` chooses from."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .cast import Cast
from .endings import Endings
from .method import NextToken
from .request import Request
from .rows import Rows


class Decoding:
    """`first` runs before all other logits processors, and `last` just before sampling's."""

    def __init__(self, request: Request, cast: Cast) -> None:
        self.request, self.cast = request, cast
        self.endings = Endings(request, cast)
        self.main: Tensor | None = None
        self.second: Tensor | None = None
        self.step = 0

    def split(self, outputs: Any, rows: Rows) -> None:
        """Leave `outputs` with one row for each sequence."""
        branches = rows.branches.to(outputs.logits.device)
        if outputs.get("hidden_states") is not None:
            outputs["hidden_states"] = tuple(
                part[branches[0].to(part.device)] for part in outputs.hidden_states
            )
        logits, *second = outputs.logits[:, -1][branches].float()
        if second:
            assert self.cast.two_branch is not None
            self.main, self.second = logits, second[0]
            logits = self.cast.two_branch.combine(logits, second[0], self.step)
        outputs["logits"] = logits[:, None]
        self.step += 1

    @property
    def is_needed(self) -> bool:
        return self.endings.guard is not None or self.cast.two_branch is not None

    def first(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logits = scores if self.main is None else self.main.to(scores.device)
        self.endings.observe(input_ids[:, self.request.prompt_length :], logits)
        return scores

    def last(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answers = self.endings.recall(input_ids[:, self.request.prompt_length :], scores)
        if self.main is not None and self.second is not None:
            assert self.cast.two_branch is not None
            main, second = self.main.to(scores.device), self.second.to(scores.device)
            token = NextToken(answers, scores, main, second)
            scores = self.cast.two_branch.choose(self.request, token)
        return self.endings.enforce(answers, scores)
