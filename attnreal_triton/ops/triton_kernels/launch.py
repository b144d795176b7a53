"""From a call to a plan, and from a plan to the launches of each layer."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import checks
from ..building import building
from ..call import Call, Layer, Result, join
from . import build, settings
from .arguments import TOKEN_STRIDE_BITS, Arguments, Config, Problem, View
from .driver import Launcher
from .schedule import Job, Schedule, ceil_div, row_count, schedule
from .settings import Hardware

INTERPRETED = not isinstance(build.KERNELS["scan"], triton.JITFunction)
INTERPRETER_KNOWS_BFLOAT16 = False  # the tests teach it
_UNSCHEDULED = Schedule._make([0] * len(Schedule._fields))


class Launch(NamedTuple):
    kernel: str
    programs: int


@dataclass(eq=False)
class Kernels:
    """The kernels for one kind of call on one device."""

    problem: Problem
    hardware: Hardware
    choices: dict[str, list[Config]]
    built: dict[str, build.Built] = field(default_factory=dict)
    launcher: Launcher | None = None  # once they are loaded

    def __post_init__(self) -> None:
        self._choose({name: configs[0] for name, configs in self.choices.items()})

    def _choose(self, configs: dict[str, Config]) -> None:
        self.configs = configs
        if "scan" in configs:
            self.machine = settings.machine(self.problem, configs, self.hardware)

    def compile(self, args: Arguments) -> None:
        """All at once, so that none is compiled in the middle of a sequence."""
        built = {
            name: build.fit(args, choices, self.problem.aligned, self.hardware)
            for name, choices in self.choices.items()
        }
        self._choose({name: one.config for name, one in built.items()})
        self.built = built


def plan(call: Call) -> Plan:
    if INTERPRETED:
        if call.query.dtype == torch.bfloat16 and not INTERPRETER_KNOWS_BFLOAT16:
            raise ValueError(
                "Triton's interpreter multiplies bfloat16 wrongly; use float16, float32 or a GPU"
            )
        return Plan(call, -1, settings.A100)
    if not call.query.is_cuda:
        raise ValueError(
            f"backend='triton' needs GPU tensors, not {call.query.device}; to run it on the CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return plan_on(call.query.get_device(), call)


def plan_on(device: int, call: Call) -> Plan:
    return compiled_plan(call, device, _hardware(device)).loaded(call.layer)


def compiled_plan(call: Call, device: int, hardware: Hardware) -> Plan:
    """A plan for the tiles that the compiled kernels turn out to have. This needs no GPU."""
    made = Plan(call, device, hardware)
    if made.is_compiled:
        return made
    with building():
        made.kernels.compile(made.arguments(call.layer))
    return Plan(call, device, hardware)


@functools.cache
def _hardware(device: int) -> Hardware:
    with building():  # the first use of the driver needs a C compiler
        driver = triton.runtime.driver.active
        facts = driver.utils.get_device_properties(device)
        major, minor = driver.get_device_capability(device)
    return Hardware(10 * major + minor, facts["multiprocessor_count"], facts["max_shared_mem"])


@functools.cache
def kernels_for(
    problem: Problem, types: tuple[type, ...], device: int, hardware: Hardware
) -> Kernels:
    """`types` are those of alpha, threshold and each optional argument: they set the signature."""
    per_sequence = (issubclass(types[0], Tensor), issubclass(types[1], Tensor))
    return Kernels(problem, hardware, settings.choices(problem, per_sequence, hardware))


class Plan:
    """The kernels, launches, arguments and workspace of a call. Making one touches no driver."""

    def __init__(self, call: Call, device: int, hardware: Hardware) -> None:
        self.call, self.device = call.without_layer(), device
        _, heads, _, dim = call.query.shape
        pages, kv_heads, page_size, value_dim = call.value.shape
        batch, queries, keys = call.sequences, call.most_queries, call.most_keys
        group, layout, mask, table = heads // kv_heads, call.layout, call.mask, call.block_table
        snapshot = layout.snapshot()
        bounds = snapshot.bounds
        tail_start = bounds.first_output if call.reallocates(keys) else keys  # no tail: one pass
        tail = min(keys - tail_start, call.longest_tail or keys)
        mask_per_head = mask is not None and mask.shape[1] > 1
        rows = row_count(queries, group, mask_per_head)
        is_decode = settings.suits_decode(
            batch * kv_heads, group, queries, rows, keys, tail, hardware.processors
        )
        self.unshares = call.prefix_key is not None and (
            not is_decode or tail_start < call.prefix_length or not call.prefix_length
        )
        call = call.unshared() if self.unshares else call
        prefix_length = call.prefix_length
        copies = 0 if call.prefix_key is None else batch // len(call.prefix_key)

        is_packed = call.query_starts is not None
        self.result = Result.of(call.query, call.value, is_packed)
        tensors = [tensor for tensor in call.layer if tensor is not None]
        query, key, value, *prefix = (View(None, *tensor.stride()) for tensor in tensors)
        out = View(None, *self.result.strides)
        if is_packed:  # queries and results all lie in one row
            query, out = query._replace(batch_stride=0), out._replace(batch_stride=0)
        aligned = not _misalignment(tensors) and all(
            map(_is_tidy, (query, key, value, out, *prefix))
        )
        softcap, boost = call.softcap or None, call.visual_boost or None
        table_stride = page_bits = page_factor = None
        if table is not None:
            table_stride = table.stride(0)
            page_bits = (page_size & -page_size).bit_length() - 1
            page_factor = page_size >> page_bits if page_size >> page_bits > 1 else None

        problem = Problem(
            call.query.dtype, dim, value_dim,
            settings.tile_rows(rows) if is_decode else 0,
            settings.tile_rows(copies * rows) if copies else 0,
            settings.merged_rows(queries * group) if is_decode else 0,
            call.causal, bounds.has_hidden, layout.batch * copies > batch,
            None if mask is None else mask.dtype, call.mask_floor,
            mask_per_head or (mask is not None and mask.shape[2] > 1), mask_per_head and is_decode,
            table is not None, aligned,
        )  # fmt: skip
        optional = (
            call.alpha, call.threshold, call.key_lengths, call.query_starts, call.key_starts,
            softcap, boost, call.sink_logits, page_factor, snapshot.first_outputs,
        )  # fmt: skip
        types: Any = tuple(map(type, optional))
        self.kernels = kernels_for(problem, types, device, hardware)
        self.is_compiled = bool(self.kernels.built)  # read first: another thread may be compiling

        split = _UNSCHEDULED
        if is_decode:
            job = Job(
                batch * kv_heads, queries * group, rows, copies or 1,
                prefix_length, keys - prefix_length, tail,
            )  # fmt: skip
            split = schedule(job, self.kernels.machine)
            launches = [
                Launch("whole", split.whole_programs),
                Launch("scan", split.scan_programs),
                Launch("tail", split.tail_programs),
                Launch("merge", split.merge_programs),
            ]
        else:
            tiles = ceil_div(queries * group, self.kernels.configs["tiled"].rows)
            launches = [Launch("tiled", batch * kv_heads * tiles)]
        self.launches = [launch for launch in launches if launch.programs]
        self.workspace_floats = split.workspace_floats
        self.workspaces: dict[int, Tensor] = {}

        prefix_key, prefix_value = prefix or (None, None)
        threshold = call.threshold
        if not isinstance(threshold, Tensor):
            threshold = min(threshold, checks.LARGEST)  # it is packed as float32
        mask_view = None
        if mask is not None:
            mask_view = View(mask, *mask.expand(batch, heads, queries, keys).stride())
        self.args = Arguments(
            query, key, value, out, prefix_key, prefix_value, None,
            snapshot.roles, snapshot.roles.stride(0), layout.length, batch // layout.batch,
            tail_start, snapshot.first_outputs, bounds.visual_start, bounds.visual_end,
            batch, kv_heads, group, queries, keys, call.scale, call.alpha, threshold,
            prefix_length, rows, split.prefix_splits, split.own_splits, split.tail_splits,
            split.tail_size, split.tail_merges, copies or None, mask_view, call.key_lengths,
            table, table_stride, None if table is None else pages, page_bits, page_factor,
            call.query_starts, call.query.shape[2] if is_packed else None,
            call.key_starts, None if call.key_starts is None else page_size,
            softcap, boost, call.sink_logits,
        )  # fmt: skip

    def arguments(self, layer: Layer) -> Arguments:
        """The arguments with a layer's tensors, a fresh result and a fresh workspace."""
        query, key, value, prefix_key, prefix_value = self._stored(layer)
        data = (query, key, value, self.result.allocate(query), prefix_key, prefix_value)
        views = {
            name: getattr(self.args, name)._replace(data=tensor)
            for name, tensor in zip(build.DATA_VIEWS, data, strict=True)
            if tensor is not None
        }
        return self.args._replace(**views, workspace=self._new_workspace(query))

    def loaded(self, layer: Layer) -> Plan:
        """This plan, ready to run on its GPU."""
        kernels = self.kernels
        if kernels.launcher is None:
            with building(), torch.cuda.device(self.device):
                compiled = {name: built.kernel for name, built in kernels.built.items()}
                for kernel in compiled.values():
                    _ = kernel.run  # loads the kernel, which sets `function`
                args = self.arguments(layer)
                kernels.launcher = Launcher(compiled, args, kernels.problem.aligned, self.device)
        self.launcher, self.packed = kernels.launcher, kernels.launcher.pack(self.args)
        return self

    def __call__(self, layer: Layer) -> Tensor:
        query, key, value, prefix_key, prefix_value = self._stored(layer)
        q, k, v, shared_k, shared_v = query.data_ptr(), key.data_ptr(), value.data_ptr(), 0, 0
        if prefix_key is not None and prefix_value is not None:
            shared_k, shared_v = prefix_key.data_ptr(), prefix_value.data_ptr()
        if (q | k | v | shared_k | shared_v) & 15 and self.kernels.problem.aligned:
            return plan(self.call.with_layer(layer))(layer)
        if INTERPRETED:
            return self._interpret(self.arguments(layer))
        if self.device != torch._C._cuda_getDevice():
            with torch.cuda.device(self.device):
                return self(layer)
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        # On one stream layers run in turn, and share a workspace. A graph outlives this plan, so
        # it must own its workspace.
        if torch._C._cuda_isCurrentStreamCapturing():
            workspace = self._new_workspace(query)
        elif (workspace := self.workspaces.get(stream)) is None:  # type: ignore[assignment]
            workspace = self.workspaces[stream] = self._new_workspace(query)
        out = self.result.allocate(query)
        pointers = (q, k, v, out.data_ptr(), shared_k, shared_v, workspace.data_ptr())
        self.launcher.run(self.launches, pointers, self.packed, stream)
        return out

    def _stored(self, layer: Layer) -> Layer:
        """The layer as the kernel reads it."""
        if not self.unshares:
            return layer
        query, key, value, prefix_key, prefix_value = layer
        assert prefix_key is not None and prefix_value is not None
        return query, join(prefix_key, key), join(prefix_value, value), None, None

    def _new_workspace(self, like: Tensor) -> Tensor:
        return like.new_empty(self.workspace_floats, dtype=torch.float32)

    def _interpret(self, args: Arguments) -> Tensor:
        import numpy  # the interpreter needs it; a GPU does not

        with numpy.errstate(all="ignore"):  # the kernels mean to compute with infinities
            for kernel, programs in self.launches:
                build.KERNELS[kernel][(programs,)](args, self.kernels.configs[kernel])
        out: Tensor = args.out.data
        return out


def _is_tidy(view: View) -> bool:
    """Whether rows are contiguous and close together, and keep the alignment of the first."""
    strays = (view.batch_stride | view.head_stride | view.token_stride) & 7
    return not (strays or view.token_stride >> TOKEN_STRIDE_BITS) and view.column_stride == 1


def _misalignment(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.data_ptr() & 15 for tensor in tensors)
