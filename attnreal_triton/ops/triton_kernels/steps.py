"""The steps that every kernel shares: addressing, scoring, softmax and reallocation.

A tile's rows are (query, head in the GQA group) pairs that read the same keys. Facts about keys
stay `[1, keys]` until a mask makes them differ by row. Scores are in base 2, and -inf where the key
is not visible. Offsets between tiles are 64-bit.
"""

import triton
import triton.language as tl

from ... import reference
from .. import call

HIDDEN = tl.constexpr(call.HIDDEN)
VISUAL = tl.constexpr(call.VISUAL)
OUTPUT = tl.constexpr(call.OUTPUT)
BOTTOM_RIGHT = tl.constexpr(call.BOTTOM_RIGHT)
TIE_MARGIN = tl.constexpr(reference.TIE_MARGIN)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(float("-inf"))


@triton.jit
def per_row(VALUE: tl.constexpr, ROWS: tl.constexpr):
    return tl.full([ROWS], VALUE, tl.float32)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def packed_span(starts, sequence, tokens, longest):
    """(first token, count) of a packed sequence. Whatever the offsets say, it is in the tensor."""
    first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), tokens)
    return first, tl.minimum(end - first, longest)


@triton.jit
def key_count(args, sequence):
    count = sequence * 0 + args.keys
    if args.key_starts is not None:
        count = packed_span(args.key_starts, sequence, args.key_tokens, args.keys)[1]
    if args.key_lengths is not None:
        count = tl.minimum(tl.maximum(tl.load(args.key_lengths + sequence), 0), count)
    return count


@triton.jit
def find_pages(args, sequence, keys):
    """(page, slot in it, whether the pool has that page) for each key."""
    index = keys >> args.page_bits
    first = index
    if args.page_factor is not None:
        index = index // args.page_factor
        first = index * args.page_factor
    table = args.block_table + sequence.to(tl.int64) * args.table_stride
    page = tl.load(table + index, keys < args.keys, other=-1)
    return page, keys - (first << args.page_bits), page.to(tl.uint32) < args.pages.to(tl.uint32)


@triton.jit
def describe_rows(args, sequence, kv_head, row, CFG: tl.constexpr):
    """(sequence, head, token, is real, keys seen) of rows that are counted within a sequence."""
    query = row // args.group
    token, queries = query, args.queries
    if args.query_starts is not None:
        first_token, queries = packed_span(args.query_starts, sequence, args.query_tokens, queries)
        token += first_token
    keys_seen = key_count(args, sequence) + row * 0
    if CFG.causal == BOTTOM_RIGHT:
        keys_seen += tl.minimum(query + 1 - queries, 0)
    elif CFG.causal:
        keys_seen = tl.minimum(keys_seen, query + 1)
    head = kv_head * args.group + row % args.group
    return sequence + row * 0, head, token, query < queries, tl.maximum(keys_seen, 0)


@triton.jit
def row_pointers(view, rows, columns):
    pointer, batch_stride, head_stride, token_stride, column_stride = view
    offsets = rows[0].to(tl.int64) * batch_stride + rows[1].to(tl.int64) * head_stride
    offsets += rows[2].to(tl.int64) * token_stride
    return pointer + offsets[:, None] + columns[None, :].to(tl.int64) * column_stride


@triton.jit
def load_queries(args, rows, CFG: tl.constexpr):
    dims = tl.arange(0, CFG.block_dim)
    wanted = rows[3][:, None] & (dims[None, :] < CFG.dim)
    return tl.load(row_pointers(args.query, rows, dims), wanted, other=0.0)


@triton.jit
def store_result(args, rows, columns, result, CFG: tl.constexpr):
    wanted = rows[3][:, None] & (columns[None, :] < CFG.value_dim)
    pointers = row_pointers(args.out, rows, columns)
    tl.store(pointers, result.to(pointers.dtype.element_ty), wanted)


@triton.jit
def load_keys_or_values(args, view, place, first, wanted, columns, WIDTH: tl.constexpr):
    """A tile of keys from `first` on; `place` is (row of the view, KV head, its first position).

    What is not `wanted` is never read, so it may hold anything.
    """
    pointer, batch_stride, head_stride, token_stride, column_stride = view
    sequence, kv_head, view_start = place
    pointer += kv_head.to(tl.int64) * head_stride
    block = tl.arange(0, wanted.shape[0])
    if args.block_table is not None:
        page, slots, exists = find_pages(args, sequence, first + block)
        wanted &= exists
        pointer += (page.to(tl.int64) * batch_stride + slots.to(tl.int64) * token_stride)[:, None]
    else:
        slot = first - view_start
        if args.key_starts is not None:
            slot += packed_span(args.key_starts, sequence, args.key_tokens, args.keys)[0]
        else:
            pointer += sequence.to(tl.int64) * batch_stride
        pointer += tl.cast(slot, tl.int64) * token_stride
        # The launcher types the last two strides as 32-bit only where a tile's offsets fit.
        pointer += block[:, None] * token_stride
    pointer += columns[None, :] * column_stride
    return tl.load(pointer, wanted[:, None] & (columns[None, :] < WIDTH), other=0.0)


