"""DoLa and OPERA against eager versions on a stock model, which work as the published code does.

Those keep a cache, and read logits at the last position only. In float32 they give our tokens.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE
from attnreal_triton.methods.search import Explorer, Glimpse

from . import models, timing
from .generation import facts, generated
from .models import Subject
from .session import Session

_SMOL = [("SmolVLM-256M", False), ("SmolVLM-256M", True), ("SmolVLM-500M", False)]  # with tiles?


def eager_dola(subject: Subject, is_batched: bool, **options: Any) -> Tensor:
    """The head runs once for each early layer, or with `is_batched` once for all."""
    model = subject.model
    states: list[tuple[Tensor, ...]] = []

    def contrast(_: Tensor, logits: Tensor) -> Tensor:
        chosen = [state[:, -1] for state in states.pop()[:-1:2]]
        if is_batched:
            early = model.lm_head(torch.stack(chosen)).float()
        else:
            early = torch.stack([model.lm_head(state) for state in chosen]).float()
        last, early = logits.log_softmax(-1), early.log_softmax(-1)
        mean = (last.exp() + early.exp()) / 2
        apart = sum(kl_div(one.expand_as(mean), mean, reduction="none") for one in (last, early))
        scores = last - early[apart.sum((1, 2)).argmax()]  # type: ignore[union-attr]
        return scores.masked_fill(last < last.amax() + math.log(0.1), -math.inf)

    with model.register_forward_hook(lambda _, __, out: states.append(out.hidden_states)):
        sequences: Tensor = generated(
            subject, output_hidden_states=True, logits_processor=[contrast], **options
        )
    return sequences


class EagerExplorer(Explorer):
    """Eager attention, a stock cache with the prompt in each beam, and a pass for each candidate.

    Unlike the published code it keeps the winners' keys, and so saves a sixth pass. The search
    itself is ours, so only the model's work differs.
    """

    length_penalty = 1.0

    def __init__(self, subject: Subject, method: ar.OPERA, length: int) -> None:
        self.model, self.candidates, self.length = subject.model, method.candidates, length
        output = self.model(**subject.inputs, use_cache=True, logits_to_keep=1)
        self.cache, self.first_logits = output[CACHE], output.logits[0, -1].float()
        self.is_visual = subject.inputs["input_ids"][0] == self.model.config.image_token_id
        self.cache.batch_repeat_interleave(method.beams)
        self.tried: list[list[Tensor]] = []  # each layer's keys and values of each candidate

    def extend(self, parents: Tensor, tokens: Tensor) -> Glimpse:
        winners = parents[:: self.candidates]
        self.cache.reorder_cache(winners // self.candidates if self.tried else winners)
        for index, (keys, values) in enumerate(self.tried):
            self.cache.update(keys[winners], values[winners], index)
        logits, attention, states = [], [], []
        for column in tokens.view(-1, self.candidates).T:
            output = self.model(column[:, None], output_attentions=True, **{CACHE: self.cache})
            logits.append(output.logits[:, -1].float())
            attention.append(output.attentions[-1][:, :, -1].float())
            states.append(
                [
                    (one.keys[:, :, -1:].clone(), one.values[:, :, -1:].clone())
                    for one in self.cache.layers
                ]
            )
            self.cache.crop(-1)
        self.tried = [
            list(map(_by_row, zip(*layer, strict=True))) for layer in zip(*states, strict=True)
        ]
        return Glimpse(_by_row(logits), _by_row(attention))

    def restore(self, answers: Tensor) -> None:
        self.cache.crop(len(self.is_visual) - self.cache.get_seq_length())
        self.model(answers, logits_to_keep=1, **{CACHE: self.cache})
        self.tried = []

    def allowed(self, answers: Tensor, log_probs: Tensor) -> Tensor:
        return log_probs

    def has_ended(self, answers: Tensor) -> Tensor:
        return answers.new_full((len(answers),), answers.shape[1] == self.length).bool()


def _by_row(by_candidate: Any) -> Tensor:
    return torch.stack(by_candidate, 1).flatten(0, 1)


def eager_opera(subject: Subject, max_new_tokens: int) -> Tensor:
    decoder, method = subject.model.get_decoder(), ar.OPERA()
    explorer = EagerExplorer(subject, method, max_new_tokens)  # the prefill keeps fused attention
    decoder.set_attn_implementation("eager")
    try:
        best = method.search(explorer)[0]
    finally:
        decoder.set_attn_implementation("sdpa")
    return torch.cat([subject.inputs["input_ids"], best.tokens[None]], 1)


def against_eager(session: Session) -> None:
    length = 3 if session.tiny else 48
    for dtype in session.dtypes:
        if session.tiny or session.is_gpu:
            subjects = [models.with_random_weights(session, "LLaVA-1.5-7B", dtype)]
        else:  # one layer has no early ones
            found = (models.smolvlm(session, dtype, name, tiles) for name, tiles in _SMOL)
            subjects = filter(None, found)  # type: ignore[assignment]
        for subject in subjects:
            modes: dict[str, dict[str, Any]] = {
                "DoLa": {
                    "ours": functools.partial(generated, subject, ar.DoLa()),
                    "eager": functools.partial(eager_dola, subject, False),
                    "eager, with one product": functools.partial(eager_dola, subject, True),
                },
                "OPERA": {
                    "ours": functools.partial(generated, subject, ar.OPERA()),
                    "eager": functools.partial(eager_opera, subject),
                },
            }
            for mode, contenders in modes.items():
                answers = [run(max_new_tokens=min(length, 12)) for run in contenders.values()]
                if dtype == torch.float32 and not all(
                    torch.equal(one, answers[0]) for one in answers
                ):
                    raise AssertionError(f"eager {mode} gives other tokens")
                runs = {
                    name: functools.partial(run, max_new_tokens=length)
                    for name, run in contenders.items()
                }
                times = timing.whole_runs(runs, 3 if mode == "DoLa" else 1)  # type: ignore[arg-type]
                session.add(mode=mode, tokens=length, **facts(subject), times=times)
