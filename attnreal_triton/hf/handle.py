"""Methods at work on one model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout
from ..methods.method import Branch, Ending, Method, UnsupportedError
from ..ops import backends, checks
from . import anatomy, branches, refusals
from .anatomy import CACHE
from .attachment import Attachment
from .call import Call
from .cast import Cast
from .exploring import Search
from .forward import Forward, Prompt, Readings, Tally
from .prefill import Captured, Prefill
from .request import Request
from .run import Run
from .scene import Scene, rules_for_rows
from .trace import Trace

_NOT_INPUTS = {"cache", "past_key_values", "use_cache", "kwargs", "logits_to_keep"}
_PLAIN_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
_ONE_GREEDY_ANSWER = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "return_dict_in_generate": False,
    "cache_implementation": None,
}


class Handle:
    """`remove()`, or the end of a `with` block, restores the model.

    A deep copy or a pickle of the model has a handle of its own, `copy.attnreal`.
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
        is_brief: bool = False,
    ) -> None:
        backends.check_name(backend)
        self.parts = anatomy.dissect(model)
        layers = self.parts.decoder.config.num_hidden_layers
        self._cast, self._one_row = Cast.of(methods, layers), Cast.of(methods, layers, True)
        self.methods, self.processor = tuple(methods), processor
        self.trace = Trace() if trace else None
        self.acted: tuple[Method, ...] = ()  # the form that the methods took in the latest call
        self.endings: list[Ending] = []  # why each sequence of the latest call ended
        self._share_prompt, self._backend, self._variants = share_prompt, backend, variants
        self._tally = Tally(self.parts.device)
        self._input_names = (
            set(inspect.signature(self.parts.model.forward).parameters) - _NOT_INPUTS
        )
        Attachment.apply(self.parts, self, is_brief)

    @property
    def calls(self) -> int:
        """How many attention calls the methods have changed."""
        return int(self._tally)

    def remove(self) -> None:
        """Restore the model. Threads that were started under this handle still get its methods."""
        Attachment.of(self.parts).remove(self)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def generate(
        self, *args: Any, images: Any = None, layout: TokenLayout | None = None, **kwargs: Any
    ) -> Any:
        """Stands in for the model's own."""
        attachment = Attachment.of(self.parts)
        stock = attachment.generate.stock
        arguments = dict(inspect.signature(stock).bind_partial(*args).arguments, **kwargs)
        if "past_key_values" in arguments:  # newer releases still take the older name
            arguments[CACHE] = arguments.pop("past_key_values")
        if attachment.patches.stage.thread.run is not None:  # it is drafting for itself
            return stock(**arguments)
        if attachment.waited_for_another(self):
            return self.parts.model.generate(**arguments)
        with Attachment.generating(self.parts, self) as handle:
            return handle._generate(arguments, images, layout)

    def plain_forward(self, layout: Any, first_input: Tensor) -> Forward:
        if self._one_row.leader is not None or self._one_row.choosers:
            raise UnsupportedError(
                "a second branch or a choice of tokens only runs inside generate()"
            )
        if layout is None:
            raise UnsupportedError(
                "a plain forward does not show which tokens are output: pass "
                "layout=layout_for(model, prompt_ids), or a TokenLayout of your own"
            )
        layout = checks.layout_for(layout, len(first_input), first_input)
        if not layout.bounds.visual_end:
            raise UnsupportedError("the layout has no visual token, so there is nothing to act on")
        rows = torch.arange(len(first_input))
        rules = rules_for_rows(self._one_row.rules, rows, len(rows), first_input.device)
        scene = Scene(layout, rules, knows_padding=False)
        return Forward(scene, self._backend, self._tally, trace=self._begin(self._one_row))

    def _generate(self, arguments: dict[str, Any], images: Any, layout: Any) -> Any:
        request = self._request(arguments, images, layout)
        refusals.check_call(request, arguments)
        cast, branch = self._form(request, arguments.get(CACHE))
        call = self._call(request, cast)._replace(branch=branch, trace=self._begin(cast))
        start: Callable[[Prefill], Any] = Prefill.run
        if cast.searcher is not None:
            refusals.check_search(call, arguments)
            search, beams = Search(), cast.searcher.beams  # type: ignore[attr-defined]
            start = search.start
            arguments = {**arguments, "custom_generate": search.loop, "num_beams": beams}
        elif cast.early_layers:
            Attachment.of(self.parts).patches.watch_layers()
            call = call._replace(readings=Readings(cast.early_layers))
        elif branch is not None and branch.differences:
            call, arguments = self._with_second_prompt(call, branch, dict(arguments))
        result, self.endings = self._run(call, arguments, start)
        return result

    def _form(self, request: Request, cache: Any) -> tuple[Cast, Branch | None]:
        """The methods with their second branch, or in one row where that cannot run."""
        cast = self._cast
        if cast.leader is None:
            return cast, None
        if not request.has_image and request.is_whole_beside(cache):
            return cast.unled(), None
        reason = refusals.against_leading(request, cache)
        if reason is None and (cast.early_layers or cast.searcher):
            return cast, None
        with torch.no_grad():
            branch = None if reason else cast.leader.second_branch(request)
        if branch is not None:
            return cast, branches.checked(branch, request)
        if self._one_row.leader is not None:
            raise UnsupportedError(reason or f"{type(cast.leader).__name__} gave no second branch")
        return self._one_row, None

    def _with_second_prompt(
        self, call: Call, branch: Branch, arguments: dict[str, Any]
    ) -> tuple[Call, dict[str, Any]]:
        """Both branches run in a cache of ours, from the start of the conversation."""
        users_cache = arguments.pop(CACHE, None)
        if users_cache is not None:
            refusals.check_whole_conversation(call.request, users_cache)
            arguments["cache_implementation"] = "static" if users_cache.is_compileable else None
        other = None if branch.inputs is None else self._encoded(branch.inputs, call.request.layout)
        return call._replace(other_prompt=other, users_cache=users_cache), arguments

    def _begin(self, cast: Cast) -> Trace | None:
        self.acted = cast.methods
        if self.trace is not None:
            self.trace = Trace()
        if cast.idle and not torch.compiler.is_compiling():
            warnings.warn(
                f"{type(cast.idle[0]).__name__} cannot run its two rows here, and its one-row form "
                "changes nothing. It needs generate() with a cache, a tokenizer (pass processor=), "
                "and no drafts or other second branch; or else calibrate a one_row_alpha for this "
                "model",
                stacklevel=4,
            )
        return self.trace

    def _request(self, arguments: dict[str, Any], images: Any, layout: Any) -> Request:
        if layout is not None and not isinstance(layout, TokenLayout):
            raise TypeError(f"layout must be a TokenLayout, not {type(layout).__name__}")
        model, generator, _ = self.parts
        named = {model.main_input_name: arguments.get("inputs"), **arguments}
        inputs = {k: v for k, v in named.items() if k in self._input_names and v is not None}
        known = vars(generator.generation_config)
        settings = {name: value for name, value in arguments.items() if name in known}
        config, _ = generator._prepare_generation_config(
            arguments.get("generation_config"), **settings
        )
        mode = config.get_generation_mode(arguments.get("assistant_model")).value
        is_custom = mode not in _PLAIN_MODES or arguments.get("custom_generate") is not None
        return Request(
            model, self.processor, inputs, images, layout, config, is_custom, self._plainly
        )

    def _call(self, request: Request, cast: Cast) -> Call:
        options = (self._backend, self._tally, self._share_prompt, self._variants)
        return Call(self.parts, request, cast, *options)

    def _run(
        self, call: Call, arguments: dict[str, Any], start: Callable[[Prefill], Any] = Prefill.run
    ) -> tuple[Any, list[Ending]]:
        attachment = Attachment.of(self.parts)
        stage = attachment.patches.stage
        run = stage.thread.run = Run(call, stage, start)
        try:
            result = attachment.generate.stock(**run.with_guard(arguments))
        finally:
            stage.thread.run = None
            run.release_cache()
        return run.finish(result)

    def _plainly(
        self,
        inputs: dict[str, Any],
        layout: TokenLayout | None,
        max_new_tokens: int,
        start: Callable[[Prefill], Any] = Prefill.run,
    ) -> Any:
        arguments = {**inputs, **_ONE_GREEDY_ANSWER, "max_new_tokens": max_new_tokens}
        cast = Cast.of((), len(self._cast.rules))
        call = self._call(self._request(arguments, None, layout), cast)._replace(variants=1)
        return self._run(call, arguments, start)[0]

    def _encoded(self, inputs: dict[str, Any], layout: TokenLayout | None) -> Prompt:
        """Let the stock code encode `inputs`, and stop it at the decoder's door."""
        try:
            self._plainly(inputs, layout, 1, Prefill.capture)
        except Captured as captured:
            return captured.prompt
        raise UnsupportedError("the second branch's inputs never reached the decoder")
