"""Multi-Modal Mutual-Information Decoding: decode against the text alone, more so as it grows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..hf.branches import Branch, WithoutImage
from ..hf.request import Request
from .contrastive import Contrastive

LARGEST_EXPONENT = 60  # far past the point where the contrast alone decides, and safe in float32


@dataclass(frozen=True, kw_only=True, eq=False)
class M3ID(Contrastive):
    """The contrast has weight `strength * (exp(growth * step) - 1)`."""

    growth: float = 0.02

    def second_branch(self, request: Request) -> Branch:
        return WithoutImage()

    def weight(self, step: int) -> float:
        return self.strength * math.expm1(min(self.growth * step, LARGEST_EXPONENT))
