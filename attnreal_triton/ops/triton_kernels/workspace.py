"""The decode kernel's rows, and the memory through which its phases pass their results.

Each query has a row for each head of its GQA group, and then a *visual row*. That one has q = 0
and sees only visual keys, so the ordinary loop gives it a weight of 1 on each: its total is n_v,
and its sums are those of the visual values. Under a mask that differs by head, each head has one.

Every row has a slot for each split of each phase, and room for the scores of its tail.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import places, schedule

STATISTICS = tl.constexpr(schedule.STATISTICS)
PEAK, TOTAL, N, DELTA = map(tl.constexpr, range(schedule.STATISTICS))
SCORE_UNIT = tl.constexpr(schedule.SCORE_UNIT)


class Tile(NamedTuple):
    rows: places.Rows
    is_visual_row: tl.tensor
    index: tl.tensor  # of each row in the workspace
    visual_index: tl.tensor  # of the visual row that goes with it


@triton.jit
def heads_per_visual_row(args, CFG: tl.constexpr):
    return 1 if CFG.mask_per_head else args.group


@triton.jit
def describe_tile(args, sequence, kv_head, row, CFG: tl.constexpr):
    """`row` counts within a sequence and KV head; from `args.rows` on, rows are not real."""
    heads = heads_per_visual_row(args, CFG)
    bundle, place = row // (heads + 1), row % (heads + 1)
    if CFG.mask_per_head:
        query, member = bundle // args.group, bundle % args.group
    else:
        query, member = bundle, tl.minimum(place, heads - 1)
    rows = places.describe_rows(args, sequence, kv_head, query, member, CFG)
    index = (sequence * args.kv_heads + kv_head) * args.rows + row
    return Tile(rows, place == heads, index, index - place + heads)


@triton.jit
def query_row(args, result, CFG: tl.constexpr):
    """The row of a result, which is counted without the visual rows."""
    return result + result // heads_per_visual_row(args, CFG)


@triton.jit
def slot_count(args):
    return args.prefix_splits + args.own_splits + args.tail_splits


@triton.jit
def row_start(args, index, CFG: tl.constexpr):
    size = slot_count(args) * (STATISTICS + CFG.block_value_dim)
    return args.workspace + index.to(tl.int64) * (size + args.tail_size // SCORE_UNIT * SCORE_UNIT)


@triton.jit
def statistics(args, index, slot, CFG: tl.constexpr):
    """Add PEAK, TOTAL, N or DELTA."""
    return row_start(args, index, CFG) + slot * STATISTICS


@triton.jit
def sums(args, index, slot, CFG: tl.constexpr):
    """Add the column."""
    start = row_start(args, index, CFG) + slot_count(args) * STATISTICS
    return start + slot * CFG.block_value_dim


@triton.jit
def tail_scores(args, tile, block, BLOCK: tl.constexpr, CFG: tl.constexpr):
    start = sums(args, tile.index, slot_count(args), CFG) + block * BLOCK
    return start[:, None] + tl.arange(0, BLOCK)[None, :]


@triton.jit
def store_sums(args, tile, slot, values, CFG: tl.constexpr):
    pointers = sums(args, tile.index, slot, CFG)[:, None] + tl.arange(0, CFG.block_value_dim)
    tl.store(pointers, values, tile.rows.is_real[:, None])


@triton.jit
def store_statistics(args, tile, slot, peak, total, n, delta, CFG: tl.constexpr):
    pointers, is_real = statistics(args, tile.index, slot, CFG)[:, None], tile.rows.is_real[:, None]
    tl.store(pointers + PEAK, peak, is_real)
    tl.store(pointers + TOTAL, total, is_real)
    tl.store(pointers + N, n, is_real)
    tl.store(pointers + DELTA, delta, is_real)
