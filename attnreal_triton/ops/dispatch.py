"""Choosing a backend, and the `torch.library` op through which compilers and counters see it."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..layout import Bounds, TokenLayout
from . import eager, ragged, torch_path
from .call import BOTTOM_RIGHT, Call, empty_result

HAS_TRITON = importlib.util.find_spec("triton") is not None
MAX_KERNEL_DIM = 256
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_modern: dict[int, bool] = {}
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def autocast(*tensors: Tensor) -> list[Tensor]:
    """The tensors as torch's SDPA would take them under autocast."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors]


def run(call: Call, backend: str) -> Tensor:
    query = call.query
    if is_autocasting() and torch.is_autocast_enabled(query.device.type):
        with torch.autocast(query.device.type, enabled=False):  # scores stay in float32
            return run(call, backend)
    if backend == "auto" and _is_plain(call):
        return _attend_plainly(call)
    if backend == "reference":
        return ragged.gathered(eager.attend, call)
    trains = call.dropout > 0 or call.needs_gradient
    if backend == "triton" or (backend == "auto" and query.is_cuda):
        obstacle = "gradients or dropout" if trains else _kernel_obstacle(call)
        if obstacle and backend == "triton":
            raise ValueError(f"backend='triton' cannot run with {obstacle}; use 'auto' or 'torch'")
        backend = "torch" if obstacle else "triton"
    if trains:
        return ragged.gathered(torch_path.attend_differentiably, call)
    # The dispatcher costs more than a launch, so go through it only when something is watching.
    compiling = torch.compiler.is_compiling()
    if compiling or torch._C._len_torch_dispatch_stack() or query.is_meta:
        if not compiling:
            _register_flop_formula()
        return attention_op(*op_arguments(call, backend))
    return _infer(call, backend)


def _infer(call: Call, backend: str) -> Tensor:
    if call.query.numel() == 0 or call.value.shape[3] == 0 or call.total_keys == 0:
        return empty_result(call.query, call.value.shape[3]).zero_()
    return _kernels()(call) if backend == "triton" else ragged.gathered(torch_path.attend, call)


@functools.cache
def _kernels() -> Callable[[Call], Tensor]:
    from .triton_kernels.launch import attend

    return attend


def _kernel_obstacle(call: Call) -> str | None:
    if not HAS_TRITON:
        return "no Triton installed"
    if call.query.dtype not in KERNEL_DTYPES:
        return f"{call.query.dtype} inputs"
    if call.query.shape[3] > MAX_KERNEL_DIM or call.value.shape[3] > MAX_KERNEL_DIM:
        return f"a head dim above {MAX_KERNEL_DIM}"
    if call.query.is_cuda and not _is_modern(call.query.get_device()):
        return "a GPU other than NVIDIA's Ampere or later"
    return None


def _is_modern(device: int) -> bool:
    if device not in _modern:
        major = torch.cuda.get_device_properties(device).major
        _modern[device] = major >= 8 and not torch.version.hip
    return _modern[device]


def _is_plain(call: Call) -> bool:
    """Whether torch's SDPA gives this very result, with no mask built for it."""
    keys, mask, query = call.key.shape[2], call.mask, call.query
    if call.reallocates(keys):
        return False
    # On a GPU, torch builds the whole matrix for GQA with a mask or in float32.
    is_grouped = query.is_cuda and query.shape[1] != call.key.shape[1]
    return (
        not (is_grouped and (mask is not None or query.dtype == torch.float32))
        and not call.layout.bounds.has_hidden
        and call.has_plain_scores
        and call.prefix_key is None
        and call.key_lengths is None
        and call.query_starts is None
        and call.block_table is None
        and (call.causal != BOTTOM_RIGHT or call.query.shape[2] == keys)
        # torch takes a float mask's minimum for a bias, and so spreads a blind row evenly.
        and (mask is None or (mask.dtype == torch.bool and not call.causal))
    )


def _attend_plainly(call: Call) -> Tensor:
    query, mask = call.query, call.mask
    grouped = query.shape[1] != call.key.shape[1]
    out = sdpa(
        query, call.key, call.value, mask, call.dropout, bool(call.causal),
        scale=call.scale, enable_gqa=grouped,
    )  # fmt: skip
    if mask is not None and not query.is_cpu:  # not every GPU kernel zeroes a blind row
        out = out.masked_fill(~mask.any(-1, keepdim=True), 0)
    return out


_OPTIONAL_TENSORS = (
    "mask", "prefix_key", "prefix_value", "key_lengths", "sink_logits",
    "block_table", "query_starts", "key_starts",
)  # fmt: skip


def op_arguments(call: Call, backend: str) -> tuple[Any, ...]:
    """A call, flattened for `torch.ops.attnreal.attention`."""
    settings = (call.alpha, call.threshold)
    tensors = [setting if isinstance(setting, Tensor) else None for setting in settings]
    alpha, threshold = (1.0 if isinstance(setting, Tensor) else setting for setting in settings)
    first_output, visual_start, visual_end, has_hidden = call.layout.bounds
    return (
        call.query, call.key, call.value, call.layout.roles,
        tensors + [getattr(call, name) for name in _OPTIONAL_TENSORS],
        [first_output, visual_start, visual_end, call.longest_query, call.longest_key], has_hidden,
        call.scale, alpha, threshold, call.softcap, call.visual_boost, call.causal, backend,
    )  # fmt: skip


@torch.library.custom_op("attnreal::attention", mutates_args=())
def attention_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    roles: Tensor,
    optional: list[Tensor | None],
    sizes: list[int],
    has_hidden: bool,
    scale: float,
    alpha: float,
    threshold: float,
    softcap: float,
    visual_boost: float,
    causal: int,
    backend: str,
) -> Tensor:
    layout = TokenLayout(roles, _bounds=Bounds(sizes[0], sizes[1], sizes[2], has_hidden))
    call = Call(
        query, key, value, layout, scale,
        alpha if optional[0] is None else optional[0],
        threshold if optional[1] is None else optional[1],
        causal, softcap=softcap, visual_boost=visual_boost,
        longest_query=sizes[3], longest_key=sizes[4],
        **dict(zip(_OPTIONAL_TENSORS, optional[2:], strict=True)),  # type: ignore[arg-type]
    )  # fmt: skip
    return _infer(call, backend)


@attention_op.register_fake
def _result_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return empty_result(query, value.shape[3])


def _register_flop_formula() -> None:
    """Tell any running FlopCounterMode. Registering at import would import Triton with it."""
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", {})
        registry[torch.ops.attnreal.attention] = _count_flops


def _count_flops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    roles: Tensor,
    optional: list[Tensor | None],
    sizes: list[int],
    *_: Any,
    **__: Any,
) -> int:
    """The two products, counted as torch counts SDPA's, plus the mean visual value."""
    named = dict(zip(_OPTIONAL_TENSORS, optional[2:], strict=True))
    keys = sizes[4] or key.shape[2]
    if named["prefix_key"] is not None:
        keys += named["prefix_key"].shape[2]
    rows, width = query.numel() // query.shape[3], value.shape[3]
    return 2 * rows * (keys * (query.shape[3] + width) + (sizes[2] - sizes[1]) * width)
