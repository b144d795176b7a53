"""Writing LLVM's vector instructions, which it lowers to whatever the processor has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .arguments import BFLOAT16, FLOAT16, FLOAT32

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
STORED = {FLOAT32: F32, BFLOAT16: I16, FLOAT16: ir.HalfType()}
ITEM_BYTES = {FLOAT32: 4, BFLOAT16: 2, FLOAT16: 2}


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like, [value] * like.count)


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def math(builder: Any, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    return call(builder, f"llvm.{name}.v{kind.count}f32", kind, *operands)


def pointer(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    start = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [I64(offset)]), kind.as_pointer())


def load(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return builder.load(pointer(builder, address, kind, offset), align=1)


def store(builder: Any, value: Any, address: Any, offset: int = 0) -> None:
    builder.store(value, pointer(builder, address, value.type, offset), align=1)


def prefetch(builder: Any, address: Any, read_once: bool) -> None:
    for_reading, locality, data = I32(0), I32(0 if read_once else 3), I32(1)
    line = pointer(builder, address, I8)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, locality, data)


def keep_order(builder: Any) -> None:
    """The compiler moves no load or prefetch past this."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), empty, [0] * lanes)


def widen(builder: Any, stored: Any) -> Any:
    floats, words = (ir.VectorType(kind, stored.type.count) for kind in (F32, I32))
    if stored.type.element == I16:
        bits = builder.shl(builder.zext(stored, words), constant(words, 16))
        return builder.bitcast(bits, floats)
    return stored if stored.type == floats else builder.fpext(stored, floats)


def narrow(builder: Any, floats: Any, kind: int) -> Any:
    stored, words = (ir.VectorType(part, floats.type.count) for part in (STORED[kind], I32))
    if kind != BFLOAT16:
        return floats if kind == FLOAT32 else builder.fptrunc(floats, stored)
    bits, half = builder.bitcast(floats, words), constant(words, 16)
    is_odd = builder.and_(builder.lshr(bits, half), constant(words, 1))  # ties go to even
    rounded = builder.lshr(builder.add(bits, builder.add(is_odd, constant(words, 0x7FFF))), half)
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(builder.select(is_nan, constant(words, 0x7FC0), rounded), stored)


def fold(builder: Any, vectors: Sequence[Any], level: int) -> list[Any]:
    """One level of the tree that turns n vectors of n lanes into the vector of their n sums.

    The first two levels stay within 128 bits, where shuffles are cheapest.
    """
    lanes = vectors[0].type.count
    if level < 2:
        even = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * lanes for lane in range(lanes)]
    else:
        even = [lane // 4 * 8 + lane % 4 for lane in range(lanes)]
    odd = [lane + (1 if level < 2 else 4) for lane in even]
    return [
        builder.fadd(shuffle(builder, *pair, even), shuffle(builder, *pair, odd))
        for pair in zip(vectors[::2], vectors[1::2], strict=True)
    ]
