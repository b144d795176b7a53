"""Multi-Modal Mutual-Information Decoding: decode against the text alone, more so as it grows."""

from __future__ import annotations

import math

from torch import Tensor

from .contrastive import Contrastive
from .method import Branch
from .request import Request
from .settings import setting

LARGEST_EXPONENT = 60  # far past the point where the contrast alone decides, and safe in float32


class M3ID(Contrastive):
    """The contrast has weight `strength * (exp(growth * step) - 1)`."""

    growth: float = setting(0.02)

    def second_branch(self, request: Request) -> Branch:
        return Branch(without_image=True)

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        weight = self.strength * math.expm1(min(self.growth * step, LARGEST_EXPONENT))
        return main + weight * (main - second)
