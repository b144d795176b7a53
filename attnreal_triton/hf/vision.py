"""Reading one layer of a vision tower, and carrying values from patches to language tokens."""

from __future__ import annotations

import copy
import inspect
import math
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, scaled_dot_product_attention
from transformers import AttentionInterface

from ..methods.method import UnsupportedError
from ..ops.call import query_blocks

_TAP = "attnreal_tap"
_one_reader = threading.Lock()


class _Stop(Exception):
    """Ends the tower's pass once the reader has what it came for."""


def towers_of(model: Any) -> list[Any]:
    names = ("vision_tower", "vision_model", "visual")
    return [getattr(model.base_model, name) for name in names if hasattr(model.base_model, name)][
        :1
    ]


def is_tapped(tower: Any) -> bool:
    """Whether one of its layers is being read, for which it must really run."""
    return any(hasattr(getattr(part, "config", None), "attnreal_read") for part in tower.modules())


class Tower:
    """Values come back with one entry per visual token of the batch, in order.

    Tokens that stand for no patch, such as row separators, get NaN.
    """

    def __init__(self, model: Any) -> None:
        self.config, self.base = model.config, model.base_model
        if self.config.model_type not in _MERGERS:
            raise UnsupportedError(
                f"the tokens of a {self.config.model_type} model cannot be traced to patches; "
                "choose them yourself, with tokens="
            )
        [self.module] = towers_of(model)
        self.attentions = [
            part for part in self.module.modules()
            if type(part).__name__.endswith("Attention") and hasattr(part, "config")
        ]  # fmt: skip

    def global_layer(self, layer: int) -> int:
        """The first layer from `layer` on in which every patch sees the whole tile."""
        last = len(self.attentions) - 1
        layers = getattr(self.module, "fullatt_block_indexes", range(last + 1))
        return min((index for index in layers if index >= layer), default=last)

    def attention(self, inputs: dict[str, Any], layer: int) -> Tensor:
        """The CLS row of one layer, or with no CLS the attention received, averaged over heads."""
        if not 0 <= layer < len(self.attentions):
            raise ValueError(
                f"layer is {layer}, but the tower's are 0 to {len(self.attentions) - 1}"
            )
        module, scores, reader = self.attentions[layer], [], threading.get_ident()
        has_cls = any(
            name.endswith(("class_embedding", "cls_token"))
            for name, _ in self.module.named_parameters()
        )

        def read(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None) -> None:
            if threading.get_ident() == reader:
                scores.append(_patch_scores(query, key, mask, scale, has_cls))

        with _one_reader, ExitStack() as undo:
            undo.callback(setattr, module, "config", module.config)
            tapped = copy.copy(module.config)
            tapped._attn_implementation_internal, tapped.attnreal_read = _TAP, read
            module.config = tapped
            self._run_until(module.register_forward_hook, inputs)
        patches = torch.cat(scores, 1) if "image_grid_thw" in inputs else torch.cat(scores)
        return self._merge(self._unwindowed(patches, inputs), inputs)

    def pixel_means(self, inputs: dict[str, Any]) -> Tensor:
        """The processed pixels, averaged in each patch and summed over a token's patches."""
        args, kwargs = self._run_until(
            lambda hook: self.module.register_forward_pre_hook(hook, with_kwargs=True), inputs
        )
        pixels = (args[0] if args else kwargs["pixel_values"]).float()
        if pixels.ndim == 2:  # Qwen: already one row for each patch
            return self._merge(pixels.mean(1)[None], inputs)
        patch = self.config.vision_config.patch_size
        return self._merge(avg_pool2d(pixels.mean(1, keepdim=True), patch).flatten(1), inputs)

    @torch.no_grad()
    def _run_until(self, register: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        seen: list[Any] = []
        reader = threading.get_ident()

        def stop(_: Any, *details: Any) -> None:
            if threading.get_ident() == reader:
                seen.extend(details)
                raise _Stop

        encode = self.base.get_image_features
        names = inspect.signature(encode).parameters
        with register(stop), suppress(_Stop):
            encode(**{name: value for name, value in inputs.items() if name in names})
        return seen

    def _unwindowed(self, patches: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Qwen2.5-VL runs its layers on patches sorted by window."""
        tower = self.module
        if not hasattr(tower, "window_size"):
            return patches
        order, _ = sys.modules[type(tower).__module__].get_vision_window_index(
            inputs["image_grid_thw"],
            spatial_merge_size=tower.spatial_merge_size,
            window_size=tower.window_size,
            patch_size=tower.patch_size,
        )
        return patches.view(len(order), -1)[order.argsort()].view(1, -1)

    def _merge(self, patches: Tensor, inputs: dict[str, Any]) -> Tensor:
        return _MERGERS[self.config.model_type](self, patches.float().cpu(), inputs).flatten()


def _tap(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    module.config.attnreal_read(query, key, attention_mask, scaling)
    out = scaled_dot_product_attention(query, key, value, attention_mask, scale=scaling)
    return out.transpose(1, 2).contiguous(), None


def _patch_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, has_cls: bool
) -> Tensor:
    """`[tiles, patches]`, from blocks of queries so that memory stays linear."""
    total, keys = torch.zeros((), device=query.device), key.float().mT
    for start, stop in query_blocks(1 if has_cls else query.shape[2]):
        scores = query[:, :, start:stop].float() @ keys * (scale or query.shape[3] ** -0.5)
        if mask is not None:
            rows = mask[:, :, start:stop] if mask.shape[2] > 1 else mask
            scores = (
                scores.masked_fill(~rows, -math.inf) if rows.dtype == torch.bool else scores + rows
            )
        total = total + scores.softmax(-1).mean(1).sum(1)
    return total[:, 1:] if has_cls else total


def _blocks(side: Callable[[Any, int], int]) -> Callable[[Tower, Tensor, dict[str, Any]], Tensor]:
    """Each token is a square block of a square tile."""

    def merge(tower: Tower, patches: Tensor, inputs: dict[str, Any]) -> Tensor:
        width = math.isqrt(patches.shape[1])
        grid = patches.view(-1, 1, width, width)
        return avg_pool2d(grid, side(tower.config, width), divisor_override=1)

    return merge


def _runs(tower: Tower, patches: Tensor, inputs: dict[str, Any]) -> Tensor:
    return patches.view(-1, tower.config.vision_config.spatial_merge_size**2).sum(1)


def _any_resolution(tower: Tower, patches: Tensor, inputs: dict[str, Any]) -> Tensor:
    """The model's own packing joins the tiles, drops the padding and adds the newlines."""
    config, sizes = tower.config, inputs["image_sizes"]
    count_tiles = sys.modules[type(tower.base).__module__].image_size_to_num_patches
    together = [int(n) for n in inputs.get("batch_num_images", [1] * len(sizes)) for _ in range(n)]
    counts = [
        count_tiles(size, config.image_grid_pinpoints, config.vision_config.image_size)
        if n == 1
        else 1
        for size, n in zip(sizes, together, strict=True)
    ]
    names = inspect.signature(tower.base.pack_image_features).parameters
    options = {name: getattr(config, name) for name in names if name.startswith("vision_")}
    packed, _ = tower.base.pack_image_features(
        patches[..., None].split(counts), sizes, image_newline=torch.tensor([math.nan]), **options
    )
    return torch.cat(list(packed))


# How the patches, `[tiles, patches]`, of each family become tokens.
_MERGERS: dict[str, Callable[[Tower, Tensor, dict[str, Any]], Tensor]] = {
    **dict.fromkeys(("llava", "paligemma"), _blocks(lambda config, width: 1)),
    **dict.fromkeys(("idefics3", "smolvlm"), _blocks(lambda config, width: config.scale_factor)),
    "internvl": _blocks(lambda config, width: round(1 / config.downsample_ratio)),
    "gemma3": _blocks(lambda config, width: width // math.isqrt(config.mm_tokens_per_image)),
    **dict.fromkeys(("llava_next", "llava_onevision"), _any_resolution),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _runs),
}

AttentionInterface.register(_TAP, _tap)
