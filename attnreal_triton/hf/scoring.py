"""From the logits of the decoder's rows to the scores that `generate` chooses from.

Generation's processors and the user's see the main branch, as they would with no method. The
contrast is added afterwards, so it cannot undo what they decided.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..methods.method import NextToken, is_banned
from .call import Call
from .endings import Endings
from .rows import Rows


class Logits(NamedTuple):
    main: Tensor
    second: Tensor | None = None
    combined: Tensor | None = None  # None if `combine` left them alone


class Scoring:
    """`first` runs before all other logits processors, and `last` just before sampling's."""

    def __init__(self, call: Call, endings: Endings) -> None:
        self.call, self.endings, self.choosers = call, endings, call.cast.choosers
        self.is_led = call.branch is not None or bool(call.cast.early_layers)
        self.is_beam = call.request.beams > 1
        self.logits: Logits | None = None
        self.is_spared: Tensor | None = None
        self.step = 0

    @property
    def is_needed(self) -> bool:
        return self.endings.guard is not None or self.is_led or bool(self.choosers)

    def spare(self, sequences: Tensor) -> None:
        """These have no image, and so are answered plainly."""
        self.is_spared = (
            sequences[:, None].to(self.call.request.device) if sequences.any() else None
        )

    def split(self, outputs: Any, rows: Rows) -> None:
        """Leave `outputs` with one row for each sequence."""
        if rows.are_sequences and not self.is_led:
            return
        branches = rows.branches.to(outputs.logits.device)
        if outputs.get("hidden_states") is not None:
            outputs["hidden_states"] = tuple(
                part[branches[0].to(part.device)] for part in outputs.hidden_states
            )
        main, *others = outputs.logits[:, -1][branches].float()
        outputs["logits"] = main[:, None]
        if self.is_led:
            assert self.call.cast.leader is not None
            second = others[0] if others else self._early_logits(rows)[branches[0]]
            combined = self.call.cast.leader.combine(main, second, self.step)
            if combined is not main:
                outputs["logits"] = self._unless_spared(combined, main)[:, None]
            self.logits = Logits(main, second, None if combined is main else combined)
            self.step += 1

    def first(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.is_led:
            self.logits = Logits(scores.clone() if self.choosers else scores)
        assert self.logits is not None
        main = self.logits.main.to(scores.device)
        self.endings.observe(input_ids[:, self.endings.start :], main)
        if self.logits.combined is None:
            return scores
        return main.log_softmax(1) if self.is_beam else main.clone()

    def last(self, input_ids: Tensor, allowed: Tensor) -> Tensor:
        assert self.logits is not None
        answers = self.endings.recall(input_ids[:, self.endings.start :], allowed)
        main, second, combined = (
            one if one is None else one.to(allowed.device) for one in self.logits
        )
        assert main is not None
        scores = allowed
        if combined is not None:  # a finite ban must stay below whatever the contrast makes
            lowest = allowed.clamp(max=torch.finfo(allowed.dtype).min)
            scores = torch.where(is_banned(allowed), lowest, allowed + (combined - main))
        for method in self.choosers:
            token = NextToken(answers, allowed, scores, main, second)
            scores = method.choose(self.call.request, token)
        if combined is not None and self.is_beam:  # beams add up log-probabilities
            scores = scores.log_softmax(1) + allowed.logsumexp(1, keepdim=True)
            scores = torch.where(scores.isnan(), allowed, scores)
        return self.endings.enforce(answers, self._unless_spared(scores, allowed))

    def _early_logits(self, rows: Rows) -> Tensor:
        """One product for all layers, so that the head's weights are read once."""
        assert self.call.readings is not None
        logits = self.call.parts.generator.get_output_embeddings()(self.call.readings.states)
        copies = len(rows.source) // len(logits)  # a shared prompt ran once
        logits = logits.float().to(rows.branches.device)
        return logits.repeat_interleave(copies, 0) if copies > 1 else logits

    def _unless_spared(self, changed: Tensor, plain: Tensor) -> Tensor:
        if self.is_spared is None:
            return changed
        return torch.where(self.is_spared.to(plain.device), plain, changed)
