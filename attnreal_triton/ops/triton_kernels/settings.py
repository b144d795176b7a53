"""Launch settings, from rules alone: nothing is autotuned, so generation never pauses.

The tile sizes compile without spills, but have not been timed on a GPU;
`python -m bench launch-settings` times them against others.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from .arguments import Config, Problem

DECODE_ROWS = 32  # with more rows per KV head, and several queries, the tiled kernel takes over
PROGRAMS_PER_SM = 2  # what splitting the keys aims for
CHUNK_UNIT = 128  # splits are multiples of this many keys
LONGEST_CHUNK = 2**18  # the scan counts keys in 15 bits for each lane of a block
SINGLE_LAUNCH_KEYS = 1024  # up to here a second launch costs more than splitting saves
VALUE_SLICE = 32  # 64 bytes in half precision: two whole memory sectors


class Configs(NamedTuple):
    single: Config | None  # the whole call in one launch
    scan: Config | None
    finish: Config | None


def tile_rows(rows: int) -> int:
    return 16 if rows <= 16 else 32


def needs_splits(keys: int, programs: int, processors: int) -> bool:
    return keys > (SINGLE_LAUNCH_KEYS if programs < processors else LONGEST_CHUNK)


def split_keys(keys: int, programs: int, processors: int) -> tuple[int, int]:
    """(splits, keys in each) that fill the GPU, given `programs` for every split."""
    wanted = -(-PROGRAMS_PER_SM * processors // programs)
    chunk = min(max(-(-keys // (wanted * CHUNK_UNIT)), 1) * CHUNK_UNIT, LONGEST_CHUNK)
    return max(-(-keys // chunk), 1), chunk


def configs(problem: Problem, per_sequence: tuple[bool, bool], shared_memory: int) -> Configs:
    block_dim, block_value_dim = (
        max(16, 1 << (dim - 1).bit_length()) for dim in (problem.dim, problem.value_dim)
    )
    width = max(block_dim, block_value_dim)
    is_float32 = problem.dtype == torch.float32
    is_bias = problem.mask_dtype not in (None, torch.bool)
    base = Config(
        dim=problem.dim,
        value_dim=problem.value_dim,
        block_dim=block_dim,
        block_value_dim=block_value_dim,
        causal=problem.causal,
        has_hidden=problem.has_hidden,
        roles_per_row=problem.roles_per_row,
        mask_is_bias=is_bias,
        mask_floor=problem.mask_floor,
        mask_per_row=problem.mask_per_row,
        alpha_per_sequence=per_sequence[0],
        threshold_per_sequence=per_sequence[1],
        rows=16,
        shared_rows=0,
        block_keys=16,
        warps=8,
        stages=2,
    )
    if is_float32:  # no tensor cores: both operands of a product sit in registers
        scan = replace(base, shared_rows=min(problem.shared_rows, 16))
        tiled = finish = base
    else:
        tiled = _tiled(base, problem, width, shared_memory)
        rows, shared_rows = problem.own_rows, problem.shared_rows
        if width > 128:
            rows, shared_rows = min(rows, 16), min(shared_rows, 16)
        scan = replace(
            base,
            rows=rows,
            shared_rows=shared_rows,
            block_keys=32 if width <= 128 else 16,
            warps=4 if max(rows, shared_rows) * width <= 2048 else 8,
            stages=_stages(3, problem),
        )
        finish = replace(base, rows=rows, block_keys=64, warps=4, stages=_stages(4, problem))
    if not problem.own_rows:
        return Configs(tiled, None, None)
    scan = replace(scan, scans=True)
    single = replace(scan, finishes=True, value_slice=block_value_dim, block_splits=1)
    finish = replace(
        finish,
        finishes=True,
        value_slice=min(VALUE_SLICE, block_value_dim),
        block_splits=128 // finish.rows,
    )
    return Configs(None if problem.shared_rows else single, scan, finish)


def _tiled(base: Config, problem: Problem, width: int, shared_memory: int) -> Config:
    is_hopper = shared_memory > 200 * 1024  # its products read their operands from shared memory
    if width > 128 or problem.mask_per_row:
        block_keys = 16
    else:
        is_lean = not problem.has_hidden and problem.mask_dtype is None and not problem.paged
        block_keys = 64 if is_hopper and is_lean else 32
    rows = 128 if width <= 128 else 64
    return replace(base, rows=rows, block_keys=block_keys, stages=_stages(2, problem))


def _stages(buffers: int, problem: Problem) -> int:
    """Triton halves the depth of a load that waits on another: here, on roles or page numbers."""
    return buffers * (2 if problem.has_hidden or problem.paged else 1) + 1
