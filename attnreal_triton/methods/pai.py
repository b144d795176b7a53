"""Paying more Attention to Image: boost the visual scores, and decode against the text alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ..hf.branches import Branch, WithoutImage
from ..hf.method import Rule, chosen_layers
from ..hf.request import Request
from .attnreal import checked_layers
from .contrastive import Contrastive

FIRST_LAYER = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class PAI(Contrastive):
    """Visual scores become `score + boost * abs(score)` in `layers`, by default 2 and up.

    The published gamma is `1 + strength`.
    """

    strength: float = 0.1
    boost: float = 0.2
    layers: Iterable[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layers", checked_layers(self.layers))

    def rules(self, rules: list[Rule]) -> list[Rule]:
        default = range(FIRST_LAYER, max(len(rules), FIRST_LAYER + 1))
        layers = chosen_layers(self.layers or default, len(rules))
        return [
            rule._replace(visual_boost=float(self.boost)) if layer in layers else rule
            for layer, rule in enumerate(rules)
        ]

    def second_branch(self, request: Request) -> Branch:
        return WithoutImage()  # it has no visual keys, and so no boost

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return super().combine(main.log_softmax(-1), second.log_softmax(-1), step)
