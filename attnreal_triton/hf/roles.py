"""The roles of a prompt in `generate`, and carrying them from one chat turn to the next."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from .anatomy import CACHE
from .method import UnsupportedError
from .tokens import is_visual

_MEMORY = "attnreal_roles"  # the attribute in which a cache keeps its roles


def of_prompt(
    config: Any,
    input_ids: Tensor,
    model_kwargs: dict[str, Any],
    length: int | None,
    explicit: TokenLayout | None,
) -> TokenLayout:
    """`length` counts cached positions too, where the caller's mask says so."""
    embeds, cache = model_kwargs.get("inputs_embeds"), model_kwargs.get(CACHE)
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
    memory = getattr(cache, _MEMORY, None)
    if memory is None or not cached or len(memory[0]) % len(roles):
        if unseen:
            raise UnsupportedError(
                "the cache does not say what its tokens were: pass the whole conversation's "
                "input_ids, or layout=TokenLayout(...)"
            )
        return roles
    earlier, last_token = memory
    copies, known = len(earlier) // len(roles), min(cached, earlier.shape[1])
    roles = torch.nn.functional.pad(roles, (unseen, 0), value=Role.TEXT)
    roles[:, :known] = earlier[::copies, :known]
    if unseen <= known == earlier.shape[1] < length:  # the answer's last token was never cached
        roles[input_ids[:, known - unseen] == last_token[::copies], known] = Role.OUTPUT
    return roles


def remember(cache: Any, layout: TokenLayout, sequences: Tensor) -> None:
    """Leave the roles on `cache`, so that a later turn knows this answer as OUTPUT."""
    rows = len(sequences)
    if sequences.shape[1] and rows % layout.batch == 0:
        roles = layout.key_roles(int(cache.get_seq_length()), rows).expand(rows, -1)
        setattr(cache, _MEMORY, (roles.to(sequences.device), sequences[:, -1].clone()))
