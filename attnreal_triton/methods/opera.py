"""OPERA: beam search that penalises over-trust in one token, and rolls back where it persists."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .method import Method, is_banned
from .search import Explorer, Hypothesis
from .settings import setting

COLUMN_UNIT = 1e-7
IMAGE_STEPS = 10  # at first the penalty is minus the attention on the image
FIRST_ANCHOR = 10  # earlier tokens are never rolled back to
NO_BEAM = -1e9  # the score of beams that only repeat the first, at the start


class _Beams(NamedTuple):
    """Each tensor has a row for each beam."""

    answers: Tensor
    scores: Tensor
    logits: Tensor  # for the next token
    columns: Tensor  # [beams, tokens]: the log of each column's product of attention so far
    anchors: Tensor  # [beams, tokens]: the anchor at each step so far
    finished: tuple[Hypothesis, ...] = ()


class _Candidates(NamedTuple):
    """Each tensor is `[beams, candidates, ...]`."""

    tokens: Tensor
    log_probs: Tensor  # after the penalty
    logits: Tensor
    columns: Tensor
    anchors: Tensor  # [beams]: the commonest among each beam's candidates


class OPERA(Method):
    """Each beam tries its likeliest tokens, and pays for attention that piles up on one column.

    Args:
        beams, candidates: All `beams * candidates` tries run as one batch.
        strength: The weight of the penalty.
        scale: Multiplies the attention within the answer, before each column's product.
        patience: An anchor that held for more steps than this in every beam causes a rollback.
        rollbacks: How many one position allows; then the one before it is used.
    """

    beams: int = setting(5, 1, 64)
    candidates: int = setting(5, 1, 256)
    strength: float = setting(1.0)
    scale: float = setting(50.0, above=True)
    patience: int = setting(15, 1)
    rollbacks: int = setting(5, 0, 100)

    def search(self, explorer: Explorer) -> list[Hypothesis]:
        logits = explorer.first_logits.expand(self.beams, -1)
        nothing, rows = logits[:, :0], logits.new_zeros(self.beams, dtype=torch.long)
        scores = pad(logits.new_zeros(1), (0, self.beams - 1), value=NO_BEAM)
        path = [_Beams(nothing.long(), scores, logits, nothing, nothing.long())]
        bans: dict[int, list[int]] = {}
        returns: Counter[int] = Counter()
        while True:
            beams, position = path[-1], len(path) - 1
            tried = self._try(explorer, beams, rows, bans.get(position, []))
            back = self._rollback(beams, tried, returns)
            if back is not None:
                returns[back] += 1
                bans = {at: tokens for at, tokens in bans.items() if at <= back}
                bans[back] = [*bans.get(back, []), *path[back + 1].answers[:, -1].tolist()]
                del path[back + 1 :]
                explorer.restore(path[-1].answers)
                rows = torch.arange(self.beams, device=rows.device)
                continue
            beams, rows, is_over = self._advance(explorer, beams, tried)
            if is_over:
                return list(beams.finished)
            path.append(beams)

    def _try(
        self, explorer: Explorer, beams: _Beams, rows: Tensor, banned: list[int]
    ) -> _Candidates:
        """One forward pass, which also gives the next step's logits for the tokens that win."""
        allowed = explorer.allowed(beams.answers, beams.logits.log_softmax(1))
        if banned:  # never so that the user's own constraints leave nothing
            rest = allowed.index_fill(1, rows.new_tensor(banned), -math.inf)
            has_choice = (~is_banned(allowed) & (rest > -math.inf)).any(1, keepdim=True)
            allowed = torch.where(has_choice, rest, allowed)
        best, tokens = allowed.topk(min(self.candidates, allowed.shape[1]))
        seen = explorer.extend(rows.repeat_interleave(tokens.shape[1]), tokens.flatten())

        attention = seen.attention.amax(1).unflatten(0, tokens.shape)
        attention = attention / attention.sum(2, keepdim=True)
        on_prompt, on_answer = attention.tensor_split([len(explorer.is_visual)], 2)
        columns = pad(beams.columns, (0, 1))[:, None] + (self.scale * on_answer).log()
        largest, anchors = columns.max(2)
        if columns.shape[2] <= IMAGE_STEPS:
            penalty = -(on_prompt * explorer.is_visual).sum(2)
        else:
            penalty = _above_the_least(largest + math.log(COLUMN_UNIT), best)
        log_probs = (best - self.strength * penalty).masked_fill(is_banned(best), -math.inf)
        log_probs = log_probs.log_softmax(1)
        # What bans and penalties took from a beam stays lost, as in any beam search.
        log_probs = (log_probs + allowed.logsumexp(1, keepdim=True)).nan_to_num(
            -math.inf, neginf=-math.inf
        )
        logits = seen.logits.unflatten(0, tokens.shape)
        return _Candidates(tokens, log_probs, logits, columns, _commonest(anchors))

    def _rollback(self, beams: _Beams, tried: _Candidates, returns: Counter[int]) -> int | None:
        """The position at which to choose again, if there is one."""
        length = beams.answers.shape[1]
        if length < self.patience:
            return None
        anchor = _commonest(tried.anchors)
        held = (torch.cat([beams.anchors, tried.anchors[:, None]], 1) == anchor).sum(1)
        if not (held.min() > self.patience) & (anchor >= FIRST_ANCHOR):
            return None
        places = (int(anchor) + 1, int(anchor))
        return next((at for at in places if at < length and returns[at] < self.rollbacks), None)

    def _advance(
        self, explorer: Explorer, beams: _Beams, tried: _Candidates
    ) -> tuple[_Beams, Tensor, bool]:
        """One step of ordinary beam search: the new beams, their rows, and whether it is over."""
        totals, rows = (
            (beams.scores[:, None] + tried.log_probs).flatten().sort(descending=True, stable=True)
        )
        parents = rows // tried.tokens.shape[1]
        answers = torch.cat([beams.answers[parents], tried.tokens.flatten()[rows, None]], 1)
        has_ended = explorer.has_ended(answers)
        per_token = answers.shape[1] ** -explorer.length_penalty
        ended = has_ended[: self.beams].nonzero()[:, 0].tolist()
        finished = [
            *beams.finished,
            *(Hypothesis(float(totals[at]) * per_token, answers[at]) for at in ended),
        ]
        finished = sorted(finished, key=lambda one: -one.score)[: self.beams]

        totals = totals.masked_fill(has_ended, -math.inf)
        kept = totals.argsort(descending=True, stable=True)[: self.beams]
        rows, parents, best = rows[kept], parents[kept], float(totals[kept[0]]) * per_token
        anchors = torch.cat([beams.anchors, tried.anchors[:, None]], 1)
        is_over = best == -math.inf or (len(finished) == self.beams and best <= finished[-1].score)
        logits, columns = (part.flatten(0, 1)[rows] for part in (tried.logits, tried.columns))
        after = _Beams(
            answers[kept], totals[kept], logits, columns, anchors[parents], tuple(finished)
        )
        return after, rows, is_over


def _above_the_least(logs: Tensor, scores: Tensor) -> Tensor:
    """`exp(logs)` less the least of a beam's allowed candidates. The products can pass float32."""
    least = logs.masked_fill(is_banned(scores), math.inf).amin(1, keepdim=True)
    excess = (logs + (-(least - logs).clamp(max=0).expm1()).log()).exp()
    return excess.nan_to_num(0).clamp(max=1e30)


def _commonest(values: Tensor) -> Tensor:
    """Along the last axis; the smallest, in a tie."""
    values = values.sort().values
    counts = (values[..., None] == values[..., None, :]).sum(-1)
    return values.gather(-1, counts.argmax(-1, keepdim=True))[..., 0]
