"""GFLOPs per token for LLaVA-1.5-7B, counted by torch while the real `generate` runs."""

from __future__ import annotations

import importlib.util
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import attnreal_triton as ar

from . import models
from .session import Session

CAPTION = 100  # tokens; the length at which the paper's 102 GFLOPs per token comes out
aten = torch.ops.aten
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu


class SkipProducts(TorchDispatchMode):
    """Matrix products give zeros at once, so the weights need no memory and the run no time."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.overloadpacket in (aten.mm, aten.addmm):
            return args[-1].new_zeros(args[-2].shape[0], args[-1].shape[1])
        if function.overloadpacket is CPU_ATTENTION:
            return torch.zeros_like(args[0]), torch.zeros(args[0].shape[:3])
        return function(*args, **(kwargs or {}))


def _counter() -> FlopCounterMode:
    formula = {
        CPU_ATTENTION: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)
    }
    return FlopCounterMode(display=False, custom_mapping=formula)


def _hollow_llava(tiny: bool) -> Any:
    decoder = {
        **models.DECODERS["LLaVA-1.5-7B"],
        **({**models.TINY, "num_hidden_layers": 3} if tiny else {}),
    }
    config = models.llava_config(decoder, models.SMALL_TOWER if tiny else models.CLIP_LARGE)
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    for module in model.modules():
        for store in (module._parameters, module._buffers):
            for name, tensor in store.items():
                if tensor is not None:
                    store[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return models.never_stop(model)


class _Processor(NamedTuple):
    """LLaVA's, without its tokenizer."""

    image_processor: Any

    def __call__(self, images: Any, **_: Any) -> Any:
        return self.image_processor(images, return_tensors="pt")


def per_token(session: Session) -> None:
    model, inputs = _hollow_llava(session.tiny), models.llava_inputs("cpu", torch.float32)
    picture = Image.new("RGB", (336, 336))
    images = transformers.CLIPImageProcessor(size=336, crop_size=336)
    inputs["pixel_values"] = images(picture, return_tensors="pt")["pixel_values"]
    visual = inputs["input_ids"] == models.IMAGE_TOKEN
    tokens = visual & (visual.cumsum(1) % 10 == 0)
    methods = {
        "none": None, "AttnReal": ar.AttnReal(0.9), "EnAR mask": ar.EnAR(tokens=tokens),
        "EnAR embed": ar.EnAR(tokens=tokens, padding="embed"), "VCD": ar.VCD(), "M3ID": ar.M3ID(),
        "RITUAL": ar.RITUAL(), "PAI": ar.PAI(),
    }  # fmt: skip
    for name, method in methods.items():
        totals: list[int] = []
        extra = {"images": picture} if method else {}
        handle = ar.apply(model, method, processor=_Processor(images)) if method else nullcontext()
        with handle, SkipProducts(), _counter() as counter:

            def note(
                _: Tensor, scores: Tensor, totals: list[int] = totals, counter: Any = counter
            ) -> Tensor:
                totals.append(counter.get_total_flops())
                return scores

            model.generate(**inputs, **extra, max_new_tokens=3, logits_processor=[note])
        # Each step costs the last one's plus one more key, so two steps give them all.
        prefill, first, second = totals[0], totals[1] - totals[0], totals[2] - totals[1]
        step = first + (second - first) * (CAPTION - 2) / 2
        spread = (prefill + (CAPTION - 1) * step) / CAPTION
        session.add(method=name, prefill=_giga(prefill), step=_giga(step), spread=_giga(spread))
    with SkipProducts(), _counter() as counter:
        ar.Attend("saliency")(model, inputs)
    session.add(
        stage="Attend, for the picture and its impression",
        once=_giga(2 * counter.get_total_flops()),
    )
    if importlib.util.find_spec("diffusers"):
        session.add(stage="Envision, on Stable Diffusion 1.5", once=_giga(_envision_flops()))


def _envision_flops() -> int:
    import diffusers

    settings = ar.Envision()
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
    }
    with torch.device("meta"), torch.no_grad():
        unet = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        vae = diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks
        )
        latent = torch.empty(1, 4, 64, 64)
        evaluations = settings.inversion_steps + settings.samples * (
            settings.langevin_steps + settings.inversion_steps
        )
        total = 0
        for times, work in (
            (evaluations, lambda: unet(latent, 1, torch.empty(1, 77, 768))),
            (1, lambda: vae.encode(torch.empty(1, 3, 512, 512))),
            (settings.samples, lambda: vae.decode(latent)),
        ):
            with _counter() as counter:
                work()
            total += times * counter.get_total_flops()
    return total


def _giga(flops: float) -> float:
    return round(flops / 1e9, 2)
