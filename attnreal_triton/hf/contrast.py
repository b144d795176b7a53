"""Decoding two branches in one forward pass. Rows are ordered (prompt, branch, sequence)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout
from .branches import Branch, map_masks, positions
from .method import TwoBranchMethod
from .request import Prompt


class Contrast:
    def __init__(self, method: TwoBranchMethod, branch: Branch, renormalise: bool) -> None:
        self.method, self.branch, self.renormalise = method, branch, renormalise
        self.is_decoding = False
        self.step = 0

    def start(self, main: Prompt, second: Prompt, copies: int) -> TokenLayout:
        """Set up the doubled batch, and return its layout."""
        embeds = main.arguments["inputs_embeds"]
        prompts = len(embeds)
        index = torch.arange(prompts * 2 * copies, device=embeds.device).view(prompts, 2, copies)
        self.rows = index.transpose(0, 1).flatten(1)  # [2, sequences]
        self.source = (index // (2 * copies) * copies + index % copies).flatten()
        shift = positions(second)[..., -1] - positions(main)[..., -1]
        shift = torch.stack([torch.zeros_like(shift), shift], -1).flatten(-2)
        self.shift = shift.repeat_interleave(copies, -1)[..., None] if shift.any() else None
        self.is_decoding = True
        both = [
            part.layout.snapshot().roles.to(embeds.device).expand(prompts, -1)
            for part in (main, second)
        ]
        return TokenLayout(torch.stack(both, 1).flatten(0, 1))

    def doubled(self, arguments: dict[str, Any], past: int) -> dict[str, Any]:
        """A decode step's arguments, for both branches."""

        def twice(tensor: Tensor, axis: int = 0) -> Tensor:
            source = self.source.to(tensor.device)
            return tensor.index_select(axis, source % tensor.shape[axis])

        doubled = dict(arguments)
        for name in ("input_ids", "inputs_embeds", "attention_mask"):
            if name in arguments:
                doubled[name] = map_masks(arguments[name], twice)
        ids = arguments.get("position_ids")
        ids = twice(self.source.new_full((1, 1), past) if ids is None else ids, -2)
        doubled["position_ids"] = ids if self.shift is None else ids + self.shift.to(ids.device)
        return doubled

    def combine(self, main: Tensor, second: Tensor) -> Tensor:
        self.main_logits = main[:, -1].float()
        self.step += 1
        return self.method.combine(self.main_logits, second[:, -1].float(), self.step - 1)[:, None]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The plausibility cut-off, among the tokens that generation's own bans have left."""
        if not self.method.plausibility:
            return scores
        main = self.main_logits.to(scores.device).masked_fill(scores == -math.inf, -math.inf)
        floor = main.amax(-1, keepdim=True) + math.log(self.method.plausibility)
        kept = scores.masked_fill(main < floor, -math.inf)
        if self.renormalise:  # beams add up log-probabilities
            kept += (
                scores.logsumexp(-1, keepdim=True) - kept.logsumexp(-1, keepdim=True)
            ).nan_to_num(0)
        return kept
