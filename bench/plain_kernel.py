"""FlashAttention's loop in Triton, with no mitigation: the yardstick for instruction counts."""

from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from attnreal_triton.ops.triton_kernels import build
from attnreal_triton.ops.triton_kernels.arguments import Config
from attnreal_triton.ops.triton_kernels.settings import Hardware


@triton.jit
def load(data, stride, first, exists, DIM: tl.constexpr):
    within = tl.arange(0, exists.shape[0])[:, None] * stride + tl.arange(0, DIM)[None, :]
    return tl.load(data + tl.cast(first, tl.int64) * stride + within, exists[:, None], other=0.0)


@triton.jit
def plain_kernel(
    query, key, value, out, key_stride, value_stride, keys, scale,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, IS_DECODE: tl.constexpr,
):  # fmt: skip
    """A decode loop masks the keys past the end. It sums its total as ours does."""
    dims, block = tl.arange(0, DIM)[None, :], tl.arange(0, BLOCK)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * DIM + dims
    queries = tl.load(query + rows)
    peak = tl.full([ROWS, 1], float("-inf"), tl.float32)
    BY_LANE: tl.constexpr = IS_DECODE and ROWS < 64
    total = tl.zeros([ROWS, BLOCK if BY_LANE else 1], tl.float32)
    sums = tl.zeros([ROWS, DIM], tl.float32)
    for first in range(tl.program_id(1) * BLOCK, keys, BLOCK):
        exists = first + block < keys
        scores = tl.dot(queries, tl.trans(load(key, key_stride, first, exists, DIM))) * scale
        if IS_DECODE:
            scores = tl.where(exists[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, rescale, peak = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak), new_peak
        total = total * rescale + (weights if BY_LANE else tl.sum(weights, 1, keep_dims=True))
        values = load(value, value_stride, first, exists, DIM)
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale)
    tl.store(out + rows, (sums / tl.sum(total, 1, keep_dims=True)).to(tl.bfloat16))


def built_like(config: Config, hardware: Hardware) -> Any:
    """With the tiles, warps, stages and registers of one of our kernels, in bfloat16."""
    constants = {
        "ROWS": config.shared_rows or config.rows,
        "BLOCK": config.block_keys,
        "DIM": config.block_dim,
        "IS_DECODE": config.kernel != "tiled",
    }
    kinds = [*["*bf16"] * 4, *["i32"] * 3, "fp32", *["constexpr"] * len(constants)]
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(6)}
    signature = dict(zip(plain_kernel.arg_names, kinds, strict=True))
    source = ASTSource(plain_kernel, signature, constants, aligned)
    return build.compile_kernel(source, config, hardware)
