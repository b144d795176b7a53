"""Models to generate with: real architectures with random weights, and the real SmolVLM."""

from __future__ import annotations

import copy
import time
from typing import Any, NamedTuple

import torch
import transformers

from . import timing
from .session import Session
from .shapes import TEXT_AFTER, TEXT_BEFORE

SMOLVLMS = ("SmolVLM-256M", "SmolVLM-500M")
IMAGE_TOKEN = 3
DECODERS: dict[str, dict[str, Any]] = {
    "LLaVA-1.5-7B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "vocab_size": 32064,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
    },
    "Qwen2-VL-7B": {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "vocab_size": 152064,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
}
TINY = {
    "hidden_size": 56,
    "intermediate_size": 32,
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
}
CLIP_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}


class Subject(NamedTuple):
    name: str
    model: Any
    inputs: dict[str, Any]
    facts: dict[str, Any]


class Words:
    """A tokenizer for random weights, in which every token is a word of its own."""

    def __len__(self) -> int:
        return max(decoder["vocab_size"] for decoder in DECODERS.values())

    def encode(self, text: str, **_: Any) -> list[int]:
        return [0]

    def batch_decode(self, runs: list[list[int]], **_: Any) -> list[str]:
        letters = str.maketrans("0123456789", "abcdefghij")
        return ["".join(f" {token}" for token in run).translate(letters) for run in runs]


def llava_config(decoder: dict[str, Any], tower: dict[str, Any]) -> Any:
    vision = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, **tower}
    return transformers.LlavaConfig(
        vision_config=vision, text_config=dict(decoder), image_token_id=IMAGE_TOKEN
    )


def llava_inputs(device: str, dtype: torch.dtype) -> dict[str, Any]:
    ids = torch.tensor([[7] * TEXT_BEFORE + [IMAGE_TOKEN] * 576 + [9] * TEXT_AFTER], device=device)
    pixels = torch.randn(1, 3, 336, 336, device=device, dtype=dtype)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}


def never_stop(model: Any) -> Any:
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model.eval()


def with_random_weights(session: Session, name: str, dtype: torch.dtype) -> Subject:
    """The tower is a token one, so that the language model is what is timed."""
    decoder = dict(DECODERS[name])
    if session.tiny:
        decoder.update(TINY, num_hidden_layers=1)
    elif not session.is_gpu:  # one layer, and the head's share to match
        decoder.update(
            vocab_size=decoder["vocab_size"] // decoder["num_hidden_layers"], num_hidden_layers=1
        )
    with torch.device(session.device):
        model = transformers.LlavaForConditionalGeneration._from_config(
            llava_config(decoder, SMALL_TOWER), dtype=dtype
        )
    return Subject(
        name,
        never_stop(model),
        llava_inputs(session.device, dtype),
        {"layers": decoder["num_hidden_layers"]},
    )


def smolvlm(
    session: Session, dtype: torch.dtype, name: str = SMOLVLMS[0], tiles: bool = True
) -> Subject | None:
    """With ten tiles its prompt is about as long as LLaVA's. The picture is encoded once."""
    import huggingface_hub
    from PIL import Image

    import attnreal_triton as ar
    from attnreal_triton.hf.vlm import VLM

    repository = f"HuggingFaceTB/{name}-Instruct"
    if session.tiny or not isinstance(
        huggingface_hub.try_to_load_from_cache(repository, "model.safetensors"), str
    ):
        print(f"skipped {name}: it is not downloaded, or this is a rehearsal")
        return None
    vlm = VLM.load(repository, dtype=str(dtype).removeprefix("torch."), tiles=tiles)
    vlm.processor.image_processor.size = {"longest_edge": 1536}
    picture = Image.effect_mandelbrot((640, 640), (-2, -1.5, 1, 1.5), 50).convert("RGB")
    inputs = vlm.inputs([[picture]], ["Please describe this image in detail."])
    tower = vlm.model.model.vision_model
    began = timing.now()
    with torch.no_grad():
        encoded = tower(pixel_values=inputs["pixel_values"][0])
    layers = vlm.model.config.text_config.num_hidden_layers
    facts = {"layers": layers, "vision_s": round(timing.now() - began, 3)}
    began = time.perf_counter()
    ar.Attend("saliency")(vlm.model, inputs)
    facts["attend_s"] = round(timing.now() - began, 3)

    def recalled(pixel_values: torch.Tensor, **_: Any) -> Any:
        output = copy.copy(encoded)
        states = encoded.last_hidden_state
        output.last_hidden_state = states.repeat(len(pixel_values) // len(states), 1, 1)
        return output

    tower.forward = recalled
    return Subject(name, never_stop(vlm.model), inputs, facts)
