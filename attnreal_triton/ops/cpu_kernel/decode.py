"""The kernel. Each element of K and V is read once, where it lies.

    SCAN     K: the scores, and for each piece its softmax, kept unnormalised
    MIX      merge the normalisers; find the sinks (4), scale them (5), give to the image (6); V

The recycled weight joins the visual keys' own before V is read, so no mean value is computed.
With enough units, a thread takes one through both stages, and its scores stay in that core's
cache. With few, the keys are split over the threads, which meet between the stages; the last to
end adds up the splits, always in the same order.
"""

import math
from typing import Any

import numpy

from ...reference import TIE_MARGIN
from ..call import HIDDEN, OUTPUT, VISUAL
from . import places, vectors
from .arguments import BLOCK, BOOL, RECORD
from .places import SHARED, Piece, Row, Unit, compiled
from .products import padded
from .vectors import LANES, float32s, full, int64s, lane_sum, load, store, where

SCAN, MIX, BOTH = range(3)
NO_SCORE = -math.inf
NO_WEIGHT = -1.0  # marks a key that is not visible, since a visible one's weight may round to 0
STRETCH = 256  # keys summed in float32, before they join a total in float64

STATISTICS = numpy.dtype([(name, "f8") for name in ("peak", "total", "n", "n_visual")])
# How a piece's unnormalised weights become final ones.
RULE = numpy.dtype([(name, "f4") for name in ("factor", "limit", "share", "visual_share")])
arguments_at, _statistics_at, _rule_at = map(vectors.record_at, (RECORD, STATISTICS, RULE))
_STATISTICS_BYTES, _RULE_BYTES = STATISTICS.itemsize, RULE.itemsize
_NEXT_UNIT = RECORD.fields["next_unit"][1]
width_of = compiled(padded)


def launch(address: int) -> None:
    args = arguments_at(address)
    args.next_unit = 0
    for stage in range(BOTH, BOTH + 1) if args.splits == 1 else range(SCAN, MIX + 1):
        args.stage = stage
        vectors.call(args.parallel_for, (0, args.threads, 1, args.work, address))


def work(first_worker: int, end_worker: int, address: int) -> None:
    """torch hands each thread a range of workers: a longer one if it has fewer threads."""
    args = arguments_at(address)
    memory = args.worker_memory + first_worker * args.scratch.worker_bytes
    jobs, stage = args.units * args.splits, args.stage
    job, end = first_worker * jobs // args.threads, end_worker * jobs // args.threads
    while True:
        if stage == BOTH:  # lengths differ, so whoever is free takes the next
            job, end = vectors.take_next(address + _NEXT_UNIT), jobs
        if job >= end:
            return
        index, split = job % args.units, job // args.units
        unit = places.unit_at(args, index, first_worker if stage == BOTH else index)
        splits_done = unit.memory + args.scratch.splits_done
        if unit.queries and stage != MIX:
            int64s(splits_done)[0] = 0
            scan(args, unit, split, memory)
        if unit.queries and stage != SCAN:
            mix(args, unit, split, memory)
            if vectors.take_next(splits_done) == args.splits - 1:
                finish(args, unit)
        job += 1


@compiled
def scores_of(args: Any, unit: Unit, row: int, piece: Piece) -> int:
    return unit.memory + args.scratch.scores + (row * args.columns + piece.column) * 4


@compiled
def statistics_of(args: Any, unit: Unit, row: int, copy: int, split: int) -> Any:
    index = (2 * split + (copy != SHARED)) * unit.heads * unit.head_rows + row
    return _statistics_at(unit.memory + args.scratch.statistics + index * _STATISTICS_BYTES)


@compiled
def sums_of(args: Any, unit: Unit, row: int, split: int) -> int:
    index = split * unit.heads * unit.head_rows + row
    return unit.memory + args.scratch.sums + index * width_of(args.value_dim) * 4


@compiled
def scan(args: Any, unit: Unit, split: int, memory: int) -> None:
    size, width = places.item_bytes(args.query_kind), width_of(args.dim)
    queries, offsets = memory + args.scratch.queries, memory + args.scratch.offsets
    for index in range(unit.heads * unit.head_rows):
        query = places.row_address(
            args.data.query, args.query, unit, places.row_at(args, unit, index)
        )
        for at in range(0, width, LANES):
            stride = args.query.column
            part = places.read(query + at * stride, stride, args.dim - at, args.kind)
            places.write(queries + (index * width + at) * size, LANES, args.query_kind, part)
    for copy in range(SHARED if args.prefix_length else 0, args.copies):
        piece = places.piece_at(args, unit, copy, split)
        for reader in range(args.copies) if copy == SHARED else range(copy, copy + 1):
            places.note_roles(args, unit, reader, piece)
        view = args.prefix_key if copy == SHARED else args.key
        data = args.data.prefix_key if copy == SHARED else args.data.key
        has_keys = places.locate_keys(args, unit, copy, piece, view, offsets)
        for first in range(0, piece.width if has_keys else 0, BLOCK):
            for head in range(unit.heads):
                row = head * unit.head_rows + piece.first_row
                multiply(
                    args, args.score, unit, piece, data, view, args.dim, head, first, memory,
                    queries + row * width * size,
                    scores_of(args, unit, row, piece) + first * 4, args.columns * 4,
                )  # fmt: skip
        for head in range(unit.heads):
            first_row = head * unit.head_rows + piece.first_row
            for row in range(first_row, first_row + piece.rows):
                scores = scores_of(args, unit, row, piece)
                found = statistics_of(args, unit, row, copy, split)
                adjust_scores(args, unit, places.row_at(args, unit, row), piece, scores, found)
                softmax(scores, piece.width, found)


