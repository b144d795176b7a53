"""The attention shapes of real models."""

from __future__ import annotations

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
        _, kv_heads, dim = MODELS[self.model]
        return 2 * self.batch * kv_heads * self.keys * dim * dtype.itemsize

    def flops(self) -> float:
        """Of plain attention; causality halves a square."""
        heads, _, dim = MODELS[self.model]
        return 4 * self.batch * heads * dim * self.keys * (self.queries or self.keys / 2)

    def tensors(
        self, dtype: torch.dtype, device: str, memory: float
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """A query, and enough keys and values to fill `memory`: one layer's would be cached."""
        heads, kv_heads, dim = MODELS[self.model]
        query = torch.randn(
            self.batch, heads, self.queries or self.keys, dim, dtype=dtype, device=device
        )
        key, value = torch.randn(
            2, self.batch, kv_heads, self.keys, dim, dtype=dtype, device=device
        )
        count = min(max(int(memory / self.kv_bytes(dtype)), 1), 128) if self.queries else 1
        return query, [(key.clone(), value.clone()) for _ in range(count)]
