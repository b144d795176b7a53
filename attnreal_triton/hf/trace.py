"""A record of where attention went, kept only on request."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from ..ops import eager
from ..ops.call import Call, query_blocks


class _Entry(NamedTuple):
    before: Tensor
    after: Tensor
    moved: Tensor
    sinks: Tensor


class Trace:
    """The latest `generate` or `forward`, averaged over heads.

    Step 0 is the last prompt token, which predicts the first new one. Layers are the attention
    layers in order. Rows are the sequences as they stood at that step.
    """

    def __init__(self) -> None:
        self._steps: dict[int, dict[int, _Entry]] = {}

    @property
    def before(self) -> Tensor:
        """`[steps, layers, batch, 4]`: each Role's share of attention before the reallocation."""
        return self._stacked("before")

    @property
    def after(self) -> Tensor:
        """The same, after the reallocation."""
        return self._stacked("after")

    @property
    def moved(self) -> Tensor:
        """`[steps, layers, batch]`: the weight moved from sinks to the image."""
        return self._stacked("moved")

    @property
    def sinks(self) -> Tensor:
        """`[steps, layers, batch, output tokens]`: the share of heads where each is a sink."""
        return self._stacked("sinks")

    def _stacked(self, name: str) -> Tensor:
        if not self._steps:
            raise ValueError("nothing has been traced yet: run the model first")
        steps = [
            torch.stack([getattr(entry, name) for entry in layers.values()])
            for _, layers in sorted(self._steps.items())
        ]
        if name == "sinks":
            width = steps[-1].shape[-1]
            steps = [torch.nn.functional.pad(step, (0, width - step.shape[-1])) for step in steps]
        batch = max(step.shape[1] for step in steps)  # a shared prompt ran once for its sequences
        return torch.stack([step.repeat_interleave(batch // step.shape[1], 1) for step in steps])

    def truncate(self, steps: int) -> None:
        while self._steps and next(reversed(self._steps)) >= steps:
            self._steps.popitem()

    @torch.no_grad()
    def record(
        self, layer: int, end: int, call: Call, layout: TokenLayout, rows: Tensor | slice
    ) -> None:
        """Note the queries of `call`, the last of which is at position `end - 1`."""
        queries = call.query.shape[2]
        first_output, lost = layout.bounds.first_output, end - call.total_keys
        if call.key_lengths is not None:
            end, lost = int(call.key_lengths[0]), 0
        first_step = end - queries - (first_output - 1)
        self.truncate(first_step + queries)  # drafts that were rejected
        for start, stop in query_blocks(queries):
            found = eager.weights(call, start, stop)
            is_role = torch.nn.functional.one_hot(found.roles[:, 0].long(), len(Role))[:, 0].float()
            before, after = (part.mean(1).float() @ is_role for part in found[:2])
            moved = (found.before - found.after).clamp(min=0).sum(-1).mean(1).float()
            beyond = call.total_keys - found.sinks.shape[3]
            sinks = torch.nn.functional.pad(found.sinks.float().mean(1), (lost, beyond))
            parts = [
                part[rows].cpu() for part in (before, after, moved, sinks[..., first_output:end])
            ]
            for row in range(stop - start):
                entry = _Entry(*(part[:, row] for part in parts))
                self._steps.setdefault(first_step + start + row, {})[layer] = entry
