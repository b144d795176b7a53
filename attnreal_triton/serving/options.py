"""Turning the plug-in on."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from .. import extras
from ..files import PathLike
from ..methods import catalogue
from ..methods.method import Method, UnsupportedError
from .choices import Service

TESTED = ("0.33", "0.36")  # pyproject.toml names the same


def vllm_options(
    model: str, *methods: Method, settings: PathLike | None = None, **options: Any
) -> dict[str, Any]:
    """The arguments for `vllm.LLM` or `AsyncEngineArgs` that run `model` under `methods`.

    Args:
        model: A hub name or folder.
        methods: What a request with no settings gets. With none, the default for this model.
        settings: A file from `attnreal calibrate` or `save_settings`, whose methods join `methods`.
        options: vLLM's own, which are passed on.
    """
    if settings is not None:
        methods = (*catalogue.load_settings(settings, model), *methods)
    methods = methods or catalogue.recommended(model)
    Service.of(methods)  # before the wait for vLLM's import
    config = _hooks().switched_on(options.get("additional_config"), methods)
    return {**options, "model": model, "additional_config": config}


def serve(arguments: Sequence[str], methods_for: Callable[[str], Sequence[Method]]) -> None:
    """Run `vllm serve` with `arguments`, under the methods for the model that they name."""
    _hooks().serve(list(arguments), methods_for)


def _hooks() -> ModuleType:
    with extras.needed("vllm"):
        version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in TESTED:
        raise UnsupportedError(
            f"vLLM {version} is installed, and the plug-in is tested on {' and '.join(TESTED)}"
        )
    from . import hooks

    return hooks
