"""A model for lmms-eval: `--model attnreal --model_args pretrained=NAME,method=vcd`."""

from __future__ import annotations

import itertools
from typing import Any

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from tqdm import tqdm

from ..hf.answering import answer
from ..hf.vlm import VLM
from ..methods import plugins, recipes
from ..methods.method import UnsupportedError

_GENERATION = ("max_new_tokens", "num_beams", "repetition_penalty")
_SAMPLING = ("temperature", "top_p", "top_k")


class AttnRealModel(lmms):
    """Arguments that are not named here are settings of the method, as for `--set`."""

    def __init__(
        self,
        pretrained: str,
        method: str | None = None,
        settings: str | None = None,
        revision: str | None = None,
        dtype: str | None = None,
        tiles: bool = True,
        device: str | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        imports: str | None = None,
        **assignments: Any,
    ) -> None:
        super().__init__()
        if imports:
            plugins.load_module(imports)
        pairs = [f"{name}={value}" for name, value in assignments.items()]
        [self.methods, *others] = recipes.named(pretrained, method, settings, None, pairs).values()
        if others:
            raise ValueError("lmms-eval takes one method")
        self.accelerator = Accelerator()
        self._rank, self._world_size = (
            self.accelerator.process_index,
            self.accelerator.num_processes,
        )
        self.device = self.accelerator.device if device is None or self._world_size > 1 else device
        self.vlm = VLM.load(
            pretrained, revision=revision, device=str(self.device), dtype=dtype, tiles=tiles
        )
        self.batch_size = int(batch_size)

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts: list[str] = []
        progress = tqdm(requests, disable=self.rank > 0, desc="Answering")
        for generation, group in itertools.groupby(progress, lambda request: request.args[1]):
            while batch := list(itertools.islice(group, self.batch_size)):
                texts += self._answer(batch, generation)
        return texts

    def _answer(self, batch: list[Any], generation: dict[str, Any]) -> list[str]:
        pictures, questions = [], []
        for request in batch:
            context, _, to_visual, index, task, split = request.args
            visuals = to_visual(self.task_dict[task][split][index]) or []
            if not all(hasattr(visual, "convert") for visual in visuals):
                raise UnsupportedError(
                    f"the task {task} has video or audio; only pictures are supported"
                )
            pictures.append([visual.convert("RGB") for visual in visuals])
            questions.append(context.replace("<image>", ""))
        samples = bool(generation.get("do_sample", True) and generation.get("temperature"))
        names = _GENERATION + _SAMPLING * samples
        options = {name: generation[name] for name in names if generation.get(name) is not None}
        options = {"max_new_tokens": 512, "do_sample": samples, **options}
        stops = generation.get("until") or []
        [answers] = answer(self.vlm, pictures, questions, [self.methods], **options)
        texts = [found.text for found in answers]
        # A blank line is lmms-eval's stand-in for "no stop given", and would cut captions short.
        for stop in {stops} - {"\n\n"} if isinstance(stops, str) else set(stops) - {"\n\n", ""}:
            texts = [text.split(stop)[0] for text in texts]
        return texts

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise UnsupportedError(
            "the methods change decoding: use a task with output_type generate_until"
        )

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise UnsupportedError("tasks of several rounds are not supported")
