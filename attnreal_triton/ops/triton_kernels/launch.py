"""From a call to one or two launches. This runs once per layer and token, so it does little."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..call import Call, empty_result
from . import build, settings
from .arguments import STATISTICS, TAIL_UNIT, TOKEN_STRIDE_BITS, Arguments, Config, Problem, View
from .decode import decode_kernel

INTERPRETED = not isinstance(decode_kernel, triton.JITFunction)


class Hardware(NamedTuple):
    processors: int
    shared_memory: int


class Plan(NamedTuple):
    """The kernels for one kind of call on one device."""

    configs: settings.Configs
    aligned: bool
    compiled: dict[int, Any]  # by the id of the config, which is quicker than its hash


class Work(NamedTuple):
    out: Tensor
    args: Arguments
    plan: Plan
    launches: tuple[tuple[Config, int], ...]  # each with its number of programs


A100 = Hardware(processors=108, shared_memory=163 * 1024)
H100 = Hardware(processors=132, shared_memory=227 * 1024)


def attend(call: Call) -> Tensor:
    if INTERPRETED:
        return _interpret(call)
    device = call.query.get_device()
    if device < 0 or not call.query.is_cuda:
        raise ValueError(
            f"backend='triton' needs GPU tensors, not {call.query.device}; to run it on the CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    if device == torch._C._cuda_getDevice():
        return run(prepare(call, device, _hardware(device)), device)
    with torch.cuda.device(device):
        return attend(call)


def run(work: Work, device: int) -> Tensor:
    out, args, plan, launches = work
    if not plan.compiled:  # all at once, so that none is compiled in the middle of a sequence
        configs = filter(None, plan.configs)
        plan.compiled.update({id(c): build.compile_kernel(args, c, plan.aligned) for c in configs})
    stream = triton.runtime.driver.active.get_current_stream(device)
    for config, programs in launches:
        kernel = plan.compiled[id(config)]
        launcher = kernel.run  # loads the kernel on first use, which sets `function`
        launcher(
            programs, 1, 1, stream, kernel.function, kernel.packed_metadata,
            None, None, None, args, config,
        )  # fmt: skip
    return out


def _interpret(call: Call) -> Tensor:
    if call.query.dtype == torch.bfloat16:
        raise ValueError(
            "Triton's interpreter multiplies bfloat16 wrongly; use float16, float32 or a GPU"
        )
    import numpy  # the interpreter needs it; a GPU does not

    out, args, _, launches = prepare(call, -1, A100)
    with numpy.errstate(all="ignore"):  # the kernels mean to compute with infinities
        for config, programs in launches:
            build.kernel_for(config)[(programs,)](args, config)
    return out


@functools.cache
def _hardware(device: int) -> Hardware:
    facts = triton.runtime.driver.active.utils.get_device_properties(device)
    return Hardware(facts["multiprocessor_count"], facts["max_shared_mem"])


@functools.cache
def plan_for(
    problem: tuple[Any, ...], types: tuple[type, ...], device: int, shared_memory: int
) -> Plan:
    """`types` are those of alpha, threshold and each optional argument: they set the signature."""
    named = Problem(*problem)
    per_sequence = (issubclass(types[0], Tensor), issubclass(types[1], Tensor))
    return Plan(settings.configs(named, per_sequence, shared_memory), named.aligned, {})


def prepare(call: Call, device: int, hardware: Hardware) -> Work:
    """Choose the kernels, split the keys and allocate. Nothing here touches a driver."""
    batch, heads, queries, dim = call.query.shape
    _, kv_heads, own_keys, value_dim = call.value.shape
    layout, mask, table = call.layout, call.mask, call.block_table
    first_output, visual_start, visual_end, has_hidden = layout.bounds
    if call.query_starts is not None:
        batch, queries = len(call.query_starts) - 1, call.longest_query
    own_keys = call.longest_key or own_keys
    group = heads // kv_heads
    own_rows = queries * group
    is_decode = queries == 1 or own_rows <= settings.DECODE_ROWS

    out = empty_result(call.query, value_dim)
    views = [call.query, call.key, call.value, out]
    prefix_length = copies = 0
    if call.prefix_key is not None and call.prefix_value is not None:
        prompts, _, prefix_length, _ = call.prefix_key.shape
        if not is_decode or call.reallocates(prefix_length):
            return prepare(call.unshared(), device, hardware)
        copies = batch // prompts
        views += (call.prefix_key, call.prefix_value)
    keys = prefix_length + own_keys
    tail_start = keys  # no tail: one pass, as in plain attention
    if call.reallocates(keys):
        tail_start = first_output - (first_output - prefix_length) % TAIL_UNIT

    packed: list[View] = []
    strays = 0
    for tensor in views:
        batch_stride, head_stride, token_stride, dim_stride = tensor.stride()
        strays |= tensor.data_ptr() & 15 | (batch_stride | head_stride | token_stride) & 7
        strays |= dim_stride ^ 1 | token_stride >> TOKEN_STRIDE_BITS
        if call.query_starts is not None and len(packed) in (0, 3):
            batch_stride = 0  # packed queries and results all lie in one row
        packed.append((tensor, batch_stride, head_stride, token_stride, dim_stride))
    mask_view = None
    if mask is not None:
        mask_view = (mask, *mask.expand(batch, heads, queries, keys).stride())
    softcap, boost = call.softcap or None, call.visual_boost or None
    sink_logits = None if call.sink_logits is None else call.sink_logits.contiguous()

    problem = (
        out.dtype, dim, value_dim,
        settings.tile_rows(own_rows) if is_decode else 0,
        settings.tile_rows(copies * own_rows) if copies else 0,
        call.causal, has_hidden, layout.batch * copies > batch,
        None if mask is None else mask.dtype,
        mask is not None and mask.shape[1] * mask.shape[2] > 1,
        table is not None, not strays,
    )  # fmt: skip
    types: Any = (
        type(call.alpha), type(call.threshold), type(call.key_lengths),
        type(call.query_starts), type(call.key_starts), type(softcap), type(boost),
        type(sink_logits),
    )  # fmt: skip
    plan = plan_for(problem, types, device, hardware.shared_memory)
    single, scan, finish = plan.configs

    launches: tuple[tuple[Config, int], ...]
    workspace = prefix_chunk = None
    own_splits, own_chunk, prefix_splits = 1, own_keys, 0
    tiles = batch * kv_heads * -(-own_rows // (scan or single).rows)  # type: ignore[union-attr]
    launches = ((single, tiles),)  # type: ignore[assignment]
    if scan and finish:
        if not single or settings.needs_splits(keys, tiles, hardware.processors):
            own_splits, own_chunk = settings.split_keys(own_keys, tiles, hardware.processors)
            programs = tiles * own_splits
            if copies:
                shared = batch // copies * kv_heads * -(-copies * own_rows // scan.shared_rows)
                prefix_splits, prefix_chunk = settings.split_keys(
                    prefix_length, shared, hardware.processors
                )
                programs += shared * prefix_splits
            launches = ((scan, programs), (finish, tiles * -(-value_dim // finish.value_slice)))
        per_row = (prefix_splits + own_splits) * (2 * scan.block_value_dim + STATISTICS)
        per_row += -(-(keys - tail_start) // TAIL_UNIT) * TAIL_UNIT
        workspace = out.new_empty(batch * kv_heads * own_rows * per_row, dtype=torch.float32)

    args = Arguments(
        packed[0], packed[1], packed[2], packed[3],
        layout.roles, layout.roles.stride(0), layout.length, batch // layout.batch,
        tail_start, visual_start, visual_end, batch, kv_heads, group, queries, keys,
        call.scale, call.alpha, call.threshold, workspace, own_splits, own_chunk,
        prefix_length, prefix_splits, prefix_chunk, copies or None,
        packed[4] if copies else None, packed[5] if copies else None, mask_view, call.key_lengths,
        table, None if table is None else table.stride(0),
        None if table is None else call.key.shape[2].bit_length() - 1,
        call.query_starts, call.key_starts, softcap, boost, sink_logits,
    )  # fmt: skip
    return Work(out, args, plan, launches)
