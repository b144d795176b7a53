"""The roles and settings of a batch's rows, in buffers that a CUDA graph can keep reading."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from ..layout import LONGEST_PROMPT, Bounds, Role, Snapshot, TokenLayout
from .choices import Choice


@dataclass(frozen=True, eq=False)
class Prompt:
    """Of a request whose attention is reallocated."""

    length: int
    visual: list[tuple[int, int]]  # half-open spans
    choice: Choice

    @functools.cached_property
    def steps(self) -> Any:
        """Rows of (key, by how much the role changes there), from 0 before the first key."""
        rise = Role.VISUAL - Role.TEXT
        edges = [edge for start, end in self.visual for edge in ((start, rise), (end, -rise))]
        return numpy.array([(0, Role.TEXT), *edges, (self.length, Role.OUTPUT - Role.TEXT)])


_PLAIN = Prompt(0, [], Choice())


class Table:
    """Row `i` serves row `i` of the batch. Nothing here waits for the device."""

    def __init__(self, rows: int, keys: int, device: torch.device) -> None:
        # One more key, so that the step after a prompt of full length has a place.
        self.roles = torch.full((rows, keys + 1), Role.OUTPUT, dtype=torch.int32, device=device)
        self.first_outputs = self.roles.new_full((rows,), LONGEST_PROMPT)
        self._settings = self.roles.new_ones((3, rows), dtype=torch.float32)
        self.alpha, self.alpha_in_other_layers, self.threshold = self._settings
        self._prompts = [_PLAIN] * rows

    def update(self, prompts: Sequence[Prompt | None]) -> None:
        """None is a row of plain attention. In most steps no row has moved, and this is free."""
        new, count = [prompt or _PLAIN for prompt in prompts], len(prompts)
        old = self._prompts[:count]
        if new == old:
            return
        self._prompts[:count] = new
        choices = [prompt.choice for prompt in new]
        settings = [
            (one.alpha, one.alpha if one.in_all_layers else 1, one.threshold) for one in choices
        ]
        self._settings[:, :count] = self._sent(settings, torch.float32).T
        # A row with no tail is read in one pass.
        self.first_outputs[:count] = self._sent([one.length or LONGEST_PROMPT for one in new])
        # Only where roles change is sent, which for a video is far less than the roles.
        width = max(prompt.length for prompt in itertools.chain(old, new)) + 1
        keys, changes = numpy.concatenate([prompt.steps for prompt in new]).T
        keys += numpy.repeat(numpy.arange(count) * width, [len(prompt.steps) for prompt in new])
        roles = self.roles.new_zeros((count, width))
        roles.view(-1).index_add_(0, self._sent(keys, torch.int64), self._sent(changes))
        self.roles[:count, :width] = roles.cumsum_(1)

    def layout(self, rows: slice, first_output: int) -> TokenLayout:
        bounds = Bounds(first_output, 0, LONGEST_PROMPT, has_hidden=False)
        return TokenLayout(Snapshot(self.roles[rows], bounds, self.first_outputs[rows]))

    def _sent(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        staged = torch.as_tensor(numpy.ascontiguousarray(values), dtype=dtype)
        staged = staged.pin_memory() if self.roles.is_cuda else staged
        return staged.to(self.roles.device, non_blocking=True)
