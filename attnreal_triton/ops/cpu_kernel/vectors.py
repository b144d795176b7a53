"""Sixteen floats as one Numba value, and raw memory.

Numba's own vectoriser gives up on reductions that must keep NaN and infinity. Here `+ - * /`,
comparisons and `&` work lane by lane, and a plain number stands for a vector full of it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import instructions as emit
from .arguments import BFLOAT16, BLOCK, FLOAT16, FLOAT32
from .instructions import F32, I8, I16, I32, I64

LANES = 16
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(f"attnreal_{name}")


VECTOR, FLAGS = _Lanes("vector"), _Lanes("flags")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        flags = ir.VectorType(ir.IntType(1), LANES)
        super().__init__(manager, kind, _FLOATS if kind == VECTOR else flags)


def _lowering(write: Callable[..., Any], wanted: tuple[Any, ...]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        def converted(value: Any, given: Any, kind: Any) -> Any:
            if kind == VECTOR and given != VECTOR:
                return emit.splat(builder, converted(value, given, types.float32), LANES)
            return context.cast(builder, value, given, kind)

        result = write(builder, *map(converted, operands, signature.args, wanted))
        return context.get_dummy_value() if result is None else result

    return lower


def _instruction(result: Any, *wanted: Any) -> Callable[[Any], Any]:
    """Make a function that writes LLVM into one that compiled code can call."""

    def define(write: Callable[..., Any]) -> Any:
        def stub(*_: Any) -> None:
            raise TypeError(f"{write.__name__} only runs in compiled code")

        def typer(a: Any = None, b: Any = None, c: Any = None) -> Any:
            return result

        type_callable(stub)(lambda _: typer)
        lower_builtin(stub, types.VarArg(types.Any))(_lowering(write, wanted))
        return stub

    return define


def _operator(function: Any, result: Any, operand: Any, write: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: lambda a, b: result if operand in (a, b) else None)
    for pair in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(function, *pair)(_lowering(write, (operand, operand)))


for _name, _write in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    for _prefix in ("", "i"):
        _operator(getattr(operator, _prefix + _name), VECTOR, VECTOR, getattr(ir.IRBuilder, _write))
for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==").items():
    _operator(
        getattr(operator, _name), FLAGS, VECTOR,
        lambda builder, a, b, sign=_sign: builder.fcmp_ordered(sign, a, b),
    )  # fmt: skip
_operator(operator.and_, FLAGS, FLAGS, ir.IRBuilder.and_)


@_instruction(VECTOR, VECTOR)
def full(builder: Any, value: Any) -> Any:
    return value


@_instruction(VECTOR, FLAGS, VECTOR, VECTOR)
def where(builder: Any, flags: Any, chosen: Any, other: Any) -> Any:
    return builder.select(flags, chosen, other)


@_instruction(FLAGS, types.int64)
def first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(_WORDS, list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit.splat(builder, builder.trunc(count, I32), LANES))


@_instruction(VECTOR, VECTOR)
def magnitude(builder: Any, vector: Any) -> Any:
    return emit.math(builder, "fabs", vector)


def _halved(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (count := vector.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        vector = combine(*(emit.shuffle(builder, vector, vector, half) for half in halves))
    return builder.extract_element(vector, I32(0))


@_instruction(types.float32, VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    return _halved(builder, vector, builder.fadd)


@_instruction(types.float32, VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    return _halved(
        builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


# 2**x = 1 + x * (this polynomial) on [-0.5, 0.5], to within float32's rounding.
_POLYNOMIAL = numpy.polynomial.Chebyshev.interpolate(
    lambda x: numpy.expm1(x * numpy.log(2)) / x, 5, domain=[-0.5, 0.5]
).convert(kind=numpy.polynomial.Polynomial)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, biased, in the low bits
_SMALLEST_POWER = -100.0  # less gives 0, so that no product has to deal with a slow subnormal


@_instruction(VECTOR, VECTOR)
def exp(builder: Any, vector: Any) -> Any:
    """For values up to 0. NaN stays NaN."""
    power = builder.fmul(vector, emit.constant(_FLOATS, 1 / numpy.log(2)))
    shifted = builder.fadd(power, emit.constant(_FLOATS, _ROUNDER))
    fraction = builder.fsub(power, builder.fsub(shifted, emit.constant(_FLOATS, _ROUNDER)))
    result, *terms = (emit.constant(_FLOATS, term) for term in (*_POLYNOMIAL.coef[::-1], 1.0))
    for term in terms:
        result = emit.math(builder, "fmuladd", result, fraction, term)
    exponent = builder.shl(builder.bitcast(shifted, _WORDS), emit.constant(_WORDS, 23))
    vanishes = builder.fcmp_ordered("<", power, emit.constant(_FLOATS, _SMALLEST_POWER))
    zero = emit.constant(_FLOATS, 0.0)
    return builder.fmul(
        builder.select(vanishes, zero, result),
        builder.select(vanishes, zero, builder.bitcast(exponent, _FLOATS)),
    )


def _element(builder: Any, address: Any, index: Any) -> Any:
    return builder.add(address, builder.mul(index, I64(4)))


@_instruction(VECTOR, types.int64, types.int64)
def load(builder: Any, address: Any, index: Any) -> Any:
    return emit.load(builder, _element(builder, address, index), _FLOATS)


@_instruction(types.void, types.int64, types.int64, VECTOR)
def store(builder: Any, address: Any, index: Any, vector: Any) -> None:
    emit.store(builder, vector, _element(builder, address, index))


def _loader(kind: int) -> Any:
    stored = ir.VectorType(emit.STORED[kind], LANES)
    return _instruction(VECTOR, types.int64)(
        lambda builder, address: emit.widen(builder, emit.load(builder, address, stored))
    )


def _storer(kind: int) -> Any:
    return _instruction(types.void, types.int64, VECTOR)(
        lambda builder, address, value: emit.store(
            builder, emit.narrow(builder, value, kind), address
        )
    )


load_float32, load_bfloat16, load_float16 = map(_loader, (FLOAT32, BFLOAT16, FLOAT16))
store_float32, store_bfloat16, store_float16 = map(_storer, (FLOAT32, BFLOAT16, FLOAT16))


@_instruction(VECTOR, types.int64)
def load_bool(builder: Any, address: Any) -> Any:
    return builder.uitofp(emit.load(builder, address, ir.VectorType(I8, LANES)), _FLOATS)


@_instruction(types.int64)
def on_stack(builder: Any) -> Any:
    """The address of room for a vector or a block of offsets, until the function returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, I64, BLOCK), I64)


def _array_of(kind: Any, element: Any) -> Any:
    return _instruction(types.CPointer(kind), types.int64)(
        lambda builder, address: builder.inttoptr(address, element.as_pointer())
    )


float32s = _array_of(types.float32, F32)
int8s, int16s = _array_of(types.int8, I8), _array_of(types.int16, I16)
int32s, int64s = _array_of(types.int32, I32), _array_of(types.int64, I64)


def record_at(dtype: Any) -> Any:
    """A function from an address to the record of this NumPy type that lies there."""
    memory = ir.ArrayType(I8, dtype.itemsize).as_pointer()
    return _instruction(from_dtype(dtype), types.int64)(
        lambda builder, address: builder.inttoptr(address, memory)
    )


@_instruction(types.int64, types.int64)
def take_next(builder: Any, counter: Any) -> Any:
    """Add 1 to the counter at this address, atomically, and give what it held."""
    return builder.atomic_rmw("add", emit.pointer(builder, counter, I64), I64(1), "acq_rel")


@intrinsic
def call(_: Any, function: Any, operands: Any) -> Any:
    """Call the C function at an address with a tuple of integers, and ignore its result."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(items))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), items)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(operands))), lower
