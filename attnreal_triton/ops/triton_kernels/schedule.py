"""How a decode call is spread over the GPU, and how much workspace that takes.

`kernels/generate.py` translates this file for the C library. So it holds only constants, named
tuples, and functions that assign whole numbers of 0 or more and then return.
"""

from typing import NamedTuple

STATISTICS = 4  # numbers in a slot of the workspace, beside its sums
SCORE_UNIT = 64  # a tail's scores are written in whole blocks, whose sizes divide this

MOST_SPLITS = 128
SMALLEST_SPLIT = 32768  # bytes of K and V
SMALL_CALL = 98304  # bytes up to which splitting a tile would save less than a launch costs
SHORT_TAIL = 65536  # likewise for the tail's V
LONG_SPLIT = 1048576  # bytes against which the cost of a merge vanishes
WAVES = 4  # where one wave is too few, so that a nearly empty last one costs little
MERGE_ROUNDS = 4  # with more, the merge gets a launch of its own and a program for each row


class Job(NamedTuple):
    heads: int  # sequences x KV heads
    results: int  # queries x heads in a GQA group
    rows: int  # likewise, with the visual rows
    copies: int  # sequences on each prefix
    prefix_keys: int
    own_keys: int
    tail_keys: int  # the last of `own_keys`


class Machine(NamedTuple):
    """A GPU, and the kernel that was built for it."""

    processors: int
    resident: int  # programs that one processor holds
    tail_resident: int
    has_whole: int  # whether a kernel for all phases was built
    tile_rows: int
    shared_rows: int
    merged_rows: int
    merged_splits: int
    key_bytes: int
    value_bytes: int
    block_value_dim: int


class Schedule(NamedTuple):
    prefix_splits: int
    own_splits: int
    tail_splits: int
    tail_size: int  # scores that each row has room for
    workspace_floats: int  # fewer keys never need more
    tail_merges: int  # whether the tail's programs also merge
    # The launches, in order. One with no programs is left out.
    whole_programs: int
    scan_programs: int
    tail_programs: int
    merge_programs: int


def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def row_count(queries: int, group: int, mask_per_head: bool) -> int:
    """Of one sequence and KV head; see workspace.py."""
    return queries * (2 * group if mask_per_head else group + 1)


def split_count(size: int, tiles: int, slots: int, processors: int) -> int:
    """Into how many programs to cut each tile's `size` bytes, where `slots` run at once."""
    wanted = slots // tiles if tiles <= slots else ceil_div(WAVES * slots, tiles)
    is_busy = 5 * tiles >= 4 * processors  # even with no splits
    useful = size // LONG_SPLIT if is_busy else ceil_div(size, SMALLEST_SPLIT)
    return max(min(min(wanted, useful), MOST_SPLITS), 1)


def schedule(job: Job, on: Machine) -> Schedule:
    slots = on.processors * max(on.resident, 2)  # half a wave must still reach every processor
    tail_slots = on.processors * max(on.tail_resident, 2)
    tiles_per_head = ceil_div(job.rows, on.tile_rows)
    tiles = job.heads * tiles_per_head
    shared_tiles = job.heads // job.copies * ceil_div(job.copies * job.rows, on.shared_rows)
    tail_size = job.tail_keys * on.value_bytes
    own_size = job.own_keys * (on.key_bytes + on.value_bytes) - tail_size
    prefix_size = job.prefix_keys * (on.key_bytes + on.value_bytes)

    # The scans of prefixes and of own keys share a wave, each by its part of the bytes.
    prefix_total = shared_tiles * prefix_size
    prefix_slots = slots * prefix_total // max(prefix_total + tiles * own_size, 1)
    own_slots = max(slots - prefix_slots, min(tiles, slots))
    is_small = on.has_whole and own_size + tail_size <= SMALL_CALL
    own_splits = 1 if is_small else split_count(own_size, tiles, own_slots, on.processors)
    left = slots - min(tiles * own_splits, slots)
    room = max(left if 4 * left >= 3 * prefix_slots else prefix_slots, 1)
    prefix_splits = (
        split_count(prefix_size, shared_tiles, room, on.processors) if prefix_size else 0
    )
    long_splits = split_count(tail_size, tiles, tail_slots, on.processors)
    tail_splits = min(tail_size, 1) if tail_size <= SHORT_TAIL else long_splits

    splits = prefix_splits + own_splits + tail_splits
    rounds = ceil_div(job.results, on.merged_rows) * ceil_div(splits, on.merged_splits)
    is_whole = on.has_whole and own_splits == 1 and tail_splits <= 1 and tiles_per_head == 1
    is_short = tail_splits == 1 and tiles_per_head == 1 and rounds <= MERGE_ROUNDS
    scores = ceil_div(job.tail_keys, SCORE_UNIT) * SCORE_UNIT
    return Schedule(
        prefix_splits=prefix_splits,
        own_splits=own_splits,
        tail_splits=tail_splits,
        tail_size=scores,
        workspace_floats=job.heads
        * job.rows
        * (splits * (STATISTICS + on.block_value_dim) + scores),
        tail_merges=1 if is_short else 0,
        whole_programs=tiles if is_whole else 0,
        scan_programs=0 if is_whole else tiles * own_splits + shared_tiles * prefix_splits,
        tail_programs=0 if is_whole else tiles * tail_splits,
        merge_programs=0 if is_whole or is_short else job.heads * job.results,
    )
