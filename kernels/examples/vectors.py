"""Write the inputs of decode.cu, and the reference's result for them, one array after another."""

import sys
from pathlib import Path

import torch

import attnreal_triton as ar

BATCH, HEADS, KV_HEADS, DIM, CAPACITY, PROMPT = 2, 6, 2, 128, 1280, 100

torch.manual_seed(0)
query = torch.randn(BATCH, 1, HEADS, DIM).half()
key, value = torch.randn(2, BATCH, CAPACITY, KV_HEADS, DIM).half()
lengths = torch.tensor([300, 157], dtype=torch.int32)
layout = ar.TokenLayout.from_spans((10, 90), PROMPT).hide(torch.arange(PROMPT)[None] % 7 == 0)
expected = ar.attention_with_kvcache(
    query.double(), key.double(), value.double(),
    cache_seqlens=lengths, layout=layout, alpha=0.25, backend="reference",
)  # fmt: skip
arrays = (query, key, value, lengths, layout.roles, expected.float())
Path(sys.argv[1]).write_bytes(b"".join(array.numpy().tobytes() for array in arrays))
