"""Attend: choose the visual tokens where a picture departs from its impression."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import extras
from ..request import Request
from ..settings import Settings, one_of, setting
from .envision import Envision, Impression

PAPER_LAYER = 5  # the paper's sixth


class Choice(NamedTuple):
    """Tensors are shaped like `input_ids`; scores are NaN where a token has no patch."""

    tokens: Tensor
    attention: Tensor  # the attention difference, or for "saliency" the attention itself
    uncertainty: Tensor | None
    impressions: list[Impression]


class Attend(Settings):
    """Takes the top `uncertain_share` of tokens by uncertainty, then fills to `share` by attention.

    Args:
        signal: "full"; "difference", with no uncertainty; or "saliency", with no impression and
            so no diffusion model. The last two are the paper's ablations.
        layer: Of the vision tower, from 0. By default 5, or the next one that is not windowed.
    """

    signal: str = one_of("full", "difference", "saliency")
    layer: int | None = setting(None)
    share: float = setting(0.10, high=1, above=True)
    uncertain_share: float = setting(0.05, high=1)

    def __call__(
        self,
        model: Any,
        inputs: Any,
        images: Any = None,
        processor: Any = None,
        envision: Callable[[Any], Impression] | None = None,
    ) -> Choice:
        """Choose tokens for the processed `inputs`, outside `generate`."""
        return self.choose(Request.open(model, inputs, images, processor), envision or Envision())

    def choose(self, request: Request, envision: Callable[[Any], Impression]) -> Choice:
        def attention_on(inputs: dict[str, Any]) -> Tensor:
            layer = PAPER_LAYER if self.layer is None else self.layer
            return request.patch_attention(inputs, layer, or_next_global=self.layer is None)

        attention, uncertainty, impressions = attention_on(request.inputs), None, []
        if self.signal != "saliency":
            if isinstance(envision, Envision):
                envision = envision.beside(request.device)
            impressions = [envision(picture) for picture in request.pictures()]
            imagined = request.with_pictures([one.picture for one in impressions])
            attention = (attention - attention_on(imagined)).abs()
        if self.signal == "full":
            uncertainty = per_token(request, [one.uncertainty for one in impressions])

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
        pictures = request.pictures()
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
    with extras.needed("models"):
        from torchvision.transforms.functional import to_pil_image

    def pooled(values: list[Tensor]) -> Tensor:
        grey = [to_pil_image(value.mul(255).round().byte()) for value in values]
        return request.patch_pixels(request.with_pictures([one.convert("RGB") for one in grey]))

    scaled = [one.float() / one.float().max().clamp(min=1e-30) for one in maps]
    black = pooled([torch.zeros_like(one) for one in scaled])
    span = (pooled([torch.ones_like(one) for one in scaled]) - black).nan_to_num(0).max()
    return (pooled(scaled) - black) / span
