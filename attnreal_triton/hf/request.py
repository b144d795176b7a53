"""One call of `generate`, as a method sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from ..methods import request
from ..methods.method import UnsupportedError
from . import anatomy, loading, pictures
from .tokens import is_visual
from .vision import Tower

_PLACEHOLDER = "QUESTION"


@dataclass(eq=False)
class Request(request.Request):
    model: Any
    processor: Any
    inputs: dict[str, Any]
    images: Any = None
    layout: TokenLayout | None = None  # the user's own
    config: Any = None  # the generation config, with the call's settings in it
    is_custom: bool = False  # assisted decoding, or a decoding loop of the user's
    generate_plainly: Callable[..., Tensor] | None = None  # (inputs, layout, max_new_tokens)

    @functools.cached_property
    def device(self) -> torch.device:
        return anatomy.dissect(self.model).device

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return (
            tokenizer if hasattr(tokenizer, "batch_decode") else loading.saved_tokenizer(self.model)
        )

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        ends = self.config.eos_token_id
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    @property
    def beams(self) -> int:
        return int(self.config.num_beams or 1)

    @property
    def pixel_names(self) -> list[str]:
        return [name for name in self.inputs if name.startswith("pixel_values")]

    @property
    def has_image(self) -> bool:
        return bool(self.pixel_names or self.layout is not None or self.visual_tokens().any())

    def is_whole_beside(self, cache: Any) -> bool:
        """Whether the inputs hold the whole conversation, and not only what `cache` lacks."""
        cached = 0 if cache is None else int(cache.get_seq_length())
        if not cached:
            return True
        length, mask = self.visual_tokens().shape[1], self.inputs.get("attention_mask")
        return length > cached and (mask is None or mask.shape[1] == length)

    def visual_tokens(self) -> Tensor:
        if self.layout is not None:
            prompt: Any = self.inputs.get("inputs_embeds", self.inputs.get("input_ids"))
            is_image = self.layout.key_roles(prompt.shape[1]) == Role.VISUAL
            return is_image.expand(len(prompt), -1).to(prompt.device)
        if "input_ids" not in self.inputs:
            raise UnsupportedError("without input_ids the image cannot be found: pass layout=")
        return is_visual(self.model.config, self.inputs["input_ids"])

    @functools.cached_property
    def _sources(self) -> pictures.Sources:
        if self.images is None:
            raise ValueError(
                "this method needs the source pictures: call generate(..., images=...)"
            )
        if not hasattr(self.processor, "image_processor"):
            raise ValueError("this method must process pictures: call apply(..., processor=...)")
        self._check_stills()
        counts = self.visual_tokens().sum(1).tolist()
        return pictures.Sources(self.processor, self.model.config, self.inputs, self.images, counts)

    def pictures_by_prompt(self) -> list[list[Any]]:
        return self._sources.by_prompt

    def with_pictures(self, pictures: Sequence[Any]) -> dict[str, Any]:
        return {**self.inputs, "pixel_values": self._sources.pixels_of(pictures)}

    def with_pixels(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        if not self.pixel_names:
            raise UnsupportedError("this method needs pixel_values to change")
        changed = {name: pictures.changed(self.inputs, name, change) for name in self.pixel_names}
        return {**self.inputs, **changed}

    def questions(self) -> list[str]:
        def text(ids: Any) -> str:
            return " ".join(self._decoded([ids])[0].split())

        before = after = ""
        if getattr(self.processor, "chat_template", None):
            turn = {"role": "user", "content": [{"type": "text", "text": _PLACEHOLDER}]}
            framed = self.processor.apply_chat_template([turn], add_generation_prompt=True)
            before, _, after = text(self.tokenizer.encode(framed)).partition(_PLACEHOLDER)
        rows = zip(self.inputs["input_ids"], self.visual_tokens(), strict=True)
        whole = (text(ids[~visual].tolist()) for ids, visual in rows)
        return [
            one.removeprefix(before.strip()).removesuffix(after.strip()).strip() for one in whole
        ]

    def plain_answers(self, max_new_tokens: int) -> list[str]:
        assert self.generate_plainly is not None
        sequences = self.generate_plainly(self.inputs, self.layout, max_new_tokens)
        start = self.inputs["input_ids"].shape[1] if "input_ids" in self.inputs else 0
        return [text.strip() for text in self._decoded(sequences[:, start:].tolist())]

    def patch_attention(self, inputs: dict[str, Any], layer: int, or_next_global: bool) -> Tensor:
        self._check_stills()
        tower = Tower(self.model)
        layer = tower.global_layer(layer) if or_next_global else layer
        return self._placed(tower.attention(inputs, layer))

    def patch_pixels(self, inputs: dict[str, Any]) -> Tensor:
        return self._placed(Tower(self.model).pixel_means(inputs))

    def helper(self, name: str) -> tuple[Any, Any]:
        return loading.helper(name, self.device)

    def _decoded(self, rows: list[list[int]]) -> list[str]:
        if self.tokenizer is None:
            raise ValueError("this method reads text: call apply(..., processor=...)")
        return list(self.tokenizer.batch_decode(rows, skip_special_tokens=True))

    def _check_stills(self) -> None:
        if self.pixel_names != ["pixel_values"]:
            raise UnsupportedError(
                "this method needs pixel_values of still pictures, and no video; EnAR takes a "
                "video's tokens as tokens="
            )

    def _placed(self, values: Tensor) -> Tensor:
        visual = self.visual_tokens().cpu()
        if int(visual.sum()) != len(values):
            raise UnsupportedError(
                f"the prompt has {int(visual.sum())} visual tokens but the patches make "
                f"{len(values)}; choose the tokens yourself, with tokens="
            )
        return torch.full(visual.shape, torch.nan).masked_scatter(visual, values)
