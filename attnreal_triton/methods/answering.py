"""Asking a loaded model about pictures under given methods."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ..hf.method import Method
from ..hf.vlm import VLM, Answer
from .application import apply, sweep
from .attnreal import AttnReal


def answer(
    vlm: VLM,
    pictures: Sequence[Sequence[Any]],
    questions: Sequence[str],
    methods: Sequence[Method],
    variants: Sequence[AttnReal] = (),
    **options: Any,
) -> list[Answer]:
    """With no methods the model is stock. `variants` give one answer each, on a shared prompt."""
    inputs, model = vlm.inputs(pictures, questions), vlm.model
    options = {"do_sample": False, **options}
    if methods or variants:
        options["images"] = vlm.images(pictures)
    if variants:
        sequences = sweep(model, variants, *methods, processor=vlm.processor, **inputs, **options)
    else:
        with apply(model, *methods, processor=vlm.processor) if methods else nullcontext():
            sequences = model.generate(**inputs, **options)
    return vlm.answers(sequences, inputs)
