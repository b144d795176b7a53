"""Loading what methods use beside the model. No pickles, and no remote code."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers


@contextmanager
def explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise OSError(f"cannot load {what} {name!r}: {reason}") from error


def saved_tokenizer(model: Any) -> Any:
    """The tokenizer stored beside the model's weights, if there is one. Nothing is downloaded."""
    return _tokenizer_at(model.name_or_path) if model.name_or_path else None


@functools.lru_cache(maxsize=4)
def _tokenizer_at(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=2)
def helper(name: str, device: torch.device) -> tuple[Any, Any]:
    """A frozen float32 model of the class that its config names, and its processor."""
    with explained("the helper model", name), torch.inference_mode(False):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise ValueError("its config names no architecture that transformers has")
        model = kind.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        return model.to(device).eval().requires_grad_(False), processor
