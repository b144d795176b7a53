"""One call of `generate`, as transformers steps through it: expand, prefill, decode, finish."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..methods.method import Ending, UnsupportedError
from . import roles
from .anatomy import CACHE
from .cache import can_crop, continue_in, select_rows
from .call import Call, Prompts
from .decoding import Decoding
from .endings import Endings, HeldStream
from .prefill import Prefill, Stock
from .rows import Rows
from .scoring import Scoring
from .stage import Stage

Processor = Callable[[Tensor, Tensor], Tensor]


class Run:
    def __init__(
        self, call: Call, stage: Stage, start: Callable[[Prefill], Any] = Prefill.run
    ) -> None:
        self.call, self.stage, self._start = call, stage, start
        self.endings = Endings(call.request, call.cast)
        self.scoring = Scoring(call, self.endings)
        self.prompts: Prompts | None = None  # from `expand` on, as is the next
        self.decoding: Decoding | None = None

    def with_guard(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """`generate`'s arguments, with what a guard needs."""
        endings, arguments = self.endings, dict(arguments)
        if endings.guard is not None and not endings.ends:
            criteria = [*(arguments.get("stopping_criteria") or []), endings.has_ended]
            arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
        if endings.guard is not None and arguments.get("streamer") is not None:
            arguments["streamer"] = HeldStream(arguments["streamer"], endings)
        return arguments

    def expand(self, expand_size: int, input_ids: Tensor, model_kwargs: dict[str, Any]) -> int:
        """Read the prompt before `generate` repeats it; return how often it should."""
        call, request = self.call, self.call.request
        mask, cache = request.inputs.get("attention_mask"), model_kwargs.get(CACHE)
        layout = roles.of_prompt(
            call.parts.model.config, input_ids, model_kwargs,
            cache if call.users_cache is None else call.users_cache,
            None if mask is None else mask.shape[1], request.layout,
        )  # fmt: skip
        if not layout.bounds.visual_end:
            if request.pixel_names or request.layout is not None:
                raise UnsupportedError(
                    "the prompt has no visual token, so there is nothing to act on"
                )
            warnings.warn("the prompt has no image, so it is answered plainly", stacklevel=2)
        prompts = Prompts(input_ids, dict(model_kwargs), layout, expand_size * call.variants)
        self.endings.start = input_ids.shape[1]
        self.scoring.spare(~prompts.has_image.repeat_interleave(prompts.copies))
        # Assisted and custom decoding may never ask for a prefill, and then go on like this.
        rows = Rows.of(prompts.batch, 1, prompts.copies, request.device)
        self.prompts, self.decoding = prompts, Decoding.of(call, prompts, cache, rows, layout)
        return prompts.copies

    def prefill(
        self, stock: Stock, input_ids: Tensor, model_kwargs: dict[str, Any], room: int
    ) -> Any:
        assert self.prompts is not None
        prefill = Prefill(self.call, self.prompts, self.stage, stock, input_ids, model_kwargs, room)
        outputs, decoding = self._start(prefill)
        self.decoding = decoding.for_graphs()
        return outputs

    def processors(self) -> tuple[list[Processor], list[Processor]]:
        """Those that go before all of `generate`'s own, and those that go before sampling's."""
        first: list[Processor] = [self.scoring.first] * self.scoring.is_needed
        last: list[Processor] = [self.scoring.last] * self.scoring.is_needed
        return first, last + [self._drop_finished] * self._may_drop_finished

    def release_cache(self) -> None:
        """Give the caller's cache its own rows again, even after an exception."""
        decoding = self.decoding
        if decoding is not None and not decoding.rows.are_sequences and self._is_cache_shared:
            select_rows(decoding.cache, decoding.rows.branches[0])

    def finish(self, result: Any) -> tuple[Any, list[Ending]]:
        """Take out what the guard refused, and leave the cache fit for a later turn."""
        call, endings, start = self.call, self.endings, self.endings.start
        sequences = getattr(result, "sequences", result)
        if not isinstance(sequences, Tensor):  # custom decoding may return anything
            return result, []
        assert self.prompts is not None and self.decoding is not None
        layout, cache = self.prompts.layout, self.decoding.cache if self._is_cache_shared else None
        outcomes, width = endings.outcomes(sequences[:, start:]), sequences.shape[1] - start
        if call.trace is not None and call.request.beams == 1:
            call.trace.truncate(width)  # transformers may run a step too many, and undo it
        cuts = [length if ending == "guard" else width for ending, length in outcomes]
        if min(cuts) < width:
            if cache is None or can_crop(cache):
                width = endings.width(outcomes)
            if cache is not None and can_crop(cache):
                cache.crop(layout.length + min(cuts) - int(cache.get_seq_length()))
            result = endings.trimmed(result, outcomes, width)
        if call.users_cache is not None:
            cache = continue_in(call.users_cache, cache)
            if not isinstance(result, Tensor):
                result[CACHE] = cache
        if cache is not None:
            roles.remember(cache, layout, getattr(result, "sequences", result)[:, start:], cuts)
        return result, [outcome.ending for outcome in outcomes]

    @property
    def _is_cache_shared(self) -> bool:
        """Whether the caller gave a cache, or will get one."""
        given = self.prompts and self.prompts.model_kwargs.get(CACHE)
        is_given = given is not None or self.call.users_cache is not None
        return is_given or bool(self.call.request.config.return_dict_in_generate)

    @property
    def _may_drop_finished(self) -> bool:
        """Only where nobody sees the finished rows, and looking at tokens waits for no device."""
        call, prompts = self.call, self.prompts
        return (
            prompts is not None
            and prompts.batch > 1
            and call.request.beams == 1
            and call.request.device.type == prompts.input_ids.device.type == "cpu"
            and call.request.config.cache_implementation != "static"
            and not (self._is_cache_shared or call.trace or call.request.is_custom)
            and call.cast.searcher is None
        )

    def _drop_finished(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        assert self.prompts is not None and self.decoding is not None
        answers = input_ids[:, self.endings.start :]
        is_done = torch.isin(answers, answers.new_tensor(self.endings.ends)).any(1)
        is_done = is_done.view(self.prompts.batch, -1).all(1)
        self.decoding = self.decoding.without(is_done, self.call, self.prompts)
        return scores
