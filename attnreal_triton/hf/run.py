"""One call of `generate`: its roles, its one prefill, and its second branch."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from . import refusals, roles
from .anatomy import CACHE, Anatomy
from .branches import Branch, PrefilledBranch, positions
from .cache import PromptCache, TwoPartLayer, can_crop, repeat_rows, select_rows
from .cast import Cast
from .decoding import Decoding
from .method import Ending, UnsupportedError
from .request import Prompt, Request
from .rows import Rows
from .scene import Scene, rules_for_branches, rules_for_rows
from .trace import Trace

DROPPED_TOGETHER = 1 / 8  # of the rows: taking some out copies the cache


class Captured(Exception):
    """Ends a `generate` that was only started to see what reaches the decoder."""


class Run:
    def __init__(
        self,
        parts: Anatomy,
        request: Request,
        cast: Cast,
        trace: Trace | None = None,
        share_prompt: bool = False,
        branch: Branch | None = None,
        variants: int = 1,
        captures: bool = False,
    ) -> None:
        """With `variants`, each prompt runs that many times, under the values in its rules."""
        self.parts, self.request, self.cast, self.trace = parts, request, cast, trace
        self.share_prompt, self.branch = share_prompt, branch
        self.variants, self.captures = variants, captures
        self.decoding = Decoding(request, cast)
        self.scene: Scene | None = None
        self.fixed_scene: Scene | None = None  # for compiled decode steps
        self.rows: Rows | None = None  # None while the decoder's rows are `generate`'s own
        self.substitute: dict[str, Any] | None = None  # replaces the decoder's arguments
        self.prompt: Prompt | None = None
        self.cache: Any = None
        self.is_cache_shared = False  # the caller gave the cache, or will get it

    def expand(self, expand_size: int, input_ids: Tensor, model_kwargs: dict[str, Any]) -> int:
        """Read the prompt before `generate` repeats it; return how often it should."""
        self.input_ids, self.model_kwargs = input_ids, dict(model_kwargs)
        self.prompts, self.copies = len(input_ids), expand_size * self.variants
        self.cache = model_kwargs.get(CACHE)
        self.is_cache_shared = self.cache is not None or self.request.config.return_dict_in_generate
        self.request.prompt_length = input_ids.shape[1]
        mask = self.request.inputs.get("attention_mask")
        self.layout = roles.of_prompt(
            self.parts.model.config, input_ids, model_kwargs,
            None if mask is None else mask.shape[1], self.request.layout,
        )  # fmt: skip
        if not self.layout.bounds.visual_end:
            is_meant = self.request.pixel_names() or self.request.layout is not None
            if is_meant or isinstance(self.branch, PrefilledBranch):
                raise UnsupportedError(
                    "the prompt has no visual token, so there is nothing to act on"
                )
            warnings.warn("the prompt has no image, so its attention is plain", stacklevel=2)
            self.branch = None
        self.scene = self._scene(self._sequences(), self.layout)
        return self.copies

    def prefill(self, stock: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> Any:
        outputs = self._prefill(stock, input_ids, model_kwargs)
        if getattr(self.cache, "is_compileable", False) and self.trace is None:
            assert self.scene is not None
            keys = max(layer.get_max_length() for layer in self.cache.layers)
            self.fixed_scene = self.scene.fixed(max(keys, self.layout.length), len(outputs.logits))
        return outputs

    def _prefill(self, stock: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> Any:
        """Run each prompt once, then hand its keys to all its sequences."""
        refusals.check_prefill(self.request, model_kwargs)
        cache, forks = self._own_cache(model_kwargs.get(CACHE)), 1 if self.branch is None else 2
        if cache is None:
            self._check_copies()
            self.cache = model_kwargs.get(CACHE)
            outputs = stock(input_ids, model_kwargs)
            if self.branch is not None:
                self.cache = outputs[CACHE]
                repeat_rows(self.cache, len(input_ids), forks)
                self._fork()
                _repeat_outputs(outputs, forks)
            return outputs
        self.cache = model_kwargs[CACHE] = cache
        decoding, first_rows = self.scene, self._sequences()[:: self.copies]
        self.scene = self._scene(first_rows, self.layout)
        outputs = stock(self.input_ids, {**model_kwargs, **self.model_kwargs, CACHE: cache})
        _repeat_outputs(outputs, self.copies * forks)
        if isinstance(self.branch, PrefilledBranch):
            self._add_branch(self.branch, outputs.logits)
            return outputs
        cache.fan_out(self.prompts, self.copies * forks)
        self.scene = decoding
        if self.branch is not None:
            self._fork()
        return outputs

    def decoder_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the decoder should run in place of what the model gave it."""
        if self.substitute is not None:
            return (), self.substitute
        if self.rows is not None:
            fed = {
                name: self.rows.fed(one) for name, one in kwargs.items() if name != "position_ids"
            }
            fed["position_ids"] = self.rows.positions(kwargs.get("position_ids"), self.cache)
            return tuple(map(self.rows.fed, args)), fed
        if self.captures or isinstance(self.branch, PrefilledBranch):
            kept = {name: value for name, value in kwargs.items() if name != CACHE}
            ids = kept.pop("input_ids", args[0] if args else None)
            if kept.get("inputs_embeds") is None:
                kept["inputs_embeds"] = self.parts.decoder.get_input_embeddings()(ids)
            self.prompt = Prompt(kept, self.layout)
            if self.captures:
                raise Captured
        return args, kwargs

    def drop_finished(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that takes finished prompts out of the decoder's batch."""
        answers = input_ids[:, self.request.prompt_length :]
        is_done = torch.isin(answers, answers.new_tensor(self.request.end_tokens)).any(1)
        is_going = ~is_done.view(self.prompts, -1).all(1).repeat_interleave(self.copies)
        rows = self.rows or Rows.ordered(len(answers), 1, 1, answers.device)
        is_kept = is_going[rows.source]
        is_own = isinstance(self.cache, PromptCache) and self.cache.is_uniform
        if is_own and 0 < is_kept.float().mean() <= 1 - DROPPED_TOGETHER:
            assert self.scene is not None
            self.cache.batch_select_indices(is_kept.nonzero()[:, 0])
            self.rows, self.scene = rows.only(is_kept), self.scene.only(is_kept)
        return scores

    @property
    def may_drop_finished(self) -> bool:
        """Only where nobody sees the finished rows, and looking at tokens waits for no device."""
        config = self.request.config
        return (
            self.prompts > 1
            and (config.num_beams or 1) == 1
            and self.parts.decoder.device.type == self.input_ids.device.type == "cpu"
            and not (self.is_cache_shared or self.trace or self.request.is_custom)
        )

    def release_cache(self) -> None:
        """Give the caller's cache its own rows again, even after an exception."""
        if self.rows is not None and self.is_cache_shared:
            select_rows(self.cache, self.rows.branches[0])

    def finish(self, result: Any) -> tuple[Any, list[Ending]]:
        """Take out what the guard refused, and leave the cache fit for a later turn."""
        endings, start = self.decoding.endings, self.request.prompt_length
        sequences = getattr(result, "sequences", result)
        if not isinstance(sequences, Tensor):  # custom decoding may return anything
            return result, []
        outcomes, width = endings.outcomes(sequences[:, start:]), sequences.shape[1] - start
        cuts = [length if ending == "guard" else width for ending, length in outcomes]
        has_cache = self.is_cache_shared and self.cache is not None
        if min(cuts) < width:
            if not has_cache or can_crop(self.cache):
                width = endings.width(outcomes)
            if has_cache and can_crop(self.cache):
                self.cache.crop(self.layout.length + min(cuts) - int(self.cache.get_seq_length()))
            result = endings.trimmed(result, outcomes, width)
        if has_cache:
            answers = getattr(result, "sequences", result)[:, start:]
            roles.remember(self.cache, self.layout, answers, cuts)
        return result, [outcome.ending for outcome in outcomes]

    def _check_copies(self) -> None:
        if self.copies > 1:
            has_image = (self.layout.snapshot().roles == Role.VISUAL).any(1).expand(self.prompts)
            refusals.check_repeated_images(
                self.parts.generator, self.model_kwargs, int(has_image.sum())
            )

    def _own_cache(self, stock: Any) -> PromptCache | None:
        """The cache to prefill once, or None to leave everything to `generate`."""
        given = self.model_kwargs.get(CACHE)
        if isinstance(self.branch, PrefilledBranch):
            cache = PromptCache(self.parts.decoder.config, _keep_windows=False)
            refusals.check_prefilled_branch(self.request.config, given, cache)
            return cache
        if self.variants > 1 and self.layout.bounds.first_output < self.layout.length:
            return None  # the prompt's own keys then depend on the settings
        if isinstance(given, PromptCache):
            refusals.check_room(self.request, given, self.layout.length)
            return None if given.is_initialized else given
        is_default = given is None and self.request.config.cache_implementation in (None, "dynamic")
        if self.share_prompt and is_default and type(stock).__name__ == "DynamicCache":
            return PromptCache(self.parts.decoder.config)
        return None

    def _fork(self) -> None:
        """From here on each sequence has two rows on its own prompt."""
        rows = Rows.ordered(self.prompts * self.copies, 2, 1, self.parts.decoder.device)
        self._start(rows, self.layout)

    def _add_branch(self, branch: PrefilledBranch, logits: Tensor) -> None:
        """Prefill the branch, and put its logits in its rows of `logits`."""
        main, self.prompt = self.prompt, None
        assert main is not None
        trace, self.trace = self.trace, None
        second_logits, second = branch.prefill(main, self.cache, self._run_decoder)
        self.trace = trace
        self.cache.fan_out(2 * self.prompts, self.copies)
        logits.view(self.prompts, 2, self.copies, -1)[:, 1] = second_logits[:, -1:]
        shift = positions(second)[..., -1] - positions(main)[..., -1]
        rows = Rows.ordered(self.prompts, 2, self.copies, shift.device)
        if shift.any():
            shift = torch.stack([torch.zeros_like(shift), shift], -1).flatten(-2)
            rows = rows._replace(shift=shift.repeat_interleave(self.copies, -1)[..., None])
        both = [
            part.layout.snapshot().roles.to(shift.device).expand(self.prompts, -1)
            for part in (main, second)
        ]
        self._start(rows, TokenLayout(torch.stack(both, 1).flatten(0, 1)))

    def _start(self, rows: Rows, layout: TokenLayout) -> None:
        """Decode these rows of two branches from now on."""
        source = rows.source.cpu()
        main, second = (self._scene(source, layout, is_second) for is_second in (False, True))
        is_second = torch.zeros_like(rows.source).index_fill_(0, rows.branches[1], 1).bool()
        rules = rules_for_branches(
            main.rules, second.rules, is_second.to(self.parts.decoder.device)
        )
        is_view = isinstance(self.branch, PrefilledBranch)
        self.rows, self.scene = rows, main._replace(rules=rules, is_second_view=is_view)
        if self.trace is not None:  # a branch that differs only in its rules is the one that acts
            self.trace.rows = rows.branches[0 if is_view else 1].cpu()

    def _run_decoder(
        self, prompt: Prompt, layers: list[TwoPartLayer] | None
    ) -> tuple[Tensor, list[TwoPartLayer]]:
        """Going through the model with a stand-in token applies its head, whatever that does."""
        cache = PromptCache(self.parts.decoder.config, _keep_windows=False)
        cache.layers = layers or cache.layers
        self.scene = self._scene(self._sequences()[:: self.copies], prompt.layout, is_second=True)
        self.substitute = {**prompt.arguments, CACHE: cache, "use_cache": True}
        generator = self.parts.generator
        stand_in = torch.zeros((self.prompts, 1), dtype=torch.long, device=generator.device)
        last_only = {"logits_to_keep": 1} if generator._supports_logits_to_keep() else {}
        logits = generator(input_ids=stand_in, use_cache=False, **last_only).logits
        self.substitute = None
        return logits, cache.layers

    def _sequences(self) -> Tensor:
        return torch.arange(self.prompts * self.copies)

    def _scene(self, sequences: Tensor, layout: TokenLayout, is_second: bool = False) -> Scene:
        """The scene for a batch whose rows are these of `generate`'s sequences."""
        index, count = sequences // self.copies, self.prompts
        if self.variants > 1:
            index, count = sequences % self.copies * self.variants // self.copies, self.variants
        device = self.parts.decoder.device
        rules = self.cast.second_rules if is_second else self.cast.rules
        rules = rules_for_rows(rules, index, count, device)
        return Scene(layout.to(device), rules, is_second_view=is_second)


def _repeat_outputs(outputs: Any, repeats: int) -> None:
    if repeats > 1:
        outputs["logits"] = outputs.logits[:, -1:].repeat_interleave(repeats, 0)
        if outputs.get("hidden_states") is not None:
            states = outputs.hidden_states
            outputs["hidden_states"] = tuple(part.repeat_interleave(repeats, 0) for part in states)
