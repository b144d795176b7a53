"""Does Envision mend what breaks a rule, and does Attend then look there?

A tiny diffusion model is trained on scenes of four squares that share one colour. Each test scene
gives one square another colour. Attend reads the vision tower of SmolVLM-256M.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image, to_tensor

import attnreal_triton as ar
from attnreal_triton.hf.vlm import VLM

SIZE, SQUARE, WIDTH = 16, 4, 48
COLOURS = 0.8 * torch.tensor(
    [[1, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]]
)
GROUND = -0.8
TOKEN = 2  # pixels: SmolVLM has 8 x 8 tokens for one tile
SETTINGS: dict[str, dict[str, Any]] = {
    "Defaults": {},
    "The released code's depth and temperature": {
        "inversion_steps": 15, "temperature": 1.0,
    },
    "50 Langevin steps of 0.1": {"langevin_steps": 50, "step_sizes": (0.1, 0.1)},
}  # fmt: skip


class Scenes(NamedTuple):
    pixels: Tensor  # [scenes, 3, SIZE, SIZE], from -1 to 1
    squares: Tensor  # [scenes, 4, SIZE, SIZE], bool
    colour: Tensor  # [scenes]: an index into COLOURS


def scenes(count: int) -> Scenes:
    """One square in each quarter, anywhere on the grid of tokens."""
    quarters = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]) * SIZE // 2
    corners = quarters + TOKEN * torch.randint(3, (count, 4, 2))
    offsets = torch.arange(SIZE) - corners[..., None]
    within = (offsets >= 0) & (offsets < SQUARE)
    squares = within[:, :, 0, :, None] & within[:, :, 1, None, :]
    colour = torch.randint(len(COLOURS), (count,))
    pixels = torch.where(squares.any(1, keepdim=True), COLOURS[colour][..., None, None], GROUND)
    return Scenes(pixels, squares, colour)


class Denoiser(nn.Module, ar.Prior):
    """Convolutions, each told the time and the mean of the whole scene."""

    size = SIZE
    alphas_cumprod = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(
        0
    )  # SD 1.5's

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(5, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, 3, 1)
        self.local = nn.ModuleList(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=at, dilation=at) for at in (1, 2, 1)
        )
        self.whole = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH + 1, 128), nn.SiLU(), nn.Linear(128, 2 * WIDTH))
            for _ in self.local
        )

    def forward(self, noisy: Tensor, level: Tensor) -> Tensor:
        """The velocity, which stays of size 1 at any noise. `level` is `[scenes, 1]`."""
        places = torch.stack(torch.meshgrid([torch.linspace(-1, 1, SIZE)] * 2, indexing="ij"))
        state = self.first(torch.cat([noisy, places.expand(len(noisy), -1, -1, -1)], 1))
        for local, whole in zip(self.local, self.whole, strict=True):
            active = nn.functional.silu(state)
            summary = whole(torch.cat([active.mean((2, 3)), level.logit() / 4], 1))
            gain, shift = summary[..., None, None].chunk(2, 1)
            state = state + local(active) * (1 + gain) + shift
        velocity: Tensor = self.last(nn.functional.silu(state))
        return velocity

    def predict_noise(self, latent: Tensor, timestep: int) -> Tensor:
        level = self.alphas_cumprod[timestep]
        velocity: Tensor = self(latent, level.expand(len(latent), 1))
        clean = (level.sqrt() * latent - (1 - level).sqrt() * velocity).clamp(-1, 1)
        return (latent - level.sqrt() * clean) / (1 - level).sqrt()


def train(prior: Denoiser, steps: int) -> None:
    optimiser = torch.optim.Adam(prior.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for _ in range(steps):
        clean = scenes(32).pixels
        level = prior.alphas_cumprod[torch.randint(1000, (len(clean), 1, 1, 1))]
        noise = torch.randn_like(clean)
        noisy = level.sqrt() * clean + (1 - level).sqrt() * noise
        velocity = level.sqrt() * noise - (1 - level).sqrt() * clean
        optimiser.zero_grad()
        (prior(noisy, level[:, 0, 0]) - velocity).square().mean().backward()
        nn.utils.clip_grad_norm_(prior.parameters(), 1)
        optimiser.step()
        schedule.step()


def colour_at(pixels: Tensor, where: Tensor) -> int:
    """The nearest of COLOURS to the mean there; -1 for the ground."""
    choices = torch.cat([torch.full((1, 3), GROUND), COLOURS])
    return int((choices - pixels[:, where].mean(1)).norm(dim=1).argmin()) - 1


def obedience(prior: Denoiser, count: int = 200) -> float:
    """The share of the prior's own DDIM samples whose bright pixels are 95% of one colour."""
    latent, times = torch.randn(count, 3, SIZE, SIZE), range(980, -1, -20)
    for time in times:
        level, following = prior.alphas_cumprod[time], prior.alphas_cumprod[max(time - 20, 0)]
        noise = prior.predict_noise(latent, time)
        latent = following.sqrt() * (latent - (1 - level).sqrt() * noise) / level.sqrt()
        latent += (1 - following).sqrt() * noise
    codes = ((latent > 0) * torch.tensor([1, 2, 4])[:, None, None]).sum(1).flatten(1)
    counts = nn.functional.one_hot(codes, 8).sum(1)[:, 1:]
    return float((counts.amax(1) >= 0.95 * counts.sum(1).clamp(min=1)).float().mean())


