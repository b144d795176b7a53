"""The attention and mask functions that transformers calls under our name."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..methods.method import Rule, UnsupportedError
from ..ops import checks, dispatch, eager, recent
from ..ops.call import BOTTOM_RIGHT, FEW_QUERIES, NOT_CAUSAL, Call, Layer, Plan
from .cache import Pair, TwoPartLayer
from .forward import Forward

NAME = "attnreal"  # transformers treats names with "flash" or "sdpa" in them specially
PADDING_ONLY = torch.uint8  # marks a mask that leaves causality to the attention function


class _Settings(NamedTuple):
    """Layers share a plan if these are equal."""

    end: int  # the position after the last key
    is_causal: bool
    scale: float | None
    softcap: float | None
    dropout: float


class _Tensors(NamedTuple):
    """And if these are the very same objects."""

    rule: Rule
    mask: Tensor | None
    lengths: Tensor | None
    sink_logits: Tensor | None


class _Planned(NamedTuple):
    run: Plan
    call: Call  # without the layer's own tensors
    predicting: int  # how many of the last queries predict output
    changes: bool
    tensors: _Tensors  # kept alive, so that their ids stay theirs


@dataclass
class Step:
    """One forward pass of the decoder. It travels to each layer as a keyword argument."""

    forward: Forward
    cache: Any
    layers_run: list[int] = field(default_factory=list)
    changed: int = 0
    states: dict[int, Tensor] = field(default_factory=dict)  # the inputs of early layers
    # Worked out by one layer for the rest.
    lengths: dict[torch.device, Tensor] = field(default_factory=dict)
    plans: dict[Any, _Planned] = field(default_factory=dict)

    def close(self, layers: int) -> None:
        """After a pass through this many layers."""
        scene, readings = self.forward.scene, self.forward.readings
        self.forward.tally.add(self.changed if scene.changes is None else scene.changes)
        if readings is not None and readings.early_layers:
            states = [self.states[layer] for layer in readings.early_layers]
            readings.states = torch.stack([one.to(states[-1].device) for one in states], 1)
        wanted = [at for at, rule in enumerate(scene.rules) if rule.acts] or range(layers)
        is_whole = layers == len(scene.rules)  # not a draft
        if is_whole and not any(at in self.layers_run for at in wanted):
            raise UnsupportedError("none of the chosen layers called the attention function")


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
    forward, index, queries = step.forward, module.layer_idx, query.shape[2]
    step.layers_run.append(index)
    prefix_key, prefix_value = _prefix(step.cache, index, key)
    shared_keys = 0 if prefix_key is None else prefix_key.shape[2]

    # Key 0 is not position 0 in a sliding window, and a static cache ends in unused slots.
    keys, lengths = shared_keys + key.shape[2], None
    end = keys if step.cache is None else step.cache.get_seq_length(index)
    if isinstance(end, Tensor):
        if _may_wait_for(end, queries):
            end = int(end)
        else:
            if end.device not in step.lengths:
                step.lengths[end.device] = end.to(torch.int32).expand(len(query)).contiguous()
            lengths, end = step.lengths[end.device], keys
    if end < keys:
        if end < queries:
            raise UnsupportedError("layers that read another layer's cache are not supported")
        key, value = key[:, :, : end - shared_keys], value[:, :, : end - shared_keys]

    layer = checks.autocast((query, key, value, prefix_key, prefix_value))
    rule, is_causal = forward.scene.rules[index], getattr(module, "is_causal", True)
    settings = _Settings(end, is_causal, scaling, softcap, dropout)
    tensors = _Tensors(rule, attention_mask, lengths, s_aux)
    if torch.compiler.is_compiling():
        planned = _plan(step, layer, settings, tensors)
    else:
        kind = (recent.describe(layer), settings, *map(id, tensors))
        planned = step.plans.get(kind) or _plan(step, layer, settings, tensors)
        if queries <= FEW_QUERIES:  # a prefill's plan may hold a large mask for each layer
            step.plans[kind] = planned
    out = planned.run(layer)
    step.changed += planned.changes
    if forward.trace is not None and planned.predicting > 0:
        call = planned.call.with_layer(layer).last_queries(planned.predicting)
        forward.trace.record(index, end, call, forward.scene.layout, forward.traced_rows)
    readings = forward.readings
    if readings is not None and readings.wants_attention and index + 1 == len(forward.scene.rules):
        last_query = planned.call.with_layer(layer).last_queries(1)
        readings.attention = eager.weights(last_query, 0, 1).after[:, :, 0]
    return out.transpose(1, 2).contiguous(), None


def _plan(step: Step, layer: Layer, settings: _Settings, tensors: _Tensors) -> _Planned:
    query, key, value, prefix_key, prefix_value = layer
    scene, end, queries = step.forward.scene, settings.end, query.shape[2]
    keys = key.shape[2] + (0 if prefix_key is None else prefix_key.shape[2])
    layout = scene.layout.to(query.device).drop_first(end - keys)

    # A full mask may let tokens look ahead, as the images of Gemma 3 do: add no causality to it.
    looks_ahead = queries == end and not settings.is_causal
    mask, causal = tensors.mask, NOT_CAUSAL if looks_ahead else BOTTOM_RIGHT
    if mask is not None and mask.dtype != PADDING_ONLY:
        mask, causal = mask[..., :keys], NOT_CAUSAL
    elif mask is not None:
        mask = None if scene.knows_padding else mask[..., :keys].bool()

    alpha, threshold, boost = tensors.rule
    call = Call(
        query, key, value, layout, float(settings.scale or query.shape[3] ** -0.5),
        alpha.to(query.device) if isinstance(alpha, Tensor) else alpha,
        threshold.to(query.device) if isinstance(threshold, Tensor) else threshold,
        causal, mask, prefix_key, prefix_value, tensors.lengths, checks.softcap(settings.softcap),
        0.0, None if tensors.sink_logits is None else tensors.sink_logits.float().contiguous(),
        settings.dropout,
    )  # fmt: skip
    # The last prompt token and all after it predict output: those are the rows that PAI boosts.
    predicting = min(end - max(scene.layout.bounds.first_output - 1, 0), queries)
    boosts = boost != 0 and predicting > 0 and layout.bounds.visual_end > 0
    boosted = call._replace(visual_boost=boost) if boosts else call
    whole = boosted if predicting == queries else call
    run = dispatch.plan(whole, step.forward.backend, matches_sdpa=False)
    if boosts and predicting < queries:
        last = dispatch.plan(boosted.last_queries(predicting), step.forward.backend)
        run = functools.partial(_with_last_rows, run, last, predicting)
    changes = boosts or scene.is_second_view or call.reallocates(keys)
    return _Planned(run, boosted.without_layer(), predicting, changes, tensors)


def _with_last_rows(whole: Plan, last: Plan, count: int, layer: Layer) -> Tensor:
    query, key, value, prefix_key, prefix_value = layer
    rows = last((query[:, :, -count:], key, value, prefix_key, prefix_value))
    return torch.cat([whole(layer)[:, :, :-count], rows], 2)


def _prefix(cache: Any, index: int, key: Tensor) -> Pair | tuple[None, None]:
    if not getattr(cache, "is_driven", False) or index >= len(cache.layers):
        return None, None
    layer = cache.layers[index]
    if not isinstance(layer, TwoPartLayer):
        return None, None
    if not layer.is_read_directly and not torch.compiler.is_compiling():
        own = layer.tail()[0]
        layer.is_read_directly = key.shape == own.shape and key.data_ptr() == own.data_ptr()
    return layer.prefix or (None, None)


def _may_wait_for(length: Tensor, queries: int) -> bool:
    """Reading a length is free on a CPU, and worth it to give a prefill to torch's kernel."""
    if torch.compiler.is_compiling():
        return False
    if length.is_cpu:
        return True
    return queries > 1 and not (length.is_cuda and torch.cuda.is_current_stream_capturing())


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, build_mask)
