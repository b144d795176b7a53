"""Hashing runs of tokens as tensor work: the sum of each one's key times its place's weight."""

import functools

import torch
from torch import Tensor

_WEIGHTS = 4099


def place_weights(places: Tensor) -> Tensor:
    return _weights(places.device)[places % _WEIGHTS]


@functools.cache
def _weights(device: torch.device) -> Tensor:
    drawn = torch.randint(2**62, (_WEIGHTS,), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)
