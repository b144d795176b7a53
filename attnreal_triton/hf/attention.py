"""The attention and mask functions that transformers calls under our name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..layout import TokenLayout
from ..ops import dispatch
from ..ops.call import BOTTOM_RIGHT, NOT_CAUSAL, Call
from .cache import TwoPartLayer
from .method import Rule, UnsupportedError
from .trace import Trace

NAME = "attnreal"  # transformers treats names with "flash" or "sdpa" in them specially
PADDING_ONLY = torch.uint8  # marks a mask that leaves causality to the attention function


class Scene(NamedTuple):
    """What attention must know about the rows that the decoder is running."""

    layout: TokenLayout
    rules: list[Rule]
    knows_padding: bool = True  # the layout hides it
    is_second_view: bool = False  # some rows are a second branch


@dataclass
class Step:
    """One forward pass of the decoder. It travels to each layer as a keyword argument."""

    scene: Scene
    cache: Any
    backend: str
    trace: Trace | None
    layers_run: list[int] = field(default_factory=list)
    changed: int = 0
    shared: dict[Any, Any] = field(default_factory=dict)  # worked out by one layer for the rest


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    **options: Any,
) -> Tensor | None:
    """A queries x keys mask only where causality and padding do not say it all."""
    is_causal = mask_function is masking_utils.causal_mask_function or (
        allow_is_causal_skip and local_size is not None and kv_offset + kv_length <= local_size
    )
    if not is_causal:
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, **options,
        )  # fmt: skip
    if attention_mask is None:
        return None
    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return padded[:, None, None, kv_offset : kv_offset + kv_length].to(PADDING_ONLY)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    attnreal_step: Step | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    step = attnreal_step
    if step is None:
        raise UnsupportedError(
            f"{type(module).__name__} was not told the token roles: call the model that was given "
            "to apply(), whose layers must pass their keyword arguments on to attention"
        )
    for name in ("position_bias", "alibi", "head_mask", "indices"):
        if options.get(name) is not None:
            raise UnsupportedError(f"attention with {name} is not supported")
    index, scene = module.layer_idx, step.scene
    step.layers_run.append(index)
    prefix = _prefix(step.cache, index, key)
    if dispatch.is_autocasting():
        query, key, value, *prefix = dispatch.autocast(query, key, value, *prefix)
    queries, shared_keys = query.shape[2], prefix[0].shape[2] if prefix else 0

    # Key 0 is not position 0 in a sliding window, and a static cache ends in unused slots.
    keys, lengths = shared_keys + key.shape[2], None
    end = keys if step.cache is None else step.cache.get_seq_length(index)
    if isinstance(end, Tensor):
        if _may_wait_for(end, queries):
            end = int(end)
        else:
            if end.device not in step.shared:
                step.shared[end.device] = end.to(torch.int32).expand(len(query)).contiguous()
            lengths, end = step.shared[end.device], keys
    if end < keys:
        if end < queries:
            raise UnsupportedError("layers that read another layer's cache are not supported")
        key, value, keys = key[:, :, : end - shared_keys], value[:, :, : end - shared_keys], end
    layout = scene.layout.to(query.device)
    if end > keys:
        window = (query.device, end - keys)
        if window not in step.shared:
            step.shared[window] = layout.drop_first(end - keys)
        layout = step.shared[window]

    # A full mask may let tokens look ahead, as the images of Gemma 3 do: add no causality to it.
    looks_ahead = queries == end and not getattr(module, "is_causal", True)
    mask, causal = attention_mask, NOT_CAUSAL if queries == 1 or looks_ahead else BOTTOM_RIGHT
    if mask is not None and mask.dtype != PADDING_ONLY:
        mask, causal = mask[..., :keys], NOT_CAUSAL
    elif mask is not None:
        mask = None if scene.knows_padding else mask[..., :keys].bool()

    alpha, threshold, boost = scene.rules[index]
    call = Call(
        query, key, value, layout, float(scaling or query.shape[3] ** -0.5),
        alpha.to(query.device) if isinstance(alpha, Tensor) else alpha,
        threshold.to(query.device) if isinstance(threshold, Tensor) else threshold,
        causal, mask, prefix[0] if prefix else None, prefix[1] if prefix else None, lengths,
        softcap or 0.0, 0.0, None if s_aux is None else s_aux.float(), dropout,
    )  # fmt: skip
    # The last prompt token and all after it predict output: those are the rows that PAI boosts.
    predicting = min(end - max(scene.layout.bounds.first_output - 1, 0), queries)
    boosts = boost != 0 and predicting > 0 and layout.bounds.visual_end > 0
    boosted = call._replace(visual_boost=boost) if boosts else call
    out = _run(boosted if predicting == queries else call, step.backend)
    if boosts and predicting < queries:
        rest = _run(boosted.last_queries(predicting), step.backend)
        out = torch.cat([out[:, :, :-predicting], rest], 2)
    step.changed += boosts or scene.is_second_view or call.reallocates(keys)
    if step.trace is not None and predicting > 0:
        step.trace.record(index, end, boosted.last_queries(predicting), scene.layout)
    return out.transpose(1, 2).contiguous(), None


def _run(call: Call, backend: str) -> Tensor:
    if backend == "auto" and call.query.is_cpu and call.query.shape[2] == 1:
        backend = "torch"  # beats SDPA on a CPU even where the layer is plain
    return dispatch.run(call, backend)


def _prefix(cache: Any, index: int, key: Tensor) -> list[Tensor]:
    if not getattr(cache, "is_driven", False) or index >= len(cache.layers):
        return []
    layer = cache.layers[index]
    if not isinstance(layer, TwoPartLayer):
        return []
    if not layer.is_read_directly and not torch.compiler.is_compiling():
        own = layer.tail()[0]
        layer.is_read_directly = key.shape == own.shape and key.data_ptr() == own.data_ptr()
    return list(layer.prefix or ())


def _may_wait_for(length: Tensor, queries: int) -> bool:
    """Reading a length is free on a CPU, and worth it to give a prefill to torch's kernel."""
    if torch.compiler.is_compiling():
        return False
    if length.is_cpu:
        return True
    return queries > 1 and not (length.is_cuda and torch.cuda.is_current_stream_capturing())


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, build_mask)
