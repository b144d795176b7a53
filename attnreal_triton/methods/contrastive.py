"""What the methods that decode against other logits have in common."""

from __future__ import annotations

import math

from torch import Tensor

from .method import Method, NextToken
from .request import Request
from .settings import setting


class Contrastive(Method, keyword_only=True):
    """Decodes from `(1 + strength) * main - strength * second`. Override `second_branch`.

    Only tokens with at least `plausibility` times the top probability are kept, by the main
    branch's scores after the user's bans, biases and penalties.
    """

    strength: float = setting(1.0)
    plausibility: float = setting(0.1, high=1)

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return main + self.strength * (main - second)

    def choose(self, request: Request, token: NextToken) -> Tensor:
        if not self.plausibility:
            return token.scores
        floor = token.allowed.amax(-1, keepdim=True) + math.log(self.plausibility)
        return token.scores.masked_fill(token.allowed < floor, -math.inf)


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """`(KL(m, p) + KL(m, q)) / 2` for `m = (p + q) / 2`, over the last axis.

    The papers of DoLa and DeGF say Jensen-Shannon, which has each KL the other way round. Their
    code has this, and DeGF's threshold belongs to it.
    """
    mean = (log_p.exp() + log_q.exp()).mul_(0.5).clamp_(min=1e-37)
    return mean.log().sub_(log_p, alpha=0.5).sub_(log_q, alpha=0.5).mul_(mean).sum(-1)
