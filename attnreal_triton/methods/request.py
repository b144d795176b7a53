"""What a method may ask about one call. An engine provides it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor


class Request(ABC):
    # (model, inputs, images, processor) -> Request. The package fills this in with its engine's.
    open: ClassVar[Callable[..., Request]]

    inputs: dict[str, Any]  # the model's inputs, by name

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where the model computes."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The processor's, or else the one saved with the model; None if there is neither."""

    @property
    @abstractmethod
    def end_tokens(self) -> list[int]: ...

    @abstractmethod
    def visual_tokens(self) -> Tensor:
        """Bool, shaped like the prompt."""

    @abstractmethod
    def pictures_by_prompt(self) -> list[list[Any]]:
        """The source pictures of each prompt, once they are known to give the call's pixels."""

    def pictures(self) -> list[Any]:
        """The source pictures, in order."""
        return [picture for own in self.pictures_by_prompt() for picture in own]

    @abstractmethod
    def with_pictures(self, pictures: Sequence[Any]) -> dict[str, Any]:
        """The inputs, had these been given in place of `pictures()`, at the same sizes."""

    @abstractmethod
    def with_pixels(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """The inputs, with `change` made to the processed pixels of each picture or tile."""

    @abstractmethod
    def questions(self) -> list[str]:
        """The text of each prompt, without what a chat template put around it."""

    @abstractmethod
    def plain_answers(self, max_new_tokens: int) -> list[str]:
        """The model's greedy answer to each prompt, under no method."""

    @abstractmethod
    def patch_attention(self, inputs: dict[str, Any], layer: int, or_next_global: bool) -> Tensor:
        """The attention on each token's patches in one layer of the vision tower.

        It is shaped like the prompt, and NaN where a token has no patch. `or_next_global` passes
        over layers that attend within windows.
        """

    @abstractmethod
    def patch_pixels(self, inputs: dict[str, Any]) -> Tensor:
        """Likewise, the mean processed pixel of each patch, summed over a token's patches."""

    @abstractmethod
    def helper(self, name: str) -> tuple[Any, Any]:
        """Another model and its processor, by hub name or folder, loaded once on `device`."""
