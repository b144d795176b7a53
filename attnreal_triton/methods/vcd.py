"""Visual Contrastive Decoding: decode against a noised image."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from .contrastive import Contrastive
from .method import Branch
from .request import Request
from .settings import setting


class VCD(Contrastive):
    """The second branch sees the processed pixels at `noise_step` of a 1000-step diffusion."""

    noise_step: float = setting(500, 0, 999)  # stored files may say 500.0
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        if self.noise_step % 1:
            raise ValueError(f"noise_step must be a whole number, not {self.noise_step}")

    def second_branch(self, request: Request) -> Branch:
        return Branch(request.with_pixels(self.noised))

    def noised(self, pixels: Tensor) -> Tensor:
        """The noise depends on `seed` and on these pixels alone."""
        betas = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid()
        signal = float((1 - betas[: int(self.noise_step) + 1]).prod())
        seed = zlib.crc32(pixels.float().cpu().numpy().tobytes(), self.seed % 2**32)
        noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
        return signal**0.5 * pixels + (1 - signal) ** 0.5 * noise.to(pixels)
