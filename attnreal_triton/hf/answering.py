"""Asking a loaded model about pictures under given methods."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ..methods.method import Method, overrides
from .application import can_sweep, sweeping
from .encode_once import encode_once
from .handle import Handle
from .vlm import VLM, Answer

Recipe = Sequence[Method]  # with no methods, the stock model


def answer(
    vlm: VLM,
    pictures: Sequence[Sequence[Any]],
    questions: Sequence[str],
    recipes: Sequence[Recipe],
    **options: Any,
) -> list[list[Answer]]:
    """Each recipe's answer to each question. The pictures are encoded once for all recipes."""
    inputs, found = vlm.inputs(pictures, questions), {}
    options = {"do_sample": False, **options}
    batches = _batches(recipes)
    with encode_once(vlm.model) if len(batches) > 1 else nullcontext():
        for batch in batches:
            recipe = recipes[batch[0]]
            if not recipe:
                found[batch[0]] = vlm.answers(vlm.model.generate(**inputs, **options), inputs)
                continue
            if len(batch) > 1:
                settings = [recipes[at][0] for at in batch]
                handle = sweeping(vlm.model, settings, *recipe[1:], processor=vlm.processor)
            else:
                handle = Handle(vlm.model, recipe, processor=vlm.processor, is_brief=True)
            with handle:
                sequences = vlm.model.generate(**inputs, images=vlm.images(pictures), **options)
            answers = vlm.answers(sequences, inputs, handle.endings)
            found.update({at: answers[place :: len(batch)] for place, at in enumerate(batch)})
    return [found[at] for at in range(len(recipes))]


def _batches(recipes: Sequence[Recipe]) -> list[list[int]]:
    """Recipes that differ only in the settings of a leading AttnReal run on one prompt."""
    batches: dict[Any, list[int]] = {}
    for at, recipe in enumerate(recipes):
        is_swept = can_sweep(recipe[:1]) and not any(overrides(one, "search") for one in recipe)
        batches.setdefault(tuple(recipe[1:]) if is_swept else at, []).append(at)
    return list(batches.values())
