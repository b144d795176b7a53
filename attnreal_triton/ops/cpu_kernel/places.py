"""Which rows and keys a piece of work covers, and where they lie in memory.

A *unit* is some KV heads of one prompt, for some of its queries. Its rows are ordered (KV head,
copy of the prompt, query, head in the GQA group). A *piece* is one split of the prefix, which all
copies read together, or of one copy's own keys. Every length, offset and page number that comes
from a tensor is bounded here, so that nothing leads outside the caller's memory.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable

from ..call import BOTTOM_RIGHT, HIDDEN, OUTPUT
from . import vectors
from .arguments import BFLOAT16, BLOCK, BOOL, FLOAT32
from .vectors import LANES, float32s, int8s, int16s, int32s, int64s

compiled = register_jitable(error_model="numpy", _nrt=False, forceinline=True)
UNUSED = -1
SHARED = -1  # in place of a copy: all of them


class Unit(NamedTuple):
    prompt: int
    first_head: int
    heads: int
    first_query: int
    queries: int
    all_queries: int  # of the sequence
    first_token: int  # where `first_query` lies in the query tensor
    copy_rows: int  # for one KV head and copy
    head_rows: int
    memory: int


class Piece(NamedTuple):
    sequence: int
    first_row: int  # within a KV head
    rows: int
    start: int  # key positions
    end: int
    column: int  # of `start`, in a row of scores
    width: int  # whole blocks


class Row(NamedTuple):
    copy: int
    sequence: int
    head: int
    query: int  # within the unit


@compiled
def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


@compiled
def whole_blocks(keys: int) -> int:
    return (keys + BLOCK - 1) // BLOCK * BLOCK


@compiled
def packed_span(starts: int, sequence: int, tokens: int, longest: int) -> tuple[int, int]:
    first = clamp(int32s(starts)[sequence], 0, tokens)
    return first, clamp(int32s(starts)[sequence + 1] - first, 0, min(longest, tokens - first))


@compiled
def key_count(args: Any, sequence: int) -> int:
    if args.key_starts:
        return packed_span(args.key_starts, sequence, args.key_tokens, args.keys)[1]
    if args.key_lengths:
        return clamp(int32s(args.key_lengths)[sequence], 0, args.keys)
    return args.keys


@compiled
def keys_seen(args: Any, unit: Unit, sequence: int, query: int) -> int:
    count, reach = key_count(args, sequence), unit.first_query + query + 1
    if args.causal == BOTTOM_RIGHT:
        return max(count + reach - unit.all_queries, 0)
    return min(count, reach) if args.causal else count


@compiled
def unit_at(args: Any, index: int, slot: int) -> Unit:
    tiles = (args.queries + args.queries_per_unit - 1) // args.queries_per_unit
    runs = (args.kv_heads + args.heads_per_unit - 1) // args.heads_per_unit
    prompt, first_head = index // tiles // runs, index // tiles % runs * args.heads_per_unit
    first_query = (tiles - 1 - index % tiles) * args.queries_per_unit  # the longest go first
    first_token, all_queries = 0, args.queries
    if args.query_starts:
        first_token, all_queries = packed_span(
            args.query_starts, prompt, args.query_tokens, args.queries
        )
    queries = clamp(all_queries - first_query, 0, args.queries_per_unit)
    return Unit(
        prompt, first_head, min(args.heads_per_unit, args.kv_heads - first_head),
        first_query, queries, all_queries, first_token + first_query,
        queries * args.group, args.copies * queries * args.group,
        args.unit_memory + slot * args.scratch.unit_bytes,
    )  # fmt: skip


@compiled
def row_at(args: Any, unit: Unit, index: int) -> Row:
    copy, within = index % unit.head_rows // unit.copy_rows, index % unit.copy_rows
    head = (unit.first_head + index // unit.head_rows) * args.group + within % args.group
    return Row(copy, unit.prompt * args.copies + copy, head, within // args.group)


@compiled
def piece_at(args: Any, unit: Unit, copy: int, split: int) -> Piece:
    sequence = unit.prompt * args.copies + max(copy, 0)
    if copy == SHARED:
        first_row, rows, origin, column, keys = 0, unit.head_rows, 0, 0, args.prefix_length
    else:
        first_row, rows, origin = copy * unit.copy_rows, unit.copy_rows, args.prefix_length
        column = whole_blocks(origin)
        keys = max(keys_seen(args, unit, sequence, unit.queries - 1) - origin, 0)
    blocks = whole_blocks(keys) // BLOCK
    start = split * blocks // args.splits * BLOCK
    end = (split + 1) * blocks // args.splits * BLOCK
    return Piece(
        sequence, first_row, rows, origin + start, origin + min(end, keys), column + start,
        end - start,
    )  # fmt: skip


@compiled
def row_address(data: int, view: Any, unit: Unit, row: Row) -> int:
    token = unit.first_token + row.query
    return data + row.sequence * view.batch + row.head * view.head + token * view.token


@compiled
def roles_of(args: Any, unit: Unit, copy: int) -> int:
    return unit.memory + args.scratch.roles + copy * args.columns * 4


@compiled
def page_of(args: Any, sequence: int, index: int) -> int:
    page = int32s(args.block_table)[sequence * args.table_stride + index]
    return page if 0 <= page < args.pages else UNUSED


@compiled
def note_roles(args: Any, unit: Unit, copy: int, piece: Piece) -> None:
    """Write out a copy's roles, as floats. A key that does not exist is HIDDEN."""
    sequence = unit.prompt * args.copies + copy
    given = int32s(args.roles + sequence // args.sequences_per_role_row * args.roles_stride)
    roles = float32s(roles_of(args, unit, copy) + (piece.column - piece.start) * 4)
    end = clamp(key_count(args, sequence), piece.start, piece.end)
    prompt_end = clamp(args.layout_length, piece.start, end)
    for key in range(piece.start, prompt_end):
        roles[key] = given[key]
    for key in range(prompt_end, end):
        roles[key] = OUTPUT
    for key in range(end, piece.start + piece.width):
        roles[key] = HIDDEN
    if args.block_table:
        size = args.page_size
        for index in range(piece.start // size, (end + size - 1) // size):
            if page_of(args, sequence, index) == UNUSED:
                for key in range(max(index * size, piece.start), min((index + 1) * size, end)):
                    roles[key] = HIDDEN


@compiled
def locate_keys(args: Any, unit: Unit, copy: int, piece: Piece, view: Any, address: int) -> bool:
    """Write each key's offset from its head's first, and tell whether any key is in use.

    An unused key may hold anything, or not exist. It takes the offset of a key that is in use, to
    which it will give no weight.
    """
    offsets, stride = int64s(address), view.token
    count, slot, run = piece.end - piece.start, piece.start, args.keys
    if copy == SHARED:
        start = unit.prompt * view.batch
    elif args.key_starts:
        start = packed_span(args.key_starts, piece.sequence, args.key_tokens, args.keys)[0] * stride
    else:
        start, slot = piece.sequence * view.batch, slot - args.prefix_length
    done = page = 0
    if args.block_table:
        run = args.page_size
        page, slot = slot // run, slot % run
    while done < count:
        if args.block_table:
            start = page_of(args, piece.sequence, page) * view.batch
        length = min(run - slot, count - done)
        for key in range(length):
            offsets[done + key] = start + (slot + key) * stride
        done, page, slot = done + length, page + 1, 0
    filler = offsets[count - 1] if count else 0
    if args.has_hidden:
        readers = args.copies if copy == SHARED else 1
        roles = roles_of(args, unit, max(copy, 0)) + piece.column * 4
        used = 0
        while used < count and not is_used(args, roles, readers, used):
            used += 1
        if used == count:
            return False
        filler = offsets[used]
        for first in range(0, count, LANES):
            if vectors.lane_max(0 - vectors.load(roles, first)) == HIDDEN:
                for key in range(first, first + LANES):
                    if not is_used(args, roles, readers, key):
                        offsets[key] = filler
    for key in range(count, piece.width + BLOCK):
        offsets[key] = filler
    return count > 0


@compiled
def is_used(args: Any, roles: int, readers: int, key: int) -> bool:
    for reader in range(readers):  # noqa: SIM110 (Numba has no generator expressions)
        if float32s(roles)[reader * args.columns + key] != HIDDEN:
            return True
    return False


@compiled
def item_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 1 if kind == BOOL else 2


@compiled
def copy_items(source: int, stride: int, target: int, step: int, count: int, size: int) -> None:
    for index in range(count):
        item, place = source + index * stride, target + index * step
        if size == 4:
            int32s(place)[0] = int32s(item)[0]
        elif size == 2:
            int16s(place)[0] = int16s(item)[0]
        else:
            int8s(place)[0] = int8s(item)[0]


@compiled
def read(address: int, stride: int, count: int, kind: int) -> Any:
    """The first `count` items from `address`, as a vector that goes on with zeros."""
    size = item_bytes(kind)
    if count < LANES or stride != size:
        lanes = vectors.on_stack()
        vectors.store(lanes, 0, 0)
        copy_items(address, stride, lanes, size, min(count, LANES), size)
        address = lanes
    if kind == FLOAT32:
        return vectors.load_float32(address)
    if kind == BOOL:
        return vectors.load_bool(address)
    return vectors.load_bfloat16(address) if kind == BFLOAT16 else vectors.load_float16(address)


@compiled
def write(address: int, count: int, kind: int, vector: Any) -> None:
    lanes, size = address if count >= LANES else vectors.on_stack(), item_bytes(kind)
    if kind == FLOAT32:
        vectors.store_float32(lanes, vector)
    elif kind == BFLOAT16:
        vectors.store_bfloat16(lanes, vector)
    else:
        vectors.store_float16(lanes, vector)
    if count < LANES:
        copy_items(lanes, size, address, size, count, size)
