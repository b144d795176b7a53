"""Attaching methods to one model, and taking them off again."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..layout import TokenLayout
from ..ops import backends, checks
from . import anatomy, hooks, refusals
from .anatomy import CACHE
from .attention import NAME, Step
from .branches import Branch
from .cache import PromptCache
from .cast import Cast
from .endings import HeldStream
from .method import Ending, Method, UnsupportedError
from .request import Prompt, Request
from .run import Captured, Run
from .scene import Scene, rules_for_rows
from .threads import PerThread, UnderWay
from .trace import Trace

_NOT_INPUTS = {"cache", "past_key_values", "use_cache", "kwargs", "logits_to_keep"}
_PLAIN_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}


class _Processor:
    """transformers reads the signature of `__call__` at each step: slow, for a function."""

    def __init__(self, process: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.process = process

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.process(input_ids, scores)


class Handle:
    """Methods at work on a model. `remove()`, or the end of a `with` block, restores the model.

    Every patch is a bound method of the handle, so a deep copy of the model gets a handle of its
    own, `copy.attnreal`.
    """

    def __init__(
        self,
        model: Any,
        methods: Sequence[Method],
        *,
        processor: Any = None,
        trace: bool = False,
        share_prompt: bool = True,
        backend: str = "auto",
        variants: int = 1,
    ) -> None:
        backends.check_name(backend)
        self.parts = model, generator, decoder = anatomy.dissect(model)
        if decoder.config._attn_implementation == NAME or "attnreal" in vars(model):
            raise ValueError(
                "a method is already applied to this model: remove() it, or give all methods to "
                "one apply()"
            )
        layers = decoder.config.num_hidden_layers
        self._cast, self._one_row = Cast.of(methods, layers), Cast.of(methods, layers, True)
        self.methods, self.processor = tuple(methods), processor
        self.trace = Trace() if trace else None
        self.acted: tuple[Method, ...] = ()  # the form that the methods took in the latest call
        self.endings: list[Ending] = []  # why each sequence of the latest call ended
        self._share_prompt, self._backend = share_prompt, backend
        self._variants = variants
        self._thread, self._under_way = PerThread(), UnderWay()
        self._calls = 0
        # A compiled step that changed a Python number would be compiled again for each value.
        device = "cpu" if decoder.device.type == "meta" else decoder.device
        self._compiled_calls = torch.zeros((), dtype=torch.long, device=device)
        self._compiled_calls._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]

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
        self._patched: list[tuple[Any, str, Any]] = []
        self._stock: dict[str, Any] = {}
        self._patch(model, "attnreal", self)
        if hasattr(generator, "generate"):
            self._patch(model, "generate", self._generate)
            self._patch(generator, "_expand_inputs_for_generation", self._expand)
            self._patch(generator, "_prefill", self._prefill)
            self._patch(generator, "_update_model_kwargs_for_generation", self._after_forward)
            self._patch(generator, "_reorder_cache", self._reorder_cache)
            self._patch(generator, "_get_logits_processor", self._logits_processors)
            self._patch(generator, "_get_candidate_generator", self._drafter)
            self._patch(generator, "init_continuous_batching", refusals.continuous_batching)
            self._generate_signature = inspect.signature(self._stock["generate"])
            self._input_names = set(inspect.signature(model.forward).parameters) - _NOT_INPUTS

    @property
    def calls(self) -> int:
        """How many attention calls the methods have changed."""
        return self._calls + int(self._compiled_calls)

    def remove(self) -> None:
        """Restore the model, once the calls that other threads have begun are over."""
        with self._under_way.over():
            self._restore()

    def _restore(self) -> None:
        if not self._hooks:
            return
        for hook in self._hooks:
            hook.remove()
        for owner, name, own in self._patched:
            delattr(owner, name)
            if own is not None:
                setattr(owner, name, own)
        config = self.parts.decoder.config
        if config._attn_implementation == NAME:
            config._attn_implementation_internal = self._implementation
        self._hooks, self._patched = [], []

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patched.append((owner, name, vars(owner).get(name)))
        self._stock[name] = getattr(owner, name, None)
        setattr(owner, name, replacement)

    def _generate(
        self, *args: Any, images: Any = None, layout: TokenLayout | None = None, **kwargs: Any
    ) -> Any:
        arguments = dict(self._generate_signature.bind_partial(*args).arguments, **kwargs)
        if "past_key_values" in arguments:  # newer releases still take the older name
            arguments[CACHE] = arguments.pop("past_key_values")
        if self._thread.run is None:  # or else it is drafting for itself
            with self._under_way:
                if self._hooks:
                    return self._mitigated(arguments, images, layout)
        return self._stock["generate"](**arguments)

    def _mitigated(self, arguments: dict[str, Any], images: Any, layout: Any) -> Any:
        request = self._request(arguments, images, layout)
        refusals.check_call(request, arguments)
        cast, branch = self._form(request, arguments.get(CACHE))
        if self.trace is not None:
            self.trace = Trace()
        run = Run(self.parts, request, cast, self.trace, self._share_prompt, branch, self._variants)
        endings = run.decoding.endings
        if endings.guard is not None and not endings.ends:
            criteria = [*(arguments.get("stopping_criteria") or []), endings.has_ended]
            arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
        if endings.guard is not None and arguments.get("streamer") is not None:
            arguments["streamer"] = HeldStream(arguments["streamer"], endings)
        self._note(cast)
        result, self.endings = run.finish(self._drive(run, arguments))
        return result

    def _form(self, request: Request, cache: Any) -> tuple[Cast, Branch | None]:
        """The methods with their second branch, or in one row where that cannot run."""
        if self._cast.two_branch is None:
            return self._cast, None
        reason = refusals.against_two_rows(request, cache)
        with torch.no_grad():
            branch = None if reason else self._cast.two_branch.second_branch(request)
        if branch is None and self._one_row.two_branch is not None:
            raise UnsupportedError(reason or "the method gave no second branch")
        return self._one_row if branch is None else self._cast, branch

    def _note(self, cast: Cast) -> None:
        self.acted = cast.methods
        if cast.has_idle_stand_in and not torch.compiler.is_compiling():
            warnings.warn(
                "Anchored cannot run its two rows here, and its one_row_alpha is 1, so it changes "
                "nothing. It needs generate() with a cache, a tokenizer (pass processor=), and no "
                "drafts or other second branch; or else calibrate a one_row_alpha for this model",
                stacklevel=4,
            )

    def _request(self, arguments: dict[str, Any], images: Any, layout: Any) -> Request:
        if layout is not None and not isinstance(layout, TokenLayout):
            raise TypeError(f"layout must be a TokenLayout, not {type(layout).__name__}")
        named = {self.parts.model.main_input_name: arguments.get("inputs"), **arguments}
        inputs = {k: v for k, v in named.items() if k in self._input_names and v is not None}
        config = arguments.get("generation_config")
        known = vars(self.parts.generator.generation_config)
        settings = {name: value for name, value in arguments.items() if name in known}
        config, _ = self.parts.generator._prepare_generation_config(config, **settings)
        mode = config.get_generation_mode(arguments.get("assistant_model")).value
        is_custom = mode not in _PLAIN_MODES or arguments.get("custom_generate") is not None
        model, processor = self.parts.model, self.processor
        return Request(model, processor, inputs, images, layout, config, self._capture, is_custom)

    def _drive(self, run: Run, arguments: dict[str, Any]) -> Any:
        self._thread.run = run
        try:
            return self._stock["generate"](**arguments)
        finally:
            self._thread.run = None
            run.release_cache()

    def _capture(self, inputs: dict[str, Any], layout: TokenLayout | None) -> Prompt:
        """Let the stock code encode `inputs`, and stop it at the decoder's door."""
        arguments = {**inputs, "max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1}
        run = Run(self.parts, self._request(arguments, None, layout), self._cast, captures=True)
        with suppress(Captured):
            self._drive(run, arguments)
        assert run.prompt is not None
        return run.prompt

    def _expand(self, *, expand_size: int = 1, input_ids: Tensor, **model_kwargs: Any) -> Any:
        run = self._thread.run
        if run is not None and run.scene is None:
            given = {k: v for k, v in model_kwargs.items() if k != "is_encoder_decoder"}
            expand_size = run.expand(expand_size, input_ids, given)
            # transformers repeats these in place, and the one prefill needs them as they are.
            if features := model_kwargs.get("mm_encoder_outputs"):
                model_kwargs["mm_encoder_outputs"] = {
                    kind: copy.copy(output) for kind, output in features.items()
                }
        stock: Callable[..., Any] = self._stock["_expand_inputs_for_generation"]
        return stock(expand_size=expand_size, input_ids=input_ids, **model_kwargs)

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        **options: Any,
    ) -> Any:
        def stock(ids: Tensor, arguments: dict[str, Any]) -> Any:
            return self._stock["_prefill"](ids, generation_config, arguments, **options)

        run = self._thread.run
        if run is None or generation_config.is_assistant:
            return stock(input_ids, model_kwargs)
        return run.prefill(stock, input_ids, model_kwargs)

    def _after_forward(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`generate` calls this between a forward and its logits, and outside what it compiles."""
        run = self._thread.run
        if run is not None and run.rows is not None:
            run.decoding.split(outputs, run.rows)
        return self._stock["_update_model_kwargs_for_generation"](outputs, *args, **kwargs)

    def _reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        run = self._thread.run
        if run is not None and run.rows is not None:
            beam_idx = run.rows.following(beam_idx)
        if self._stock["_reorder_cache"] is not None:
            return self._stock["_reorder_cache"](cache, beam_idx)
        cache.reorder_cache(beam_idx)
        return cache

    def _logits_processors(self, generation_config: Any, **options: Any) -> Any:
        run, stock = self._thread.run, self._stock["_get_logits_processor"]
        if run is None or generation_config.is_assistant:
            return stock(generation_config, **options)
        first, last = (
            ([run.decoding.first], [run.decoding.last]) if run.decoding.is_needed else ([], [])
        )
        last += [run.drop_finished] * run.may_drop_finished
        given = LogitsProcessorList([*options.pop("logits_processor"), *map(_Processor, last)])
        made = stock(generation_config, logits_processor=given, **options)
        return LogitsProcessorList([*map(_Processor, first), *made])

    def _drafter(self, *, logits_processor: Any, **options: Any) -> Any:
        """A draft's logits must not be taken for the model's."""
        theirs = LogitsProcessorList(one for one in logits_processor if type(one) is not _Processor)
        return self._stock["_get_candidate_generator"](logits_processor=theirs, **options)

    def _before_model(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._thread.run is None:
            refusals.check_mask(kwargs.get("attention_mask"))

    def _before_decoder(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if decoder.config._attn_implementation != NAME:
            raise UnsupportedError(
                f"the model's attention was changed to {decoder.config._attn_implementation!r}"
                " after apply(), which would turn the method off; remove() it first"
            )
        run = self._thread.run
        if run is not None and run.scene is not None:
            args, kwargs = run.decoder_inputs(args, kwargs)
            fixed = run.fixed_scene if torch.compiler.is_compiling() else None
            scene, trace = fixed or run.scene, run.trace
        else:
            kwargs = dict(kwargs)
            scene = self._forward_scene(kwargs.pop("layout", None), args, kwargs)
            if self.trace is not None:
                self.trace = Trace()
            trace = self.trace
        cache = kwargs.get(CACHE, kwargs.get("past_key_values"))
        if isinstance(cache, PromptCache):
            cache.is_driven = True
        return args, {**kwargs, "attnreal_step": Step(scene, cache, self._backend, trace)}

    def _forward_scene(self, layout: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scene:
        if self._one_row.two_branch is not None:
            raise UnsupportedError("a second branch only runs inside generate()")
        if layout is None:
            raise UnsupportedError(
                "a plain forward does not show which tokens are output: pass "
                "layout=layout_for(model, prompt_ids), or a TokenLayout of your own"
            )
        given = (*args[:1], kwargs.get("inputs_embeds"), kwargs.get("input_ids"))
        first = next(tensor for tensor in given if tensor is not None)
        layout = checks.layout_for(layout, len(first), first)
        if not layout.bounds.visual_end:
            raise UnsupportedError("the layout has no visual token, so there is nothing to act on")
        rows = torch.arange(len(first))
        rules = rules_for_rows(self._one_row.rules, rows, len(rows), first.device)
        self._note(self._one_row)
        return Scene(layout, rules, knows_padding=False)

    def _after_decoder(self, _: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        step = kwargs.get("attnreal_step")
        if step is None:
            return
        if isinstance(step.cache, PromptCache):
            step.cache.is_driven = False
        if output is None:  # an exception is on its way
            return
        if torch.compiler.is_compiling():
            self._compiled_calls.add_(
                step.changed if step.scene.changes is None else step.scene.changes
            )
        else:
            self._calls += step.changed
        rules = step.scene.rules
        wanted = [at for at, rule in enumerate(rules) if rule.acts]
        is_whole = self.parts.decoder.config.num_hidden_layers == len(rules)  # not a draft
        if is_whole and not any(at in step.layers_run for at in wanted or range(len(rules))):
            raise UnsupportedError("none of the chosen layers called the attention function")
