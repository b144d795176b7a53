"""The kernel for many queries: teacher forcing, drafts, later chat turns and masked prefill.

Up to the first OUTPUT key it is FlashAttention, and a tile that ends there does no more. A tile
that goes on scores the tail once for the normaliser and once more to reallocate, then sums the
visual values. Nothing of size queries x keys is stored.

Each pass runs twice: over the blocks that every row sees whole, then over the EDGE, where rows
end at different keys. The edge is short, so it takes small blocks and no pipeline, which leaves
the registers to the long loops.
"""

import triton
import triton.language as tl

from . import steps
from .steps import NO_SCORE

SMALLEST_SHARE = tl.constexpr(2.0**-60)
EDGE_KEYS = tl.constexpr(16)


@triton.jit
def tiled_kernel(args, CFG: tl.constexpr):
    program = tl.program_id(0)  # one axis: the others end at 65,535
    tiles = tl.cdiv(args.queries * args.group, CFG.rows)
    sequence, kv_head = program // tiles // args.kv_heads, program // tiles % args.kv_heads
    index = tiles - 1 - program % tiles  # under causality the last tiles are longest: go first
    row = index * CFG.rows + tl.arange(0, CFG.rows)
    rows = steps.describe_rows(args, sequence, kv_head, row, CFG)
    end = tl.max(tl.where(rows[3], rows[4], 0))
    common_end = tl.minimum(tl.min(rows[4]), end)  # every row sees this far
    tile = (rows, steps.load_queries(args, rows, CFG), (sequence, kv_head, args.prefix_length))

    peak, total = steps.per_row(NO_SCORE, CFG.rows), steps.per_row(0.0, CFG.rows)
    sums = steps.zeros(CFG.rows, CFG.block_value_dim)
    tail_start = tl.minimum(args.tail_start, end)
    edge = whole_blocks(tl.minimum(common_end, tail_start), CFG)
    peak, total, sums = attend_prompt(args, tile, 0, edge, peak, total, sums, CFG, False)
    peak, total, sums = attend_prompt(args, tile, edge, tail_start, peak, total, sums, CFG, True)

    prompt_peak = peak
    edge = tail_start + whole_blocks(tl.maximum(common_end - tail_start, 0), CFG)
    peak, total = normalise_tail(args, tile, tail_start, edge, peak, total, CFG, False)
    peak, total = normalise_tail(args, tile, edge, end, peak, total, CFG, True)
    n, n_visual = steps.per_row(0.0, CFG.rows), steps.per_row(0.0, CFG.rows)
    if tail_start < end:
        n, n_visual = count_visible(args, tile, 0, common_end, n, n_visual, CFG, False)
        n, n_visual = count_visible(args, tile, common_end, end, n, n_visual, CFG, True)
    peak, total, limit, share = steps.close_softmax(args, rows, peak, total, n, n_visual, CFG)
    sums *= tl.exp2(prompt_peak - peak)[:, None]

    delta = steps.per_row(0.0, CFG.rows)
    rule = (peak, limit, share)
    sums, delta = attend_tail(args, tile, tail_start, edge, rule, sums, delta, CFG, False)
    sums, delta = attend_tail(args, tile, edge, end, rule, sums, delta, CFG, True)

    if tl.max(delta) > 0:  # (6)
        # Counting in units of each visual key's share keeps the weights at exactly 1, which half
        # precision can hold, and needs no second accumulator.
        unit = tl.maximum(delta / tl.maximum(n_visual, 1.0), SMALLEST_SHARE)[:, None]
        visual_end = tl.minimum(args.visual_end, end)
        sums = add_visual(args, tile, args.visual_start, visual_end, sums / unit, CFG) * unit
    steps.store_result(args, rows, tl.arange(0, CFG.block_value_dim), sums / total[:, None], CFG)


@triton.jit
def whole_blocks(keys, CFG: tl.constexpr):
    return keys // CFG.block_keys * CFG.block_keys


