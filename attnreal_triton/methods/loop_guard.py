"""Ending an answer when it starts to repeat itself. This is our addition, not the paper's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..extras import load
from ..hf.method import LogitsProcessor, Method
from ..hf.request import Request

SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")
SHORTEST_SENTENCE = 5  # tokens; "Yes." and list numbers may come again
CYCLE_REPEATS, SHORTEST_CYCLING = 3, 48


@dataclass(frozen=True)
class LoopGuard(Method):
    """Forces the end token after a repeated sentence, or once the text goes round in a cycle.

    A sentence repeats if all of it, or its last `tokens` tokens, came earlier in the answer.
    Finding sentences takes the tokenizer of `processor=`, or else the one saved with the model;
    with neither, only cycles are caught. No token before the end is changed.
    """

    tokens: int = 16

    def __post_init__(self) -> None:
        if not isinstance(self.tokens, int) or self.tokens < SHORTEST_SENTENCE:
            raise ValueError(f"tokens must be a whole number from {SHORTEST_SENTENCE}")

    def logits_processor(self, request: Request) -> LogitsProcessor | None:
        if request.config.eos_token_id is None:
            return None
        end = int(torch.as_tensor(request.config.eos_token_id).flatten()[0])
        looping = self._test(request)

        def guard(input_ids: Tensor, scores: Tensor) -> Tensor:
            rows = [row for row, loops in enumerate(looping(input_ids)) if loops]
            rows = [row for row in rows if scores[row, end] > -math.inf]  # min_new_tokens wins
            if rows:
                scores = scores.clone()
                scores[rows] = -math.inf
                scores[rows, end] = 0
            return scores

        return guard

    def stopping_criterion(self, request: Request) -> Callable[..., Tensor] | None:
        """With no end token to force, the guard stops generation instead."""
        if request.config.eos_token_id is not None:
            return None
        looping = self._test(request)
        return lambda input_ids, *_, **__: torch.tensor(looping(input_ids), device=input_ids.device)

    def _test(self, request: Request) -> Callable[[Tensor], list[bool]]:
        tokenizer = getattr(request.processor, "tokenizer", None)
        if tokenizer is None:
            tokenizer = load("attnreal_triton.hf.anatomy", "models").saved_tokenizer(request.model)
        ends_sentence = sentence_test(tokenizer)
        return lambda input_ids: [
            self.loops(answer, ends_sentence)
            for answer in input_ids[:, request.prompt_length :].tolist()
        ]

    def loops(self, answer: list[int], ends_sentence: Callable[[int], bool]) -> bool:
        """Whether the answer should end here."""
        if answer and ends_sentence(answer[-1]):
            start = len(answer) - 1
            while (
                start > 0
                and len(answer) - start <= self.tokens
                and not ends_sentence(answer[start - 1])
            ):
                start -= 1
            ending = answer[start + 1 :]  # the first token varies with the space before it
            if len(ending) >= SHORTEST_SENTENCE - 1 and _occurs(ending, answer[: start + 1]):
                return True
        return _is_cycling(answer)

    def cut(self, answer: list[int], tokenizer: Any) -> list[int]:
        """What greedy decoding under the guard would have given."""
        ends_sentence = sentence_test(tokenizer)
        stops = (at for at in range(len(answer)) if self.loops(answer[:at], ends_sentence))
        return answer[: next(stops, len(answer))]


def sentence_test(tokenizer: Any) -> Callable[[int], bool]:
    @functools.cache
    def ends_sentence(token: int) -> bool:
        text = "" if tokenizer is None else tokenizer.decode([token])
        return text.rstrip().rstrip("\"')").endswith(SENTENCE_ENDS)

    return ends_sentence


def _occurs(run: list[int], text: list[int]) -> bool:
    return any(token == run[0] and text[at : at + len(run)] == run for at, token in enumerate(text))


def _is_cycling(answer: list[int]) -> bool:
    for period in range(1, len(answer) // CYCLE_REPEATS + 1):
        if answer[-1] == answer[-1 - period]:
            span = max(CYCLE_REPEATS * period, SHORTEST_CYCLING)
            if span <= len(answer) and answer[period - span :] == answer[-span:-period]:
                return True
    return False
