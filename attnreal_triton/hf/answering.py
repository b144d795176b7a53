"""Asking a loaded model about pictures under given methods."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ..methods.method import Method, overrides
from .application import can_sweep, sweeping
from .encode_once import encode_once
from .handle import Handle
from .vlm import VLM, Answer

Recipe = Sequence[Method]  # with no methods, the stock model


class InputError(ValueError):
    pass


def answer(
    vlm: VLM,
    pictures: Sequence[Sequence[Any]],
    questions: Sequence[str],
    recipes: Sequence[Recipe],
    **options: Any,
) -> list[list[Answer]]:
    """Each recipe's answer to each question. The pictures are encoded once for all recipes."""
    began, batches = time.perf_counter(), _batches(recipes)
    try:
        inputs = vlm.inputs(pictures, questions)
    except Exception as error:  # each processor has its own limits, and its own errors
        raise InputError(f"the model's processor refuses a picture or question: {error}") from error
    options = {"do_sample": False, **options}
    found, seconds = {}, {}
    with encode_once(vlm.model) if len(batches) > 1 else nullcontext(lambda: 0.0) as encoding:
        for batch in batches:
            start = time.perf_counter() - encoding()
            answers = _together(vlm, inputs, pictures, [recipes[at] for at in batch], options)
            taken = time.perf_counter() - encoding() - start
            for place, at in enumerate(batch):
                found[at], seconds[at] = answers[place :: len(batch)], taken / len(batch)
    common = (time.perf_counter() - began - sum(seconds.values())) / len(recipes)
    return [
        [one._replace(seconds=(seconds[at] + common) / len(questions)) for one in found[at]]
        for at in range(len(recipes))
    ]


def check(vlm: VLM, recipes: Sequence[Recipe]) -> None:
    """Raise now if a recipe cannot act on this model."""
    for recipe in filter(None, recipes):
        _handle(vlm, [recipe]).remove()


def _together(
    vlm: VLM, inputs: Any, pictures: Any, recipes: Sequence[Recipe], options: dict[str, Any]
) -> list[Answer]:
    if not recipes[0]:
        return vlm.answers(vlm.model.generate(**inputs, **options), inputs)
    with _handle(vlm, recipes) as handle:
        sequences = vlm.model.generate(**inputs, images=vlm.images(pictures), **options)
    return vlm.answers(sequences, inputs, handle.endings)


def _handle(vlm: VLM, recipes: Sequence[Recipe]) -> Handle:
    if len(recipes) == 1:
        return Handle(vlm.model, recipes[0], processor=vlm.processor, is_brief=True)
    settings = [recipe[0] for recipe in recipes]
    return sweeping(vlm.model, settings, *recipes[0][1:], processor=vlm.processor)


def _batches(recipes: Sequence[Recipe]) -> list[list[int]]:
    """Recipes that differ only in the settings of a leading AttnReal run on one prompt."""
    batches: dict[Any, list[int]] = {}
    for at, recipe in enumerate(recipes):
        is_swept = can_sweep(recipe[:1]) and not any(overrides(one, "search") for one in recipe)
        batches.setdefault(tuple(recipe[1:]) if is_swept else at, []).append(at)
    return list(batches.values())
