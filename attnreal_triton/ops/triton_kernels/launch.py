"""From a call to a plan, and from a plan to one or two launches for each layer."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..building import building
from ..call import Call, Layer, Result, join
from . import build, settings
from .arguments import STATISTICS, TAIL_UNIT, TOKEN_STRIDE_BITS, Arguments, Config, Problem, View
from .decode import decode_kernel

INTERPRETED = not isinstance(decode_kernel, triton.JITFunction)


class Hardware(NamedTuple):
    processors: int
    shared_memory: int


class Kernels(NamedTuple):
    """The kernels for one kind of call on one device."""

    configs: settings.Configs
    aligned: bool
    compiled: dict[int, Any]  # by the id of the config, which is quicker than its hash


class Work(NamedTuple):
    out: Tensor
    args: Arguments
    kernels: Kernels
    launches: tuple[tuple[Config, int], ...]  # each with its number of programs


A100 = Hardware(processors=108, shared_memory=163 * 1024)
H100 = Hardware(processors=132, shared_memory=227 * 1024)


def plan(call: Call) -> Plan:
    if INTERPRETED:
        if call.query.dtype == torch.bfloat16:
            raise ValueError(
                "Triton's interpreter multiplies bfloat16 wrongly; use float16, float32 or a GPU"
            )
        return Plan(call, -1, A100)
    if not call.query.is_cuda:
        raise ValueError(
            f"backend='triton' needs GPU tensors, not {call.query.device}; to run it on the CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    device = call.query.get_device()
    made = Plan(call, device, _hardware(device))
    if not made.kernels.compiled:
        with torch.cuda.device(device):
            compile_all(made.work(call.layer))
    return made


def prepare(call: Call, device: int, hardware: Hardware) -> Work:
    """What a call would launch. Nothing here touches a driver."""
    return Plan(call, device, hardware).work(call.layer)


def compile_all(work: Work) -> None:
    """All at once, so that none is compiled in the middle of a sequence."""
    configs, aligned, compiled = work.kernels
    with building():
        built = {id(c): build.compile_kernel(work.args, c, aligned) for c in filter(None, configs)}
        for kernel in built.values():
            _ = kernel.run  # loads the kernel, which sets `function`
    compiled.update(built)


def run(work: Work, stream: int) -> Tensor:
    out, args, kernels, launches = work
    for config, programs in launches:
        kernel = kernels.compiled[id(config)]
        kernel.run(
            programs, 1, 1, stream, kernel.function, kernel.packed_metadata,
            None, None, None, args, config,
        )  # fmt: skip
    return out


def _interpret(work: Work) -> Tensor:
    import numpy  # the interpreter needs it; a GPU does not

    with numpy.errstate(all="ignore"):  # the kernels mean to compute with infinities
        for config, programs in work.launches:
            build.kernel_for(config)[(programs,)](work.args, config)
    return work.out


@functools.cache
def _hardware(device: int) -> Hardware:
    with building():  # the first use of the driver needs a C compiler
        facts = triton.runtime.driver.active.utils.get_device_properties(device)
    return Hardware(facts["multiprocessor_count"], facts["max_shared_mem"])


@functools.cache
def kernels_for(
    problem: Problem, types: tuple[type, ...], device: int, shared_memory: int
) -> Kernels:
    """`types` are those of alpha, threshold and each optional argument: they set the signature."""
    per_sequence = (issubclass(types[0], Tensor), issubclass(types[1], Tensor))
    return Kernels(settings.configs(problem, per_sequence, shared_memory), problem.aligned, {})


class Plan:
    """The kernels, the splits of the keys, the arguments and the workspace of a call."""

    def __init__(self, call: Call, device: int, hardware: Hardware) -> None:
        self.call, self.device = call.without_layer(), device
        _, heads, _, dim = call.query.shape
        pages, kv_heads, page_size, value_dim = call.value.shape
        batch, queries, keys = call.sequences, call.most_queries, call.most_keys
        group = heads // kv_heads
        own_rows = queries * group
        is_decode = queries == 1 or own_rows <= settings.DECODE_ROWS
        self.unshares = call.prefix_key is not None and (
            not is_decode or call.reallocates(call.prefix_length)
        )
        call = call.unshared() if self.unshares else call
        layout, mask, table = call.layout, call.mask, call.block_table
        first_output, visual_start, visual_end, has_hidden = layout.bounds
        prefix_length = call.prefix_length
        own_keys = keys - prefix_length
        copies = 0 if call.prefix_key is None else batch // len(call.prefix_key)
        tail_start = keys  # no tail: one pass, as in plain attention
        if call.reallocates(keys):
            tail_start = first_output - (first_output - prefix_length) % TAIL_UNIT

        is_packed = call.query_starts is not None
        self.result = Result.of(call.query, call.value, is_packed)
        tensors = [tensor for tensor in call.layer if tensor is not None]
        self.strides = [self.result.strides, *(tensor.stride() for tensor in tensors)]
        if is_packed:  # queries and results all lie in one row
            self.strides[:2] = [(0, *strides[1:]) for strides in self.strides[:2]]
        strays = _misalignment(tensors)
        for batch_stride, head_stride, token_stride, dim_stride in self.strides:
            strays |= (batch_stride | head_stride | token_stride) & 7
            strays |= dim_stride ^ 1 | token_stride >> TOKEN_STRIDE_BITS
        mask_view = None
        if mask is not None:
            mask_view = (mask, *mask.expand(batch, heads, queries, keys).stride())
        softcap, boost = call.softcap or None, call.visual_boost or None
        page_bits = page_factor = None
        if table is not None:
            page_bits = (page_size & -page_size).bit_length() - 1
            page_factor = page_size >> page_bits if page_size >> page_bits > 1 else None

        problem = Problem(
            call.query.dtype, dim, value_dim,
            settings.tile_rows(own_rows) if is_decode else 0,
            settings.tile_rows(copies * own_rows) if copies else 0,
            call.causal, has_hidden, layout.batch * copies > batch,
            None if mask is None else mask.dtype, call.mask_floor,
            mask is not None and mask.shape[1] * mask.shape[2] > 1,
            table is not None, not strays,
        )  # fmt: skip
        optional = (
            call.alpha, call.threshold, call.key_lengths, call.query_starts, call.key_starts,
            softcap, boost, call.sink_logits, page_factor,
        )  # fmt: skip
        types: Any = tuple(map(type, optional))
        self.kernels = kernels_for(problem, types, device, hardware.shared_memory)
        single, scan, finish = self.kernels.configs

        prefix_chunk = None
        own_splits, own_chunk, prefix_splits = 1, own_keys, 0
        tiles = batch * kv_heads * -(-own_rows // (scan or single).rows)  # type: ignore[union-attr]
        self.launches: tuple[tuple[Config, int], ...] = ((single, tiles),)  # type: ignore[assignment]
        self.workspace_size = 0
        self.workspaces: dict[int, Tensor] = {}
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
                slices = -(-value_dim // finish.value_slice)
                self.launches = ((scan, programs), (finish, tiles * slices))
            per_row = (prefix_splits + own_splits) * (2 * scan.block_value_dim + STATISTICS)
            per_row += -(-(keys - tail_start) // TAIL_UNIT) * TAIL_UNIT
            self.workspace_size = batch * kv_heads * own_rows * per_row

        roles = layout.snapshot().roles
        self.settings = (
            roles, roles.stride(0), layout.length, batch // layout.batch,
            tail_start, visual_start, visual_end, batch, kv_heads, group, queries, keys,
            call.scale, call.alpha, call.threshold, own_splits, own_chunk,
            prefix_length, prefix_splits, prefix_chunk, copies or None, mask_view, call.key_lengths,
            table, *((None, None) if table is None else (table.stride(0), pages)),
            page_bits, page_factor,
            call.query_starts, call.query.shape[2] if is_packed else None,
            call.key_starts, None if call.key_starts is None else page_size,
            softcap, boost, call.sink_logits,
        )  # fmt: skip

    def work(self, layer: Layer, stream: int | None = None) -> Work:
        """With a stream, layers share a workspace: on one stream they run one after another."""
        query, key, value, prefix_key, prefix_value = layer
        prefix: tuple[View | None, ...] = (None, None)
        if prefix_key is not None and prefix_value is not None:
            if self.unshares:
                key, value = join(prefix_key, key), join(prefix_value, value)
            else:
                prefix = (prefix_key, *self.strides[4]), (prefix_value, *self.strides[5])
        workspace = None if stream is None else self.workspaces.get(stream)
        if workspace is None and self.workspace_size:
            workspace = query.new_empty(self.workspace_size, dtype=torch.float32)
            if stream is not None:
                self.workspaces[stream] = workspace
        out, strides = self.result.allocate(query), self.strides
        views = (query, *strides[1]), (key, *strides[2]), (value, *strides[3]), (out, *strides[0])
        args = Arguments._make((*views, *prefix, workspace, *self.settings))
        return Work(out, args, self.kernels, self.launches)

    def __call__(self, layer: Layer) -> Tensor:
        if self.kernels.aligned and _misalignment(layer[:1] if self.unshares else layer):
            return plan(self.call.with_layer(layer))(layer)
        if INTERPRETED:
            return _interpret(self.work(layer, 0))
        if self.device != torch._C._cuda_getDevice():
            with torch.cuda.device(self.device):
                return self(layer)
        stream = triton.runtime.driver.active.get_current_stream(self.device)
        # A graph outlives this plan, so it must own its workspace.
        is_capturing = torch.cuda.is_current_stream_capturing()
        return run(self.work(layer, None if is_capturing else stream), stream)


def _misalignment(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.data_ptr() & 15 for tensor in tensors if tensor is not None)
