"""Visual Contrastive Decoding: decode against a noised image."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..hf.branches import Branch, OtherPrompt
from ..hf.method import UnsupportedError
from ..hf.request import Request
from .contrastive import Contrastive


@dataclass(frozen=True, kw_only=True, eq=False)
class VCD(Contrastive):
    """The second branch sees the processed pixels at `noise_step` of a 1000-step diffusion."""

    noise_step: int = 500
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_step not in range(1000):
            raise ValueError(
                f"noise_step must be a whole number from 0 to 999, not {self.noise_step}"
            )

    def second_branch(self, request: Request) -> Branch:
        noised = {name: self.noised(request.inputs[name]) for name in request.pixel_names()}
        if not noised:
            raise UnsupportedError("VCD needs pixel_values to add noise to")
        return OtherPrompt(request.capture({**request.inputs, **noised}, request.layout))

    def noised(self, pixels: Tensor) -> Tensor:
        betas = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid()
        signal = float((1 - betas[: int(self.noise_step) + 1]).prod())
        noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(self.seed))
        if pixels.ndim == 5:  # a tile of zeros is padding, and must stay so
            noise *= pixels.flatten(2).any(2).cpu()[..., None, None, None]
        return signal**0.5 * pixels + (1 - signal) ** 0.5 * noise.to(pixels)
