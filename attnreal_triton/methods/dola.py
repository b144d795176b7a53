"""Decoding by Contrasting Layers: decode against the early layer least like the last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .contrastive import Contrastive, divergence
from .method import chosen_layers
from .settings import layer_numbers


class DoLa(Contrastive):
    """Decodes from `log p - strength * log q`. By default `layers` are the even ones."""

    layers: Iterable[int] | None = layer_numbers()

    def early_layers(self, count: int) -> Sequence[int]:
        return sorted(chosen_layers(self.layers or range(0, count, 2), count))

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        last, early = main.log_softmax(-1), second.log_softmax(-1)
        farthest = divergence(last[:, None], early).argmax(1)
        return last - self.strength * early[torch.arange(len(main), device=main.device), farthest]
