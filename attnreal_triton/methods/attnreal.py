"""AttnReal (Tu et al., "Attention Reallocation"), exactly as in the paper."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..hf.method import Method, Rule, chosen_layers
from ..ops import checks

Setting = float | Sequence[float] | Tensor


@dataclass(frozen=True)
class AttnReal(Method):
    """Output tokens with over `threshold` times the mean attention keep `alpha` of it.

    The image gets the rest. Either setting may be a list with one value per prompt. `layers`
    names the decoder layers to act in, from 0; None means all.
    """

    alpha: Setting = 0.9
    threshold: Setting = 1.0
    layers: Iterable[int] | None = None

    def __post_init__(self) -> None:
        for name in ("alpha", "threshold"):
            object.__setattr__(self, name, _checked(name, getattr(self, name)))
        object.__setattr__(self, "layers", checked_layers(self.layers))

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


def _checked(name: str, setting: Any) -> float | tuple[float, ...]:
    if hasattr(setting, "tolist"):
        setting = setting.tolist()
    if isinstance(setting, list | tuple) and setting:
        return tuple(checks.setting(name, value) for value in setting)
    return checks.setting(name, setting)


def checked_layers(layers: Any) -> tuple[int, ...] | None:
    if layers is None:
        return None
    numbers = tuple(layers) if isinstance(layers, Iterable) else ()
    if not numbers or not all(isinstance(layer, Integral) for layer in numbers):
        raise ValueError(f"layers must be layer numbers such as range(10), or None; got {layers!r}")
    return tuple(map(int, numbers))
