"""Compiling a kernel for given arguments. Launches, offline tests and the C library all use this.

Triton's own launcher would specialise on every length that is 1 or a multiple of 16, and so
recompile as a sequence grows. Here the signature follows from the arguments' types alone.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import decode, resources
from .arguments import Arguments, Config, View
from .settings import Hardware
from .tiled import tiled_kernel

KERNELS = {
    "whole": decode.whole_kernel,
    "scan": decode.scan_kernel,
    "tail": decode.tail_kernel,
    "merge": decode.merge_kernel,
    "tiled": tiled_kernel,
}
POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.bool: "*i1",
}
DATA_VIEWS = ("query", "key", "value", "out", "prefix_key", "prefix_value")


class Parameter(NamedTuple):
    """One number or pointer of `Arguments`."""

    path: tuple[int, ...]
    name: str  # such as "scale" or "key.head_stride"
    kind: str  # Triton's name for its type


class Built(NamedTuple):
    config: Config
    kernel: Any
    usage: resources.Usage


def leaves(args: Arguments, aligned: bool) -> list[Parameter]:
    found = []
    for at, (name, value) in enumerate(zip(args._fields, args, strict=True)):
        if not isinstance(value, View):
            found.append(Parameter((at,), name, _kind(value)))
            continue
        kinds = View(_kind(value.data), *["i64"] * 4)  # type: ignore[arg-type]
        if aligned and name in DATA_VIEWS:
            kinds = kinds._replace(token_stride="i32", column_stride="constexpr")  # type: ignore[arg-type]
        for place, (part, kind) in enumerate(kinds._asdict().items()):
            found.append(Parameter((at, place), f"{name}.{part}", kind))
    return found


def parameters(args: Arguments, aligned: bool) -> list[Parameter]:
    """What a launch passes, in order."""
    return [leaf for leaf in leaves(args, aligned) if leaf.kind != "constexpr"]


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return POINTER_TYPES[value.dtype]
    return "constexpr" if value is None else "fp32" if isinstance(value, float) else "i32"


def source(args: Arguments, config: Config, aligned: bool) -> ASTSource:
    constants: dict[tuple[int, ...], Any] = {(1,): config}
    hints: dict[tuple[int, ...], Any] = {}
    kinds: dict[str, list[str]] = {name: [] for name in args._fields}
    for path, name, kind in leaves(args, aligned):
        field = name.split(".")[0]
        kinds[field].append(kind)
        if kind == "constexpr":
            constants[(0, *path)] = None if name == field else 1
        elif field == "workspace" or (aligned and field in DATA_VIEWS):
            hints[(0, *path)] = [["tt.divisibility", 16 if kind[0] == "*" else 8]]
    types: Any = (View._make(kind) if len(kind) > 1 else kind[0] for kind in kinds.values())
    signature = {"args": Arguments._make(types), "CFG": "constexpr"}
    return ASTSource(KERNELS[config.kernel], signature, constants, hints)


def compile_kernel(source: ASTSource, config: Config, hardware: Hardware) -> Any:
    # Without maxnreg, ptxas spills a little to reach the next level of occupancy.
    registers = min(resources.REGISTERS // (config.resident * 32 * config.warps) // 8 * 8, 255)
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": registers}
    options["enable_fp_fusion"] = True  # from Triton 3.10 on, FMAs must be asked for
    return triton.compile(source, GPUTarget("cuda", hardware.capability, 32), options)


def fit(args: Arguments, choices: list[Config], aligned: bool, hardware: Hardware) -> Built:
    """The first choice that meets its own occupancy with no spills; or else the least spills.

    Neither registers nor shared memory can be foreseen for every GPU and Triton, so this looks.
    """
    runnable, spilled = [], set()
    for config in choices:
        shape = replace(config, stages=0)  # a shallower pipeline frees no registers
        if shape in spilled:
            continue
        kernel = compile_kernel(source(args, config, aligned), config, hardware)
        built = Built(config, kernel, resources.usage(kernel, hardware))
        if built.usage.spilled:
            spilled.add(shape)
        elif built.usage.resident >= config.resident:
            return built
        runnable += [built] if built.usage.resident else []
    if not runnable:
        raise RuntimeError(f"no {choices[0].kernel} kernel fits in this GPU's shared memory")
    return min(runnable, key=lambda built: built.usage.spilled)


def scratch_pointers(kernel: Any, given: int) -> int:
    """Triton ends a kernel's parameters with pointers of its own, which ours leave null."""
    count = len(re.findall(r"^\s*\.param .*_param_\d+", kernel.asm["ptx"], re.MULTILINE))
    needs_scratch = kernel.metadata.global_scratch_size + kernel.metadata.profile_scratch_size
    if needs_scratch or not 0 <= count - given <= 2:
        raise RuntimeError(f"this Triton gives {kernel.name} parameters that we do not know")
    return count - given
