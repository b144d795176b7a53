"""A few small calls that between them launch every Triton kernel, for compute-sanitizer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import attnreal_triton as ar


def run(device: str) -> list[Tensor]:
    def tensor(*shape: int) -> Tensor:
        return torch.randn(*shape, 80, dtype=torch.float16, device=device)  # a padded head dim

    layout = ar.TokenLayout.from_spans((5, 90), 101).hide(torch.arange(101)[None] == 40)
    method: dict[str, Any] = {"layout": layout, "alpha": 0.5, "backend": "triton"}
    results = []
    for queries, keys, prefix in (
        (1, 130, 0),
        (1, 333, 0),
        (1, 1111, 0),
        (3, 77, 101),
        (50, 150, 0),
    ):
        key, value, shared = tensor(2, 1, keys), tensor(2, 1, keys), tensor(1, 1, prefix)
        results.append(
            ar.scaled_dot_product_attention(
                tensor(2, 3, queries), key, value, enable_gqa=True,
                prefix=(shared, shared) if prefix else None, **method,
            )
        )  # fmt: skip
    table = torch.randperm(40, device=device).view(2, 20)
    results.append(
        ar.attention_with_kvcache(
            tensor(2, 1, 3), tensor(40, 16, 1), tensor(40, 16, 1),
            cache_seqlens=torch.tensor([317, 0]), block_table=table, **method,
        )
    )  # fmt: skip
    return results


if __name__ == "__main__":
    assert all(result.isfinite().all() for result in run("cuda"))
