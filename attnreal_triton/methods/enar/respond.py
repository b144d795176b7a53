"""Respond: decode against a branch that cannot see the chosen tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..contrastive import Contrastive
from ..method import Branch
from ..request import Request
from ..settings import one_of, unsaved
from .attend import Attend
from .envision import Envision


class EnAR(Contrastive):
    """Chooses suspect visual tokens, and decodes against a branch without them.

    Args:
        tokens: Your own choice: bool, shaped like `input_ids`.
        region: Your own choice as a bool pixel mask `[height, width]`, or one for each picture.
        padding: "mask" hides the tokens' keys and shares the image's prefill. "embed" replaces
            their embeddings and runs a second prefill, as published.
        envision, attend: The stages that choose the tokens when you do not.
    """

    tokens: Tensor | None = unsaved()
    region: Any = unsaved()
    padding: str = one_of("mask", "embed")
    envision: Envision = Envision()
    attend: Attend = Attend()

    def __attrs_post_init__(self) -> None:
        if self.tokens is not None and self.region is not None:
            raise ValueError("give tokens or region, not both")
        if self.tokens is not None and getattr(self.tokens, "dtype", None) != torch.bool:
            raise TypeError("tokens must be a bool tensor shaped like input_ids")

    def second_branch(self, request: Request) -> Branch:
        tokens = self._chosen(request)
        return Branch(hidden=tokens) if self.padding == "mask" else Branch(blanked=tokens)

    def _chosen(self, request: Request) -> Tensor:
        if self.region is not None:
            return self.attend.under(request, self.region)
        if self.tokens is not None:
            return self.tokens
        return self.attend.choose(request, self.envision).tokens
