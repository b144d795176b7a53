"""All that one forward pass of the decoder is to do, as one immutable value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import TokenLayout
from .scene import Scene
from .trace import Trace

# Takes the decoder's (args, kwargs, cache), and gives the (args, kwargs) to run in their place.
Edit = Callable[[tuple[Any, ...], dict[str, Any], Any], tuple[tuple[Any, ...], dict[str, Any]]]


class Prompt(NamedTuple):
    """A prompt as it reaches the decoder."""

    arguments: dict[str, Any]
    layout: TokenLayout

    @property
    def positions(self) -> Tensor:
        """Position ids `[..., batch, length]`; Qwen's have a leading axis."""
        embeds, ids = self.arguments["inputs_embeds"], self.arguments.get("position_ids")
        if ids is None:
            ids = torch.arange(self.layout.length)[None]
        return ids.expand(*ids.shape[:-2], len(embeds), -1).to(embeds.device)


class Tally:
    """Counts the attention calls that were changed."""

    def __init__(self, device: torch.device) -> None:
        self._eager = 0
        # A compiled step that changed a Python number would be compiled again for each value.
        self._compiled = torch.zeros((), dtype=torch.long, device=device)
        self._compiled._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]

    def add(self, count: Any) -> None:
        if torch.compiler.is_compiling():
            self._compiled.add_(count)
        else:
            self._eager += count

    def __int__(self) -> int:
        return self._eager + int(self._compiled)


class Readings:
    """What to read of each row's last token, and what the latest pass gave."""

    def __init__(self, early_layers: tuple[int, ...] = (), wants_attention: bool = False) -> None:
        self.early_layers, self.wants_attention = early_layers, wants_attention
        self.states: Any = None  # [rows, early layers, hidden size]
        self.attention: Any = None  # [rows, heads, keys], in the last layer


class Forward(NamedTuple):
    scene: Scene
    backend: str
    tally: Tally
    edit: Edit | None = None
    readings: Readings | None = None
    trace: Trace | None = None
    traced_rows: Tensor | slice = slice(None)
