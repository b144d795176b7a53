"""The kernel for many queries: teacher forcing, later chat turns and masked prefill.

Up to the first OUTPUT key it is FlashAttention, and a tile that ends there does no more. A tile
that goes on scores the tail once for the normaliser and once more to reallocate, then sums the
visual values. Nothing of size queries x keys is stored.

The prompt's blocks that every row sees whole take a plain loop with no mask. The other passes are
short or rare, so they take smaller blocks, which leaves the registers to that loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import places, steps
from .steps import LOG2_E, NO_SCORE

COUNTED_TOGETHER = tl.constexpr(1024)  # where all rows see the same keys


class Tile(NamedTuple):
    rows: places.Rows
    source: places.Source
    queries: tl.tensor


@triton.jit
def tiled_kernel(args, CFG: tl.constexpr):
    program = tl.program_id(0)  # one axis: the others end at 65,535
    tiles = tl.cdiv(args.queries * args.group, CFG.rows)
    sequence, kv_head = program // tiles // args.kv_heads, program // tiles % args.kv_heads
    index = tiles - 1 - program % tiles  # under causality the last tiles are longest: go first
    row = index * CFG.rows + tl.arange(0, CFG.rows)
    rows = places.describe_rows(args, sequence, kv_head, row // args.group, row % args.group, CFG)
    source = places.own_source(args, sequence, kv_head)
    tile = Tile(rows, source, places.load_queries(args, rows, rows.is_real, CFG))
    end = tl.max(tl.where(rows.is_real, rows.reach, 0))
    common_end = tl.minimum(tl.min(rows.reach), end)  # every row sees this far
    tail_start = places.find_tail(args, sequence, end)

    softmax, sums = steps.start_softmax(CFG.rows, 1), steps.zeros(CFG.rows, CFG.block_value_dim)
    edge = tl.minimum(common_end, tail_start) // CFG.block_keys * CFG.block_keys
    softmax, sums = attend_prompt(args, tile, 0, edge, softmax, sums, CFG.block_keys, CFG, False)
    softmax, sums = attend_prompt(
        args, tile, edge, tail_start, softmax, sums, CFG.short_block, CFG, True
    )
    prompt_peak = softmax.peak
    for first in range(tail_start, end, CFG.short_block):
        block = look(args, tile, first, end, CFG.short_block, CFG, True)
        softmax, _, _ = steps.softmax_step(softmax, score(args, tile, block, CFG, True))
    softmax = steps.close_softmax(args, rows, softmax)
    sums *= tl.exp2(prompt_peak - softmax.peak)
    if tail_start < end:
        sums = add_tail(args, tile, tail_start, common_end, end, softmax, sums, CFG)
    places.store_result(args, rows, sums / softmax.total, CFG)


@triton.jit
def look(args, tile, first, end, BLOCK: tl.constexpr, CFG: tl.constexpr, EDGE: tl.constexpr):
    return places.look(args, tile.rows, tile.source, first, end, BLOCK, CFG, EDGE, False)


@triton.jit
def score(args, tile, block, CFG: tl.constexpr, EDGE: tl.constexpr):
    scores = steps.score(args, tile.queries, tile.source, block, CFG)
    if CFG.mask_is_bias:
        scores += block.bias * LOG2_E
    if EDGE or CFG.has_hidden or args.mask is not None or args.block_table is not None:
        scores = tl.where(block.visible, scores, NO_SCORE)
    return scores


@triton.jit
def attend_prompt(
    args, tile, start, end, softmax, sums,
    BLOCK: tl.constexpr, CFG: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, BLOCK):
        block = look(args, tile, first, end, BLOCK, CFG, EDGE)
        softmax, weights, rescale = steps.softmax_step(softmax, score(args, tile, block, CFG, EDGE))
        values = places.load_values(args, tile.source, block, CFG)
        sums = steps.add_values(weights, values, sums * rescale)
    return softmax, sums


@triton.jit
def count_visible(args, tile, start, end, n, n_visual, CFG: tl.constexpr, EDGE: tl.constexpr):
    BY_ROW: tl.constexpr = EDGE or CFG.mask_per_row
    BLOCK: tl.constexpr = 16 if BY_ROW else COUNTED_TOGETHER
    for first in range(start, end, BLOCK):
        block = look(args, tile, first, end, BLOCK, CFG, EDGE)
        visual = block.visible & block.is_visual
        n += tl.sum(block.visible.to(tl.float32), 1 if BY_ROW else None)
        n_visual += tl.sum(visual.to(tl.float32), 1 if BY_ROW else None)
    return n, n_visual


@triton.jit
def add_tail(args, tile, tail_start, common_end, end, softmax, sums, CFG: tl.constexpr):
    BLOCK: tl.constexpr = CFG.short_block
    none = tl.zeros(tile.rows.reach.shape, tl.float32)
    n, n_visual = count_visible(args, tile, 0, common_end, none, none, CFG, False)
    n, n_visual = count_visible(args, tile, common_end, end, n, n_visual, CFG, True)
    rule = steps.make_rule(args, tile.source.sequence, softmax, n[:, None], n_visual[:, None], CFG)

    delta = steps.zeros(CFG.rows, 1)
    for first in range(tail_start, end, BLOCK):
        block = look(args, tile, first, end, BLOCK, CFG, True)
        weights, recycled = steps.reallocate(score(args, tile, block, CFG, True), block, rule)
        sums = steps.add_values(weights, places.load_values(args, tile.source, block, CFG), sums)
        delta += steps.row_sum(recycled)

    # Ones on each row's visual keys sum their values on the tensor cores.
    visual_sums = steps.zeros(CFG.rows, CFG.block_value_dim)
    visual_end = tl.where(tl.max(delta) > 0, tl.minimum(args.visual_end, end), 0)
    for first in range(args.visual_start, visual_end, BLOCK):
        block = look(args, tile, first, visual_end, BLOCK, CFG, True)
        visual = tl.where(block.visible & block.is_visual, 1.0, 0.0)
        values = places.load_values(args, tile.source, block, CFG)
        visual_sums = steps.add_values(visual, values, visual_sums)
    return sums + steps.visual_share(delta, n_visual[:, None]) * visual_sums  # (6)
