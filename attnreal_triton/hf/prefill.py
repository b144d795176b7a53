"""Running each prompt once, and its second branch, up to the state that decoding starts from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import TokenLayout
from . import branches, refusals
from .anatomy import CACHE
from .cache import PromptCache, TwoPartLayer, repeat_rows, select_rows
from .call import Call, Prompts
from .decoding import Decoding
from .forward import Forward, Prompt
from .rows import Rows
from .stage import Stage

Stock = Callable[[Tensor, dict[str, Any]], Any]  # transformers' prefill, of ids and model_kwargs


class Captured(Exception):
    """Ends a `generate` that was only started to see what reaches the decoder."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt


class Prefill(NamedTuple):
    call: Call
    prompts: Prompts
    stage: Stage
    stock: Stock
    input_ids: Tensor  # these two are repeated for each copy
    model_kwargs: dict[str, Any]
    room: int  # the most new tokens

    def run(self) -> tuple[Any, Decoding]:
        """The model's outputs, with a row for each of the decoder's, and how to go on."""
        refusals.check_prefill(self.call.request, self.model_kwargs)
        if self.call.has_second_prompt:
            return self._with_second_prompt()
        rows = self.rows(1 if self.call.branch is None else 2, self.prompts.copies)
        cache = self._shared_cache()
        if cache is None:
            outputs, cache = self._every_copy(rows)
        else:
            outputs = self._once(cache, self._first_pass())
            cache.fan_out(self.prompts.batch, len(rows.source) // self.prompts.batch)
            _take_rows(outputs, rows.prompt)
        return outputs, Decoding.of(self.call, self.prompts, cache, rows, self.prompts.layout)

    def capture(self) -> Any:
        """Stop at the decoder's door."""

        def stop(args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> Any:
            raise Captured(self._prompt(args, kwargs))

        self._once(self.model_kwargs.get(CACHE), self._first_pass()._replace(edit=stop))

    def kept(self) -> tuple[Any, PromptCache, Prompt]:
        """Run each prompt once into a cache with no windows, and keep what reached the decoder."""
        is_fixed = getattr(self.model_kwargs.get(CACHE), "is_compileable", False)
        cache, seen = self.stage.new_cache(self.room if is_fixed else None), []
        refusals.check_own_cache(self.call.request.config, cache)

        def keep(args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> Any:
            seen.append(self._prompt(args, kwargs))
            return args, kwargs

        return self._once(cache, self._first_pass()._replace(edit=keep)), cache, seen[0]

    def rows(self, branches: int, copies: int) -> Rows:
        return Rows.of(self.prompts.batch, branches, copies, self.call.request.device)

    def _first_pass(self, layout: TokenLayout | None = None, branch: int = 0) -> Forward:
        rows = self.rows(1, 1)
        rows = rows._replace(branch=rows.branch + branch)
        return self.call.forward(rows, layout or self.prompts.layout, self.prompts.batch)

    def _once(self, cache: Any, forward: Forward) -> Any:
        self.model_kwargs[CACHE] = cache
        with self.stage.running(forward):
            given = {**self.model_kwargs, **self.prompts.model_kwargs, CACHE: cache}
            return self.stock(self.prompts.input_ids, given)

    def _every_copy(self, rows: Rows) -> tuple[Any, Any]:
        """As `generate` would, in its own cache or the user's."""
        prompts = self.prompts
        if prompts.copies > 1:
            generator, with_image = self.call.parts.generator, int(prompts.has_image.sum())
            refusals.check_repeated_images(generator, prompts.model_kwargs, with_image)
        outputs = self.stock(self.input_ids, self.model_kwargs)
        if rows.are_sequences:
            return outputs, self.model_kwargs.get(CACHE)
        if prompts.copies == 1:  # our own kind of layer then stores the prompt once
            repeat_rows(outputs[CACHE], prompts.batch, 2)
        else:
            select_rows(outputs[CACHE], rows.source)
        _take_rows(outputs, rows.source)
        return outputs, outputs[CACHE]

    def _shared_cache(self) -> PromptCache | None:
        """The cache to prefill once, or None to leave everything to `generate`."""
        call, layout = self.call, self.prompts.layout
        given, config = self.prompts.model_kwargs.get(CACHE), call.request.config
        if call.variants > 1 and layout.bounds.first_output < layout.length:
            return None  # the prompt's own keys then depend on the settings
        if isinstance(given, PromptCache):
            refusals.check_room(given, layout.length, self.room)
            return None if given.is_initialized else given
        is_default = given is None and config.cache_implementation in (None, "dynamic")
        is_dynamic = type(self.model_kwargs.get(CACHE)).__name__ == "DynamicCache"
        if call.share_prompt and is_default and is_dynamic:
            return PromptCache(call.parts.decoder.config)
        return None

    def _with_second_prompt(self) -> tuple[Any, Decoding]:
        call, prompts = self.call, self.prompts
        if call.users_cache is not None:
            refusals.check_set_aside(call, prompts, self.room)
        outputs, cache, main = self.kept()
        second_logits, second = branches.prefill(call, main, cache, self._run_second)
        cache.fan_out(2 * prompts.batch, prompts.copies)
        rows = self.rows(2, prompts.copies)
        _take_rows(outputs, rows.prompt)
        outputs.logits.view(prompts.batch, 2, prompts.copies, -1)[:, 1] = second_logits[:, -1:]
        shift = second.positions[..., -1] - main.positions[..., -1]
        if shift.any():
            by_row = shift[..., rows.prompt.to(shift.device)] * rows.branch.to(shift.device)
            rows = rows._replace(shift=by_row[..., None])
        both = [
            one.layout.snapshot().roles.cpu().expand(prompts.batch, -1) for one in (main, second)
        ]
        layout = TokenLayout(torch.stack(both, 1).flatten(0, 1))
        return outputs, Decoding.of(call, prompts, cache, rows, layout)

    def _run_second(
        self, prompt: Prompt, layers: list[TwoPartLayer] | None
    ) -> tuple[Tensor, list[TwoPartLayer]]:
        cache = self.stage.new_cache()
        cache.layers = layers or cache.layers
        forward = self._first_pass(prompt.layout, branch=1)
        return self.stage.logits(forward, prompt.arguments, cache, self.prompts.batch), cache.layers

    def _prompt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prompt:
        kept = {name: value for name, value in kwargs.items() if name != CACHE}
        ids = kept.pop("input_ids", args[0] if args else None)
        if kept.get("inputs_embeds") is None:
            kept["inputs_embeds"] = self.call.parts.decoder.get_input_embeddings()(ids)
        return Prompt(kept, self.prompts.layout)


def _take_rows(outputs: Any, index: Tensor) -> None:
    if len(index) != len(outputs.logits):
        outputs["logits"] = outputs.logits[index.to(outputs.logits.device), -1:]
        if outputs.get("hidden_states") is not None:
            states = outputs.hidden_states
            outputs["hidden_states"] = tuple(part[index.to(part.device)] for part in states)
