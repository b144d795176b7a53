"""How a second branch with a prompt of its own is prefilled, and joins the main one's cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layout import Role, TokenLayout
from ..methods.method import Branch, UnsupportedError
from .cache import Pair, PromptCache, TwoPartLayer
from .call import Call
from .forward import Prompt
from .request import Request
from .rows import map_masks
from .tokens import visual_token_ids

# Runs the decoder on a prompt, filling the given layers or fresh ones: (logits, layers).
Runner = Callable[[Prompt, list[TwoPartLayer] | None], tuple[Tensor, list[TwoPartLayer]]]


def checked(branch: Any, request: Request) -> Branch:
    if not isinstance(branch, Branch):
        raise TypeError(f"second_branch must return a Branch, not {type(branch).__name__}")
    if branch.differences > 1 or not (branch.differences or branch.methods):
        raise ValueError(
            "a Branch takes one of inputs, without_image, hidden and blanked, or methods alone"
        )
    hidden, blanked = (_checked_tokens(one, request) for one in (branch.hidden, branch.blanked))
    return branch._replace(hidden=hidden, blanked=blanked)


def _checked_tokens(tokens: Tensor | None, request: Request) -> Tensor | None:
    if tokens is None:
        return None
    visual = request.visual_tokens()
    if getattr(tokens, "dtype", None) != torch.bool:
        raise TypeError("tokens must be a bool tensor shaped like input_ids")
    if tokens.shape[1:] != visual.shape[1:] or len(tokens) not in (1, len(visual)):
        raise ValueError(
            f"tokens has shape {list(tokens.shape)}, but the prompt is {list(visual.shape)}"
        )
    tokens = tokens.to(visual.device).expand_as(visual)
    if (tokens & ~visual).any():
        raise ValueError("tokens chooses a position that is not a visual token")
    if (visual.any(1) & ~tokens.any(1)).any():
        raise ValueError(
            "no token is chosen in a prompt with an image, so the method would not act"
        )
    return tokens


def prefill(call: Call, main: Prompt, cache: PromptCache, run: Runner) -> tuple[Tensor, Prompt]:
    """Add the branch to `cache`, whose rows become (prompt, branch): (its logits, its prompt)."""
    branch = call.branch
    assert branch is not None
    if branch.hidden is not None:
        return _with_hidden(branch.hidden, main, cache, run)
    if branch.blanked is not None:
        second = _blanked(branch.blanked, main, call.parts.model)
    elif call.other_prompt is not None:
        second = _with_turns_of(main, call.other_prompt)
    else:
        second = _without_image(main)
    missing = main.layout.length - second.layout.length
    roles = pad(second.layout.snapshot().roles, (max(missing, 0), 0), value=Role.HIDDEN)
    is_padding = main.layout.snapshot().roles.to(roles.device) == Role.HIDDEN
    is_alike = len(second.arguments["inputs_embeds"]) == len(main.arguments["inputs_embeds"])
    if (
        missing < 0
        or not is_alike
        or (call.other_prompt and (is_padding & (roles != Role.HIDDEN)).any())
    ):
        raise UnsupportedError("a second branch needs one prompt for each main one, and no longer")
    logits, layers = run(second, None)
    for layer, other in zip(cache.layers, layers, strict=True):
        keys, values = (pad(part, (0, 0, missing, 0)) for part in other.tail())
        layer.hold(None, _side_by_side(layer.tail(), (keys, values)))
        other.reset()
    return logits, Prompt(second.arguments, TokenLayout(roles))


def _with_turns_of(main: Prompt, other: Prompt) -> Prompt:
    """Only the main prompt knows which of its tokens were answers in earlier turns."""
    own, known = (one.layout.snapshot().roles.cpu() for one in (other, main))
    if own.shape[1] != known.shape[1]:
        return other
    is_answer = (known == Role.OUTPUT) & (own == Role.TEXT)
    return other._replace(layout=TokenLayout(torch.where(is_answer, known, own)))


def _without_image(main: Prompt) -> Prompt:
    embeds = main.arguments["inputs_embeds"]
    roles = main.layout.snapshot().roles.expand(len(embeds), -1).to(embeds.device)
    kept = (roles == Role.TEXT) | (roles == Role.OUTPUT)
    if not kept.any(1).all():
        raise UnsupportedError("a text-only branch needs some text in each prompt")
    order = kept.int().argsort(dim=1, stable=True)[:, -int(kept.sum(1).max()) :]
    kept = kept.gather(1, order)
    first_position = main.positions.masked_fill(roles == Role.HIDDEN, 2**30).amin(-1, keepdim=True)
    arguments = {
        "inputs_embeds": embeds.take_along_dim(order[..., None], 1),
        "position_ids": first_position + (kept.cumsum(1) - 1).clamp(min=0),
        "attention_mask": _without(main.arguments.get("attention_mask"), order, kept),
    }
    return Prompt(arguments, TokenLayout(roles.gather(1, order).masked_fill(~kept, Role.HIDDEN)))


def _blanked(tokens: Tensor, main: Prompt, model: Any) -> Prompt:
    table, placeholder = model.get_input_embeddings(), visual_token_ids(model.config)[:1]
    if not placeholder:
        raise UnsupportedError("padding='embed' needs a model with an image token; use 'mask'")
    embeds = main.arguments["inputs_embeds"]
    # Gemma's placeholder may lie outside its table; transformers then embeds token 0.
    token = placeholder[0] if placeholder[0] < table.num_embeddings else 0
    filler, tokens = table(torch.tensor(token, device=embeds.device)), tokens.to(embeds.device)
    replaced = torch.where(tokens[..., None], filler.to(embeds), embeds)
    arguments = {**_keep_deep_features(main.arguments, ~tokens), "inputs_embeds": replaced}
    return Prompt(arguments, main.layout)


def _with_hidden(
    tokens: Tensor, main: Prompt, cache: PromptCache, run: Runner
) -> tuple[Tensor, Prompt]:
    """Share the keys through the last visual token, and recompute the rest without `tokens`."""
    if not all(layer.is_read_directly for layer in cache.layers):
        raise UnsupportedError("this model transforms its cached keys; use padding='embed'")
    roles, length = main.layout.snapshot().roles.cpu(), main.layout.length
    index, is_visual = torch.arange(length), roles == Role.VISUAL
    cuts = torch.where(is_visual.any(1), (index * is_visual).amax(1) + 1, length)
    cuts = cuts.clamp(max=length - 1)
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
    second = Prompt(arguments, main.layout.hide(tokens))
    logits, _ = run(second, layers)
    for layer, other in zip(cache.layers, layers, strict=True):
        keys, values = layer.tail()
        layer.hold(
            other.prefix, _side_by_side((keys[:, :, cut:], values[:, :, cut:]), other.tail())
        )
        other.reset()
    return logits, second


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
