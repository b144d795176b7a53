"""Assembly of Global and Local Attention: add the logits of the parts that match the question."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .. import extras
from .contrastive import Contrastive
from .method import Branch, UnsupportedError
from .request import Request
from .settings import setting

BLUR = 0.02  # of the map's side
_one_at_a_time = threading.Lock()  # the matcher is shared, and is hooked while it runs


class AGLA(Contrastive):
    """Decodes from `main + strength * second`, whose picture is black where Grad-CAM is low.

    Args:
        matcher: A BLIP model for image-text matching, by hub name or folder.
        block: The layer of its text encoder whose cross-attention is read.
    """

    strength: float = setting(2.0)
    plausibility: float = setting(0.5, high=1)
    matcher: str = "Salesforce/blip-itm-large-coco"
    block: int = setting(6)

    def second_branch(self, request: Request) -> Branch:
        prompts = zip(request.pictures_by_prompt(), request.questions(), strict=True)
        model, processor = request.helper(self.matcher)
        if not hasattr(model, "itm_head"):
            raise UnsupportedError(f"{self.matcher} is not a BLIP model for image-text matching")
        masked = [
            self.masked(model, processor, picture, question)
            for pictures, question in prompts
            for picture in pictures
        ]
        return Branch(request.with_pictures(masked))

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return main + self.strength * second

    def masked(self, model: Any, processor: Any, picture: Any, question: str) -> Any:
        """The top `1 - similarity / 2` of the pixels."""
        with extras.needed("models"):
            from torchvision.transforms import functional as images

        picture = picture.convert("RGB")
        with _one_at_a_time, torch.inference_mode(False):
            inputs = processor(images=picture, text=question, truncation=True, return_tensors="pt")
            inputs = inputs.to(model.device)
            patches = self._grad_cam(model, inputs).cpu()
            similarity = float(model(**inputs, use_itm_head=False).itm_score)
        side = inputs["pixel_values"].shape[-1]
        heat = interpolate(patches[None, None], (side, side), mode="bicubic")
        heat = images.gaussian_blur(heat, 2 * round(4 * BLUR * side) + 1, BLUR * side)
        heat = interpolate(heat, (picture.height, picture.width), mode="bilinear")[0]
        dropped = max(int(heat.numel() * similarity / 2), 1)
        is_kept = heat >= heat.flatten().kthvalue(dropped).values
        return images.to_pil_image(images.pil_to_tensor(picture) * is_kept)

    def _grad_cam(self, model: Any, inputs: Any) -> Tensor:
        """Attention times its positive gradient for "matches", as a square of patches."""
        blocks, seen = model.text_encoder.encoder.layer, []
        if self.block >= len(blocks):
            raise ValueError(f"block is {self.block}, but the matcher's are 0 to {len(blocks) - 1}")

        def watch(_: Any, args: Any, weights: Tensor) -> Tensor:
            seen.append(weights.detach().requires_grad_())
            return seen[0]

        on_weights = blocks[self.block].crossattention.self.dropout
        with torch.enable_grad(), on_weights.register_forward_hook(watch):
            [gradient] = torch.autograd.grad(model(**inputs).itm_score[0, 1], seen)
        relevance = (seen[0].detach() * gradient.clamp(min=0))[0, :, :, 1:].mean((0, 1))
        return relevance.view(round(len(relevance) ** 0.5), -1)