@triton.jit
def look(args, tile, first, end, BLOCK: tl.constexpr, CFG: tl.constexpr, EDGE: tl.constexpr):
    return steps.look(args, tile[0], tile[2][0], first + tl.arange(0, BLOCK), end, CFG, EDGE, False)


@triton.jit
def score(args, tile, first, seen, CFG: tl.constexpr, EDGE: tl.constexpr):
    EXCLUDE: tl.constexpr = (
        EDGE or CFG.has_hidden or args.mask is not None or args.block_table is not None
    )
    return steps.score(args, tile[1], args.key, tile[2], first, seen, CFG, EXCLUDE)


@triton.jit
def load_values(args, tile, first, seen, CFG: tl.constexpr):
    columns = tl.arange(0, CFG.block_value_dim)
    return steps.load_keys_or_values(
        args, args.value, tile[2], first, seen[3], columns, CFG.value_dim
    )


@triton.jit
def attend_prompt(args, tile, start, end, peak, total, sums, CFG: tl.constexpr, EDGE: tl.constexpr):
    BLOCK: tl.constexpr = EDGE_KEYS if EDGE else CFG.block_keys
    for first in tl.range(start, end, BLOCK, num_stages=1 if EDGE else CFG.stages):
        seen = look(args, tile, first, end, BLOCK, CFG, EDGE)
        scores = score(args, tile, first, seen, CFG, EDGE)
        weights, rescale, peak, total = steps.softmax_step(scores, peak, total)
        sums = steps.add_values(weights, load_values(args, tile, first, seen, CFG), sums * rescale)
    return peak, total, sums


@triton.jit
def normalise_tail(args, tile, start, end, peak, total, CFG: tl.constexpr, EDGE: tl.constexpr):
    BLOCK: tl.constexpr = EDGE_KEYS if EDGE else CFG.block_keys
    for first in tl.range(start, end, BLOCK, num_stages=1 if EDGE else CFG.stages):
        seen = look(args, tile, first, end, BLOCK, CFG, EDGE)
        _, _, peak, total = steps.softmax_step(
            score(args, tile, first, seen, CFG, EDGE), peak, total
        )
    return peak, total


@triton.jit
def count_visible(args, tile, start, end, n, n_visual, CFG: tl.constexpr, EDGE: tl.constexpr):
    BY_ROW: tl.constexpr = EDGE or CFG.mask_per_row
    BLOCK: tl.constexpr = EDGE_KEYS if BY_ROW else 1024  # one row of roles can be long
    for first in range(start, end, BLOCK):
        roles, visible, _, _ = look(args, tile, first, end, BLOCK, CFG, EDGE)
        visual = visible & (roles == steps.VISUAL)
        n += tl.sum(visible.to(tl.float32), 1 if BY_ROW else None)
        n_visual += tl.sum(visual.to(tl.float32), 1 if BY_ROW else None)
    return n, n_visual


@triton.jit
def attend_tail(args, tile, start, end, rule, sums, delta, CFG: tl.constexpr, EDGE: tl.constexpr):
    BLOCK: tl.constexpr = EDGE_KEYS if EDGE else CFG.block_keys
    peak, limit, share = rule
    for first in tl.range(start, end, BLOCK, num_stages=1 if EDGE else CFG.stages):
        seen = look(args, tile, first, end, BLOCK, CFG, EDGE)
        scores = score(args, tile, first, seen, CFG, EDGE)
        weights, delta = steps.reallocate_step(scores, seen[0], peak, limit, share, delta)
        sums = steps.add_values(weights, load_values(args, tile, first, seen, CFG), sums)
    return sums, delta


@triton.jit
def add_visual(args, tile, start, end, sums, CFG: tl.constexpr):
    for first in range(start, end, CFG.block_keys):
        seen = look(args, tile, first, end, CFG.block_keys, CFG, True)
        values = load_values(args, tile, first, seen, CFG)
        sums = steps.add_visual_values(seen[0], seen[1], values, sums)
    return sums
