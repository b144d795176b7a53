"""Tile sizes, from rules alone: nothing is autotuned, so generation never pauses.

Each kernel has a list of choices, the best first, and `build.fit` takes the first that suits the
GPU. They have not been timed on one; `python -m bench launch-settings` times them against others.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ..call import FEW_QUERIES
from .arguments import Config, Problem
from .schedule import Machine, ceil_div

RESERVED_SHARED_BYTES = 1024  # of a processor's, for each program
TILED_ROWS = 128
LONG_CACHE = 1024  # keys
MOST_SCORES = 2**25  # that the decode kernel keeps for more than a few queries


class Hardware(NamedTuple):
    capability: int
    processors: int
    shared_memory: int  # the most for one program


A100 = Hardware(80, 108, 163 * 1024)
RTX_3090 = Hardware(86, 82, 99 * 1024)
RTX_4090 = Hardware(89, 128, 99 * 1024)
H100 = Hardware(90, 132, 227 * 1024)
RTX_5090 = Hardware(120, 170, 99 * 1024)
GPUS = {gpu.capability: gpu for gpu in (A100, RTX_3090, RTX_4090, H100, RTX_5090)}


def tile_rows(rows: int) -> int:
    return 16 if rows <= 16 else 32 if rows <= 32 else 64


def merged_rows(results: int) -> int:
    return 1 if results == 1 else 4 if results <= 4 else 8


def suits_decode(
    heads: int, group: int, queries: int, rows: int, keys: int, tail: int, processors: int
) -> bool:
    """Few queries do, and more of them where the tiled kernel would leave the GPU nearly empty."""
    return queries <= FEW_QUERIES or (
        heads * ceil_div(queries * group, TILED_ROWS) < processors
        and keys >= max(LONG_CACHE, 4 * queries)
        and heads * rows * tail <= MOST_SCORES
    )


def choices(
    problem: Problem, per_sequence: tuple[bool, bool], hardware: Hardware
) -> dict[str, list[Config]]:
    """The kernels that a problem needs, by name."""
    block_dim, block_value_dim = (
        max(16, 1 << (dim - 1).bit_length()) for dim in (problem.dim, problem.value_dim)
    )
    base = Config(
        kernel="merge",
        dim=problem.dim,
        value_dim=problem.value_dim,
        block_dim=block_dim,
        block_value_dim=block_value_dim,
        causal=problem.causal,
        has_hidden=problem.has_hidden,
        roles_per_row=problem.roles_per_row,
        mask_is_bias=problem.mask_dtype not in (None, torch.bool),
        mask_floor=problem.mask_floor,
        mask_per_row=problem.mask_per_row,
        mask_per_head=problem.mask_per_head,
        alpha_per_sequence=per_sequence[0],
        threshold_per_sequence=per_sequence[1],
    )
    if not problem.own_rows:
        return {"tiled": _tiled(base, problem, hardware)}
    is_narrow = problem.dtype == torch.float32 or max(block_dim, block_value_dim) > 128
    most_rows = 16 if is_narrow else 64
    tile = replace(
        base,
        rows=min(problem.own_rows, most_rows),
        merged_rows=problem.results,
        merged_splits=min(16, 4096 // (problem.results * block_value_dim)),
    )
    scan = replace(tile, kernel="scan", shared_rows=min(problem.shared_rows, most_rows))
    kernels = {
        "scan": _decode(scan, problem, hardware),
        "tail": _decode(replace(tile, kernel="tail"), problem, hardware),
        "merge": [
            replace(base, warps=8, merged_rows=1, merged_splits=4096 // max(block_value_dim, 128))
        ],
    }
    if problem.own_rows == 16 and not problem.shared_rows:
        kernels["whole"] = _decode(replace(tile, kernel="whole"), problem, hardware)
    return kernels


def machine(problem: Problem, configs: dict[str, Config], hardware: Hardware) -> Machine:
    scan, tail = configs["scan"], configs["tail"]
    return Machine(
        processors=hardware.processors,
        resident=scan.resident,
        tail_resident=tail.resident,
        has_whole=int("whole" in configs),
        tile_rows=scan.rows,
        shared_rows=scan.shared_rows or scan.rows,
        merged_rows=tail.merged_rows,
        merged_splits=tail.merged_splits,
        key_bytes=problem.dim * problem.dtype.itemsize,
        value_bytes=problem.value_dim * problem.dtype.itemsize,
        block_value_dim=scan.block_value_dim,
    )


def _decode(base: Config, problem: Problem, hardware: Hardware) -> list[Config]:
    """As many programs on a processor as can be, then large blocks, then a deep pipeline."""
    if problem.dtype == torch.float32:  # no tensor cores: a product's operands sit in registers
        return _pipelines(replace(base, warps=8, block_keys=16), problem, hardware, (2, 1))
    width = base.block_value_dim + (0 if base.kernel == "tail" else base.block_dim)
    rows = max(base.rows, base.shared_rows)
    largest = max(min(64, 8192 // width, 2048 // rows), 16)
    return [
        config
        for resident, warps in ((3, 4), (2, 4), (1, 8))
        for block in (64, 32, 16)
        if block <= largest
        for config in _pipelines(
            replace(base, resident=resident, warps=warps, block_keys=block),
            problem,
            hardware,
            (3, 2),
        )
    ]


def _tiled(base: Config, problem: Problem, hardware: Hardware) -> list[Config]:
    base = replace(base, kernel="tiled", warps=8)
    width = max(base.block_dim, base.block_value_dim)
    is_lean = not (problem.has_hidden or problem.paged or problem.mask_dtype)
    if problem.dtype == torch.float32:
        shapes = [(16, 16, 16)]
    elif width > 128:
        shapes = [(64, 32, 16), (64, 16, 16), (32, 16, 16)]
    else:  # (rows, keys in the prompt's loop, keys in the others)
        shapes = [(128, 128, 32)] if is_lean and hardware.capability == 90 else []
        shapes += [] if problem.mask_per_row else [(128, 64, 32), (128, 64, 16), (128, 32, 32)]
        shapes += [(128, 16, 16), (64, 16, 16), (32, 16, 16)]
    return [
        config
        for rows, block, short in shapes
        for config in _pipelines(
            replace(base, rows=rows, block_keys=block, short_block=short), problem, hardware, (2, 1)
        )
    ]


def _pipelines(
    config: Config, problem: Problem, hardware: Hardware, depths: tuple[int, ...]
) -> list[Config]:
    """`config` with each number of blocks in flight, leaving out those that cannot fit."""
    width, queries = config.block_value_dim, 0
    if config.kernel != "tail":
        width += config.block_dim
        queries = max(config.rows, config.shared_rows) * config.block_dim
    room = (hardware.shared_memory + RESERVED_SHARED_BYTES) // config.resident
    # Triton halves the depth of a load that waits on another: here, on roles or page numbers.
    stages_per_block = 2 if problem.has_hidden or problem.paged else 1
    return [
        replace(config, stages=depth * stages_per_block + 1)
        for depth in depths
        if (depth * config.block_keys * width + queries) * problem.dtype.itemsize < room
    ]
