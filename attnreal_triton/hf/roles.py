"""The roles of a prompt in `generate`, and carrying them from one chat turn to the next."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from ..methods.method import UnsupportedError
from .tokens import is_visual

_MEMORY = "attnreal_roles"  # the attribute in which a cache keeps its roles


class _Memory(NamedTuple):
    roles: Tensor  # of the cached tokens
    uncached: Tensor  # the answer's last tokens, which were never fed or were cropped
    marks: Tensor | None  # by which the cache's rows are known again


def of_prompt(
    config: Any,
    input_ids: Tensor,
    model_kwargs: dict[str, Any],
    cache: Any,
    length: int | None,
    explicit: TokenLayout | None,
) -> TokenLayout:
    """`length` counts cached positions too, where the caller's mask says so."""
    embeds = model_kwargs.get("inputs_embeds")
    batch, given = (input_ids if embeds is None else embeds).shape[:2]
    length = length or given
    if explicit is not None:
        if explicit.batch not in (1, batch) or explicit.length > length:
            raise ValueError(
                f"layout has shape {[explicit.batch, explicit.length]}, but the prompt is "
                f"[{batch}, {length}]; give one row or one per prompt, no longer than the prompt"
            )
        roles = explicit.key_roles(length).to(input_ids.device)
    elif input_ids.shape[1] != given:
        raise UnsupportedError(
            "inputs_embeds do not show where the image is: pass layout=TokenLayout(...)"
        )
    else:
        roles = torch.where(is_visual(config, input_ids), Role.VISUAL, Role.TEXT)
        roles = _with_earlier_turns(roles, input_ids, length, cache)
    mask = model_kwargs.get("attention_mask")
    if mask is not None:
        roles = torch.where(mask.to(roles.device) == 0, Role.HIDDEN, roles)
    return TokenLayout(roles[:1] if (roles == roles[:1]).all() else roles)


def _with_earlier_turns(roles: Tensor, input_ids: Tensor, length: int, cache: Any) -> Tensor:
    unseen = length - roles.shape[1]  # cached positions whose ids were left out
    cached = 0 if cache is None else int(cache.get_seq_length())
    memory = _recall(cache) if cached else None
    if memory is None or len(memory.roles) % len(roles):
        if unseen:
            raise UnsupportedError(
                "the cache does not say what its tokens were: pass the whole conversation's "
                "input_ids, or layout=TokenLayout(...)"
            )
        return roles
    if unseen > cached:
        raise UnsupportedError(
            f"the cache holds {cached} tokens, but input_ids leaves out {unseen}, as after the "
            "guard cut one answer of a batch: pass the whole conversation's input_ids"
        )
    copies, known = len(memory.roles) // len(roles), min(cached, memory.roles.shape[1])
    roles = torch.nn.functional.pad(roles, (unseen, 0), value=Role.TEXT)
    roles[:, :known] = memory.roles[::copies, :known]
    if unseen <= known == memory.roles.shape[1]:
        given = input_ids[:, known - unseen :][:, : memory.uncached.shape[1]]
        is_answer = (given == memory.uncached[::copies, : given.shape[1]]).cumprod(1).bool()
        roles[:, known : known + given.shape[1]][is_answer] = Role.OUTPUT
    return roles


def remember(cache: Any, layout: TokenLayout, answers: Tensor, lengths: list[int]) -> None:
    """Leave the roles on `cache`, so that a later turn knows these answers as OUTPUT.

    What the cache holds of an answer past its entry in `lengths` was taken back, and is hidden.
    """
    rows, cached = len(answers), int(cache.get_seq_length())
    marks = _marks(cache)
    beams = 1 if marks is None else len(marks) / rows  # some may not have been returned
    if answers.shape[1] and rows % layout.batch == 0 and beams % 1 == 0:
        roles = layout.key_roles(cached, rows).to(answers.device)
        places = torch.arange(cached, device=answers.device) - layout.length
        roles = torch.where(places < answers.new_tensor(lengths)[:, None], roles, Role.HIDDEN)
        index = torch.arange(rows, device=answers.device).repeat_interleave(int(beams))
        setattr(
            cache, _MEMORY, _Memory(roles[index], answers[index, cached - layout.length :], marks)
        )


def _marks(cache: Any) -> Tensor | None:
    """`[rows, keys]`: one number of each key. None if the cache keeps no plain keys."""
    layers = [one for one in cache.layers if hasattr(one, "is_sliding") and one.is_initialized]
    layer = next(reversed([one for one in layers if not one.is_sliding] or layers), None)
    if layer is None or (keys := layer.keys).ndim < 4:
        return None
    marks: Tensor = keys[:, 0, : int(layer.get_seq_length()), 0].float().nan_to_num().cpu()
    return marks


def _recall(cache: Any) -> _Memory | None:
    """The memory for the rows as they now stand: users select, reorder, repeat and crop them."""
    memory: _Memory | None = getattr(cache, _MEMORY, None)
    if memory is None or memory.marks is None or (marks := _marks(cache)) is None:
        return memory
    length = min(marks.shape[1], memory.marks.shape[1])
    is_same = (marks[:, None, :length] == memory.marks[:, :length]).all(2)
    if not is_same.any(1).all():  # it was filled again by somebody else
        return None
    if is_same.shape[0] == is_same.shape[1] and is_same.diagonal().all():
        return memory
    index = is_same.byte().argmax(1).to(memory.roles.device)
    return _Memory(memory.roles[index], memory.uncached[index], marks)
