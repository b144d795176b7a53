"""A method's own search, in place of transformers' decoding loop."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import GenerateBeamDecoderOnlyOutput

from ..layout import Role
from ..methods import search
from .cache import PromptCache
from .decoding import Decoding
from .forward import Forward, Prompt, Readings
from .prefill import Prefill
from .rows import Rows


class Search:
    """Give `start` to the run as its prefill, and `loop` to `generate` as `custom_generate`."""

    def start(self, prefill: Prefill) -> tuple[Any, Decoding]:
        outputs, cache, prompt = prefill.kept()
        call, prompts = prefill.call, prefill.prompts
        decoding = Decoding.of(call, prompts, None, prefill.rows(1, 1), prompts.layout)
        return (prefill, outputs.logits[:, -1], cache, prompt), decoding

    def loop(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """The prompts are prefilled together. Each then searches alone, since it may roll back."""
        prefill, logits, cache, prompt = model._prefill(input_ids, generation_config, model_kwargs)
        wanted, found = generation_config.num_return_sequences or 1, []
        for index, first_logits in enumerate(logits):
            explorer = Explorer(
                prefill, index, first_logits, cache, prompt, logits_processor, stopping_criteria
            )
            explorer.length_penalty = generation_config.length_penalty
            best = prefill.call.cast.searcher.search(explorer)
            found += [best[min(at, len(best) - 1)] for at in range(wanted)]
        padding = generation_config._pad_token_tensor
        answers = [one.tokens.to(input_ids.device) for one in found]
        padded = pad_sequence(answers, True, 0 if padding is None else int(padding))
        sequences = torch.cat([prefill.prompts.input_ids.repeat_interleave(wanted, 0), padded], 1)
        if not generation_config.return_dict_in_generate:
            return sequences
        scores = torch.tensor([one.score for one in found], device=sequences.device)
        return GenerateBeamDecoderOnlyOutput(sequences=sequences, sequences_scores=scores)


class Explorer(search.Explorer):
    def __init__(
        self,
        prefill: Prefill,
        index: int,
        first_logits: Tensor,
        cache: PromptCache,
        prompt: Prompt,
        processors: Any,
        criteria: Any,
    ) -> None:
        self.prefill, self.index, self.processors, self.criteria = (
            prefill,
            index,
            processors,
            criteria,
        )
        self.device, own = prefill.input_ids.device, slice(index, index + 1)
        self.first_logits = first_logits.float().to(self.device)
        self.layout = prefill.prompts.layout.rows(own)
        self.is_visual = (self.layout.snapshot().roles[0] == Role.VISUAL).to(self.device)
        self.last_position = prompt.positions[..., own, -1:]
        self.answers = prefill.input_ids.new_empty((1, 0))  # what the cache's rows hold
        self.readings = Readings(wants_attention=True)
        self.forwards: dict[int, Forward] = {}  # by the number of rows
        self.cache = prefill.stage.new_cache()
        self.cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in self.cache.layers:
            layer.hold(None, tuple(part[own] for part in layer.tail()))

    def extend(self, parents: Tensor, tokens: Tensor) -> search.Glimpse:
        self._choose_rows(parents)
        logits = self._feed(tokens[:, None], self.readings)[:, -1]
        return search.Glimpse(
            logits.float().to(self.device), self.readings.attention.to(self.device)
        )

    def restore(self, answers: Tensor) -> None:
        length = min(answers.shape[1], self.answers.shape[1])
        agreed = (answers[:, None, :length] == self.answers[:, :length]).cumprod(2).sum(2)
        longest, parents = agreed.max(1)
        kept = int(longest.min())
        self.cache.crop(kept - self.answers.shape[1])
        self.answers = self.answers[:, :kept]
        self._choose_rows(parents)
        if kept < answers.shape[1]:
            self._feed(answers[:, kept:], None)

    def allowed(self, answers: Tensor, log_probs: Tensor) -> Tensor:
        if not self.processors:
            return log_probs
        # Processors tell prompts apart by their rows, so they get the whole batch's.
        prompts = self.prefill.prompts.batch
        ids = torch.cat([self.prefill.input_ids, answers.repeat(prompts, 1)], 1)
        scores: Tensor = self.processors(ids, log_probs.repeat(prompts, 1))
        return scores.unflatten(0, (prompts, -1))[self.index]

    def has_ended(self, answers: Tensor) -> Tensor:
        prompt = self.prefill.prompts.input_ids[self.index].expand(len(answers), -1)
        ended: Tensor = self.criteria(torch.cat([prompt, answers], 1), None)
        return ended

    def _choose_rows(self, parents: Tensor) -> None:
        if len(parents) == len(self.answers):
            self.cache.reorder_cache(parents)
        elif len(self.answers) == 1:
            self.cache.fan_out(1, len(parents))
        else:
            self.cache.batch_select_indices(parents.cpu())
        self.answers = self.answers[parents]

    def _feed(self, tokens: Tensor, readings: Readings | None) -> Tensor:
        call, (count, length) = self.prefill.call, tokens.shape
        if count not in self.forwards:
            rows = Rows.of(1, 1, count, call.request.device)
            rows = rows._replace(prompt=rows.prompt + self.index)
            self.forwards[count] = call.forward(rows, self.layout, self.prefill.prompts.batch)
        last = self.last_position
        positions = last + torch.arange(1, length + 1, device=last.device) + self.answers.shape[1]
        arguments = {
            "input_ids": tokens.to(call.request.device),
            "position_ids": positions.expand(*positions.shape[:-2], count, length),
        }
        self.answers = torch.cat([self.answers, tokens], 1)
        forward = self.forwards[count]._replace(readings=readings)
        return self.prefill.stage.logits(forward, arguments, self.cache, count)
