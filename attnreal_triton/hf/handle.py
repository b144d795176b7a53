"""Attaching methods to one model, and taking them off again."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..layout import TokenLayout
from ..ops import backends, checks
from . import anatomy, refusals
from .anatomy import CACHE
from .attention import NAME, Scene, Step
from .cache import PromptCache
from .contrast import Contrast
from .method import Method, Rule, TwoBranchMethod, UnsupportedError
from .request import Prompt, Request
from .run import Captured, Run, rules_for_rows
from .trace import Trace

_NOT_INPUTS = {"cache", "past_key_values", "use_cache", "kwargs", "logits_to_keep"}


class _Thread(threading.local):
    """Each thread has its own run. Unlike a ContextVar, torch.compile can read this."""

    def __init__(self) -> None:
        self.run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Thread, ()


def _extend(arguments: dict[str, Any], name: str, kind: Any, ours: Sequence[Any]) -> None:
    if any(ours):
        arguments[name] = kind([*(arguments.get(name) or []), *filter(None, ours)])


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
        for method in methods:
            if not isinstance(method, Method):
                raise TypeError(f"{method!r} is not a method; pass one such as AttnReal(alpha=0.9)")
        two_branch = [method for method in methods if isinstance(method, TwoBranchMethod)]
        if len(two_branch) > 1:
            raise UnsupportedError("only one method at a time can have a second branch")
        self.methods, self.processor = tuple(methods), processor
        self.trace = Trace() if trace else None
        self._two_branch = two_branch[0] if two_branch else None
        self._share_prompt, self._backend = share_prompt, backend
        self._rules = [Rule()] * decoder.config.num_hidden_layers
        for method in methods:
            self._rules = method.rules(self._rules)
        self._variants = variants
        self._thread = _Thread()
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
            decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True),
            decoder.register_forward_hook(self._after_decoder, with_kwargs=True, always_call=True),
            model.register_forward_pre_hook(self._before_model, with_kwargs=True, prepend=True),
        ]
        if self._two_branch:
            self._hooks.append(generator.register_forward_hook(self._after_generator))
        self._patched: list[tuple[Any, str, Any]] = []
        self._stock: dict[str, Any] = {}
        self._patch(model, "attnreal", self)
        if hasattr(generator, "generate"):
            self._patch(model, "generate", self._generate)
            self._patch(generator, "_expand_inputs_for_generation", self._expand)
            self._patch(generator, "_prefill", self._prefill)
            self._patch(generator, "init_continuous_batching", refusals.continuous_batching)
            self._generate_signature = inspect.signature(self._stock["generate"])
            self._input_names = set(inspect.signature(model.forward).parameters) - _NOT_INPUTS

    @property
    def calls(self) -> int:
        """How many attention calls the methods have changed."""
        return self._calls + int(self._compiled_calls)

    def remove(self) -> None:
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
        if self._thread.run is not None or not self._hooks:  # drafting for itself, or removed
            return self._stock["generate"](**arguments)
        request = self._request(arguments, images, layout)
        refusals.check_call(request, arguments, self._two_branch is not None)
        contrast = None
        if self._two_branch is not None:
            with torch.no_grad():
                branch = self._two_branch.second_branch(request)
            contrast = Contrast(self._two_branch, branch, (request.config.num_beams or 1) > 1)
        processors = [*(method.logits_processor(request) for method in self.methods), contrast]
        criteria = [method.stopping_criterion(request) for method in self.methods]
        _extend(arguments, "logits_processor", LogitsProcessorList, processors)
        _extend(arguments, "stopping_criteria", StoppingCriteriaList, criteria)
        if self.trace is not None:
            self.trace = Trace()
        run = Run(
            self.parts,
            request,
            self._rules,
            self.trace,
            self._share_prompt,
            contrast,
            self._variants,
        )
        result = self._drive(run, arguments)
        run.finish(result)
        return result

    def _request(self, arguments: dict[str, Any], images: Any, layout: Any) -> Request:
        if layout is not None and not isinstance(layout, TokenLayout):
            raise TypeError(f"layout must be a TokenLayout, not {type(layout).__name__}")
        named = {self.parts.model.main_input_name: arguments.get("inputs"), **arguments}
        inputs = {k: v for k, v in named.items() if k in self._input_names and v is not None}
        config = arguments.get("generation_config")
        known = vars(self.parts.generator.generation_config)
        settings = {name: value for name, value in arguments.items() if name in known}
        config, _ = self.parts.generator._prepare_generation_config(config, **settings)
        return Request(
            self.parts.model, self.processor, inputs, images, layout, config, self._capture
        )

    def _drive(self, run: Run, arguments: dict[str, Any]) -> Any:
        self._thread.run = run
        try:
            return self._stock["generate"](**arguments)
        finally:
            self._thread.run = None

    def _capture(self, inputs: dict[str, Any], layout: TokenLayout | None) -> Prompt:
        """Let the stock code encode `inputs`, and stop it at the decoder's door."""
        arguments = {**inputs, "max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1}
        run = Run(self.parts, self._request(arguments, None, layout), self._rules, captures=True)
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
            kwargs = run.decoder_arguments(kwargs)
            scene, trace = run.scene, run.trace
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
        if self._two_branch is not None:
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
        rules = rules_for_rows(self._rules, torch.arange(len(first)), len(first), first.device)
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
            self._compiled_calls.add_(step.changed)
        else:
            self._calls += step.changed
        wanted = [
            at for at, rule in enumerate(step.scene.rules) if rule.reallocates or rule.visual_boost
        ]
        is_whole = self.parts.decoder.config.num_hidden_layers == len(self._rules)  # not a draft
        if is_whole and not any(at in step.layers_run for at in wanted or range(len(self._rules))):
            raise UnsupportedError("none of the chosen layers called the attention function")

    def _after_generator(self, _: Any, args: Any, output: Any) -> None:
        run = self._thread.run
        if run is not None and run.contrast is not None and run.contrast.is_decoding:
            rows = run.contrast.rows.to(output.logits.device)
            if output.get("hidden_states") is not None:
                output["hidden_states"] = tuple(
                    part[rows[0].cpu()] for part in output.hidden_states
                )
            output["logits"] = run.contrast.combine(*output.logits[rows])
