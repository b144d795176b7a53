"""Envision: what a diffusion prior expects a picture to show, and where it is unsure."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ... import extras
from ..diffusion import STABLE_DIFFUSION
from ..settings import Settings, built, setting
from .prior import Prior, load_prior

CACHED_IMPRESSIONS = 64


class Impression(NamedTuple):
    picture: Any  # a PIL image the size of the source
    uncertainty: Tensor  # [height, width]: each pixel's variance over the samples


_impressions: OrderedDict[Any, Impression] = OrderedDict()
_lock = threading.Lock()


class Envision(Settings):
    """Call it on a PIL image. Results are cached per picture and settings.

    Args:
        prior: A Stable Diffusion pipeline by hub name or folder, or a `Prior`.
        steps, inversion_steps: DDIM inverts the picture through this many of `steps`.
        samples: How many copies take Langevin steps, in one batch.
        langevin_steps, step_sizes, temperature: Sizes fall geometrically from first to last.
        device: For a named prior. Under EnAR it is the model's by default.
    """

    prior: str | Prior = STABLE_DIFFUSION
    steps: int = setting(50, 1, 999)
    inversion_steps: int = setting(30, 1, 999)
    samples: int = setting(8, 2, 256)
    langevin_steps: int = setting(10, 1, 10_000)
    step_sizes: tuple[float, float] = (1e-2, 1e-4)
    temperature: float = setting(0.1)
    seed: int = 0
    device: str | None = None
    progress: bool = attrs.field(default=True, eq=False)

    def __attrs_post_init__(self) -> None:
        if self.inversion_steps > self.steps:
            raise ValueError(f"inversion_steps must be at most steps, which is {self.steps}")
        if len(self.step_sizes) != 2 or not min(self.step_sizes) > 0:
            raise ValueError(
                "step_sizes must be two numbers above 0: the first step's and the last's"
            )

    def beside(self, device: torch.device) -> Envision:
        """With a named prior on `device`, unless it was given one of its own."""
        is_placed = self.device is not None or isinstance(self.prior, Prior)
        return self if is_placed else built(Envision, {"device": str(device)}, self)

    def __call__(self, picture: Any) -> Impression:
        picture = picture.convert("RGB")
        key = (self, picture.size, hashlib.sha256(picture.tobytes()).digest())
        with _lock:
            if key not in _impressions:
                _impressions[key] = self._envision(picture)
            _impressions.move_to_end(key)
            if len(_impressions) > CACHED_IMPRESSIONS:
                _impressions.popitem(last=False)
            return _impressions[key]

    @torch.no_grad()
    def _envision(self, picture: Any) -> Impression:
        with extras.needed("enar"):
            from torchvision.transforms import functional as convert
            from tqdm.auto import tqdm

        prior = self.prior
        if not isinstance(prior, Prior):
            prior = load_prior(str(prior), self.device)
        size = (picture.height, picture.width)
        pixels = _resized(convert.to_tensor(picture)[None] * 2 - 1, (prior.size, prior.size))
        total = 2 * self.inversion_steps + self.langevin_steps
        with tqdm(total=total, desc="Envision", leave=False, disable=not self.progress) as progress:
            samples = prior.decode(self.sample(prior, prior.encode(pixels), progress.update)).cpu()
        if not samples.isfinite().all():
            raise FloatingPointError("the prior gave NaN or infinity; lower step_sizes")
        farthest = (samples - pixels).square().flatten(1).sum(1).argmax()
        impression = _resized(samples[farthest][None], size)[0].add(1).mul(127.5)
        uncertainty = _resized(samples.var(0).mean(0)[None, None], size)[0, 0]
        return Impression(
            convert.to_pil_image(impression.round().clamp(0, 255).byte()), uncertainty
        )

    def sample(
        self, prior: Prior, latent: Tensor, tick: Callable[[], Any] = lambda: None
    ) -> Tensor:
        """`samples` latents near `latent`, `[1, ...]`, moved toward the prior."""
        stride = len(prior.alphas_cumprod) // self.steps
        times = [index * stride + prior.first_timestep for index in range(self.inversion_steps)]
        levels = [1.0, *(float(prior.alphas_cumprod[time]) for time in times)]

        def noise(latent: Tensor, time: int) -> Tensor:
            tick()
            return prior.predict_noise(latent, time)

        for index, time in enumerate(times):
            latent = _ddim(latent, noise(latent, time), levels[index], levels[index + 1])

        latent = latent.expand(self.samples, *latent.shape[1:])
        generator = torch.Generator().manual_seed(self.seed)  # the same draws on every device
        first, last = self.step_sizes
        for index in range(self.langevin_steps):
            size = first * (last / first) ** (index / max(self.langevin_steps - 1, 1))
            score = -noise(latent, times[-1]) / (1 - levels[-1]) ** 0.5  # supplement, equation 15
            jitter = torch.randn(latent.shape, generator=generator).to(latent)
            latent = latent + size * score + (2 * size * self.temperature) ** 0.5 * jitter

        for index, time in reversed(list(enumerate(times))):
            latent = _ddim(latent, noise(latent, time), levels[index + 1], levels[index])
        return latent


def _ddim(latent: Tensor, noise: Tensor, level: float, next_level: float) -> Tensor:
    """One deterministic step between two signal levels, in either direction."""
    clean = (latent - (1 - level) ** 0.5 * noise) / level**0.5
    return next_level**0.5 * clean + (1 - next_level) ** 0.5 * noise


def _resized(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    return interpolate(pixels, size, mode="bilinear", antialias=True)
