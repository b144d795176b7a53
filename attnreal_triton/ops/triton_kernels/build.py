"""Compiling a kernel for given arguments. Launches, offline tests and the C library all use this.

Triton's own launcher would specialise on every length that is 1 or a multiple of 16, and so
recompile as a sequence grows. Here the signature follows from the arguments' types alone.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from .arguments import Arguments, Config
from .decode import decode_kernel
from .tiled import tiled_kernel

POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.bool: "*i1",
}
_DATA_VIEWS = ("query", "key", "value", "out", "prefix_key", "prefix_value")


def kernel_for(config: Config) -> Any:
    return decode_kernel if config.scans or config.finishes else tiled_kernel


def source(args: Arguments, config: Config, aligned: bool) -> ASTSource:
    constants: dict[tuple[int, ...], Any] = {(1,): config}
    hints: dict[tuple[int, ...], Any] = {}

    def describe(name: str, value: Any, path: tuple[int, ...], in_view: bool = False) -> Any:
        if isinstance(value, tuple):
            return tuple(describe(name, item, (*path, at), True) for at, item in enumerate(value))
        is_aligned = aligned and name in _DATA_VIEWS
        if value is None or (is_aligned and path[-1] == 4):
            constants[path] = None if value is None else 1
            return "constexpr"
        if isinstance(value, torch.Tensor):
            if is_aligned or name == "workspace":
                hints[path] = [["tt.divisibility", 16]]
            return POINTER_TYPES[value.dtype]
        if is_aligned:
            hints[path] = [["tt.divisibility", 8]]
        is_wide = in_view and not (is_aligned and path[-1] == 3)
        return "fp32" if isinstance(value, float) else "i64" if is_wide else "i32"

    types = [describe(name, getattr(args, name), (0, at)) for at, name in enumerate(args._fields)]
    signature = {"args": Arguments(*types), "CFG": "constexpr"}
    return ASTSource(kernel_for(config), signature, constants, hints)


def compile_kernel(args: Arguments, config: Config, aligned: bool, target: Any = None) -> Any:
    """Compile for `target`, by default the current GPU."""
    # Without maxnreg, ptxas spills a little to reach the next level of occupancy.
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": 255}
    return triton.compile(source(args, config, aligned), target=target, options=options)
