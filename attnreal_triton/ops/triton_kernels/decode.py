"""The kernel for few queries. Each element of K and V is read once.

The sink threshold needs the final normaliser, so the work has two phases:

    keys     |------- prompt -------|--- tail, from the first OUTPUT key ---|
    scan     K and V: online softmax    K only: the scores are kept              split over keys
    finish                              V only: threshold, reallocate, add       split over V's dim

Neither phase needs atomics. Where the keys are not split, one launch runs both.

The workspace holds, for each row and split, the weighted sum, the visual sum and four numbers
(peak, total, n, n_v); then each row's tail scores. The launcher starts the tail, and every split,
a multiple of TAIL_UNIT keys into the sequence's own keys.
"""

import triton
import triton.language as tl

from . import arguments, steps
from .steps import NO_SCORE

STATISTICS = tl.constexpr(arguments.STATISTICS)
TAIL_UNIT = tl.constexpr(arguments.TAIL_UNIT)


@triton.jit
def decode_kernel(args, CFG: tl.constexpr):
    program = tl.program_id(0)  # one axis: the others end at 65,535
    if CFG.scans:
        if args.prefix_key is not None:
            tiles = tl.cdiv(args.copies * args.queries * args.group, CFG.shared_rows)
            shared = args.batch // args.copies * args.kv_heads * tiles * args.prefix_splits
            if program < shared:
                scan_prefix(args, program, tiles, CFG)
            else:
                scan_own(args, program - shared, CFG)
        else:
            scan_own(args, program, CFG)
    if CFG.scans and CFG.finishes:
        tl.debug_barrier()  # other warps wrote what this one reads next
    if CFG.finishes:
        finish(args, program, CFG)


@triton.jit
def workspace_rows(args, sequence, kv_head, row, CFG: tl.constexpr):
    """Where each row keeps its splits, and where its tail scores."""
    rows_per_head = args.queries * args.group
    index = (sequence.to(tl.int64) * args.kv_heads + kv_head) * rows_per_head + row
    all_rows = args.batch.to(tl.int64) * args.kv_heads * rows_per_head
    row_size = (args.prefix_splits + args.own_splits) * (2 * CFG.block_value_dim + STATISTICS)
    tail_size = tl.cdiv(args.keys - args.tail_start, TAIL_UNIT) * TAIL_UNIT
    return (
        args.workspace + index * row_size,
        args.workspace + all_rows * row_size + index * tail_size,
    )


@triton.jit
def own_tile(args, tile, CFG: tl.constexpr):
    """(sequence, KV head, rows) of a tile that holds rows of one sequence."""
    tiles = tl.cdiv(args.queries * args.group, CFG.rows)
    row = tile % tiles * CFG.rows + tl.arange(0, CFG.rows)
    return tile // tiles // args.kv_heads, tile // tiles % args.kv_heads, row


