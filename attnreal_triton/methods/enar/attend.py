"""Attend: choose the visual tokens where a picture departs from its impression."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...extras import load
from ...hf.method import UnsupportedError
from ...hf.request import Request
from ...ops import checks
from .envision import Envision, Impression

SIGNALS = ("full", "difference", "saliency")
PAPER_LAYER = 5  # the paper's sixth


class Choice(NamedTuple):
    """Tensors are shaped like `input_ids`; scores are NaN where a token has no patch."""

    tokens: Tensor
    attention: Tensor  # the attention difference, or for "saliency" the attention itself
    uncertainty: Tensor | None
    impressions: list[Impression]


@dataclass(frozen=True)
class Attend:
    """Takes the top `uncertain_share` of tokens by uncertainty, then fills to `share` by attention.

    Args:
        signal: "full"; "difference", with no uncertainty; or "saliency", with no impression and
            so no diffusion model. The last two are the paper's ablations.
        layer: Of the vision tower, from 0. By default 5, or the next one that is not windowed.
    """

    signal: str = "full"
    layer: int | None = None
    share: float = 0.10
    uncertain_share: float = 0.05

    def __post_init__(self) -> None:
        if self.signal not in SIGNALS:
            raise ValueError(f"signal must be one of {', '.join(SIGNALS)}, not {self.signal!r}")
        checks.number("uncertain_share", self.uncertain_share, 1, "between 0 and 1")
        if not checks.number("share", self.share, 1, "above 0 and at most 1"):
            raise ValueError("share must be above 0, or no token is chosen")

    def __call__(
        self,
        model: Any,
        inputs: Any,
        images: Any = None,
        processor: Any = None,
        envision: Callable[[Any], Impression] | None = None,
    ) -> Choice:
        """Choose tokens for the processed `inputs`, outside `generate`."""
        return self.choose(Request(model, processor, dict(inputs), images), envision or Envision())

    def choose(self, request: Request, envision: Callable[[Any], Impression]) -> Choice:
        tower = _tower(request)
        layer = tower.global_layer(PAPER_LAYER) if self.layer is None else self.layer
        attention, uncertainty, impressions = tower.attention(request.inputs, layer), None, []
        if self.signal != "saliency":
            request.check_pictures("Envision")  # before minutes of diffusion, not after
            impressions = [envision(picture) for picture in request.pictures("Envision")]
            imagined = request.with_pictures([one.picture for one in impressions], "Envision")
            attention = (attention - tower.attention(imagined, layer)).abs()
        if self.signal == "full":
            uncertainty = per_token(request, [one.uncertainty for one in impressions])
        attention = _placed(request, attention)

        tokens = torch.zeros_like(attention, dtype=torch.bool)
        for row, scores in enumerate(attention):
            patches = int(scores.isfinite().sum())
            scores = scores.nan_to_num(-math.inf)
            if uncertainty is not None:
                unsure = math.ceil(min(self.uncertain_share, self.share) * patches - 1e-9)
                scores[uncertainty[row].nan_to_num(-math.inf).topk(unsure).indices] = math.inf
            tokens[row, scores.topk(math.ceil(self.share * patches - 1e-9)).indices] = True
        return Choice(
            tokens.to(request.visual_tokens().device), attention, uncertainty, impressions
        )

    def under(self, request: Request, region: Any) -> Tensor:
        """The tokens that a pixel mask covers at least half as well as it covers any."""
        pictures = request.pictures("region=")
        masks = region if isinstance(region, list | tuple) else [region] * len(pictures)
        masks = [torch.as_tensor(mask).cpu() for mask in masks]
        sizes = [(picture.height, picture.width) for picture in pictures]
        if [mask.shape for mask in masks] != sizes or any(m.dtype != torch.bool for m in masks):
            raise ValueError(f"region must hold one bool mask for each picture, shaped {sizes}")
        cover = per_token(request, masks).nan_to_num(0)
        return (cover > 0) & (cover >= cover.amax(1, keepdim=True) / 2)


def per_token(request: Request, maps: list[Tensor]) -> Tensor:
    """Each token's mean of `[height, width]` maps, as a share of the map's largest value.

    The maps go through the model's own image processor, and so are cropped and tiled as the
    pictures were.
    """
    tower, convert = _tower(request), load("torchvision.transforms.functional", "models")

    def pooled(values: list[Tensor]) -> Tensor:
        grey = [convert.to_pil_image(value.mul(255).round().byte()) for value in values]
        inputs = request.with_pictures([one.convert("RGB") for one in grey], "a pixel map")
        return tower.pixel_means(inputs)

    scaled = [one.float() / one.float().max().clamp(min=1e-30) for one in maps]
    black = pooled([torch.zeros_like(one) for one in scaled])
    span = (pooled([torch.ones_like(one) for one in scaled]) - black).nan_to_num(0).max()
    return _placed(request, (pooled(scaled) - black) / span)


def _tower(request: Request) -> Any:
    if request.pixel_names() != ["pixel_values"]:
        raise UnsupportedError(
            "Attend needs pixel_values of still pictures; for video, give tokens="
        )
    return load("attnreal_triton.hf.vision", "models").Tower(request.model)


def _placed(request: Request, values: Tensor) -> Tensor:
    visual = request.visual_tokens().cpu()
    if int(visual.sum()) != len(values):
        raise UnsupportedError(
            f"the prompt has {int(visual.sum())} visual tokens but the patches make {len(values)}; "
            "choose the tokens yourself, with tokens="
        )
    return torch.full(visual.shape, math.nan).masked_scatter(visual, values)