@compiled
def multiply(
    args: Any, product: int, unit: Unit, piece: Piece, data: int, view: Any, dim: int,
    head: int, first: int, memory: int, left: int, result: int, result_stride: int,
) -> None:  # fmt: skip
    """One product on one block of one head. Heads go first, as they do in a paged cache."""
    data += unit.first_head * view.head
    base, offsets = data + head * view.head, memory + args.scratch.offsets + first * 8
    ahead_base, ahead = base + view.head, offsets
    if head == unit.heads - 1:
        ahead_base, ahead = data, offsets + BLOCK * 8
    size = places.item_bytes(args.kind)
    if view.column != size and dim > 1:  # vectors need a row's items side by side
        rows, moved = memory + args.scratch.gathered, vectors.on_stack()
        for key in range(BLOCK):
            source, target = base + int64s(offsets)[key], key * dim * size
            places.copy_items(source, view.column, rows + target, size, dim, size)
            int64s(moved)[key] = target
        base, offsets = rows, moved
    operands = (piece.rows, left, result, result_stride, base, offsets, ahead_base, ahead)
    vectors.call(product, operands)


@compiled
def tanh(x: Any) -> Any:
    """The series avoids cancellation near 0."""
    x2, decay = x * x, vectors.exp(vectors.magnitude(x) * -2)
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
    return where(x2 < 0.0625, series, where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@compiled
def adjust_scores(args: Any, unit: Unit, row: Row, piece: Piece, scores: int, found: Any) -> None:
    """Turn products into scores, NO_SCORE where the key is not visible, and count the rest."""
    roles = places.roles_of(args, unit, row.copy) + piece.column * 4
    seen = min(places.keys_seen(args, unit, row.sequence, row.query), piece.end) - piece.start
    scale, softcap, boost = args.scale, args.softcap, args.visual_boost
    mask, stride = args.mask, args.mask_strides.column
    entries = places.row_address(mask, args.mask_strides, unit, row) + piece.start * stride
    is_plain = not (softcap or boost or mask)
    peak, n, n_visual = full(NO_SCORE), full(0), full(0)
    for at in range(0, piece.width, LANES):
        role, score = load(roles, at), load(scores, at) * scale
        if not is_plain:
            if softcap:
                score = tanh(score / softcap) * softcap
            if boost:
                score = where(role == VISUAL, score + vectors.magnitude(score) * boost, score)
            if mask:
                entry = places.read(entries + at * stride, stride, seen - at, args.mask_kind)
                if args.mask_kind == BOOL:
                    score = where(entry == 0, NO_SCORE, score)
                else:
                    score = where(entry <= args.mask_floor, NO_SCORE, score + entry)
        score = where(vectors.first_lanes(seen - at) & (role > HIDDEN), score, NO_SCORE)
        store(scores, at, score)
        visible = score > NO_SCORE
        peak = where(score > peak, score, peak)
        n = where(visible, n + 1, n)
        n_visual = where(visible & (role == VISUAL), n_visual + 1, n_visual)
    found.peak, found.n, found.n_visual = vectors.lane_max(peak), lane_sum(n), lane_sum(n_visual)


@compiled
def softmax(scores: int, width: int, found: Any) -> None:
    peak, total = full(found.peak), 0.0
    for first in range(0, width, STRETCH):
        part = full(0)
        for at in range(first, min(first + STRETCH, width), LANES):
            score = load(scores, at)
            weight = where(score == NO_SCORE, 0, vectors.exp(score - peak))
            part += weight
            store(scores, at, where(score == NO_SCORE, NO_WEIGHT, weight))
        total += lane_sum(part)
    found.total = total


@compiled
def rescaling(peak: float, final_peak: float) -> float:
    return 1.0 if peak == final_peak else math.exp(peak - final_peak)


@compiled
def decide(args: Any, unit: Unit, index: int, split: int, rules: int) -> None:
    """Once every key is scored: the rule for each of the row's two pieces in this split."""
    row = places.row_at(args, unit, index)
    own, sides = row.copy, range(0 if args.prefix_length else 1, 2)
    logit = float32s(args.sink_logits)[row.head] if args.sink_logits else NO_SCORE
    peak, n, n_visual = logit, 0.0, 0.0
    for part in range(args.splits):
        for side in sides:
            found = statistics_of(args, unit, index, own if side else SHARED, part)
            peak, n, n_visual = max(peak, found.peak), n + found.n, n_visual + found.n_visual
    total = rescaling(logit, peak) if args.sink_logits else 0.0
    for part in range(args.splits):
        for side in sides:
            found = statistics_of(args, unit, index, own if side else SHARED, part)
            total += found.total * rescaling(found.peak, peak)
    total = 1.0 if total == 0 else total

    alpha = float32s(args.alphas)[row.sequence] if args.alphas else args.alpha
    threshold = float32s(args.thresholds)[row.sequence] if args.thresholds else args.threshold
    limit, share = threshold * TIE_MARGIN / max(n, 1.0), 1.0 - alpha if n_visual else 0.0
    delta = 0.0
    for part in range(args.splits if share else 0):
        for side in sides:
            copy = own if side else SHARED
            piece = places.piece_at(args, unit, copy, part)
            found = statistics_of(args, unit, index, copy, part)
            factor, sunk = rescaling(found.peak, peak) / total, full(0)
            scores = scores_of(args, unit, index, piece)
            roles = places.roles_of(args, unit, own) + piece.column * 4
            first = max(args.tail_start - piece.start, 0) // LANES * LANES
            for at in range(first, piece.width, LANES):
                sunk += sink_weights(load(scores, at) * factor, load(roles, at), limit)
            delta += share * lane_sum(sunk)
    for side in sides:
        rule = _rule_at(rules + (2 * index + side) * _RULE_BYTES)
        found = statistics_of(args, unit, index, own if side else SHARED, split)
        rule.factor, rule.limit = rescaling(found.peak, peak) / total, limit
        rule.share, rule.visual_share = share, delta / max(n_visual, 1.0)


@compiled
def sink_weights(weights: Any, roles: Any, limit: float) -> Any:
    return where((roles == OUTPUT) & (weights > limit), weights, 0)  # (4)


@compiled
def reallocate(unnormalised: Any, roles: Any, rule: Any) -> Any:
    weights = unnormalised * rule.factor
    weights -= sink_weights(weights, roles, rule.limit) * rule.share  # (5)
    weights = where(roles == VISUAL, weights + rule.visual_share, weights)  # (6)
    return where(unnormalised == NO_WEIGHT, 0, weights)


@compiled
def mix(args: Any, unit: Unit, split: int, memory: int) -> None:
    rules, weights = memory + args.scratch.rules, memory + args.scratch.weights
    width, stride = width_of(args.value_dim), args.columns * 4
    for row in range(unit.heads * unit.head_rows):
        decide(args, unit, row, split, rules)
        for at in range(0, width, LANES):
            store(sums_of(args, unit, row, split), at, 0)
    for copy in range(SHARED if args.prefix_length else 0, args.copies):
        piece = places.piece_at(args, unit, copy, split)
        view = args.prefix_value if copy == SHARED else args.value
        data = args.data.prefix_value if copy == SHARED else args.data.value
        if not places.locate_keys(args, unit, copy, piece, view, memory + args.scratch.offsets):
            continue
        readers = args.copies if copy == SHARED else 1
        for first in range(0, piece.width, BLOCK):
            for head in range(unit.heads):
                row = head * unit.head_rows + piece.first_row
                scores, target = scores_of(args, unit, row, piece) + first * 4, weights
                roles = places.roles_of(args, unit, max(copy, 0)) + (piece.column + first) * 4
                rule = rules + (2 * row + (copy != SHARED)) * _RULE_BYTES
                for _ in range(readers):
                    for _ in range(unit.copy_rows):
                        for at in range(0, BLOCK, LANES):
                            final = reallocate(load(scores, at), load(roles, at), _rule_at(rule))
                            store(target, at, final)
                        scores, target = scores + stride, target + BLOCK * 4
                        rule += 2 * _RULE_BYTES
                    roles += stride
                multiply(
                    args, args.mix, unit, piece, data, view, args.value_dim, head, first, memory,
                    weights, sums_of(args, unit, row, split), width * 4,
                )  # fmt: skip


@compiled
def finish(args: Any, unit: Unit) -> None:
    size = places.item_bytes(args.kind)
    for row in range(unit.heads * unit.head_rows):
        out = places.row_address(args.data.out, args.out, unit, places.row_at(args, unit, row))
        for at in range(0, args.value_dim, LANES):
            result = full(0)
            for part in range(args.splits):
                result += load(sums_of(args, unit, row, part), at)
            places.write(out + at * size, args.value_dim - at, args.kind, result)
