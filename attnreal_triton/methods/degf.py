"""Self-correcting Decoding with Generative Feedback: draw the first answer, and look at that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import diffusion
from .contrastive import Contrastive, divergence
from .method import Branch
from .request import Request
from .settings import setting


class DeGF(Contrastive):
    """Adds the drawing's logits where they agree with the picture's, and contrasts them elsewhere.

    Args:
        complement: Where they agree, it decodes from `main + strength * complement * second`.
        agreement: The divergence below which they agree.
        painter, steps, seed, device: The Stable Diffusion pipeline, by hub name or folder.
        answer_tokens: The most for the first answer. The pipeline reads 77 of its own.
    """

    complement: float = setting(3.0)
    agreement: float = setting(0.1)
    painter: str = diffusion.STABLE_DIFFUSION
    steps: int = setting(50, 1, 999)
    seed: int = 0
    device: str | None = None
    answer_tokens: int = setting(128, 1)

    def second_branch(self, request: Request) -> Branch:
        pictures = request.pictures_by_prompt()
        pipeline = diffusion.load_pipeline(self.painter, self.device or request.device)
        drawings = []
        for own, text in zip(pictures, request.plain_answers(self.answer_tokens), strict=True):
            drawings += [self.drawn(pipeline, text)] * len(own) if own else []
        return Branch(request.with_pictures(drawings))

    def drawn(self, pipeline: Any, text: str) -> Any:
        with diffusion.one_at_a_time:
            generator = torch.Generator().manual_seed(self.seed)
            return pipeline(text, num_inference_steps=self.steps, generator=generator).images[0]

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        agrees = divergence(main.log_softmax(-1), second.log_softmax(-1)) < self.agreement
        return main + self.strength * torch.where(
            agrees[:, None], self.complement * second, main - second
        )
