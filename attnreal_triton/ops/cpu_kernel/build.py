"""Compiling for this processor, once: Numba keeps the result on disk.

The kernel itself serves every call. Only the two products depend on the dtype and the head dim,
and nothing depends on a length or a number of heads.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from numba.core import cgutils, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ... import layout, reference
from .. import call
from ..building import building
from . import decode
from .products import Machine, Operands, Product

_LIBRARY = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}


class Kernel(NamedTuple):
    """`launch` is for Python to call; the others are addresses."""

    score: int
    mix: int
    launch: Callable[[int], None]
    work: int
    parallel_for: int


@functools.cache
def kernel(kind: int, dim: int, value_dim: int) -> Kernel:
    # Threads that both missed a cache would both compile, and one's code would then be freed.
    with global_compiler_lock, building():
        if numba.config.DISABLE_JIT:
            raise RuntimeError("NUMBA_DISABLE_JIT is set")
        machine()
        score, mix = _product("score", kind, dim), _product("mix", kind, value_dim)
        launch, work, parallel_for = _driver()
        return Kernel(score.address, mix.address, launch.ctypes, work.address, parallel_for)


@functools.cache
def _driver() -> tuple[Any, Any, int]:
    # torch's own pool, through its stable C interface. Numba's would fight it for the cores.
    library = Path(torch.__file__).parent / "lib" / _LIBRARY.get(sys.platform, "libtorch_cpu.so")
    parallel_for = ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p)
    launch, work = _compiled(decode.launch, "launch", 1), _compiled(decode.work, "work", 3)
    return launch, work, parallel_for.value or 0


@functools.cache
def _product(name: str, kind: int, dim: int) -> Any:
    def run(
        rows: int, left: int, result: int, result_stride: int,
        base: int, offsets: int, ahead_base: int, ahead: int,
    ) -> None:  # fmt: skip
        operands = (rows, left, result, result_stride, base, offsets, ahead_base, ahead)
        _write_product(name, kind, dim, operands)

    return _compiled(run, f"{name}_{kind}_{dim}", len(Operands._fields))


@intrinsic(prefer_literal=True)
def _write_product(_: Any, name: Any, kind: Any, dim: Any, operands: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = Operands(*cgutils.unpack_tuple(builder, values[3]))
        writer = Product(builder, given, machine(), kind.literal_value, dim.literal_value)
        getattr(writer, name.literal_value)()
        return context.get_dummy_value()

    return types.void(name, kind, dim, operands), lower


@functools.cache
def machine() -> Machine:
    """What Numba compiles for: this processor, or NUMBA_CPU_NAME with NUMBA_CPU_FEATURES."""
    _, name, listed = _target()
    features = listed.split(",")
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return Machine(lanes=4, registers=32)
    streams = name.startswith("znver")  # Intel's keep such data out of L2, and may fetch it twice
    if "+avx512bw" in features:
        return Machine(16, 32, "+avx512bf16" in features, streams)
    if "+avx2" in features and "+f16c" in features:
        return Machine(8, 16, False, streams)
    raise RuntimeError("an x86 processor needs AVX2 and F16C")


def _target() -> tuple[str, ...]:
    return registry.cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _version() -> str:
    sources = [Path(module.__file__ or "") for module in (layout, reference, call)]
    sources += sorted(Path(__file__).parent.glob("*.py"))
    content = b"".join(path.read_bytes() for path in sources) + repr(_target()).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _compiled(function: Any, name: str, operands: int) -> Any:
    """A C function of 64-bit integers.

    Numba names its cache files after the function, and watches only the function's own source
    file. A name for each build keeps stale code out, and keeps processes that compile different
    builds at once from writing to one index.
    """
    named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    named.__qualname__ = f"{name}_{_version()}"
    signature = types.void(*[types.int64] * operands)
    return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(named)
