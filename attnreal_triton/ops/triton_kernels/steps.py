"""The steps of `reference.py`, under its names, for one block of keys. Every kernel uses them.

Scores are in base 2, and -inf where the key is not visible. Weights are not yet divided by the
softmax's total.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import reference
from . import places

TIE_MARGIN = tl.constexpr(reference.TIE_MARGIN)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(float("-inf"))
NO_PEAK = tl.constexpr(-3.4e38)  # finite, so that a row that has seen nothing yet makes no NaN
RUN = tl.constexpr(16)  # the fewest dims that a product may have


class Softmax(NamedTuple):
    """An online softmax. Both fields are `[rows, 1]`, or `total` has a column for each lane."""

    peak: tl.tensor
    total: tl.tensor


class Rule(NamedTuple):
    """All that equations 4 and 5 need once every key is counted. Each field is `[rows, 1]`."""

    peak: tl.tensor
    limit: tl.tensor  # threshold / n, in the unit of the weights
    alpha: tl.tensor


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def score(args, queries, source, block, CFG: tl.constexpr):
    """The scores of all of a block's keys, visible or not, before any bias."""
    scores = multiply(queries, places.load_keys(args, source, block, CFG))
    if args.softcap is not None:
        scores = tanh(scores * (args.scale / args.softcap)) * (args.softcap * LOG2_E)
    else:
        scores *= args.scale * LOG2_E
    if args.visual_boost is not None:
        scores += tl.where(block.is_visual, args.visual_boost, 0.0) * tl.abs(scores)
    return scores


@triton.jit
def multiply(queries, key_tile):
    if key_tile.dtype == tl.float32:
        # A GPU adds the dims one by one, and rounds less in several short runs than in a long one.
        ROWS: tl.constexpr = queries.shape[0]
        KEYS: tl.constexpr = key_tile.shape[0]
        RUNS: tl.constexpr = key_tile.shape[1] // RUN
        left = tl.permute(tl.reshape(queries, ROWS, RUNS, RUN), 1, 0, 2)
        right = tl.permute(tl.reshape(key_tile, KEYS, RUNS, RUN), 1, 2, 0)
        return tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    else:
        return tl.dot(queries, tl.trans(key_tile))


@triton.jit
def tanh(x):
    """Triton's own is missing from the interpreter. The series avoids cancellation near 0."""
    x2 = x * x
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    return tl.where(x2 < 0.0625, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def start_softmax(ROWS: tl.constexpr, LANES: tl.constexpr):
    return Softmax(zeros(ROWS, 1) + NO_PEAK, zeros(ROWS, LANES))


@triton.jit
def softmax_step(softmax, scores):
    """Fold a block in. Also gives its weights, and the factor for what was summed before it."""
    peak = tl.maximum(softmax.peak, tl.max(scores, 1, keep_dims=True))
    weights, rescale = tl.exp2(scores - peak), tl.exp2(softmax.peak - peak)
    added = row_sum(weights) if softmax.total.shape[1] == 1 else weights
    return Softmax(peak, softmax.total * rescale + added), weights, rescale


@triton.jit
def fold(softmax, peaks, totals):
    """The log-sum-exp merge, lane by lane, so that no warp waits for another."""
    peak = tl.maximum(softmax.peak, peaks)
    total = softmax.total * tl.exp2(softmax.peak - peak) + totals * tl.exp2(peaks - peak)
    return Softmax(peak, total)


@triton.jit
def join_lanes(softmax):
    peak = tl.max(softmax.peak, 1, keep_dims=True)
    return Softmax(peak, row_sum(softmax.total * tl.exp2(softmax.peak - peak)))


@triton.jit
def add_values(weights, value_tile, sums):
    weights = weights.to(value_tile.dtype)
    if value_tile.dtype == tl.float32:
        # A GPU adds the keys one by one, and rounds less from 0 than on top of large sums. Triton
        # would fold a plain addition back into the product.
        return tl.fma(tl.dot(weights, value_tile, input_precision="ieee"), 1.0, sums)
    else:
        return tl.dot(weights, value_tile, sums)


@triton.jit
def close_softmax(args, rows, softmax):
    """Add the heads' sink logits, and make a row that saw no key safe to divide by."""
    if args.sink_logits is not None:
        softmax = fold(softmax, tl.load(args.sink_logits + rows.head)[:, None] * LOG2_E, 1.0)
    return Softmax(softmax.peak, tl.where(softmax.total == 0, 1.0, softmax.total))


@triton.jit
def make_rule(args, sequence, softmax, n, n_visual, CFG: tl.constexpr):
    alpha = tl.load(args.alpha + sequence) if CFG.alpha_per_sequence else args.alpha
    threshold = tl.load(args.threshold + sequence) if CFG.threshold_per_sequence else args.threshold
    limit = softmax.total / tl.maximum(n, 1.0) * threshold * TIE_MARGIN
    return Rule(softmax.peak, limit, tl.where(n_visual > 0, alpha, 1.0))


@triton.jit
def reallocate(scores, block, rule):
    """What each key of a block keeps, and what it gives up to `delta`."""
    weights = tl.exp2(scores - rule.peak)
    sinks = block.is_output & (weights > rule.limit)  # (4)
    recycled = tl.where(sinks, (1 - rule.alpha) * weights, 0.0)  # (5): a sink keeps alpha * p
    return weights - recycled, recycled


@triton.jit
def visual_share(delta, n_visual):
    """What each visible visual key gains."""
    return delta / tl.maximum(n_visual, 1.0)  # (6)
