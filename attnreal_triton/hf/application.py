"""The calls that put methods to work on a Hugging Face model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..files import PathLike
from ..methods import catalogue
from ..methods.attnreal import AttnReal
from ..methods.method import Method, Rule
from .anatomy import unwrap
from .handle import Handle


def apply(
    model: Any,
    *methods: Method,
    settings: PathLike | None = None,
    processor: Any = None,
    trace: bool = False,
    share_prompt: bool = True,
    backend: str = "auto",
) -> Handle:
    """Make `model.generate` use `methods` until the returned handle is removed.

    Args:
        model: A transformers model, also inside a PEFT or torch.compile wrapper.
        methods: With none, the default for this model: `Anchored` and `LoopGuard`.
        settings: A file from `attnreal calibrate` or `save_settings`, whose methods join `methods`.
        processor: Needed by methods that change the source picture. Its tokenizer is used in place
            of the one saved with the model.
        trace: Record where attention goes, in `handle.trace`.
        share_prompt: Run and store each prompt once for all its beams and samples.
        backend: As in `scaled_dot_product_attention`.
    """
    name = unwrap(model).name_or_path
    if settings is not None:
        methods = (*catalogue.load_settings(settings, name), *methods)
    return Handle(
        model,
        methods or catalogue.recommended(name),
        processor=processor,
        trace=trace,
        share_prompt=share_prompt,
        backend=backend,
    )


def sweep(model: Any, settings: Sequence[AttnReal], *methods: Method, **arguments: Any) -> Any:
    """`model.generate(**arguments)` under each of `settings`, as one batch on one prompt.

    Rows are ordered by prompt, then by setting. `methods` act on every row. Calls from several
    threads take turns.
    """
    with sweeping(model, settings, *methods, processor=arguments.pop("processor", None)):
        return model.generate(**arguments)


def sweeping(model: Any, settings: Sequence[Any], *methods: Method, processor: Any) -> Handle:
    if not can_sweep(settings):
        raise ValueError("settings must be a list of AttnReal, each with one alpha and threshold")
    methods = (_Sweep(tuple(settings)), *methods)
    return Handle(model, methods, processor=processor, variants=len(settings), is_brief=True)


def can_sweep(settings: Sequence[Any]) -> bool:
    return bool(settings) and all(
        isinstance(one, AttnReal)
        and isinstance(one.alpha, float)
        and isinstance(one.threshold, float)
        for one in settings
    )


class _Sweep(Method):
    settings: Sequence[AttnReal]

    def rules(self, rules: list[Rule]) -> list[Rule]:
        @functools.cache  # layers with one tensor share a plan
        def stacked(values: tuple[Any, ...]) -> Any:
            return values[0] if len(set(values)) == 1 else torch.tensor(values)

        by_layer = zip(*(setting.rules(rules) for setting in self.settings), strict=True)
        return [
            rule._replace(
                alpha=stacked(tuple(one.alpha for one in variants)),
                threshold=stacked(tuple(one.threshold for one in variants)),
            )
            for rule, variants in zip(rules, by_layer, strict=True)
        ]
