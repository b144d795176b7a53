"""The kernel for few queries. Each element of K and V is read once.

The sink threshold needs the final normaliser, so the work has three phases:

    keys        |------- prompt -------|--- tail, from the first OUTPUT key ---|
    scan        K and V: online softmax    K only: the scores are kept
    reallocate                             V only: equations 4 and 5
    merge       the splits are added up, and equation 6

The first two are split over keys, by each sequence's own length. No phase needs atomics, and
neighbouring phases share a launch where a tile has one program.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import places, steps, workspace
from .places import TOP_LEFT, Span
from .steps import LOG2_E, NO_PEAK, NO_SCORE, Softmax
from .workspace import DELTA, PEAK, TOTAL, N

SMALLEST_BLOCK = tl.constexpr(16)
MERGED_STATISTICS = tl.constexpr(256)  # slots at a time, over all rows


class Tail(NamedTuple):
    """A sequence's tail, and the blocks of it that one program takes."""

    start: tl.tensor
    end: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor


class Statistics(NamedTuple):
    softmax: Softmax
    n: tl.tensor
    n_visual: tl.tensor
    delta: tl.tensor


@triton.jit
def whole_kernel(args, CFG: tl.constexpr):
    """All phases, where a tile has one program."""
    program = tl.program_id(0)  # one axis: the others end at 65,535
    scan_own(args, program, 1, CFG)
    tl.debug_barrier()  # other warps wrote what this one reads next
    if args.tail_splits > 0:
        reallocate_tail(args, program, 1, CFG)
    merge_tile(args, program, CFG)


@triton.jit
def scan_kernel(args, CFG: tl.constexpr):
    program = tl.program_id(0)
    if args.prefix_key is not None:
        tiles = tl.cdiv(args.copies * args.rows, CFG.shared_rows)
        shared = args.batch // args.copies * args.kv_heads * tiles * args.prefix_splits
        if program < shared:
            scan_prefix(args, program, tiles, CFG)
        else:
            scan_own(args, program - shared, args.own_splits, CFG)
    else:
        scan_own(args, program, args.own_splits, CFG)


@triton.jit
def tail_kernel(args, CFG: tl.constexpr):
    reallocate_tail(args, tl.program_id(0), args.tail_splits, CFG)
    if args.tail_merges != 0:
        merge_tile(args, tl.program_id(0), CFG)


