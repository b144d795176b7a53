"""What each key is: hidden, text, visual or output."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Role(IntEnum):
    """The part that a key plays in attention."""

    HIDDEN = 0  # padding, or hidden on purpose: no query sees it
    TEXT = 1  # the system prompt and the instruction
    VISUAL = 2
    OUTPUT = 3  # generated earlier, or being fed back now


class Bounds(NamedTuple):
    """Facts about a layout that the host can read without waiting for the device.

    They only have to be safe: a looser bound costs time and changes no result.
    """

    first_output: int  # no row has an OUTPUT key before this
    visual_start: int  # every VISUAL key lies in [visual_start, visual_end)
    visual_end: int
    has_hidden: bool


class TokenLayout:
    """The role of every prompt key. Keys past the end are OUTPUT, so one layout serves every step.

    `roles` is an integer tensor `[batch or 1, prompt length]`. Building a layout waits for the
    device once, to check it; using one never does.
    """

    def __init__(self, roles: Tensor, *, _bounds: Bounds | None = None) -> None:
        if _bounds is None:
            _bounds = _measure(roles)
            roles = roles.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        self.roles: Tensor = roles
        self.bounds: Bounds = _bounds
        self.batch, self.length = roles.shape
        # Backends keep here what they derive from the roles, so that all layers share the work.
        self.derived: dict[Any, Any] = {}

    @classmethod
    def from_spans(
        cls, visual: tuple[int, int] | list[tuple[int, int]], prompt_length: int
    ) -> TokenLayout:
        """A text prompt with one half-open `visual` span, or a list of them."""
        if not isinstance(prompt_length, int) or prompt_length < 0:
            raise ValueError(f"prompt_length must be a whole number from 0, not {prompt_length!r}")
        spans: Any = [visual] if visual and isinstance(visual[0], int) else visual
        roles = torch.full((1, prompt_length), Role.TEXT)
        for span in spans:
            if len(span) != 2 or not 0 <= span[0] <= span[1] <= prompt_length:
                raise ValueError(
                    f"visual span {span} lies outside the prompt: "
                    f"give (start, end) with 0 <= start <= end <= {prompt_length}"
                )
            roles[:, span[0] : span[1]] = Role.VISUAL
        return cls(roles)

    @classmethod
    def without_image(cls, like: Tensor) -> TokenLayout:
        """A layout under which attention is plain, on the device of `like`."""
        roles = like.new_full((1, 1), int(Role.TEXT), dtype=torch.int32)
        return cls(roles, _bounds=Bounds(1, 0, 0, has_hidden=False))

    def hide(self, tokens: Tensor) -> TokenLayout:
        """A new layout in which `tokens`, bool `[batch or 1, prompt length]`, are HIDDEN."""
        if not isinstance(tokens, Tensor) or tokens.dtype != torch.bool:
            raise TypeError("tokens must be a bool tensor that is True at the keys to hide")
        batches = {1, self.batch, *tokens.shape[:1]}
        if tokens.shape[1:] != (self.length,) or len(batches) > 2:
            raise ValueError(
                f"tokens has shape {list(tokens.shape)}; give [batch or 1, {self.length}] "
                f"to fit roles of shape {list(self.roles.shape)}"
            )
        return TokenLayout(torch.where(tokens.to(self.roles.device), int(Role.HIDDEN), self.roles))

    def to(self, device: torch.device | str) -> TokenLayout:
        """This layout on `device`. The copy is made once."""
        if self.roles.device == device:
            return self
        if torch.compiler.is_compiling():
            return TokenLayout(self.roles.to(device), _bounds=self.bounds)
        if device not in self.derived:
            self.derived[device] = TokenLayout(self.roles.to(device), _bounds=self.bounds)
        moved: TokenLayout = self.derived[device]
        return moved

    def drop_first(self, count: int) -> TokenLayout:
        """The layout of a cache that has lost its first `count` keys, as a sliding window does."""
        if count == 0:
            return self
        first, start, end = (max(bound - count, 0) for bound in self.bounds[:3])
        bounds = Bounds(first, start, end, self.bounds.has_hidden)
        return TokenLayout(self.roles[:, count:], _bounds=bounds)

    def rows(self, index: Tensor | slice) -> TokenLayout:
        """The layout of the chosen rows of a batch."""
        return self if self.batch == 1 else TokenLayout(self.roles[index], _bounds=self.bounds)

    def key_roles(self, keys: int, batch: int = 1) -> Tensor:
        """The roles of the first `keys` keys, in one row or in `batch` rows."""
        missing = max(keys - self.length, 0)
        roles = torch.nn.functional.pad(self.roles[:, :keys], (0, missing), value=int(Role.OUTPUT))
        if 1 < self.batch < batch:
            roles = roles.repeat_interleave(batch // self.batch, 0)
        return roles

    def __repr__(self) -> str:
        return f"TokenLayout(batch={self.batch}, length={self.length}, {self.bounds})"


def _measure(roles: Tensor) -> Bounds:
    if not isinstance(roles, Tensor):
        raise TypeError(f"roles must be an integer tensor, not {type(roles).__name__}")
    if roles.is_floating_point() or roles.is_complex() or roles.dtype == torch.bool:
        raise TypeError(f"roles must be an integer tensor of Role values, not {roles.dtype}")
    if roles.ndim != 2 or roles.shape[0] == 0:
        raise ValueError(f"roles must be [batch or 1, prompt length], not {list(roles.shape)}")
    length = roles.shape[1]
    if torch.compiler.is_compiling():  # a graph cannot read values
        return Bounds(0, 0, length, True)
    roles = roles.cpu()
    unknown = roles[(roles < Role.HIDDEN) | (roles > Role.OUTPUT)]
    if len(unknown):
        raise ValueError(f"roles holds the unknown role {int(unknown[0])}; use Role values, 0 to 3")
    outputs = (roles == Role.OUTPUT).any(0).nonzero()
    visual = (roles == Role.VISUAL).any(0).nonzero()
    return Bounds(
        first_output=int(outputs[0]) if len(outputs) else length,
        visual_start=int(visual[0]) if len(visual) else 0,
        visual_end=int(visual[-1]) + 1 if len(visual) else 0,
        has_hidden=bool((roles == Role.HIDDEN).any()),
    )
