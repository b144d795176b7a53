"""Where a tile's rows, keys and values lie, and which keys each row sees.

A tile's rows are (query, head in the GQA group) pairs that read the same keys. Facts about keys
stay `[1, keys]` until a mask makes them differ by row. Offsets between tiles are 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import call

HIDDEN = tl.constexpr(call.HIDDEN)
VISUAL = tl.constexpr(call.VISUAL)
OUTPUT = tl.constexpr(call.OUTPUT)
TOP_LEFT = tl.constexpr(call.TOP_LEFT)
BOTTOM_RIGHT = tl.constexpr(call.BOTTOM_RIGHT)


class Rows(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    token: tl.tensor
    is_real: tl.tensor
    reach: tl.tensor  # no key from here on is visible


class Source(NamedTuple):
    """The keys and values that a tile reads."""

    key: tl.tensor
    value: tl.tensor
    row: tl.tensor  # of those views
    kv_head: tl.tensor
    offset: tl.tensor  # the position of their first key
    sequence: tl.tensor  # the first that reads them


class Block(NamedTuple):
    """Neighbouring keys, as the rows of a tile see them."""

    first: tl.tensor
    visible: tl.tensor
    is_visual: tl.tensor
    is_output: tl.tensor
    bias: tl.tensor
    in_use: tl.tensor  # the others are never read, so they may hold anything


class Span(NamedTuple):
    first: tl.tensor
    length: tl.tensor


class Pages(NamedTuple):
    page: tl.tensor
    slot: tl.tensor
    exists: tl.tensor


@triton.jit
def packed_span(starts, sequence, tokens, longest):
    """Whatever the offsets say, the span lies in the tensor."""
    first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), tokens)
    return Span(first, tl.minimum(end - first, longest))


@triton.jit
def key_count(args, sequence):
    count = sequence * 0 + args.keys
    if args.key_starts is not None:
        count = packed_span(args.key_starts, sequence, args.key_tokens, args.keys).length
    if args.key_lengths is not None:
        count = tl.minimum(tl.maximum(tl.load(args.key_lengths + sequence), 0), count)
    return count


@triton.jit
def find_tail(args, sequence, end):
    """Where the tail starts, among the first `end` keys."""
    start = args.tail_start
    if args.first_outputs is not None:
        own = tl.load(args.first_outputs + sequence // args.sequences_per_role_row)
        start = tl.maximum(start, own)
    return tl.minimum(start, end)


@triton.jit
def find_pages(args, sequence, keys):
    index = keys >> args.page_bits
    first = index
    if args.page_factor is not None:
        index = index // args.page_factor
        first = index * args.page_factor
    table = args.block_table + sequence.to(tl.int64) * args.table_stride
    page = tl.load(table + index, keys < args.keys, other=-1)
    exists = page.to(tl.uint32) < args.pages.to(tl.uint32)
    return Pages(page, keys - (first << args.page_bits), exists)


@triton.jit
def describe_rows(args, sequence, kv_head, query, member, CFG: tl.constexpr):
    """`member` counts the heads of a GQA group."""
    token, queries = query, args.queries
    if args.query_starts is not None:
        span = packed_span(args.query_starts, sequence, args.query_tokens, queries)
        token, queries = token + span.first, span.length
    reach = key_count(args, sequence) + query * 0
    if CFG.causal == BOTTOM_RIGHT:
        reach += tl.minimum(query + 1 - queries, 0)
    elif CFG.causal:
        reach = tl.minimum(reach, query + 1)
    head = kv_head * args.group + member
    return Rows(sequence + query * 0, head, token, query < queries, tl.maximum(reach, 0))


@triton.jit
def own_source(args, sequence, kv_head):
    offset = tl.cast(0, tl.int32) if args.prefix_key is None else args.prefix_length
    return Source(args.key, args.value, sequence, kv_head, offset, sequence)


@triton.jit
def row_pointers(view, rows, columns):
    offsets = rows.sequence.to(tl.int64) * view.batch_stride
    offsets += rows.head.to(tl.int64) * view.head_stride
    offsets += rows.token.to(tl.int64) * view.token_stride
    return view.data + offsets[:, None] + columns[None, :].to(tl.int64) * view.column_stride


@triton.jit
def load_queries(args, rows, wanted, CFG: tl.constexpr):
    dims = tl.arange(0, CFG.block_dim)
    pointers = row_pointers(args.query, rows, dims)
    return tl.load(pointers, wanted[:, None] & (dims[None, :] < CFG.dim), other=0.0)


@triton.jit
def store_result(args, rows, result, CFG: tl.constexpr):
    columns = tl.arange(0, CFG.block_value_dim)
    pointers = row_pointers(args.out, rows, columns)
    wanted = rows.is_real[:, None] & (columns[None, :] < CFG.value_dim)
    tl.store(pointers, result.to(pointers.dtype.element_ty), wanted)


@triton.jit
def load_keys(args, source, block, CFG: tl.constexpr):
    return load_block(args, source.key, source, block, CFG.block_dim, CFG.dim)


@triton.jit
def load_values(args, source, block, CFG: tl.constexpr):
    return load_block(args, source.value, source, block, CFG.block_value_dim, CFG.value_dim)


@triton.jit
def load_block(args, view, source, block, PADDED: tl.constexpr, WIDTH: tl.constexpr):
    pointer, wanted = view.data + source.kv_head.to(tl.int64) * view.head_stride, block.in_use
    keys, columns = tl.arange(0, wanted.shape[0]), tl.arange(0, PADDED)[None, :]
    if args.block_table is not None:
        pages = find_pages(args, source.row, block.first + keys)
        wanted &= pages.exists
        offsets = pages.page.to(tl.int64) * view.batch_stride
        pointer += (offsets + pages.slot.to(tl.int64) * view.token_stride)[:, None]
        pointer += columns * view.column_stride
    else:
        slot = block.first - source.offset
        if args.key_starts is not None:
            slot += packed_span(args.key_starts, source.row, args.key_tokens, args.keys).first
        else:
            pointer += source.row.to(tl.int64) * view.batch_stride
        pointer += tl.cast(slot, tl.int64) * view.token_stride
        # The launcher types the last two strides as 32-bit only where a tile's offsets fit.
        pointer += keys[:, None] * view.token_stride + columns * view.column_stride
    return tl.load(pointer, wanted[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def load_roles(args, sequence, first, index):
    """Past the layout this gives 0, which costs nothing, though those keys are OUTPUT."""
    row = (sequence // args.sequences_per_role_row).to(tl.int64)
    pointers = args.roles + (row * args.roles_stride + first) + index
    return tl.load(pointers, index < args.layout_length - first, other=0)


@triton.jit
def look(
    args, rows, source, first, end,
    SIZE: tl.constexpr, CFG: tl.constexpr, EDGE: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """SIZE keys from `first` on, of which those from `end` on are unused.

    EDGE says that the rows may differ in their reach, and SHARED in their sequence.
    """
    # Counted from `first`, a thread's keys are the same in every turn of a loop.
    index, known = tl.arange(0, SIZE), args.layout_length - first
    keys, in_use, visible = first + index, index < end - first, index[None, :] < end - first
    if EDGE:
        visible = index[None, :] < tl.minimum(rows.reach, end)[:, None] - first
    if SHARED and CFG.roles_per_row:
        roles = load_roles(args, rows.sequence[:, None], first, index[None, :])
        if CFG.has_hidden:
            in_use &= (tl.max(roles, 0) != HIDDEN) | (index >= known)
    else:
        roles = load_roles(args, source.sequence, first, index[None, :])
        if CFG.has_hidden:
            in_use &= (load_roles(args, source.sequence, first, index) != HIDDEN) | (index >= known)
    if CFG.has_hidden:
        visible = visible & ((roles != HIDDEN) | (index[None, :] >= known))
    if args.block_table is not None:
        visible = visible & find_pages(args, source.sequence, keys[None, :]).exists
    bias = tl.zeros([1, SIZE], tl.float32)
    if args.mask is not None:
        mask, wanted = args.mask, keys[None, :] < end
        if SHARED or CFG.mask_per_row:
            pointers, wanted = row_pointers(mask, rows, keys), wanted & rows.is_real[:, None]
        else:
            pointers = mask.data + source.sequence.to(tl.int64) * mask.batch_stride
            pointers += keys[None, :].to(tl.int64) * mask.column_stride
        entry = tl.load(pointers, wanted, other=0)
        if CFG.mask_is_bias:
            bias = entry.to(tl.float32)
            visible = visible & ~(bias <= CFG.mask_floor)
        else:
            visible = visible & (entry != 0)
    is_output = (roles == OUTPUT) | (index[None, :] >= known)
    return Block(first, visible, roles == VISUAL, is_output, bias, in_use)
