"""What the two-branch methods have in common."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from torch import Tensor

from ..hf.method import NextToken, TwoBranchMethod
from ..hf.request import Request
from ..ops import checks


@dataclass(frozen=True, kw_only=True, eq=False)
class Contrastive(TwoBranchMethod):
    """Decodes from `(1 + strength) * main - strength * second`.

    Only tokens with at least `plausibility` times the main branch's top probability are kept.
    """

    strength: float = 1.0
    plausibility: float = 0.1

    def __post_init__(self) -> None:
        checks.number("plausibility", self.plausibility, 1, "between 0 and 1")
        for field in fields(self):
            if field.type == "float":
                checks.number(field.name, getattr(self, field.name), 1e6, "between 0 and 1e6")

    def weight(self, step: int) -> float:
        return self.strength

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return main + self.weight(step) * (main - second)

    def choose(self, request: Request, token: NextToken) -> Tensor:
        """The plausibility cut-off, among the tokens that generation's own bans have left."""
        scores = token.scores
        if not self.plausibility:
            return scores
        main = token.main.masked_fill(scores == -math.inf, -math.inf)
        floor = main.amax(-1, keepdim=True) + math.log(self.plausibility)
        kept = scores.masked_fill(main < floor, -math.inf)
        if (request.config.num_beams or 1) > 1:  # beams add up log-probabilities
            lost = scores.logsumexp(-1, keepdim=True) - kept.logsumexp(-1, keepdim=True)
            kept += lost.nan_to_num(0)
        return kept
