"""Loading the Stable Diffusion pipeline that EnAR and DeGF use."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from .. import extras

STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
one_at_a_time = threading.Lock()  # a pipeline's scheduler keeps state


def load_pipeline(name: str, device: torch.device | str | None) -> Any:
    return _load(name, torch.device(device or torch.accelerator.current_accelerator(True) or "cpu"))


@functools.lru_cache(maxsize=1)
def _load(name: str, device: torch.device) -> Any:
    with extras.needed("enar"):
        import diffusers

    try:
        pipeline = diffusers.StableDiffusionPipeline.from_pretrained(
            name,
            dtype=torch.float32 if device.type == "cpu" else torch.float16,
            use_safetensors=True,
            safety_checker=None,  # it would blank out pictures that only the model gets to see
            requires_safety_checker=False,
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot load the diffusion model {name!r}: download it with `hf download "
            f"{STABLE_DIFFUSION}`, or name a local folder. EnAR with signal='saliency' needs none "
            f"({str(error).splitlines()[0]})"
        ) from error
    pipeline.set_progress_bar_config(leave=False)
    return pipeline.to(device)
