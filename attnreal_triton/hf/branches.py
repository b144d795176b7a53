"""The kinds of second branch: how each is prefilled, and joined to the main branch's cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layout import Role, TokenLayout
from .method import UnsupportedError
from .request import Prompt

if TYPE_CHECKING:  # methods import this module, and must not import transformers with it
    from .cache import Pair, PromptCache, TwoPartLayer

    # Runs the decoder on a prompt, filling the given layers or fresh ones: (logits, layers).
    Prefill = Callable[[Prompt, list[TwoPartLayer] | None], tuple[Tensor, list[TwoPartLayer]]]


class Branch:
    """The main prompt itself, run and stored once. Only its rules set this branch apart."""


class PrefilledBranch(Branch):
    def prefill(self, main: Prompt, cache: PromptCache, run: Prefill) -> tuple[Tensor, Prompt]:
        """Add this branch to `cache`, whose rows become (prompt, branch): (logits, its prompt)."""
        raise NotImplementedError


@dataclass
class OtherPrompt(PrefilledBranch):
    """A prompt of its own, no longer than the main one."""

    prompt: Prompt

    def prefill(self, main: Prompt, cache: PromptCache, run: Prefill) -> tuple[Tensor, Prompt]:
        logits, layers = run(self.prompt, None)
        missing = main.layout.length - self.prompt.layout.length
        for layer, other in zip(cache.layers, layers, strict=True):
            keys, values = (pad(part, (0, 0, missing, 0)) for part in other.tail())
            layer.hold(None, _side_by_side(layer.tail(), (keys, values)))
            other.reset()
        layout = TokenLayout(
            pad(self.prompt.layout.snapshot().roles, (missing, 0), value=Role.HIDDEN)
        )
        return logits, Prompt(self.prompt.arguments, layout)


@dataclass
class WithoutImage(PrefilledBranch):
    """The prompt with its visual tokens taken out, at the decoder's door."""

    def prefill(self, main: Prompt, cache: PromptCache, run: Prefill) -> tuple[Tensor, Prompt]:
        embeds = main.arguments["inputs_embeds"]
        roles = main.layout.snapshot().roles.expand(len(embeds), -1).to(embeds.device)
        kept = (roles == Role.TEXT) | (roles == Role.OUTPUT)
        if not kept.any(1).all():
            raise UnsupportedError("a text-only branch needs some text in each prompt")
        order = kept.int().argsort(dim=1, stable=True)[:, -int(kept.sum(1).max()) :]
        kept = kept.gather(1, order)
        first_position = (
            positions(main) * (roles != Role.HIDDEN) + (roles == Role.HIDDEN) * 2**30
        ).amin(-1, keepdim=True)
        arguments = {
            "inputs_embeds": embeds.take_along_dim(order[..., None], 1),
            "position_ids": first_position + (kept.cumsum(1) - 1).clamp(min=0),
            "attention_mask": _without(main.arguments.get("attention_mask"), order, kept),
        }
        layout = TokenLayout(roles.gather(1, order).masked_fill(~kept, Role.HIDDEN))
        return OtherPrompt(Prompt(arguments, layout)).prefill(main, cache, run)


@dataclass
class ReplacedTokens(PrefilledBranch):
    """The main prompt with the chosen embeddings replaced by `filler`."""

    tokens: Tensor
    filler: Tensor

    def prefill(self, main: Prompt, cache: PromptCache, run: Prefill) -> tuple[Tensor, Prompt]:
        embeds = main.arguments["inputs_embeds"]
        tokens = self.tokens.to(embeds.device)
        replaced = torch.where(tokens[..., None], self.filler.to(embeds), embeds)
        arguments = {**_keep_deep_features(main.arguments, ~tokens), "inputs_embeds": replaced}
        return OtherPrompt(Prompt(arguments, main.layout)).prefill(main, cache, run)


@dataclass
class HiddenTokens(PrefilledBranch):
    """Shares the keys through the last visual token, and recomputes the rest without `tokens`."""

    tokens: Tensor

    def prefill(self, main: Prompt, cache: PromptCache, run: Prefill) -> tuple[Tensor, Prompt]:
        if not all(layer.is_read_directly for layer in cache.layers):
            raise UnsupportedError("this model transforms its cached keys; use padding='embed'")
        roles, length = main.layout.snapshot().roles.cpu(), main.layout.length
        index = torch.arange(length)
        is_visual = roles == Role.VISUAL
        cuts = torch.where(is_visual.any(1), (index * is_visual).amax(1) + 1, length).clamp(
            max=length - 1
        )
        cut = int(cuts.min())
        is_shared = (index[cut:] < cuts[:, None])[:, None, :, None]
        layers = [layer.overlay(cut, is_shared) for layer in cache.layers]

        arguments = _keep_deep_features(main.arguments, (index >= cut)[None])
        for name, axis in (("inputs_embeds", 1), ("position_ids", -1), ("visual_pos_masks", 1)):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name].narrow(axis, cut, length - cut)
        arguments["attention_mask"] = map_masks(
            arguments.get("attention_mask"),
            lambda mask: mask[:, :, cut:] if mask.ndim == 4 and mask.shape[2] > 1 else mask,
        )
        second = Prompt(arguments, main.layout.hide(self.tokens))
        logits, _ = run(second, layers)
        for layer, other in zip(cache.layers, layers, strict=True):
            keys, values = layer.tail()
            tails = _side_by_side((keys[:, :, cut:], values[:, :, cut:]), other.tail())
            layer.hold(other.prefix, tails)
            other.reset()
        return logits, second


def positions(prompt: Prompt) -> Tensor:
    """Position ids `[..., batch, length]`; Qwen's have a leading axis."""
    embeds, ids = prompt.arguments["inputs_embeds"], prompt.arguments.get("position_ids")
    if ids is None:
        ids = torch.arange(prompt.layout.length)[None]
    return ids.expand(*ids.shape[:-2], len(embeds), -1).to(embeds.device)


def map_masks(masks: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A decoder takes no mask, one, or one for each kind of layer."""
    if isinstance(masks, dict):
        return {kind: map_masks(mask, change) for kind, mask in masks.items()}
    return None if masks is None else change(masks)


def _without(masks: Any, order: Tensor, kept: Tensor) -> Tensor:
    """The text's mask. PaliGemma's text looks ahead; other decoders rebuild theirs from padding."""
    full = masks.get("full_attention") if isinstance(masks, dict) else masks
    if full is not None and full.ndim == 4 and full.shape[2] > 1:
        text = full.take_along_dim(order[:, None, :, None], 2).take_along_dim(
            order[:, None, None], 3
        )
        if (text & kept[:, None, None] & kept[:, None, :, None]).triu(1).any():
            return text
    return kept


def _side_by_side(main: Pair, second: Pair) -> Pair:
    keys, values = (torch.stack(pair, 1).flatten(0, 1) for pair in zip(main, second, strict=True))
    return keys, values


def _keep_deep_features(arguments: dict[str, Any], kept: Tensor) -> dict[str, Any]:
    """Qwen3-VL adds visual features again inside the decoder; drop those of tokens not `kept`."""
    arguments, at = dict(arguments), arguments.get("visual_pos_masks")
    if at is not None:
        kept = kept.to(at.device).expand_as(at)
        features = arguments["deepstack_visual_embeds"]
        arguments["deepstack_visual_embeds"] = [part[kept[at].to(part.device)] for part in features]
        arguments["visual_pos_masks"] = at & kept
    return arguments
