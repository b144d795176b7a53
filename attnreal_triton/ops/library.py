"""The `torch.library` op, through which compilers and counters see a call."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..layout import Bounds, Snapshot, TokenLayout
from . import choice, recent
from .call import Call, Layer, Plan, Result

_OPTIONAL_TENSORS = (
    "alpha", "threshold", "mask", "key_lengths", "sink_logits",
    "block_table", "query_starts", "key_starts",
)  # fmt: skip


def plan(call: Call, backend: str) -> Plan:
    return functools.partial(_run, call.without_layer(), backend)


def _run(call: Call, backend: str, layer: Layer) -> Tensor:
    if not torch.compiler.is_compiling():
        _register_flop_formula()
    out: Tensor = attention_op(*op_arguments(call.with_layer(layer), backend))
    return out


def op_arguments(call: Call, backend: str) -> tuple[Any, ...]:
    """A call, flattened for `torch.ops.attnreal.attention`."""
    fields = [getattr(call, name) for name in _OPTIONAL_TENSORS]
    alpha, threshold = (1.0 if isinstance(setting, Tensor) else setting for setting in fields[:2])
    first_output, visual_start, visual_end, has_hidden = call.layout.bounds
    snapshot = call.layout.snapshot()
    return (
        *call.layer, snapshot.roles, snapshot.first_outputs,
        [field if isinstance(field, Tensor) else None for field in fields],
        first_output, visual_start, visual_end, has_hidden, call.longest_query, call.longest_key,
        call.scale, alpha, threshold, call.softcap, call.visual_boost, call.mask_floor,
        call.causal, backend,
    )  # fmt: skip


@torch.library.custom_op("attnreal::attention", mutates_args=())
def attention_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prefix_key: Tensor | None,
    prefix_value: Tensor | None,
    roles: Tensor,
    first_outputs: Tensor | None,
    optional: list[Tensor | None],
    first_output: int,
    visual_start: int,
    visual_end: int,
    has_hidden: bool,
    longest_query: int,
    longest_key: int,
    scale: float,
    alpha: float,
    threshold: float,
    softcap: float,
    visual_boost: float,
    mask_floor: float,
    causal: int,
    backend: str,
) -> Tensor:
    layer = (query, key, value, prefix_key, prefix_value)
    settings = (
        roles, first_outputs, first_output, visual_start, visual_end, has_hidden,
        longest_query, longest_key, scale, alpha, threshold, softcap, visual_boost, mask_floor,
        causal, backend, *optional,
    )  # fmt: skip
    out, result = recent.plan(_planned, layer, settings)(layer), Result.of(query, value)
    # SDPA lays its result out as it likes, and a compiled graph relies on the promised strides.
    return out if out.stride() == result.strides else result.allocate(query).copy_(out)


def _planned(
    layer: Layer,
    roles: Tensor,
    first_outputs: Tensor | None,
    first_output: int,
    visual_start: int,
    visual_end: int,
    has_hidden: bool,
    longest_query: int,
    longest_key: int,
    scale: float,
    alpha: float,
    threshold: float,
    softcap: float,
    visual_boost: float,
    mask_floor: float,
    causal: int,
    backend: str,
    *optional: Tensor | None,
) -> tuple[Call, Plan]:
    query, key, value, prefix_key, prefix_value = layer
    bounds = Bounds(first_output, visual_start, visual_end, has_hidden)
    layout = TokenLayout(Snapshot(roles, bounds, first_outputs))
    named = zip(_OPTIONAL_TENSORS, optional, strict=True)
    tensors: dict[str, Any] = {name: tensor for name, tensor in named if tensor is not None}
    call = Call(
        query, key, value, layout, scale, alpha, threshold, causal,
        prefix_key=prefix_key, prefix_value=prefix_value, softcap=softcap,
        visual_boost=visual_boost, longest_query=longest_query, longest_key=longest_key,
        mask_floor=mask_floor,
    )._replace(**tensors)  # fmt: skip
    return call, choice.for_inference(call, backend)


@attention_op.register_fake
def _result_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return Result.of(query, value).allocate(query)


def _register_flop_formula() -> None:
    """Tell any running FlopCounterMode. Registering at import would import Triton with it."""
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", {})
        registry[torch.ops.attnreal.attention] = _count_flops


def _count_flops(*args: Any, **_: Any) -> int:
    """The two products, counted as torch counts SDPA's, plus the mean visual value."""
    names = (one.name for one in torch.ops.attnreal.attention.default._schema.arguments)
    op = SimpleNamespace(**dict(zip(names, args, strict=True)))
    keys = op.longest_key or op.key.shape[2]
    keys += 0 if op.prefix_key is None else op.prefix_key.shape[2]
    dim, width, visual = (
        op.query.shape[3],
        op.value.shape[3],
        min(op.visual_end, keys) - op.visual_start,
    )
    return int(2 * op.query.numel() // dim * (keys * (dim + width) + visual * width))
