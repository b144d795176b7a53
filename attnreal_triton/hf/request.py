"""One call of `generate`, as a method sees it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..extras import load
from ..layout import Role, TokenLayout
from .method import UnsupportedError
from .tokens import is_visual


@dataclass
class Prompt:
    """A prompt as it reaches the decoder."""

    arguments: dict[str, Any]
    layout: TokenLayout


@dataclass
class Request:
    model: Any
    processor: Any
    inputs: dict[str, Any]  # the model's inputs, by name
    images: Any
    layout: TokenLayout | None = None  # the user's own
    config: Any = None  # the generation config, with the call's settings in it
    capture: Any = None  # (other inputs, layout) -> Prompt
    is_custom: bool = False  # assisted decoding, or a decoding loop of the user's
    prompt_length: int = 0  # of the ids that logits processors see; set before the first step
    pictures_match: bool = False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The processor's, or else the one saved with the model; None if there is neither."""
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if hasattr(tokenizer, "batch_decode"):
            return tokenizer
        return load("attnreal_triton.hf.anatomy", "models").saved_tokenizer(self.model)

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        ends = self.config.eos_token_id
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    def visual_tokens(self) -> Tensor:
        """Bool, shaped like the prompt."""
        if self.layout is not None:
            prompt: Any = self.inputs.get("inputs_embeds", self.inputs.get("input_ids"))
            return (
                (self.layout.key_roles(prompt.shape[1]) == Role.VISUAL)
                .expand(len(prompt), -1)
                .to(prompt.device)
            )
        if "input_ids" not in self.inputs:
            raise UnsupportedError("this method needs input_ids, or layout=, to find the image")
        return is_visual(self.model.config, self.inputs["input_ids"])

    def pixel_names(self) -> list[str]:
        return [name for name in self.inputs if name.startswith("pixel_values")]

    def pictures(self, purpose: str) -> list[Any]:
        """The source pictures, flat and in prompt order."""
        if self.images is None:
            raise ValueError(f"{purpose} needs the source pictures: call generate(..., images=...)")
        pictures = _flatten(self.images)
        if not all(hasattr(picture, "convert") for picture in pictures):
            raise TypeError("images must be PIL images, nested as they were for the processor")
        return pictures

    def with_pictures(self, pictures: list[Any], purpose: str) -> dict[str, Any]:
        """The inputs, had `pictures` been given in place of the source ones, at their size."""
        self.check_pictures(purpose)
        return {
            **self.inputs,
            "pixel_values": self._process(pictures).to(self.inputs["pixel_values"]),
        }

    def check_pictures(self, purpose: str) -> None:
        """Make sure that the processor turns the source pictures into this call's pixels."""
        if self.pictures_match:
            return
        pictures = self.pictures(purpose)
        if self.processor is None:
            raise ValueError(f"{purpose} must process pictures: call apply(..., processor=...)")
        if self.pixel_names() != ["pixel_values"]:
            raise UnsupportedError(f"{purpose} needs pixel_values of still pictures, and no video")
        given = self.inputs["pixel_values"]
        own = self._process(pictures).to(given)
        self.pictures_match = own.shape == given.shape and torch.allclose(own, given, atol=0.05)
        if not self.pictures_match:
            raise ValueError(
                "images= does not give this call's pixel_values: pass the same pictures, and set "
                "options such as do_image_splitting on processor.image_processor, not per call"
            )

    def _process(self, pictures: list[Any]) -> Tensor:
        remaining = iter(pictures)

        def nested_like(images: Any) -> Any:
            is_list = isinstance(images, list | tuple)
            return [nested_like(item) for item in images] if is_list else next(remaining)

        images = nested_like(self.images)
        rows = len(self.inputs["pixel_values"])
        if self.inputs["pixel_values"].ndim == 5 and len(pictures) == rows > 1:
            images = [[picture] for picture in pictures]  # Idefics3 takes a flat list as one row
        return self.processor.image_processor(images=images, return_tensors="pt")["pixel_values"]


def _flatten(images: Any) -> list[Any]:
    if not isinstance(images, list | tuple):
        return [images]
    return [picture for item in images for picture in _flatten(item)]
