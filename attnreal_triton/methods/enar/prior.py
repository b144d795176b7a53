"""The diffusion priors that Envision can use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..diffusion import load_pipeline


class Prior:
    """A diffusion model. Pixels are float32 `[batch, 3, size, size]` in [-1, 1].

    As it stands it works on pixels; a latent model overrides `encode` and `decode`.
    """

    size: int
    alphas_cumprod: Tensor
    first_timestep: int = 0

    def predict_noise(self, latent: Tensor, timestep: int) -> Tensor:
        raise NotImplementedError

    def encode(self, pixels: Tensor) -> Tensor:
        return pixels

    def decode(self, latent: Tensor) -> Tensor:
        return latent


class StableDiffusion(Prior):
    """A Stable Diffusion 1.x or 2.x pipeline with an empty prompt. Latents stay in float32."""

    def __init__(self, pipeline: Any) -> None:
        self.unet, self.vae, schedule = pipeline.unet, pipeline.vae, pipeline.scheduler
        self.size = self.unet.config.sample_size * pipeline.vae_scale_factor
        self.alphas_cumprod = schedule.alphas_cumprod
        self.first_timestep = schedule.config.get("steps_offset", 0)
        self.prediction = schedule.config.get("prediction_type", "epsilon")
        if self.prediction not in ("epsilon", "v_prediction"):
            raise ValueError(f"a prior that predicts {self.prediction!r} is not supported")
        self.prompt, _ = pipeline.encode_prompt("", self.unet.device, 1, False)

    def predict_noise(self, latent: Tensor, timestep: int) -> Tensor:
        prompt = self.prompt.expand(len(latent), -1, -1)
        output: Tensor = self.unet(latent.to(self.unet.dtype), timestep, prompt).sample.float()
        if self.prediction == "epsilon":
            return output
        level = float(self.alphas_cumprod[timestep])
        return level**0.5 * output + (1 - level) ** 0.5 * latent

    def encode(self, pixels: Tensor) -> Tensor:
        latent = self.vae.encode(pixels.to(self.vae.device, self.vae.dtype)).latent_dist.mode()
        return latent.float() * self.vae.config.scaling_factor

    def decode(self, latent: Tensor) -> Tensor:
        latent = (latent / self.vae.config.scaling_factor).to(self.vae.dtype)
        # One at a time: the decoder's activations are the largest in the pipeline.
        return torch.cat([self.vae.decode(one).sample.float() for one in latent.split(1)]).clamp(
            -1, 1
        )


def load_prior(name: str, device: str | None) -> Prior:
    return StableDiffusion(load_pipeline(name, device))
