"""What is settled about a call of `generate` before its prompt runs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from ..methods.method import Branch
from .anatomy import Anatomy
from .cast import Cast, with_rules
from .forward import Forward, Prompt, Readings, Tally
from .request import Request
from .rows import Rows
from .scene import Scene, rules_for_branches, rules_for_rows
from .trace import Trace


class Prompts(NamedTuple):
    """As `generate` has them, before it repeats them."""

    input_ids: Tensor
    model_kwargs: dict[str, Any]
    layout: TokenLayout
    copies: int

    @property
    def batch(self) -> int:
        return len(self.input_ids)

    @property
    def has_image(self) -> Tensor:
        return (self.layout.snapshot().roles == Role.VISUAL).any(1).expand(self.batch)


class Call(NamedTuple):
    parts: Anatomy
    request: Request
    cast: Cast
    backend: str
    tally: Tally
    share_prompt: bool = True
    variants: int = 1  # each prompt runs this many times, under the values in its rules
    trace: Trace | None = None
    readings: Readings | None = None
    branch: Branch | None = None
    other_prompt: Prompt | None = None  # `branch.inputs`, encoded
    users_cache: Any = None  # set aside, to be filled when the call ends

    @property
    def has_second_prompt(self) -> bool:
        return self.branch is not None and self.branch.differences > 0

    def forward(self, rows: Rows, layout: TokenLayout, prompts: int) -> Forward:
        """The pass that runs these rows, of a call with this many prompts."""
        index, count = rows.prompt, prompts
        if self.variants > 1:
            index, count = rows.copy * self.variants // rows.copies, self.variants
        device, has_second = self.request.device, bool(rows.branch.any())
        rules = rules_for_rows(self.cast.rules, index, count, device)
        traced: Tensor | slice = slice(None)
        if has_second:
            assert self.branch is not None
            second = with_rules(self.branch.methods, self.cast.rules)
            second = rules_for_rows(second, index, count, device)
            rules = rules_for_branches(rules, second, rows.branch.bool().to(device))
            # A branch that differs only in its rules is the one that acts.
            traced = torch.nonzero(rows.branch == int(not self.has_second_prompt))[:, 0]
        scene = Scene(
            layout.to(device), rules, is_second_view=has_second and self.has_second_prompt
        )
        edit = None if rows.are_sequences else rows.feed
        trace = self.trace if isinstance(traced, slice) or len(traced) else None
        return Forward(scene, self.backend, self.tally, edit, self.readings, trace, traced)
