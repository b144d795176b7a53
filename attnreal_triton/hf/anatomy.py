"""Finding the parts of a model by transformers' conventions, with no table of families."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from ..layout import Role, TokenLayout
from ..methods.method import UnsupportedError
from .tokens import is_visual

# The argument that carries the cache was renamed between the supported releases.
_GENERATION_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _GENERATION_INPUTS else "past_key_values"


class Anatomy(NamedTuple):
    model: Any  # what the user calls
    generator: Any  # what runs the decoding loop and owns the output head
    decoder: Any  # the stack of layers

    @property
    def device(self) -> torch.device:
        """Where the decoder starts to compute. Offloaded weights are on no real device."""
        table = self.decoder.get_input_embeddings()
        place = getattr(getattr(table, "_hf_hook", None), "execution_device", None)
        device = table.weight.device if place is None else torch.device(place)
        return torch.device("cpu") if device.type == "meta" else device


def dissect(model: Any) -> Anatomy:
    model = unwrap(model)
    # BLIP hands over to its language model's own `generate`.
    inner = model._modules.get("language_model")
    generator = inner if isinstance(inner, GenerationMixin) else model
    name, config = type(model).__name__, generator.config.get_text_config(decoder=True)
    if generator.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{name} has an encoder-decoder language model ({generator.config.model_type}): "
            "the image is not among the decoder's own keys"
        )
    if getattr(config, "cross_attention_layers", None) or hasattr(config, "cross_layer_interval"):
        raise UnsupportedError(
            f"{name} takes the image by cross-attention: it is not among the decoder's own keys"
        )
    decoder = generator.get_decoder()
    while nested := [part for part in decoder.children() if isinstance(part, PreTrainedModel)]:
        if len(nested) > 1:
            raise UnsupportedError(f"cannot tell which part of {name} is its decoder")
        decoder = nested[0]
    return Anatomy(model, generator, decoder)


def unwrap(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel) and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise UnsupportedError("prompt-learning adapters add tokens whose roles are unknown")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, not {type(model).__name__}; "
            "for a wrapper of your own, pass the decoder inside it"
        )
    return model


def layout_for(model: Any, input_ids: Tensor, attention_mask: Tensor | None = None) -> TokenLayout:
    """The roles of a prompt, for `model(..., layout=)`. Whatever follows it is OUTPUT."""
    roles = torch.where(is_visual(unwrap(model).config, input_ids), Role.VISUAL, Role.TEXT)
    if attention_mask is not None:
        roles = roles.masked_fill(attention_mask == 0, Role.HIDDEN)
    return TokenLayout(roles)