@triton.jit
def load_roles(args, sequence, keys):
    row = (sequence // args.sequences_per_role_row).to(tl.int64)
    pointers = args.roles + row * args.roles_stride + keys
    return tl.load(pointers, keys < args.layout_length, other=OUTPUT)


@triton.jit
def look(
    args, rows, sequence, keys, end, CFG: tl.constexpr, EDGE: tl.constexpr, SHARED: tl.constexpr
):
    """(roles, visible, bias, in use) for a block of keys, of which those from `end` on are unused.

    EDGE says that rows may end at different keys. SHARED says that the rows belong to several
    sequences, of which `sequence` is the first.
    """
    in_use = keys < end
    if SHARED and CFG.roles_per_row:
        roles = load_roles(args, rows[0][:, None], keys[None, :])
        if CFG.has_hidden:
            in_use &= tl.max(roles, 0) != HIDDEN
    else:
        roles = load_roles(args, sequence, keys[None, :])
        if CFG.has_hidden:
            in_use &= load_roles(args, sequence, keys) != HIDDEN
    visible = keys[None, :] < end
    if CFG.has_hidden:
        visible = visible & (roles != HIDDEN)
    if args.block_table is not None:
        visible = visible & find_pages(args, sequence, keys[None, :])[2]
    if EDGE:
        visible = visible & (keys[None, :] < rows[4][:, None])
    bias = 0.0
    if args.mask is not None:
        wanted = keys[None, :] < end
        if SHARED or CFG.mask_per_row:
            entry = tl.load(row_pointers(args.mask, rows, keys), wanted & rows[3][:, None], other=0)
        else:
            pointer = args.mask[0] + sequence.to(tl.int64) * args.mask[1]
            entry = tl.load(pointer + keys[None, :].to(tl.int64) * args.mask[4], wanted, other=0)
        if CFG.mask_is_bias:
            bias = entry.to(tl.float32) * LOG2_E
            visible = visible & ~(entry.to(tl.float32) <= CFG.mask_floor)
        else:
            visible = visible & (entry != 0)
    return roles, visible, bias, in_use


@triton.jit
def score(args, queries, view, place, first, seen, CFG: tl.constexpr, EXCLUDE: tl.constexpr):
    """The scores of a block of keys, given what `look` returned."""
    roles, visible, bias, in_use = seen
    dims = tl.arange(0, CFG.block_dim)
    key_tile = load_keys_or_values(args, view, place, first, in_use, dims, CFG.dim)
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
    if args.softcap is not None:
        scores = tanh(scores * (args.scale / args.softcap)) * (args.softcap * LOG2_E)
    else:
        scores *= args.scale * LOG2_E
    if args.visual_boost is not None:
        scores += tl.where(roles == VISUAL, args.visual_boost, 0.0) * tl.abs(scores)
    if CFG.mask_is_bias:
        scores += bias
    if EXCLUDE:
        scores = tl.where(visible, scores, NO_SCORE)
    return scores


@triton.jit
def tanh(x):
    """Triton's own is missing from the interpreter. The series avoids cancellation near 0."""
    x2 = x * x
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    return tl.where(x2 < 0.0625, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def finite(peak):
    """Rows that have seen nothing yet have no peak; any number serves."""
    return tl.where(peak == NO_SCORE, 0.0, peak)


@triton.jit
def softmax_step(scores, peak, total):
    """Fold a block into the normaliser: (weights, factor for earlier sums, peak, total)."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - finite(new_peak)[:, None])
    rescale = tl.exp2(peak - finite(new_peak))
    return weights, rescale[:, None], new_peak, total * rescale + tl.sum(weights, 1)


@triton.jit
def add_values(weights, value_tile, sums):
    return tl.dot(weights.to(value_tile.dtype), value_tile, sums, input_precision="ieee")


@triton.jit
def add_visual_values(roles, visible, value_tile, sums):
    """Ones on each row's visual keys sum their values on the tensor cores."""
    return add_values(tl.where(visible & (roles == VISUAL), 1.0, 0.0), value_tile, sums)


@triton.jit
def close_softmax(args, rows, peak, total, n, n_visual, CFG: tl.constexpr):
    """Once every key is counted: (peak, total, sink limit, the share that a sink gives up)."""
    sequence, head = rows[0], rows[1]
    if args.sink_logits is not None:
        logit = tl.load(args.sink_logits + head) * LOG2_E
        _, _, peak, total = softmax_step(logit[:, None], peak, total)
    total = tl.where(total == 0, 1.0, total)
    alpha = tl.load(args.alpha + sequence) if CFG.alpha_per_sequence else args.alpha
    threshold = tl.load(args.threshold + sequence) if CFG.threshold_per_sequence else args.threshold
    limit = total / tl.maximum(n, 1.0) * threshold * TIE_MARGIN
    return finite(peak), total, limit, tl.where(n_visual > 0, 1.0 - alpha, 0.0)


@triton.jit
def reallocate_step(scores, roles, peak, limit, share, delta):
    """The final weights of a block: each sink gives `share` of its own to `delta`."""
    weights = tl.exp2(scores - peak[:, None])
    sinks = (roles == OUTPUT) & (weights > limit[:, None])  # (4)
    recycled = tl.where(sinks, share[:, None] * weights, 0.0)  # (5)
    return weights - recycled, delta + tl.sum(recycled, 1)
