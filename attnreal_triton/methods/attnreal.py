"""AttnReal (Tu et al., "Attention Reallocation"), exactly as in the paper."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .method import Method, Rule, chosen_layers
from .settings import layer_numbers, per_prompt

Setting = float | Sequence[float] | Tensor


class AttnReal(Method):
    """Output tokens with over `threshold` times the mean attention keep `alpha` of it.

    The image gets the rest. Either setting may be a list with one value per prompt. `layers`
    names the decoder layers to act in, from 0; None means all.
    """

    alpha: Setting = per_prompt("alpha", 0.9)
    threshold: Setting = per_prompt("threshold", 1.0)
    layers: Iterable[int] | None = layer_numbers()

    def rules(self, rules: list[Rule]) -> list[Rule]:
        layers = chosen_layers(self.layers, len(rules))
        if any(rules[layer].reallocates for layer in layers):
            raise ValueError("two AttnReal methods name the same layer; give each its own layers=")
        alpha, threshold = (
            setting if isinstance(setting, float) else torch.tensor(setting)
            for setting in (self.alpha, self.threshold)
        )
        return [
            rule._replace(alpha=alpha, threshold=threshold) if layer in layers else rule
            for layer, rule in enumerate(rules)
        ]
