"""The decoding modes that cannot work, each with its reason."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import QuantizedLayer

from .anatomy import CACHE
from .cache import PromptCache
from .method import UnsupportedError
from .request import Request


def continuous_batching(*_: Any, **__: Any) -> None:
    raise UnsupportedError(
        "continuous batching replaces the attention function, which would turn the method off; "
        "use generate() on a padded batch"
    )


def check_mask(mask: Any) -> None:
    if isinstance(mask, dict) or (isinstance(mask, Tensor) and mask.ndim > 2):
        raise UnsupportedError(
            "a 4D attention_mask hides what is padding; pass the 2D mask, and use layout.hide() "
            "to hide other tokens"
        )


def check_call(request: Request, arguments: dict[str, Any]) -> None:
    config = request.config
    check_mask(request.inputs.get("attention_mask"))
    if config.cache_implementation == "paged":
        continuous_batching()
    if config.output_attentions:
        raise UnsupportedError("no attention matrix is ever built; use apply(..., trace=True)")
    if config.guidance_scale not in (None, 1):
        raise UnsupportedError("guidance_scale runs the model on a prompt whose roles are unknown")
    if config.token_healing:
        raise UnsupportedError("token_healing changes the prompt after its roles are read")
    if request.model.config.model_type == "paligemma":
        mode = config.get_generation_mode(arguments.get("assistant_model")).value
        _check_paligemma(request, arguments.get(CACHE), mode)


def against_two_rows(request: Request, cache: Any) -> str | None:
    """Why no kind of second branch can run in this call, if none can."""
    config = request.config
    if request.is_custom or config.is_assistant:
        return "a second branch does not work with assisted or custom decoding"
    layers = getattr(cache, "layers", ())
    is_quantized = any(isinstance(layer, QuantizedLayer) for layer in layers)
    if not config.use_cache or is_quantized or config.cache_implementation == "quantized":
        return "a second branch needs a cache of its own: not a quantized one, or use_cache=False"
    return None


def _check_paligemma(request: Request, cache: Any, mode: str) -> None:
    config = request.config
    # Its prompt looks ahead, and transformers takes every token of a longer pass for prompt.
    if not config.use_cache or mode == "assisted_generation" or config.prefill_chunk_size:
        raise UnsupportedError(
            "transformers itself gives PaliGemma the wrong mask with use_cache=False, assisted "
            "decoding or prefill_chunk_size"
        )
    is_static = config.cache_implementation == "static" or getattr(cache, "is_compileable", False)
    if is_static and request.model.config.text_config.model_type == "gemma2":
        raise UnsupportedError("transformers itself fails on PaliGemma 2 with a static cache")


def check_prefill(request: Request, model_kwargs: dict[str, Any]) -> None:
    unsplit = [
        name
        for name, value in model_kwargs.items()
        if value is not None and name.startswith(("pixel_values", "inputs_embeds"))
    ]
    if request.config.prefill_chunk_size is not None and unsplit:
        raise UnsupportedError(
            f"with prefill_chunk_size this transformers drops {unsplit[0]}, and so the image"
        )


def check_repeated_images(generator: Any, model_kwargs: dict[str, Any], prompts: int) -> None:
    """Older releases repeat a, b as a, a, b, b where a prompt needs a, b, a, b.

    `prompts` counts those with an image.
    """
    pixels = model_kwargs.get("pixel_values")
    knows_better = type(generator)._expand_inputs_for_generation is not (
        GenerationMixin._expand_inputs_for_generation
    )
    if pixels is None or knows_better or (pixels.ndim == 5 and "image_sizes" not in model_kwargs):
        return
    if len(pixels) > prompts:
        raise UnsupportedError(
            "transformers itself mixes up the images or tiles of a prompt when it repeats them for "
            "beams or samples; use the default cache, or upgrade transformers"
        )


def check_prefilled_branch(config: Any, given_cache: Any, own_cache: PromptCache) -> None:
    if given_cache is not None or config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedError(
            "this second branch keeps a cache of its own: pass no cache or cache_implementation"
        )
    if config.prefill_chunk_size is not None:
        raise UnsupportedError("this second branch does not work with prefill_chunk_size")
    if not own_cache.is_uniform:
        raise UnsupportedError("a second branch needs a decoder made of attention layers alone")


def check_room(request: Request, cache: PromptCache, prompt_length: int) -> None:
    config = request.config
    wanted = config.max_new_tokens or (config.max_length or 20) - request.prompt_length
    room = cache.max_new_tokens
    if room is not None and cache.is_initialized:
        room = cache.layers[0].get_max_length() - prompt_length
    if room is not None and wanted > room:
        raise ValueError(f"the cache has room for {room} new tokens, but {wanted} were asked for")
