"""What each key is: hidden, text, visual or output."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

LONGEST_PROMPT = 2**24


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


ANY_PROMPT = Bounds(0, 0, LONGEST_PROMPT, has_hidden=True)


@dataclass(eq=False)
class Snapshot:
    """Checked roles that nobody else can edit, with all that is derived from them."""

    roles: Tensor
    bounds: Bounds
    # int32 [rows], on the device: tighter than `bounds.first_output`, where that must be loose.
    first_outputs: Tensor | None = None
    moved: dict[torch.device | str, Snapshot] = field(default_factory=dict)

    @staticmethod
    def of(roles: Tensor) -> Snapshot:
        bounds = _measure(roles)
        copy = roles.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        return Snapshot(copy, bounds)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Snapshot:
        """With its rows moved or chosen."""
        first_outputs = None if self.first_outputs is None else change(self.first_outputs)
        return Snapshot(change(self.roles), self.bounds, first_outputs)


class TokenLayout:
    """The role of every prompt key. Keys past the end are OUTPUT, so one layout serves every step.

    `roles` is an integer tensor `[batch or 1, prompt length]`. Building a layout waits for the
    device once, to check it; using one never does.
    """

    def __init__(self, roles: Tensor | Snapshot) -> None:
        self._snapshot = roles if isinstance(roles, Snapshot) else Snapshot.of(roles)
        self._editable: Tensor | None = None  # made only if somebody asks for `roles`
        self._checked_version = 0

    @property
    def roles(self) -> Tensor:
        """int32 `[batch or 1, prompt length]`. An edit in place holds from the next call on."""
        if self._editable is None:
            if torch.compiler.is_compiling():
                self._editable = self._snapshot.roles.clone()
            else:
                with torch.inference_mode(False):  # or edits would not be counted
                    self._editable = self._snapshot.roles.clone()
        return self._editable

    def snapshot(self) -> Snapshot:
        """The roles as they now stand. It is the same object until they are edited."""
        editable, kept = self._editable, self._snapshot
        if editable is None:
            return kept
        if torch.compiler.is_compiling():
            return Snapshot.of(editable)
        if editable.is_cpu:  # NumPy's edits show only in the values
            is_edited = not torch.equal(editable, kept.roles)
        else:
            is_edited = editable._version != self._checked_version
        if is_edited:
            self._snapshot, self._checked_version = Snapshot.of(editable), editable._version
        return self._snapshot

    @property
    def batch(self) -> int:
        return self._shape[0]

    @property
    def length(self) -> int:
        return self._shape[1]

    @property
    def _shape(self) -> torch.Size:
        """Read from the tensor each time, since a compiler would take a kept number as fixed."""
        return (self._snapshot.roles if self._editable is None else self._editable).shape

    @property
    def bounds(self) -> Bounds:
        return self.snapshot().bounds

    @classmethod
    def from_spans(
        cls, visual: tuple[int, int] | list[tuple[int, int]], prompt_length: int
    ) -> TokenLayout:
        """A text prompt with one half-open `visual` span, or a list of them."""
        length = _checked_length(as_python(prompt_length))
        spans = as_python(visual)
        if not isinstance(spans, list) or (spans and not isinstance(spans[0], list)):
            spans = [spans]
        for span in spans:
            if not isinstance(span, list) or [type(end) for end in span] != [int, int]:
                raise TypeError(f"a visual span is two whole numbers, (start, end), not {span!r}")
            if not 0 <= span[0] <= span[1] <= length:
                raise ValueError(
                    f"visual span {tuple(span)} lies outside the prompt: "
                    f"give (start, end) with 0 <= start <= end <= {length}"
                )
        roles = torch.full((1, length), Role.TEXT, dtype=torch.int8)
        for start, end in spans:
            roles[:, start:end] = Role.VISUAL
        return cls(roles)

    @classmethod
    def without_image(cls, like: Tensor) -> TokenLayout:
        """A layout under which attention is plain, on the device of `like`."""
        roles = like.new_full((1, 1), int(Role.TEXT), dtype=torch.int32)
        return cls(Snapshot(roles, Bounds(1, 0, 0, has_hidden=False)))

    def hide(self, tokens: Tensor) -> TokenLayout:
        """A new layout in which `tokens`, bool `[batch or 1, prompt length]`, are HIDDEN."""
        if not isinstance(tokens, Tensor) or tokens.dtype != torch.bool:
            raise TypeError("tokens must be a bool tensor that is True at the keys to hide")
        batches = {1, self.batch, *tokens.shape[:1]}
        if tokens.shape[1:] != (self.length,) or len(batches) > 2:
            raise ValueError(
                f"tokens has shape {list(tokens.shape)}; give [batch or 1, {self.length}] "
                f"to fit roles of shape {[self.batch, self.length]}"
            )
        roles = self.snapshot().roles
        return TokenLayout(torch.where(tokens.to(roles.device), int(Role.HIDDEN), roles))

    def to(self, device: torch.device | str) -> TokenLayout:
        """This layout on `device`. The copy is made once."""
        own = self.snapshot()
        if own.roles.device == device:
            return self
        if torch.compiler.is_compiling():
            return TokenLayout(own.changed(lambda tensor: tensor.to(device)))
        if device not in own.moved:
            own.moved[device] = own.changed(lambda tensor: tensor.to(device))
        return TokenLayout(own.moved[device])

    def fixed(self, length: int) -> TokenLayout:
        """The same roles for `length` keys, under bounds that suit any prompt.

        All that is particular to this prompt is then in tensors, so one graph serves every prompt.
        """
        roles = self.key_roles(length).contiguous()
        first_outputs = (roles != Role.OUTPUT).cumprod(1).sum(1, dtype=torch.int32)
        return TokenLayout(Snapshot(roles, ANY_PROMPT, first_outputs))

    def drop_first(self, count: int) -> TokenLayout:
        """The layout of a cache that has lost its first `count` keys, as a sliding window does."""
        if count == 0:
            return self
        own = self.snapshot()
        first, start, end = (max(bound - count, 0) for bound in own.bounds[:3])
        bounds = Bounds(first, start, end, own.bounds.has_hidden)
        return TokenLayout(Snapshot(own.roles[:, count:], bounds))

    def rows(self, index: Tensor | slice) -> TokenLayout:
        """The layout of the chosen rows of a batch."""
        own = self.snapshot()
        return self if self.batch == 1 else TokenLayout(own.changed(lambda tensor: tensor[index]))

    def key_roles(self, keys: int, batch: int = 1) -> Tensor:
        """The roles of the first `keys` keys, in one row or in `batch` rows."""
        known, missing = self.snapshot().roles[:, :keys], max(keys - self.length, 0)
        roles = torch.nn.functional.pad(known, (0, missing), value=int(Role.OUTPUT))
        if 1 < self.batch < batch:
            roles = roles.repeat_interleave(batch // self.batch, 0)
        return roles

    def __repr__(self) -> str:
        return f"TokenLayout(batch={self.batch}, length={self.length}, {self.bounds})"


def _checked_length(length: Any) -> int:
    if not isinstance(length, int) or not 0 <= length <= LONGEST_PROMPT:
        raise ValueError(
            f"prompt_length must be a whole number from 0 to {LONGEST_PROMPT:,}, not {length!r}"
        )
    return length


def as_python(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's numbers and lists."""
    if isinstance(value, list | tuple):
        return [as_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _measure(roles: Tensor) -> Bounds:
    if not isinstance(roles, Tensor):
        raise TypeError(f"roles must be an integer tensor, not {type(roles).__name__}")
    if roles.is_floating_point() or roles.is_complex() or roles.dtype == torch.bool:
        raise TypeError(f"roles must be an integer tensor of Role values, not {roles.dtype}")
    if roles.ndim != 2 or roles.shape[0] == 0:
        raise ValueError(f"roles must be [batch or 1, prompt length], not {list(roles.shape)}")
    if torch.compiler.is_compiling():  # a graph cannot read values
        return ANY_PROMPT
    length = _checked_length(roles.shape[1])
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
