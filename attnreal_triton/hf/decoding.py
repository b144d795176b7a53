"""The state in which a prefill leaves a call: its cache, its rows, and the pass that runs them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import TokenLayout
from .cache import PromptCache
from .call import Call, Prompts
from .forward import Forward
from .rows import Rows

DROPPED_TOGETHER = 1 / 8  # of the rows: taking some out copies the cache


class Decoding(NamedTuple):
    cache: Any
    rows: Rows
    forward: Forward
    compiled_forward: Forward | None = None  # the same, in a form that other calls share

    @staticmethod
    def of(call: Call, prompts: Prompts, cache: Any, rows: Rows, layout: TokenLayout) -> Decoding:
        return Decoding(cache, rows, call.forward(rows, layout, prompts.batch))

    def for_graphs(self) -> Decoding:
        """Ready to be compiled, if the cache has fixed addresses."""
        forward = self.forward
        if not getattr(self.cache, "is_compileable", False) or forward.trace is not None:
            return self
        keys = max(
            forward.scene.layout.length, *(one.get_max_length() for one in self.cache.layers)
        )
        fixed = forward.scene.fixed(keys, len(self.rows.source))
        return self._replace(compiled_forward=forward._replace(scene=fixed))

    @property
    def next_forward(self) -> Forward:
        is_compiled = torch.compiler.is_compiling()
        return self.compiled_forward if is_compiled and self.compiled_forward else self.forward

    def without(self, is_done: Tensor, call: Call, prompts: Prompts) -> Decoding:
        """With the finished prompts out of the batch, once there are enough of them."""
        is_kept = ~is_done[self.rows.prompt]
        is_own = isinstance(self.cache, PromptCache) and self.cache.is_uniform
        if not (is_own and 0 < is_kept.float().mean() <= 1 - DROPPED_TOGETHER):
            return self
        self.cache.batch_select_indices(is_kept.nonzero()[:, 0])
        layout = self.forward.scene.layout
        layout = layout.rows(is_kept.view(layout.batch, -1)[:, 0])
        return Decoding.of(call, prompts, self.cache, self.rows.only(is_kept), layout)
