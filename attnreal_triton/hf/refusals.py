"""The decoding modes that cannot work, each with its reason."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import QuantizedLayer

from ..methods.method import UnsupportedError, overrides
from .anatomy import CACHE
from .cache import PromptCache
from .call import Call, Prompts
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


def against_leading(request: Request, cache: Any) -> str | None:
    """Why no second branch, early layers or search can run in this call, if none can."""
    config = request.config
    if request.is_custom or config.is_assistant:
        return "this method does not work with assisted or custom decoding"
    layers = getattr(cache, "layers", ())
    is_quantized = any(isinstance(layer, QuantizedLayer) for layer in layers)
    if not config.use_cache or is_quantized or config.cache_implementation == "quantized":
        return "this method needs a cache of its own: not a quantized one, or use_cache=False"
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


def check_own_cache(config: Any, cache: PromptCache) -> None:
    """For a second prompt or a search, which keep a cache of their own."""
    if config.cache_implementation not in (None, "dynamic", "static"):
        raise UnsupportedError(
            f"this method keeps a cache of its own, which cannot be {config.cache_implementation}"
        )
    if config.prefill_chunk_size is not None:
        raise UnsupportedError("this method does not work with prefill_chunk_size")
    if not cache.is_uniform:
        raise UnsupportedError("this method needs a decoder made of attention layers alone")


def check_whole_conversation(request: Request, cache: Any) -> None:
    """A returned cache holds the main branch alone, so a later turn runs the other anew."""
    has_pixels = request.pixel_names or "inputs_embeds" in request.inputs
    if cache.get_seq_length() and not (has_pixels and request.is_whole_beside(cache)):
        raise UnsupportedError(
            "a later turn runs the second branch from the start: pass the whole conversation's "
            "input_ids and pixel_values beside the cache"
        )


def check_set_aside(call: Call, prompts: Prompts, room: int) -> None:
    """That the user's cache can take the result."""
    if prompts.copies > 1 and call.users_cache.get_seq_length():
        raise UnsupportedError(
            "beams or samples of a second branch cannot continue in a used cache"
        )
    check_room(call.users_cache, prompts.layout.length, room)


def check_room(cache: Any, prompt_length: int, wanted: int) -> None:
    if isinstance(cache, PromptCache) and not cache.is_initialized:
        room = cache.max_new_tokens
    else:
        sizes = [layer.get_max_length() for layer in cache.layers if not layer.is_sliding]
        spare = int(not isinstance(cache, PromptCache))  # the last token is never fed
        room = min(sizes) - prompt_length + spare if sizes and min(sizes) > 0 else None
    if room is not None and wanted > room:
        raise ValueError(f"the cache has room for {room} new tokens, but {wanted} were asked for")


def check_search(call: Call, arguments: dict[str, Any]) -> None:
    config, searcher = call.request.config, call.cast.searcher
    others = [method for method in call.cast.methods if overrides(method, "choose", "guard")]
    obstacles = {
        "sampling; pass do_sample=False": config.do_sample,
        "a streamer": arguments.get("streamer") is not None,
        "a static cache or one of yours": (
            arguments.get(CACHE) is not None or config.cache_implementation == "static"
        ),
        "output_scores, output_logits or output_hidden_states": (
            config.output_scores or config.output_logits or config.output_hidden_states
        ),
        "num_beams other than its own beams": (
            call.request.beams not in (1, getattr(searcher, "beams", None))
        ),
        "a trace or a sweep": call.trace is not None or call.variants > 1,
        "a guard, or another method that chooses tokens": others,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            name = type(searcher).__name__
            raise UnsupportedError(f"{name} runs a search of its own, not with {obstacle}")


def already_applied() -> ValueError:
    return ValueError(
        "a method is already applied to this model: remove() it, or give all methods to one apply()"
    )
