"""Source pictures, and the pixels that the model's own processor makes of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tokens import is_visual


class Sources:
    """The pictures behind a call's `pixel_values`. Making one checks that they are."""

    def __init__(
        self, processor: Any, config: Any, inputs: dict[str, Any], images: Any, tokens: list[int]
    ) -> None:
        """`tokens` counts each prompt's visual ones."""
        self.processor, self.config, self.given = processor, config, inputs["pixel_values"]
        self.flat = _flatten(images)
        if not all(hasattr(picture, "convert") for picture in self.flat):
            raise TypeError("images must be PIL images, nested as they were for the processor")
        # OneVision tiles a picture only if it came to the processor alone.
        together = torch.as_tensor(inputs.get("batch_num_images", [])).tolist()
        tokens = tokens if any(tokens) else [1] * len(tokens)  # BLIP may add them by itself
        sizes = iter(self._sizes(images, together, [count for count in tokens if count]))
        counts = [next(sizes) if count else 0 for count in tokens]
        self.by_prompt = _grouped(self.flat, counts)
        has_row_for_each = self.given.ndim == 5 and len(self.given) == len(counts)
        self.groups = together or [count for count in counts if count or has_row_for_each]
        own = (
            self.pixels_of(self.flat) if sum(self.groups) == sum(counts) == len(self.flat) else None
        )
        if own is None or own.shape != self.given.shape or not own.allclose(self.given, atol=0.05):
            raise ValueError(
                "images= does not give this call's pixel_values: pass the same pictures, and set "
                "options such as do_image_splitting on processor.image_processor, not per call"
            )

    def pixels_of(self, pictures: Sequence[Any]) -> Tensor:
        if len(pictures) != len(self.flat):
            raise ValueError(
                f"give {len(self.flat)} pictures, one for each source, not {len(pictures)}"
            )
        pairs = zip(pictures, self.flat, strict=True)
        resized = [new if new.size == old.size else new.resize(old.size) for new, old in pairs]
        pixels: Tensor = self._process(_grouped(resized, self.groups))["pixel_values"]
        return pixels.to(self.given)

    def _sizes(self, images: Any, together: list[int], tokens: list[int]) -> list[int]:
        """How many pictures each prompt has, of those that have any."""
        if len(tokens) in (1, len(self.flat)):
            return [len(self.flat) // len(tokens)] * len(tokens)
        nested = (
            [len(_flatten(item)) for item in images] if isinstance(images, list | tuple) else []
        )
        for sizes in (together, [size for size in nested if size]):
            if len(sizes) == len(tokens):
                return sizes
        each = (
            is_visual(self.config, self._process([[one]])["input_ids"]).sum() for one in self.flat
        )
        ends = list(itertools.accumulate(map(int, each)))
        counts = [sum(end <= total for end in ends) for total in itertools.accumulate(tokens)]
        return [after - before for before, after in itertools.pairwise([0, *counts])]

    def _process(self, groups: list[list[Any]]) -> Any:
        """Through the whole processor, which may have defaults that its image processor lacks."""
        mark = getattr(self.processor, "boi_token", None) or getattr(
            self.processor, "image_token", ""
        )
        text = [str(mark) * len(group) + " " for group in groups]
        return self.processor(images=groups, text=text, padding=True, return_tensors="pt")


def changed(inputs: dict[str, Any], name: str, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Pixels with `change` made to each picture, tile or frame. Tiles of padding stay zeros."""
    pixels = inputs[name]
    if pixels.ndim == 2:  # Qwen: a row for each patch
        grids = inputs["video_grid_thw" if name.endswith("videos") else "image_grid_thw"]
        return torch.cat([change(part) for part in pixels.split(grids.prod(1).tolist())])
    tiles = pixels.flatten(0, -4)
    is_padding = ~tiles.flatten(1).any(1) & (pixels.ndim == 5)
    parts = zip(tiles, is_padding.tolist(), strict=True)
    return torch.stack([tile if is_pad else change(tile) for tile, is_pad in parts]).view_as(pixels)


def _flatten(images: Any) -> list[Any]:
    if not isinstance(images, list | tuple):
        return [images]
    return [picture for item in images for picture in _flatten(item)]


def _grouped(pictures: list[Any], sizes: list[int]) -> list[list[Any]]:
    remaining = iter(pictures)
    return [list(itertools.islice(remaining, size)) for size in sizes]