@triton.jit
def merge_kernel(args, CFG: tl.constexpr):
    """The last phase alone, with a program for each row of the result."""
    results = args.queries * args.group
    merge(args, tl.program_id(0) // results, tl.program_id(0) % results, CFG)


@triton.jit
def own_tile(args, program, splits, CFG: tl.constexpr):
    """The tile, source and split of a program that serves one sequence."""
    # Tiles that read the same keys are neighbours, so that they meet in the L2 cache.
    tiles = tl.cdiv(args.rows, CFG.rows)
    head = program // tiles // splits
    sequence, kv_head = head // args.kv_heads, head % args.kv_heads
    row = program % tiles * CFG.rows + tl.arange(0, CFG.rows)
    tile = workspace.describe_tile(args, sequence, kv_head, row, CFG)
    return tile, places.own_source(args, sequence, kv_head), program // tiles % splits


@triton.jit
def own_end(args, source, CFG: tl.constexpr):
    """No query of the sequence sees a key from here on, so those may hold anything."""
    end = places.key_count(args, source.sequence)
    if CFG.causal == TOP_LEFT:
        end = tl.minimum(end, args.queries)
    return tl.maximum(end, source.offset)


@triton.jit
def share_of(blocks, split, splits):
    """The first block of a split. Splits differ by one block at most."""
    return blocks // splits * split + tl.minimum(split, blocks % splits)


@triton.jit
def scan_prefix(args, program, tiles, CFG: tl.constexpr):
    """The rows of all sequences on a prefix lie in one tile. A prefix holds no OUTPUT key."""
    BLOCK: tl.constexpr = CFG.block_keys
    split, head = program // tiles % args.prefix_splits, program // tiles // args.prefix_splits
    prompt, kv_head = head // args.kv_heads, head % args.kv_heads
    shared_row = program % tiles * CFG.shared_rows + tl.arange(0, CFG.shared_rows)
    copy = tl.minimum(shared_row // args.rows, args.copies - 1)
    row = shared_row - copy * args.rows  # spare rows fall past the last sequence's
    sequence = prompt * args.copies
    tile = workspace.describe_tile(args, sequence + copy, kv_head, row, CFG)
    source = places.Source(args.prefix_key, args.prefix_value, prompt, kv_head, split * 0, sequence)
    blocks = tl.cdiv(args.prefix_length, BLOCK)
    start = share_of(blocks, split, args.prefix_splits) * BLOCK
    end = tl.minimum(share_of(blocks, split + 1, args.prefix_splits) * BLOCK, args.prefix_length)
    if args.key_lengths is not None or CFG.causal == TOP_LEFT:
        end = tl.minimum(end, tl.max(tile.rows.reach))
    scan(args, tile, source, split, Span(start, end - start), None, BLOCK, CFG)


@triton.jit
def scan_own(args, program, splits, CFG: tl.constexpr):
    BLOCK: tl.constexpr = CFG.block_keys
    tile, source, split = own_tile(args, program, splits, CFG)
    end = own_end(args, source, CFG)
    tail_start = places.find_tail(args, source.sequence, end)
    # The unit of work is a block of K or of V: the prompt has two for every one of the tail's.
    prompt_work = 2 * tl.cdiv(tail_start - source.offset, BLOCK)
    work = prompt_work + tl.cdiv(end - tail_start, BLOCK)
    first, last = share_of(work, split, splits), share_of(work, split + 1, splits)

    start = source.offset + first // 2 * BLOCK
    stop = tl.minimum(source.offset + last // 2 * BLOCK, tail_start)
    tail = Tail(tail_start, end, tl.maximum(first - prompt_work, 0), last - prompt_work)
    scan(
        args, tile, source, args.prefix_splits + split, Span(start, stop - start), tail, BLOCK, CFG
    )


@triton.jit
def score(args, tile, queries, source, block, CFG: tl.constexpr):
    scores, is_query = steps.score(args, queries, source, block, CFG), ~tile.is_visual_row[:, None]
    if CFG.mask_is_bias:
        scores += tl.where(is_query, block.bias * LOG2_E, 0.0)
    return tl.where(block.visible & (is_query | block.is_visual), scores, NO_SCORE)


@triton.jit
def scan(args, tile, source, slot, prompt, tail, BLOCK: tl.constexpr, CFG: tl.constexpr):
    """A span of the prompt, and then some blocks of the tail. A shared prefix has no tail."""
    SHARED: tl.constexpr = tail is None
    ROWS: tl.constexpr = tile.index.shape[0]
    EDGE: tl.constexpr = CFG.causal != 0 or (SHARED and args.key_lengths is not None)
    HAS_GAPS: tl.constexpr = CFG.has_hidden or args.mask is not None or args.block_table is not None
    rows = tile.rows
    queries = places.load_queries(args, rows, rows.is_real & ~tile.is_visual_row, CFG)
    # Summing a total for each lane after the loop saves barriers, where registers allow.
    softmax = steps.start_softmax(ROWS, BLOCK if ROWS < 64 else 1)
    sums = steps.zeros(ROWS, CFG.block_value_dim)
    BY_ROW: tl.constexpr = (
        EDGE or CFG.mask_per_row or (SHARED and (CFG.roles_per_row or args.mask is not None))
    )
    counts = steps.zeros(ROWS if BY_ROW else 1, BLOCK)

    end = prompt.first + prompt.length
    # With roles by row, Triton does not see that a load waits on them, and would pipeline deeper.
    STAGES: tl.constexpr = 3 if SHARED and CFG.roles_per_row and CFG.has_hidden else None
    for first in tl.range(prompt.first, end, BLOCK, num_stages=STAGES):
        block = places.look(args, rows, source, first, end, BLOCK, CFG, EDGE, SHARED)
        scores = score(args, tile, queries, source, block, CFG)
        softmax, weights, rescale = steps.softmax_step(softmax, scores)
        sums = steps.add_values(
            weights, places.load_values(args, source, block, CFG), sums * rescale
        )
        if HAS_GAPS:
            counts += block.visible.to(tl.float32)
    n = tl.maximum(tl.minimum(rows.reach[:, None], end) - prompt.first, 0).to(tl.float32)
    if HAS_GAPS:
        n = steps.zeros(ROWS, 1)

    if not SHARED:
        prompt_peak = softmax.peak
        for index in range(tail.first_block, tail.end_block):
            first = tail.start + index * BLOCK
            block = places.look(args, rows, source, first, tail.end, BLOCK, CFG, EDGE, False)
            scores = score(args, tile, queries, source, block, CFG)
            softmax, _, _ = steps.softmax_step(softmax, scores)
            counts += block.visible.to(tl.float32)
            kept = workspace.tail_scores(args, tile, index, BLOCK, CFG)
            tl.store(kept, scores, rows.is_real[:, None])
        sums *= tl.exp2(prompt_peak - softmax.peak)

    total, n = steps.row_sum(softmax.total), n + steps.row_sum(counts)
    workspace.store_sums(args, tile, slot, sums, CFG)
    workspace.store_statistics(args, tile, slot, softmax.peak, total, n, 0.0, CFG)


@triton.jit
def merge_statistics(args, tile, slots, CFG: tl.constexpr):
    """Of the first `slots` slots. Lanes take them in turn, and are joined after the loop."""
    ROWS: tl.constexpr = tile.index.shape[0]
    LANES: tl.constexpr = MERGED_STATISTICS // ROWS
    zeros = steps.zeros(ROWS, LANES)
    lanes, n, n_visual, delta = Softmax(zeros + NO_PEAK, zeros), zeros, zeros, zeros
    for first in range(0, slots, LANES):
        slot = first + tl.arange(0, LANES)[None, :]
        exists = tile.rows.is_real[:, None] & (slot < slots)
        own = workspace.statistics(args, tile.index[:, None], slot, CFG)
        visual = workspace.statistics(args, tile.visual_index[:, None], slot, CFG)
        peaks = tl.load(own + PEAK, exists, other=NO_SCORE)
        lanes = steps.fold(lanes, peaks, tl.load(own + TOTAL, exists, other=0.0))
        n += tl.load(own + N, exists, other=0.0)
        delta += tl.load(own + DELTA, exists, other=0.0)  # always at the final peak
        n_visual += tl.load(visual + TOTAL, exists, other=0.0)
    softmax = steps.close_softmax(args, tile.rows, steps.join_lanes(lanes))
    # A visual row's weights stay 1 whatever the head's sink logit is.
    softmax = Softmax(tl.where(tile.is_visual_row[:, None], 0.0, softmax.peak), softmax.total)
    return Statistics(softmax, steps.row_sum(n), steps.row_sum(n_visual), steps.row_sum(delta))


@triton.jit
def reallocate_tail(args, program, splits, CFG: tl.constexpr):
    BLOCK: tl.constexpr = CFG.block_keys
    tile, source, split = own_tile(args, program, splits, CFG)
    end = own_end(args, source, CFG)
    tail_start = places.find_tail(args, source.sequence, end)
    blocks = tl.cdiv(end - tail_start, BLOCK)
    scored = tl.cdiv(end - tail_start, SMALLEST_BLOCK) * SMALLEST_BLOCK  # whole blocks are kept
    scanned = args.prefix_splits + args.own_splits
    whole = merge_statistics(args, tile, scanned, CFG)
    rule = steps.make_rule(args, source.sequence, whole.softmax, whole.n, whole.n_visual, CFG)

    delta, sums = steps.zeros(CFG.rows, BLOCK), steps.zeros(CFG.rows, CFG.block_value_dim)
    last = share_of(blocks, split + 1, splits)
    for index in range(share_of(blocks, split, splits), last):
        first = tail_start + index * BLOCK
        block = places.look(args, tile.rows, source, first, end, BLOCK, CFG, False, False)
        kept = workspace.tail_scores(args, tile, index, BLOCK, CFG)
        was_kept = tile.rows.is_real[:, None] & (index * BLOCK + tl.arange(0, BLOCK) < scored)
        scores = tl.load(kept, was_kept, other=NO_SCORE)
        weights, recycled = steps.reallocate(scores, block, rule)
        sums = steps.add_values(weights, places.load_values(args, source, block, CFG), sums)
        delta += recycled

    slot = scanned + split
    workspace.store_sums(args, tile, slot, sums, CFG)
    workspace.store_statistics(args, tile, slot, rule.peak, 0.0, 0.0, steps.row_sum(delta), CFG)


@triton.jit
def merge_tile(args, head, CFG: tl.constexpr):
    tl.debug_barrier()  # other warps wrote what this one reads next
    for first in range(0, args.queries * args.group, CFG.merged_rows):
        merge(args, head, first, CFG)


@triton.jit
def merge(args, head, first, CFG: tl.constexpr):
    """Write the results from `first` on of one sequence and KV head."""
    row = workspace.query_row(args, first + tl.arange(0, CFG.merged_rows), CFG)
    tile = workspace.describe_tile(args, head // args.kv_heads, head % args.kv_heads, row, CFG)
    slots = workspace.slot_count(args)
    whole = merge_statistics(args, tile, slots, CFG)
    share = steps.visual_share(whole.delta, whole.n_visual)

    # Tensors are [slots, rows, columns]: several slots go at once, so that their loads overlap.
    # Warps take a row each; with one row they take slots, and add them up after the loop.
    index, visual_index = tile.index[None, :, None], tile.visual_index[None, :, None]
    columns = tl.arange(0, CFG.block_value_dim)[None, None, :]
    LANES: tl.constexpr = CFG.merged_splits if CFG.merged_rows == 1 else 1
    sums = tl.zeros([LANES, index.shape[1], columns.shape[2]], tl.float32)
    for start in range(0, slots, CFG.merged_splits):
        slot = start + tl.arange(0, CFG.merged_splits)[:, None, None]
        exists = tile.rows.is_real[None, :, None] & (slot < slots)
        peaks = tl.load(workspace.statistics(args, index, slot, CFG) + PEAK, exists, other=NO_SCORE)
        own = tl.load(workspace.sums(args, index, slot, CFG) + columns, exists, other=0.0)
        visual = tl.load(workspace.sums(args, visual_index, slot, CFG) + columns, exists, other=0.0)
        parts = own * tl.exp2(peaks - whole.softmax.peak) + share * visual  # (6)
        sums += parts if CFG.merged_rows == 1 else tl.sum(parts, 0, keep_dims=True)
    places.store_result(args, tile.rows, tl.sum(sums, 0) / whole.softmax.total, CFG)
