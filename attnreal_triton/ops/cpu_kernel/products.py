"""The two matrix products, on one block of keys, written out for a dtype and a head dim.

    score   result[row, key] = left[row] . K[key]
    mix     result[row] += left[row, key] * V[key], summed over the keys

Each key is found by its own offset, so dense, paged and packed caches are all read in place. Rows
go in tiles that fill the vector registers, and each product prefetches the block that comes next.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from . import instructions as emit
from .arguments import BFLOAT16, BLOCK
from .instructions import F32, I8, I16, I32, I64

TILE_ROWS = 4
LINE = 64  # bytes that one prefetch brings


class Machine(NamedTuple):
    lanes: int
    registers: int
    has_bfloat16: bool = False
    streams: bool = False  # a prefetch may say that the data is read once


class Operands(NamedTuple):
    """Addresses and strides count bytes."""

    rows: Any
    left: Any  # rows of `padded(dim)` queries, or of BLOCK weights
    result: Any
    result_stride: Any
    base: Any
    offsets: Any  # BLOCK of them, from `base`
    ahead_base: Any
    ahead: Any  # BLOCK offsets of rows to prefetch


def padded(dim: int) -> int:
    return -(-dim // 32) * 32


class Product:
    def __init__(
        self, builder: Any, operands: Operands, machine: Machine, kind: int, dim: int
    ) -> None:
        self.builder, self.operands, self.kind, self.dim = builder, operands, kind, dim
        self.lanes, self.registers, self.streams = machine.lanes, machine.registers, machine.streams
        self.floats = ir.VectorType(F32, self.lanes)
        # One instruction multiplies pairs of bfloat16 and adds in float32, at twice the rate.
        self.in_pairs = machine.has_bfloat16 and kind == BFLOAT16
        self.step = self.lanes * (2 if self.in_pairs else 1)  # elements in one load
        self.step_bytes = self.step * emit.ITEM_BYTES[kind]
        self.steps = -(-dim // self.step)

    def score(self) -> None:
        partial = self._stack(TILE_ROWS * BLOCK * self.lanes * 4)
        stride = padded(self.dim) * (2 if self.in_pairs else 4)
        self._in_tiles(functools.partial(self._score_tile, stride, partial), stride)

    def mix(self) -> None:
        pairs = self._stack(TILE_ROWS * BLOCK * 2)
        self._in_tiles(functools.partial(self._mix_tile, pairs), BLOCK * 4)

    def _score_tile(self, stride: int, partial: Any, rows: int, queries: Any, result: Any) -> None:
        builder, size = self.builder, 4 * self.lanes
        levels = 0 if rows == 1 else 2 if 4 * rows + 5 <= self.registers else 1
        keys = 2**levels
        with cgutils.for_range(builder, I64(BLOCK // keys)) as loop:
            index = [self._at(I64(key), loop.index, keys) for key in range(keys)]
            sums = [[ir.Constant(self.floats, None)] * keys for _ in range(rows)]
            steps = range(self.steps)
            for step, _ in zip(steps, self._prefetch(loop, keys, steps), strict=True):
                loaded = [self._load(key, step) for key in index]
                for row, own in enumerate(sums):
                    query = emit.load(builder, queries, self.floats, row * stride + step * size)
                    own[:] = map(self._multiply_add, [query] * keys, loaded, own)
            for row, own in enumerate(sums):
                for level in range(levels):
                    own = emit.fold(builder, own, level)
                place = self._at(partial, loop.index, size)
                emit.store(builder, own[0], place, row * BLOCK // keys * size)
        with cgutils.for_range(builder, I64(rows)) as loop:
            place = self._at(partial, loop.index, BLOCK // keys * size)
            own = [emit.load(builder, place, self.floats, at * size) for at in range(BLOCK // keys)]
            for level in range(levels, self.lanes.bit_length() - 1):
                own = emit.fold(builder, own, level)
            place = self._at(result, loop.index, self.operands.result_stride)
            for at, scores in enumerate(own):
                emit.store(builder, scores, place, at * size)

    def _mix_tile(self, pairs: Any, rows: int, weights: Any, result: Any) -> None:
        builder, keys = self.builder, 2 if self.in_pairs else 1
        if self.in_pairs:
            for row in range(rows):
                emit.store(builder, self._rounded(weights, row), pairs, row * BLOCK * 2)
            weights = pairs
        widest = min((self.registers - 2 * keys) // (rows + 1), 8) // keys
        passes = -(-self.steps // widest)
        for part in range(passes):
            steps = range(part * self.steps // passes, (part + 1) * self.steps // passes)
            zero = ir.Constant(self.floats, None)
            sums = [
                [cgutils.alloca_once_value(builder, zero) for _ in range(len(steps) * keys)]
                for _ in range(rows)
            ]
            with cgutils.for_range(builder, I64(BLOCK // keys)) as loop:
                index = [self._at(I64(key), loop.index, keys) for key in range(keys)]
                paced = zip(steps, self._prefetch(loop, keys, steps), strict=True)
                loaded = [part for step, _ in paced for part in self._columns(index, step)]
                place = self._at(weights, loop.index, 4)
                for row, own in enumerate(sums):
                    weight = emit.load(builder, place, F32, row * BLOCK * 4 // keys)
                    weight = emit.splat(builder, weight, self.lanes)
                    for values, slot in zip(loaded, own, strict=True):
                        builder.store(self._multiply_add(weight, values, builder.load(slot)), slot)
            for row, own in enumerate(sums):  # summing a block at a time also keeps the error low
                place = self._at(result, I64(row), self.operands.result_stride)
                for at, slot in enumerate(own, steps.start * keys):
                    earlier = emit.load(builder, place, self.floats, at * self.lanes * 4)
                    total = builder.fadd(earlier, builder.load(slot))
                    emit.store(builder, total, place, at * self.lanes * 4)

    def _in_tiles(self, tile: Callable[[int, Any, Any], None], left_stride: int) -> None:
        """Deal the rows evenly into the fewest tiles, and branch to the code for each height."""
        builder, given = self.builder, self.operands
        count = builder.udiv(builder.add(given.rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
        with cgutils.for_range(builder, count) as loop:
            first, end = (
                builder.udiv(builder.mul(builder.add(loop.index, I64(at)), given.rows), count)
                for at in (0, 1)
            )
            left = self._at(given.left, first, left_stride)
            result = self._at(given.result, first, given.result_stride)
            done = builder.append_basic_block()
            switch = builder.switch(builder.sub(end, first), done)
            for rows in range(1, TILE_ROWS + 1):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(I64(rows), builder.block)
                tile(rows, left, result)
                builder.branch(done)
            builder.position_at_end(done)

    def _load(self, key: Any, step: int) -> Any:
        """Part of a key's row, as `_multiply_add` takes it. Nothing past the row's end is read."""
        builder, offset = self.builder, step * self.step_bytes
        row = self._row(self.operands.base, self.operands.offsets, key)
        count = min(self.step, self.dim - step * self.step)
        stored = emit.load(builder, row, ir.VectorType(emit.STORED[self.kind], count), offset)
        if count < self.step:
            lanes = (min(lane, count) for lane in range(self.step))
            stored = emit.shuffle(builder, stored, ir.Constant(stored.type, None), lanes)
        return stored if self.in_pairs else emit.widen(builder, stored)

    def _prefetch(self, loop: Any, keys: int, steps: range) -> Iterator[None]:
        """Each `next` goes with one step of these keys' loads, and fetches as many bytes ahead.

        Whatever the order of the loads, the lines are asked for in the order of their addresses.
        """
        builder, lines = self.builder, -(-self.dim * emit.ITEM_BYTES[self.kind] // LINE)
        done = [min(-(-step * self.step_bytes // LINE), lines) for step in (*steps, steps.stop)]
        first = self._at(I64(done[0] * BLOCK), loop.index, keys * (done[-1] - done[0]))
        for start, stop in itertools.pairwise(done):
            for index in range((start - done[0]) * keys, (stop - done[0]) * keys):
                line = builder.add(first, I64(index))
                key, within = builder.udiv(line, I64(lines)), builder.urem(line, I64(lines))
                row = self._row(self.operands.ahead_base, self.operands.ahead, key)
                emit.prefetch(builder, self._at(row, within, LINE), self.streams)
            emit.keep_order(builder)  # memory idles between bursts, so they must not be bunched
            yield

    def _columns(self, keys: Sequence[Any], step: int) -> list[Any]:
        """Values as `mix` needs them: in pairs, each lane holds one column of two keys."""
        loaded = [self._load(key, step) for key in keys]
        if not self.in_pairs:
            return loaded
        order = [lane // 2 + lane % 2 * self.step for lane in range(self.step)]
        return [
            emit.shuffle(self.builder, loaded[0], loaded[1], (lane + half for lane in order))
            for half in (0, self.lanes)
        ]

    def _rounded(self, weights: Any, row: int) -> Any:
        """A row of weights in bfloat16, as FlashAttention and eager attention also round them."""
        low, high = (
            emit.load(self.builder, weights, self.floats, row * BLOCK * 4 + at) for at in (0, LINE)
        )
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return emit.call(self.builder, name, ir.VectorType(I16, BLOCK), high, low)

    def _multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        if not self.in_pairs:
            return emit.math(self.builder, "fmuladd", left, right, total)
        pairs = (self.builder.bitcast(one, ir.VectorType(I32, self.lanes)) for one in (left, right))
        return emit.call(
            self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, *pairs
        )

    def _row(self, base: Any, offsets: Any, key: Any) -> Any:
        return self.builder.add(base, emit.load(self.builder, self._at(offsets, key, 8), I64))

    def _at(self, start: Any, index: Any, stride: Any) -> Any:
        stride = I64(stride) if isinstance(stride, int) else stride
        return self.builder.add(start, self.builder.mul(index, stride))

    def _stack(self, size: int) -> Any:
        memory = cgutils.alloca_once(self.builder, I8, size)
        memory.align = LINE
        return self.builder.ptrtoint(memory, I64)
