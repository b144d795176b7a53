"""All that we change on a model, and all that we rely on of what is private to transformers.

The patches are the same for every method: they hand over to the thread's current run.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from transformers import LogitsProcessorList
from transformers.modeling_layers import GradientCheckpointingLayer

from ..methods.method import UnsupportedError
from . import hooks, refusals
from .anatomy import CACHE, Anatomy
from .attention import NAME, Step
from .cache import PromptCache
from .forward import Forward
from .stage import Stage

_GENERATION = (
    "_expand_inputs_for_generation", "_prefill", "_update_model_kwargs_for_generation",
    "_reorder_cache", "_get_logits_processor", "_get_candidate_generator",
    "init_continuous_batching",
)  # fmt: skip


class Owner(Protocol):
    def is_applied(self) -> bool:
        """Asked outside our `generate`. If not, the model is stock again when this returns."""

    def plain_forward(self, layout: Any, first_input: Tensor) -> Forward: ...


class Replaced:
    """An attribute of an object, which can be replaced and put back."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.own = owner, name, vars(owner).get(name)

    @property
    def stock(self) -> Any:
        inherited = getattr(type(self.owner), self.name, None)
        if self.own is not None or inherited is None:
            return self.own
        return next(
            vars(kind)[self.name].__get__(self.owner, type(self.owner))
            for kind in type(self.owner).__mro__
            if self.name in vars(kind)
        )

    def set(self, value: Any) -> Replaced:
        vars(self.owner)[self.name] = value
        return self

    def remove(self) -> None:
        vars(self.owner).pop(self.name, None)
        if self.own is not None:
            self.set(self.own)


