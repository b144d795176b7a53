"""Paying more Attention to Image: boost the visual scores, and decode against the text alone."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .contrastive import Contrastive
from .method import Branch, Rule, chosen_layers
from .request import Request
from .settings import layer_numbers, setting

FIRST_LAYER = 2


class PAI(Contrastive):
    """Visual scores become `score + boost * abs(score)` in `layers`, by default 2 and up.

    The published gamma is `1 + strength`.
    """

    strength: float = setting(0.1)
    boost: float = setting(0.2)
    layers: Iterable[int] | None = layer_numbers()

    def rules(self, rules: list[Rule]) -> list[Rule]:
        default = range(FIRST_LAYER, max(len(rules), FIRST_LAYER + 1))
        layers = chosen_layers(self.layers or default, len(rules))
        return [
            rule._replace(visual_boost=float(self.boost)) if layer in layers else rule
            for layer, rule in enumerate(rules)
        ]

    def second_branch(self, request: Request) -> Branch:
        return Branch(without_image=True)  # it has no visual keys, and so no boost

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return super().combine(main.log_softmax(-1), second.log_softmax(-1), step)
