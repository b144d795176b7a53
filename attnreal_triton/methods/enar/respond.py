"""Respond: decode against a branch that cannot see the chosen tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...hf.branches import Branch, HiddenTokens, ReplacedTokens
from ...hf.method import UnsupportedError
from ...hf.request import Request
from ...hf.tokens import visual_token_ids
from ..contrastive import Contrastive
from .attend import Attend
from .envision import Envision


@dataclass(frozen=True, kw_only=True, eq=False)
class EnAR(Contrastive):
    """Chooses suspect visual tokens, and decodes against a branch without them.

    Args:
        tokens: Your own choice: bool, shaped like `input_ids`.
        region: Your own choice as a bool pixel mask `[height, width]`, or one for each picture.
        padding: "mask" hides the tokens' keys and shares the image's prefill. "embed" replaces
            their embeddings and runs a second prefill, as published.
        envision, attend: The stages that choose the tokens when you do not.
    """

    tokens: Tensor | None = None
    region: Any = None
    padding: str = "mask"
    envision: Envision = field(default_factory=Envision)
    attend: Attend = field(default_factory=Attend)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding not in ("mask", "embed"):
            raise ValueError(f"padding must be 'mask' or 'embed', not {self.padding!r}")
        if self.tokens is not None and self.region is not None:
            raise ValueError("give tokens or region, not both")
        if self.tokens is not None and getattr(self.tokens, "dtype", None) != torch.bool:
            raise TypeError("tokens must be a bool tensor shaped like input_ids")

    def second_branch(self, request: Request) -> Branch:
        tokens = self._chosen(request)
        if self.padding == "mask":
            return HiddenTokens(tokens)
        table = request.model.get_input_embeddings()
        placeholder = visual_token_ids(request.model.config)[:1]
        if not placeholder:
            raise UnsupportedError("padding='embed' needs a model with an image token; use 'mask'")
        # Gemma's placeholder may lie outside its table; transformers then embeds token 0.
        token = placeholder[0] if placeholder[0] < table.num_embeddings else 0
        return ReplacedTokens(tokens, table(torch.tensor(token, device=tokens.device)))

    def _chosen(self, request: Request) -> Tensor:
        if self.region is not None:
            tokens = self.attend.under(request, self.region)
        elif self.tokens is None:
            return self.attend.choose(request, self.envision).tokens
        else:
            tokens = self.tokens
        visual = request.visual_tokens()
        if tokens.shape[1:] != visual.shape[1:] or len(tokens) not in (1, len(visual)):
            raise ValueError(
                f"tokens has shape {list(tokens.shape)}, but the prompt is {list(visual.shape)}"
            )
        tokens = tokens.to(visual.device).expand_as(visual)
        if (tokens & ~visual).any():
            raise ValueError("tokens chooses a position that is not a visual token")
        if (visual.any(1) & ~tokens.any(1)).any():
            raise ValueError("no token is chosen in a prompt with an image, so EnAR would not act")
        return tokens