class _Processor:
    """transformers reads the signature of `__call__` at each step: slow, for a function."""

    def __init__(self, process: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.process = process

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.process(input_ids, scores)


class Patches:
    """Each patch is a bound method, so that a copy of the model gets patches of its own."""

    def __init__(self, parts: Anatomy, owner: Owner) -> None:
        self.parts, self.owner, self.stage = parts, owner, Stage(parts)
        self._implementation: str | None = None
        self._hooks: list[hooks.Hook] = []
        self._layer_hooks: list[hooks.Hook] = []
        self._replaced: dict[str, Replaced] = {}

    def install(self) -> None:
        model, generator, decoder = self.parts
        if self._hooks:
            return
        if decoder.config._attn_implementation == NAME:
            raise refusals.already_applied()
        self._implementation = decoder.config._attn_implementation
        decoder.set_attn_implementation(NAME)
        if decoder.config._attn_implementation != NAME:
            raise UnsupportedError(
                f"{type(decoder).__name__} does not use transformers' AttentionInterface"
            )
        self._hooks = [
            hooks.before(decoder, self._before_decoder),
            hooks.after(decoder, self._after_decoder),
            hooks.before(model, self._before_model, is_first=True),
        ]
        if hasattr(generator, "generate"):
            self._replaced = {
                name: Replaced(generator, name).set(getattr(self, name)) for name in _GENERATION
            }

    def watch_layers(self) -> None:
        """For early layers. Only a method that reads them pays for these hooks."""
        decoder = self.parts.decoder
        layers = [
            part for part in decoder.modules() if isinstance(part, GradientCheckpointingLayer)
        ]
        if len(layers) != decoder.config.num_hidden_layers:
            raise UnsupportedError(
                f"cannot tell which parts of {type(decoder).__name__} are its layers"
            )
        self._layer_hooks = self._layer_hooks or [
            hooks.before(layer, functools.partial(_before_layer, index))
            for index, layer in enumerate(layers)
        ]

    def remove(self) -> None:
        config = self.parts.decoder.config
        if self._hooks and config._attn_implementation == NAME:
            config._attn_implementation_internal = self._implementation
        for hook in (*self._hooks, *self._layer_hooks):
            hook.remove()
        for replaced in self._replaced.values() if self._hooks else ():
            replaced.remove()
        self._hooks, self._layer_hooks = [], []

    def _expand_inputs_for_generation(
        self, *, expand_size: int = 1, input_ids: Tensor, **model_kwargs: Any
    ) -> Any:
        run = self.stage.thread.run
        if run is not None and run.prompts is None:
            given = {k: v for k, v in model_kwargs.items() if k != "is_encoder_decoder"}
            expand_size = run.expand(expand_size, input_ids, given)
            # transformers repeats these in place, and the one prefill needs them as they are.
            if features := model_kwargs.get("mm_encoder_outputs"):
                model_kwargs["mm_encoder_outputs"] = {
                    kind: copy.copy(output) for kind, output in features.items()
                }
        stock = self._replaced["_expand_inputs_for_generation"].stock
        return stock(expand_size=expand_size, input_ids=input_ids, **model_kwargs)

    def _prefill(
        self, input_ids: Tensor, generation_config: Any, model_kwargs: Any, **options: Any
    ) -> Any:
        def stock(ids: Tensor, arguments: dict[str, Any]) -> Any:
            return self._replaced["_prefill"].stock(ids, generation_config, arguments, **options)

        run = self.stage.thread.run
        if run is None or generation_config.is_assistant:
            return stock(input_ids, model_kwargs)
        room = generation_config.max_length - input_ids.shape[1]
        return run.prefill(stock, input_ids, model_kwargs, room)

    def _update_model_kwargs_for_generation(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`generate` calls this between a forward and its logits, and outside what it compiles."""
        run = self.stage.thread.run
        if run is not None:
            run.scoring.split(outputs, run.decoding.rows)
        return self._replaced["_update_model_kwargs_for_generation"].stock(outputs, *args, **kwargs)

    def _reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        run, stock = self.stage.thread.run, self._replaced["_reorder_cache"].stock
        if run is not None and not run.decoding.rows.are_sequences:
            beam_idx = run.decoding.rows.following(beam_idx)
        if stock is not None:
            return stock(cache, beam_idx)
        cache.reorder_cache(beam_idx)
        return cache

    def _get_logits_processor(self, generation_config: Any, **options: Any) -> Any:
        run, stock = self.stage.thread.run, self._replaced["_get_logits_processor"].stock
        if run is None or generation_config.is_assistant:
            return stock(generation_config, **options)
        first, last = run.processors()
        given = LogitsProcessorList([*options.pop("logits_processor"), *map(_Processor, last)])
        made = stock(generation_config, logits_processor=given, **options)
        return LogitsProcessorList([*map(_Processor, first), *made])

    def _get_candidate_generator(self, *, logits_processor: Any, **options: Any) -> Any:
        """A draft's logits must not be taken for the model's."""
        theirs = LogitsProcessorList(one for one in logits_processor if type(one) is not _Processor)
        return self._replaced["_get_candidate_generator"].stock(logits_processor=theirs, **options)

    def init_continuous_batching(self, *_: Any, **__: Any) -> None:
        refusals.continuous_batching()

    def _before_model(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.stage.thread.run is None and self.owner.is_applied():
            refusals.check_mask(kwargs.get("attention_mask"))

    def _before_decoder(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self.stage.thread
        if thread.run is None and not self.owner.is_applied():
            return None
        if decoder.config._attn_implementation != NAME:
            raise UnsupportedError(
                f"the model's attention was changed to {decoder.config._attn_implementation!r}"
                " after apply(), which would turn the method off; remove() it first"
            )
        if thread.run is not None and thread.run.decoding is not None:
            forward = thread.forward or thread.run.decoding.next_forward
        else:
            kwargs = dict(kwargs)
            given = (*args[:1], kwargs.get("inputs_embeds"), kwargs.get("input_ids"))
            first = next(tensor for tensor in given if tensor is not None)
            forward = self.owner.plain_forward(kwargs.pop("layout", None), first)
        if forward.edit is not None:
            args, kwargs = forward.edit(args, kwargs, _cache_in(kwargs))
        cache = _cache_in(kwargs)
        if isinstance(cache, PromptCache):
            cache.is_driven = True
        return args, {**kwargs, "attnreal_step": Step(forward, cache)}

    def _after_decoder(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        step = kwargs.get("attnreal_step")
        if step is None:
            return
        if isinstance(step.cache, PromptCache):
            step.cache.is_driven = False
        if output is not None:  # or else an exception is on its way
            step.close(decoder.config.num_hidden_layers)


def _before_layer(index: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    step = kwargs.get("attnreal_step")
    if (
        step is not None
        and (readings := step.forward.readings) is not None
        and index in readings.early_layers
    ):
        step.states[index] = (args[0] if args else kwargs["hidden_states"])[:, -1].clone()


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get(CACHE, kwargs.get("past_key_values"))
