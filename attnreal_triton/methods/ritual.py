"""RITUAL: add the logits of a randomly transformed picture."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..extras import load
from ..hf.branches import Branch, OtherPrompt
from ..hf.request import Request
from .contrastive import Contrastive


@dataclass(frozen=True, kw_only=True, eq=False)
class RITUAL(Contrastive):
    """Decodes from `main + strength * second`. Needs `processor=` and `generate(images=)`."""

    strength: float = 3.0
    seed: int = 0

    def second_branch(self, request: Request) -> Branch:
        inputs = request.with_pictures(self.transformed(request.pictures("RITUAL")), "RITUAL")
        return OtherPrompt(request.capture(inputs, request.layout))

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return main + self.strength * second

    def transformed(self, pictures: list[Any]) -> list[Any]:
        """One flip, rotation, colour jitter, blur or crop each, at the picture's own size."""
        transforms = load("torchvision.transforms.v2", "models")
        results = []
        for picture in pictures:
            choices = [
                transforms.RandomHorizontalFlip(p=1),
                transforms.RandomVerticalFlip(p=1),
                transforms.RandomRotation(180),
                transforms.ColorJitter(brightness=1, contrast=1, saturation=1, hue=0.5),
                transforms.GaussianBlur(13, sigma=(1.5, 2.0)),
                transforms.RandomResizedCrop((picture.height, picture.width)),
            ]
            with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
                torch.default_generator.manual_seed(self.seed + zlib.crc32(picture.tobytes()))
                results.append(transforms.RandomChoice(choices)(picture))
        return results