def measure(prior: Denoiser, vlm: VLM, count: int) -> dict[str, dict[str, list[float]]]:
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for pixels, squares, colour in zip(*scenes(count), strict=True):
        odd, *others = squares[torch.randperm(4)]
        wrong = (colour + torch.randint(1, len(COLOURS), ())) % len(COLOURS)
        picture = to_pil_image((torch.where(odd, COLOURS[wrong][:, None, None], pixels) + 1) / 2)
        inputs = vlm.inputs([[picture]], ["What is this?"])
        visual = inputs["input_ids"] == vlm.model.config.image_token_id
        on_odd, on_any = (mask[::TOKEN, ::TOKEN].flatten() for mask in (odd, squares.any(0)))
        for name, settings in SETTINGS.items():
            envision = ar.Envision(prior, progress=False, **settings)
            impression = to_tensor(envision(picture).picture) * 2 - 1
            found[name]["Odd square mended"].append(colour_at(impression, odd) == colour)
            kept = [colour_at(impression, square) == colour for square in others]
            found[name]["Other squares kept"].append(sum(kept) / 3)
            for signal in ("full", "saliency") if not settings else ("full",):
                choice = ar.Attend(signal)(vlm.model, inputs, [[picture]], vlm.processor, envision)
                chosen, row = (
                    choice.tokens[visual],
                    name if signal == "full" else "No impression (saliency)",
                )
                found[row]["Chosen tokens on the odd square"].append(
                    float(on_odd[chosen].float().mean())
                )
                found[row]["On any square"].append(float(on_any[chosen].float().mean()))
    return found


def _cell(values: list[float]) -> str:
    if not values:
        return ""
    error = 1.96 * statistics.stdev(map(float, values)) / math.sqrt(len(values))
    return f"{100 * statistics.fmean(values):.0f} ± {100 * error:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="of training")
    parser.add_argument("--scenes", type=int, default=40, help="to test on")
    parser.add_argument("--weights", type=Path, help="keep the trained prior in this file")
    options = parser.parse_args()
    torch.manual_seed(0)
    prior = Denoiser()
    if options.weights and options.weights.exists():
        load_model(prior, options.weights)
    else:
        train(prior, options.steps)
        if options.weights:
            save_model(prior, str(options.weights))
    torch.manual_seed(1)
    with torch.no_grad():
        print(f"The prior's own samples obey the rule: {obedience(prior):.0%}", flush=True)
        vlm = VLM.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu", tiles=False)
        found = measure(prior, vlm, options.scenes)
    columns = list(found["Defaults"])
    print(f"| Envision | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for name, row in found.items():
        print(f"| {name} | {' | '.join(_cell(row[column]) for column in columns)} |")
    print(f"By chance, {100 * SQUARE**2 / SIZE**2:.1f}% of tokens are on the odd square.")


if __name__ == "__main__":
    main()
