"""Makes Triton's interpreter compute what a GPU does.

As shipped it multiplies the bits of bfloat16 as integers, truncates where a GPU rounds, and hands
float32 products to BLAS, which adds in a kinder order than a GPU's one FMA after another.
"""

import dataclasses

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from attnreal_triton.ops.triton_kernels import launch

stock_dot, stock_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl


def widened(handle):
    return torch.from_numpy(handle.data.copy()).view(torch.bfloat16).float().numpy()


def dot(builder, left, right, sums, *options):
    if left.dtype.scalar == tl.bfloat16:
        return TensorHandle(widened(left) @ widened(right) + sums.data, sums.dtype.scalar)
    if left.dtype.scalar != tl.float32:
        return stock_dot(builder, left, right, sums, *options)
    result = sums.data.astype(numpy.float32)
    for at in range(left.data.shape[-1]):
        exact = left.data[..., at, None].astype(numpy.float64) * right.data[..., None, at, :]
        result = (exact + result).astype(numpy.float32)  # rounds once
    return TensorHandle(result, sums.dtype.scalar)


def cast(builder, source, target):
    kinds = source.dtype.scalar, target.scalar
    if kinds == (tl.bfloat16, tl.float32):
        return TensorHandle(widened(source), target.scalar)
    if kinds == (tl.float32, tl.bfloat16):
        rounded = torch.from_numpy(source.data.copy()).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), target.scalar)
    return stock_cast(builder, source, target)


def skip_repeated_work():
    """Each call of a helper patches the whole language again, which is half the time of a test."""
    stock_run, stock_call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run(kernel, *args, **kwargs):
        patched.clear()
        return stock_run(kernel, *args, **kwargs)

    def call(helper, *args, **kwargs):
        if helper.fn.__module__ in patched:
            return helper.rewrite()(*args, **kwargs)
        patched.add(helper.fn.__module__)
        return stock_call(helper, *args, **kwargs)

    InterpretedFunction.run, InterpretedFunction.__call__ = run, call
    builder = interpreter.interpreter_builder  # its overflow checks are computed, but never read
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def install():
    skip_repeated_work()
    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = dot, cast
    launch.INTERPRETER_KNOWS_BFLOAT16 = True
