"""One call of `generate`: its roles, its one prefill, and its second branch."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from ..layout import Role, TokenLayout
from . import refusals, roles
from .anatomy import CACHE, Anatomy
from .attention import Scene
from .cache import PromptCache, TwoPartLayer
from .contrast import Contrast
from .method import Rule, UnsupportedError
from .request import Prompt, Request
from .trace import Trace


class Captured(Exception):
    """Ends a `generate` that was only started to see what reaches the decoder."""


class Run:
    def __init__(
        self,
        parts: Anatomy,
        request: Request,
        rules: list[Rule],
        trace: Trace | None = None,
        share_prompt: bool = False,
        contrast: Contrast | None = None,
        variants: int = 1,
        captures: bool = False,
    ) -> None:
        """With `variants`, each prompt runs that many times, under the values in `rules`."""
        self.parts, self.request, self.rules, self.trace = parts, request, rules, trace
        self.share_prompt, self.contrast = share_prompt, contrast
        self.variants, self.captures = variants, captures
        self.scene: Scene | None = None
        self.substitute: dict[str, Any] | None = None  # replaces the decoder's arguments
        self.prompt: Prompt | None = None
        self.cache: Any = None

    def expand(self, expand_size: int, input_ids: Tensor, model_kwargs: dict[str, Any]) -> int:
        """Read the prompt before `generate` repeats it; return how often it should."""
        self.input_ids, self.model_kwargs = input_ids, dict(model_kwargs)
        self.prompts, self.copies = len(input_ids), expand_size * self.variants
        self.cache = model_kwargs.get(CACHE)
        self.request.prompt_length = input_ids.shape[1]
        mask = self.request.inputs.get("attention_mask")
        self.layout = roles.of_prompt(
            self.parts.model.config, input_ids, model_kwargs,
            None if mask is None else mask.shape[1], self.request.layout,
        )  # fmt: skip
        if not self.layout.bounds.visual_end:
            if self.contrast or self.request.pixel_names() or self.request.layout is not None:
                raise UnsupportedError(
                    "the prompt has no visual token, so there is nothing to act on"
                )
            warnings.warn("the prompt has no image, so its attention is plain", stacklevel=2)
        self.scene = self._scene(self._sequences(), self.layout)
        return self.copies

    def prefill(self, stock: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> Any:
        """Run each prompt once, then hand its keys to all its sequences."""
        refusals.check_prefill(self.request, model_kwargs)
        cache = self._own_cache(model_kwargs.get(CACHE))
        if cache is None:
            if self.copies > 1:
                has_image = (
                    (self.layout.snapshot().roles == Role.VISUAL).any(1).expand(self.prompts)
                )
                refusals.check_repeated_images(
                    self.parts.generator, self.model_kwargs, int(has_image.sum())
                )
            self.cache = model_kwargs.get(CACHE)
            return stock(input_ids, model_kwargs)
        self.cache = model_kwargs[CACHE] = cache
        decoding, first_rows = self.scene, self._sequences()[:: self.copies]
        self.scene = self._scene(first_rows, self.layout)
        outputs = stock(self.input_ids, {**model_kwargs, **self.model_kwargs, CACHE: cache})
        if self.contrast is None:
            cache.fan_out(self.prompts, self.copies)
            self.scene = decoding
            outputs["logits"] = outputs.logits.repeat_interleave(self.copies, 0)
        else:
            outputs["logits"] = self._add_second_branch(self.contrast, outputs.logits)
        if outputs.get("hidden_states") is not None:
            states = outputs.hidden_states
            outputs["hidden_states"] = tuple(
                part.repeat_interleave(self.copies, 0) for part in states
            )
        return outputs

    def decoder_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What the decoder should run in place of what the model gave it."""
        if self.substitute is not None:
            return self.substitute
        if self.contrast is not None and self.contrast.is_decoding:
            return self.contrast.doubled(arguments, self.cache.get_seq_length())
        if self.captures or self.contrast is not None:
            kept = {name: value for name, value in arguments.items() if name != CACHE}
            ids = kept.pop("input_ids", None)
            if kept.get("inputs_embeds") is None:
                kept["inputs_embeds"] = self.parts.decoder.get_input_embeddings()(ids)
            self.prompt = Prompt(kept, self.layout)
            if self.captures:
                raise Captured
        return arguments

    def finish(self, result: Any) -> None:
        """Leave the cache fit for a later turn, if the caller has it."""
        is_returned = getattr(result, CACHE, None) is not None
        if self.cache is None or not (is_returned or self.model_kwargs.get(CACHE) is not None):
            return
        if self.contrast is not None:
            self.cache.batch_select_indices(self.cache.branch_rows[0].cpu())
            self.cache.branch_rows = None
        roles.remember(self.cache, self.layout, getattr(result, "sequences", result))

    def _own_cache(self, stock: Any) -> PromptCache | None:
        """The cache to prefill once, or None to leave everything to `generate`."""
        given = self.model_kwargs.get(CACHE)
        if self.contrast is not None:
            cache = PromptCache(self.parts.decoder.config, _keep_windows=False)
            refusals.check_two_branches(self.request.config, given, cache)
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

    def _add_second_branch(self, contrast: Contrast, logits: Tensor) -> Tensor:
        assert self.prompt is not None
        trace, self.trace = self.trace, None
        second_logits, second = contrast.branch.prefill(self.prompt, self.cache, self._run_decoder)
        self.cache.fan_out(2 * self.prompts, self.copies)
        layout = contrast.start(self.prompt, second, self.copies)
        self.scene = self._scene(contrast.source.cpu(), layout)._replace(is_second_view=True)
        self.cache.branch_rows, self.prompt, self.trace = contrast.rows, None, trace
        if trace is not None:
            trace.rows = contrast.rows[0].cpu()
        both = (part[:, -1:].repeat_interleave(self.copies, 0) for part in (logits, second_logits))
        return contrast.combine(*both)

    def _run_decoder(
        self, prompt: Prompt, layers: list[TwoPartLayer] | None
    ) -> tuple[Tensor, list[TwoPartLayer]]:
        """Going through the model with a stand-in token applies its head, whatever that does."""
        cache = PromptCache(self.parts.decoder.config, _keep_windows=False)
        cache.layers = layers or cache.layers
        scene = self._scene(self._sequences()[:: self.copies], prompt.layout)
        self.scene = scene._replace(is_second_view=True)
        self.substitute = {**prompt.arguments, CACHE: cache, "use_cache": True}
        generator = self.parts.generator
        stand_in = torch.zeros((self.prompts, 1), dtype=torch.long, device=generator.device)
        last_only = {"logits_to_keep": 1} if generator._supports_logits_to_keep() else {}
        logits = generator(input_ids=stand_in, use_cache=False, **last_only).logits
        self.substitute = None
        return logits, cache.layers

    def _sequences(self) -> Tensor:
        return torch.arange(self.prompts * self.copies)

    def _scene(self, sequences: Tensor, layout: TokenLayout) -> Scene:
        """The scene for a batch whose rows are these of `generate`'s sequences."""
        index, count = sequences // self.copies, self.prompts
        if self.variants > 1:
            index, count = sequences % self.copies * self.variants // self.copies, self.variants
        device = self.parts.decoder.device
        return Scene(layout.to(device), rules_for_rows(self.rules, index, count, device))


def rules_for_rows(rules: list[Rule], index: Tensor, count: int, device: Any) -> list[Rule]:
    """Each row takes value `index[row]` of every per-sequence setting, which must have `count`."""

    def pick(name: str, setting: float | Tensor) -> float | Tensor:
        if not isinstance(setting, Tensor):
            return setting
        if len(setting) != count:
            raise ValueError(
                f"{name} has {len(setting)} values but the batch has {count} prompts; give one for "
                "each, or use sweep() to run one prompt under several settings"
            )
        return setting[index].to(device)

    # Layers with the same settings get one object, by which they know that they can share a plan.
    picked: dict[tuple[Any, ...], Rule] = {}
    kinds = [
        tuple(id(part) if isinstance(part, Tensor) else part for part in rule) for rule in rules
    ]
    for kind, (alpha, threshold, boost) in zip(kinds, rules, strict=True):
        if kind not in picked:
            picked[kind] = Rule(pick("alpha", alpha), pick("threshold", threshold), boost)
    return [picked[kind] for kind in kinds]
