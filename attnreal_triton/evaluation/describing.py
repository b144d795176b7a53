"""One photo under several recipes, with each text streamed where that can be done."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..hf.answering import answer
from ..hf.vlm import VLM, Answer
from ..methods.method import overrides
from ..methods.recipes import Recipes, on_one_prompt


def describe(
    vlm: VLM,
    picture: Any,
    prompt: str,
    recipes: Recipes,
    max_new_tokens: int,
    begin: Callable[[str], Any],
    write: Callable[[str], Any],
) -> Iterator[tuple[str, Answer]]:
    """For each recipe in turn: calls `begin` with its name, `write` with its text, and yields."""
    together = on_one_prompt(recipes)
    for group in [together] if together else [{name: own} for name, own in recipes.items()]:
        (first, methods), *_ = group.items()
        streams = not any(overrides(method, "search") for method in methods)
        options = {"streamer": vlm.streamer(write)} if streams else {}
        begin(first)
        found = answer(
            vlm,
            [[picture]],
            [prompt],
            list(group.values()),
            max_new_tokens=max_new_tokens,
            **options,
        )
        for name, [own] in zip(group, found, strict=True):
            if name != first:
                begin(name)
            if name != first or not streams:
                write(own.text)
            yield name, own
