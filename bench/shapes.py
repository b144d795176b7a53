"""The attention shapes of real models."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import attnreal_triton as ar

ALPHA = 0.5
MODELS = {  # heads, KV heads, head dim
    "LLaVA-1.5-7B": (32, 32, 128),
    "LLaVA-1.5-13B": (40, 40, 128),
    "Qwen2-VL-7B": (28, 4, 128),
    "InternVL3.5-8B": (32, 8, 128),
    "SmolVLM-256M": (9, 3, 64),
}
# Nothing was tuned on these.
OTHER_MODELS = {
    "Qwen2.5-VL-3B": (16, 2, 128),
    "Qwen2.5-VL-72B": (64, 8, 128),
    "Gemma-3-4B": (8, 4, 256),
    "PaliGemma-3B": (8, 1, 256),
    "Phi-3.5-vision": (32, 32, 96),
    "OneVision-0.5B": (14, 2, 64),
    "SmolVLM-500M": (15, 5, 64),
}
HEADS = MODELS | OTHER_MODELS
TEXT_BEFORE, TEXT_AFTER = 35, 13


@dataclass(frozen=True)
class Shape:
    model: str
    batch: int = 1
    visual: int = 576
    outputs: int = 128
    queries: int = 1  # 0 means as many as there are keys

    @property
    def prompt(self) -> int:
        return TEXT_BEFORE + self.visual + TEXT_AFTER

    @property
    def keys(self) -> int:
        return self.prompt + self.outputs

    @property
    def span(self) -> slice:
        return slice(TEXT_BEFORE, TEXT_BEFORE + self.visual)

    def shrunk(self) -> Shape:
        return replace(
            self,
            model="SmolVLM-256M",
            batch=min(self.batch, 2),
            visual=32,
            outputs=min(self.outputs, 16),
        )

    def layout(self, device: str) -> ar.TokenLayout:
        return ar.TokenLayout.from_spans((self.span.start, self.span.stop), self.prompt).to(device)

    def kv_bytes(self, dtype: torch.dtype) -> int:
        _, kv_heads, dim = HEADS[self.model]
        return 2 * self.batch * kv_heads * self.keys * dim * dtype.itemsize

    def flops(self) -> float:
        """Of plain attention; causality halves a square."""
        heads, _, dim = HEADS[self.model]
        return 4 * self.batch * heads * dim * self.keys * (self.queries or self.keys / 2)

    def tensors(
        self, dtype: torch.dtype, device: str, memory: float
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """A query, and enough keys and values to fill `memory`: one layer's would be cached."""
        heads, kv_heads, dim = HEADS[self.model]
        query = torch.randn(
            self.batch, heads, self.queries or self.keys, dim, dtype=dtype, device=device
        )
        key, value = torch.randn(
            2, self.batch, kv_heads, self.keys, dim, dtype=dtype, device=device
        )
        count = min(max(int(memory / self.kv_bytes(dtype)), 1), 128) if self.queries else 1
        return query, [(key.clone(), value.clone()) for _ in range(count)]


def drawn(seed: int) -> list[Shape]:
    """Each of the other models alone and in a batch, at lengths that nobody chose."""
    draw = random.Random(seed).randint
    return [
        Shape(model, batch, visual=int(2 ** (draw(60, 115) / 10)), outputs=draw(1, 600))
        for model in OTHER_MODELS
        for batch in (1, draw(2, 6))
    ]