@triton.jit
def scan_prefix(args, program, tiles, CFG: tl.constexpr):
    """The queries of all sequences on a prefix are rows of one tile."""
    # Tiles that read the same keys are neighbours, so that they meet in the L2 cache.
    split, head = program // tiles % args.prefix_splits, program // tiles // args.prefix_splits
    prompt, kv_head = head // args.kv_heads, head % args.kv_heads
    rows_per_head = args.queries * args.group
    shared_row = program % tiles * CFG.shared_rows + tl.arange(0, CFG.shared_rows)
    copy = tl.minimum(shared_row // rows_per_head, args.copies - 1)
    row = shared_row - copy * rows_per_head  # spare rows fall past the last sequence's queries
    rows = steps.describe_rows(args, prompt * args.copies + copy, kv_head, row, CFG)
    start = split * args.prefix_chunk
    end = tl.minimum(tl.minimum(start + args.prefix_chunk, args.prefix_length), tl.max(rows[4]))
    scan(
        args, rows, row, prompt * args.copies, args.prefix_key, args.prefix_value,
        (prompt, kv_head, start * 0), split, start, end, CFG, True,
    )  # fmt: skip


@triton.jit
def scan_own(args, program, CFG: tl.constexpr):
    split = program % args.own_splits
    sequence, kv_head, row = own_tile(args, program // args.own_splits, CFG)
    rows = steps.describe_rows(args, sequence, kv_head, row, CFG)
    start = args.prefix_length + split * args.own_chunk
    end = tl.minimum(start + args.own_chunk, tl.max(rows[4]))
    scan(
        args, rows, row, sequence, args.key, args.value,
        (sequence, kv_head, args.prefix_length), args.prefix_splits + split, start, end, CFG, False,
    )  # fmt: skip


@triton.jit
def count_keys(scores, roles, counts):
    """n in the low half of each counter and n_v in the high half, summed after the loop."""
    return counts + tl.where(scores > NO_SCORE, tl.where(roles == steps.VISUAL, 0x10001, 1), 0)


@triton.jit
def scan(
    args, rows, row, sequence, key, value, place, split, start, end,
    CFG: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = row.shape[0]
    EDGE: tl.constexpr = SHARED or CFG.causal != 0
    is_real = rows[3]
    queries = steps.load_queries(args, rows, CFG)
    columns = tl.arange(0, CFG.block_value_dim)
    block = tl.arange(0, CFG.block_keys)
    peak, total = steps.per_row(NO_SCORE, ROWS), steps.per_row(0.0, ROWS)
    counts = steps.zeros(ROWS, CFG.block_keys).to(tl.int32)
    sums = steps.zeros(ROWS, CFG.block_value_dim)
    visual_sums = steps.zeros(ROWS, CFG.block_value_dim)

    prompt_end = tl.minimum(end, args.tail_start)
    for first in range(start, prompt_end, CFG.block_keys):
        keys = first + block
        seen = steps.look(args, rows, sequence, keys, prompt_end, CFG, EDGE, SHARED)
        scores = steps.score(args, queries, key, place, first, seen, CFG, True)
        weights, rescale, peak, total = steps.softmax_step(scores, peak, total)
        counts = count_keys(scores, seen[0], counts)
        values = steps.load_keys_or_values(
            args, value, place, first, seen[3], columns, CFG.value_dim
        )
        sums = steps.add_values(weights, values, sums * rescale)
        visual_sums = steps.add_visual_values(seen[0], scores > NO_SCORE, values, visual_sums)

    splits, tail_scores = workspace_rows(args, rows[0], place[1], row, CFG)
    slot = splits + split * (2 * CFG.block_value_dim + STATISTICS)
    tl.store(slot[:, None] + CFG.block_value_dim + columns[None, :], visual_sums, is_real[:, None])

    if not SHARED:  # a prefix holds no OUTPUT key
        prompt_peak = peak
        for first in range(tl.maximum(start, args.tail_start), end, CFG.block_keys):
            keys = first + block
            seen = steps.look(args, rows, sequence, keys, end, CFG, EDGE, False)
            scores = steps.score(args, queries, key, place, first, seen, CFG, True)
            _, _, peak, total = steps.softmax_step(scores, peak, total)
            counts = count_keys(scores, seen[0], counts)
            offsets = tl.multiple_of(first - args.tail_start, 16) + block
            tl.store(tail_scores[:, None] + offsets[None, :], scores, is_real[:, None])
        sums *= tl.exp2(prompt_peak - steps.finite(peak))[:, None]

    tl.store(slot[:, None] + columns[None, :], sums, is_real[:, None])
    statistics = slot + 2 * CFG.block_value_dim
    tl.store(statistics, peak, is_real)
    tl.store(statistics + 1, total, is_real)
    tl.store(statistics + 2, tl.sum(counts & 0xFFFF, 1).to(tl.float32), is_real)
    tl.store(statistics + 3, tl.sum(counts >> 16, 1).to(tl.float32), is_real)


@triton.jit
def merge_statistics(splits, count, is_real, CFG: tl.constexpr):
    """The log-sum-exp merge: (peak, total, n, n_v). Lanes take splits in turn, then combine."""
    zeros = steps.zeros(CFG.rows, CFG.block_splits)
    peaks, totals, n, n_visual = zeros + NO_SCORE, zeros, zeros, zeros
    for first in range(0, count, CFG.block_splits):
        split = first + tl.arange(0, CFG.block_splits)[None, :]
        exists = is_real[:, None] & (split < count)
        statistics = splits[:, None] + split * (2 * CFG.block_value_dim + STATISTICS)
        statistics += 2 * CFG.block_value_dim
        split_peaks = tl.load(statistics, exists, other=NO_SCORE)
        base = steps.finite(tl.maximum(peaks, split_peaks))
        totals *= tl.exp2(peaks - base)
        totals += tl.load(statistics + 1, exists, other=0.0) * tl.exp2(split_peaks - base)
        peaks = tl.maximum(peaks, split_peaks)
        n += tl.load(statistics + 2, exists, other=0.0)
        n_visual += tl.load(statistics + 3, exists, other=0.0)
    peak = tl.max(peaks, 1)
    total = tl.sum(totals * tl.exp2(peaks - steps.finite(peak)[:, None]), 1)
    return peak, total, tl.sum(n, 1), tl.sum(n_visual, 1)


@triton.jit
def merge_sums(splits, count, is_real, peak, visual_share, columns, CFG: tl.constexpr):
    """What the prompt adds to the result. Several splits go at once, so that loads overlap."""
    sums = steps.zeros(CFG.rows, CFG.value_slice)
    for first in range(0, count, CFG.block_splits):
        split = first + tl.arange(0, CFG.block_splits)[None, :, None]
        exists = is_real[:, None, None] & (split < count)
        slots = splits[:, None, None] + split * (2 * CFG.block_value_dim + STATISTICS)
        peaks = tl.load(slots + 2 * CFG.block_value_dim, exists, other=NO_SCORE)
        slots += columns[None, None, :]
        parts = tl.load(slots, exists, other=0.0) * tl.exp2(peaks - peak[:, None, None])
        parts += (
            tl.load(slots + CFG.block_value_dim, exists, other=0.0) * visual_share[:, None, None]
        )
        sums += tl.sum(parts, 1)
    return sums


@triton.jit
def finish(args, program, CFG: tl.constexpr):
    SLICES: tl.constexpr = (CFG.value_dim + CFG.value_slice - 1) // CFG.value_slice
    columns = program % SLICES * CFG.value_slice + tl.arange(0, CFG.value_slice)
    sequence, kv_head, row = own_tile(args, program // SLICES, CFG)
    rows = steps.describe_rows(args, sequence, kv_head, row, CFG)
    is_real, end = rows[3], tl.max(rows[4])
    splits, tail_scores = workspace_rows(args, sequence, kv_head, row, CFG)
    count = args.prefix_splits + args.own_splits
    peak, total, n, n_visual = merge_statistics(splits, count, is_real, CFG)
    peak, total, limit, share = steps.close_softmax(args, rows, peak, total, n, n_visual, CFG)

    delta = steps.per_row(0.0, CFG.rows)
    sums = steps.zeros(CFG.rows, CFG.value_slice)
    visual_sums = steps.zeros(CFG.rows, CFG.value_slice)  # a later turn may bring another image
    place = (sequence, kv_head, args.prefix_length)
    scored = tl.cdiv(end - args.tail_start, 16) * 16  # the scan writes whole blocks
    for first in range(0, end - args.tail_start, CFG.block_keys):
        offsets = first + tl.arange(0, CFG.block_keys)
        keys = args.tail_start + offsets
        was_scored = is_real[:, None] & (offsets[None, :] < scored)
        scores = tl.load(tail_scores[:, None] + offsets[None, :], was_scored, other=NO_SCORE)
        roles, _, _, in_use = steps.look(args, rows, sequence, keys, end, CFG, False, False)
        weights, delta = steps.reallocate_step(scores, roles, peak, limit, share, delta)
        values = steps.load_keys_or_values(
            args, args.value, place, args.tail_start + first, in_use, columns, CFG.value_dim
        )
        sums = steps.add_values(weights, values, sums)
        visual_sums = steps.add_visual_values(roles, scores > NO_SCORE, values, visual_sums)

    visual_share = delta / tl.maximum(n_visual, 1.0)  # (6)
    sums += visual_share[:, None] * visual_sums
    sums += merge_sums(splits, count, is_real, peak, visual_share, columns, CFG)
    steps.store_result(args, rows, columns, sums / total[:, None], CFG)
