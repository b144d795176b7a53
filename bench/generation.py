"""Whole `generate` calls: stock transformers with no mitigation, against ours with it."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE

from . import models, timing
from .models import Subject
from .session import Session, dtype_name

Generate = Callable[..., Any]  # takes max_new_tokens and logits_processor
METHOD = ar.AttnReal(0.9)
MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "5 beams": {"num_beams": 5},
    "8 samples": {"do_sample": True, "num_return_sequences": 8},
}


def _subjects(session: Session, names: list[str]) -> Iterator[Subject]:
    for dtype in reversed(session.dtypes):
        for name in names[: 1 if session.tiny or dtype == torch.float32 else None]:
            yield models.with_random_weights(session, name, dtype)
        if dtype == session.dtypes[-1] and (real := models.smolvlm(session, dtype)):
            yield real


def generated(subject: Subject, *methods: Any, **options: Any) -> Any:
    with ar.apply(subject.model, *methods) if methods else nullcontext():
        return subject.model.generate(**{**subject.inputs, **options})


def _cache_bytes(cache: Any) -> int:
    return sum(
        getattr(layer, "nbytes", 0) or layer.keys.nbytes + layer.values.nbytes
        for layer in cache.layers
    )


def _profile(
    subject: Subject, generate: Generate, marks: list[int]
) -> dict[int, tuple[float, int]]:
    """(seconds so far, cache bytes) at each marked token of one run."""
    readings: dict[int, tuple[float, int]] = {}
    caches: list[Any] = []
    steps = 0

    def clock(_: Tensor, scores: Tensor) -> Tensor:
        nonlocal steps
        steps += 1
        if steps in marks:
            readings[steps] = (
                timing.now() - began,
                sum(_cache_bytes(cache) for cache in set(caches[-2:]) if cache.is_initialized),
            )
        return scores

    with subject.model.register_forward_hook(lambda _, args, out: caches.append(out.get(CACHE))):
        began = timing.now()
        generate(max_new_tokens=max(marks), logits_processor=[clock])
    return readings


def _compare(
    session: Session,
    subject: Subject,
    mode: str,
    contenders: dict[str, Generate],
    marks: list[int],
    repeats: int,
) -> None:
    if session.tiny:
        marks, repeats = [3, 4], 1
    # This also warms up. Profiling every allocation is slow on a CPU, hence the few tokens.
    warm_up = min(marks) if session.is_gpu else 3
    peaks = {
        name: timing.peak_bytes(functools.partial(run, max_new_tokens=warm_up))
        for name, run in contenders.items()
    }
    runs: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, generate in contenders.items():
            runs[name].append(_profile(subject, generate, [1, *marks]))
    for mark in marks:
        times = {}
        for name, readings in runs.items():
            first, whole = (statistics.median(one[at][0] for one in readings) for at in (1, mark))
            totals = [one[mark][0] for one in readings]
            times[name] = {
                "seconds": round(whole, 4),
                "spread": round((max(totals) - min(totals)) / whole, 3),
                "first_token_s": round(first, 4),
                "tokens_per_s": round((mark - 1) / (whole - first), 1),
                "cache_mb": round(readings[0][mark][1] / 1e6, 2),
                "peak_mb": round(peaks[name] / 1e6, 1),
            }
        session.add(mode=mode, tokens=mark, repeats=repeats, **facts(subject), times=times)


def facts(subject: Subject) -> dict[str, Any]:
    prompt = subject.inputs["input_ids"].shape[1]
    return {
        "model": subject.name,
        "dtype": dtype_name(subject.model.dtype),
        "prompt": prompt,
        **subject.facts,
    }


def generate(session: Session) -> None:
    for subject in _subjects(session, list(models.DECODERS)):
        for mode in MODES:
            _against_stock(session, subject, mode, [64, 128])


def long_answers(session: Session) -> None:
    """512 new tokens, apart from the rest because a GPU's time may run out."""
    subject = models.with_random_weights(session, "LLaVA-1.5-7B", session.dtypes[-1])
    for mode in ("5 beams", "8 samples"):
        _against_stock(session, subject, mode, [512])


def _against_stock(session: Session, subject: Subject, mode: str, marks: list[int]) -> None:
    contenders: dict[str, Generate] = {
        "stock": functools.partial(generated, subject, **MODES[mode]),
        "ours": functools.partial(generated, subject, METHOD, **MODES[mode]),
    }
    _compare(session, subject, mode, contenders, marks, 3 if mode == "greedy" else 1)


def default(session: Session) -> None:
    """`ar.apply(model)`, whose two rows must together cost no more than stock's one."""
    dtype, tokenizer = session.dtypes[-1], models.Words()
    random = (models.with_random_weights(session, name, dtype) for name in models.DECODERS)
    real = (
        models.smolvlm(session, dtype, name, tiles)
        for name, tiles in itertools.product(models.SMOLVLMS, (False, True))
    )
    for subject in filter(None, itertools.chain(random, real)):
        processor = None if subject.model.name_or_path else tokenizer

        def ours(subject: Subject = subject, processor: Any = processor, **options: Any) -> None:
            with ar.apply(subject.model, processor=processor) as handle:
                subject.model.generate(**subject.inputs, **options)
            if handle.acted != handle.methods:
                raise AssertionError("the default ran in one row")

        # The guard still judges every step, but may not end a run that is being timed.
        fixed: dict[str, Any] = {"eos_token_id": 2, "min_new_tokens": 64}
        contenders: dict[str, Generate] = {
            "stock": functools.partial(generated, subject, **fixed),
            "ours": functools.partial(ours, **fixed),
        }
        _compare(session, subject, "the default", contenders, [64], 3)


def alphas(session: Session) -> None:
    settings = [ar.AttnReal(1 - index / 16) for index in range(8)]
    for subject in _subjects(session, ["LLaVA-1.5-7B"]):
        tokens = 3 if session.tiny else 64
        ar.sweep(subject.model, settings, **subject.inputs, max_new_tokens=2)
        began = timing.now()
        ar.sweep(subject.model, settings, **subject.inputs, max_new_tokens=tokens)
        between = timing.now()
        for setting in settings:
            generated(subject, setting, max_new_tokens=tokens)
        times = {
            "ours": {"seconds": round(between - began, 3)},
            "8 runs": {"seconds": round(timing.now() - between, 3)},
        }
        session.add(mode="8 alphas", tokens=tokens, **facts(subject), times=times)


def enar(session: Session) -> None:
    for subject in _subjects(session, ["LLaVA-1.5-7B"]):
        visual = subject.inputs["input_ids"] == subject.model.config.image_token_id
        tokens, doubled = _tenth_of_image(subject), _doubled(subject)
        contenders: dict[str, Generate] = {
            "stock": functools.partial(generated, subject),
            "stock batch of two": functools.partial(generated, subject, **doubled),
            "ours": functools.partial(generated, subject, ar.EnAR(tokens=tokens)),
            "embed": functools.partial(generated, subject, ar.EnAR(tokens=tokens, padding="embed")),
            "two passes": functools.partial(
                _two_passes, subject, tokens, int(visual.nonzero()[-1, 1]) + 1
            ),
        }
        if subject.model.dtype == torch.float32:  # in half precision near-ties may part ways
            texts = [contenders[name](max_new_tokens=4) for name in ("ours", "two passes")]
            if not torch.equal(*texts):
                raise AssertionError("the two-pass version gives other tokens")
        _compare(session, subject, "EnAR", contenders, [64], 2)


def enar_compiled(session: Session) -> None:
    """On a static cache, with every contender's decode step under torch.compile."""
    subject = models.with_random_weights(session, "LLaVA-1.5-7B", session.dtypes[-1])
    config = transformers.CompileConfig(fullgraph=True, dynamic=False)
    if not session.is_gpu:
        config = transformers.CompileConfig(
            True, False, "eager" if session.tiny else "inductor", None
        )
        config._compile_all_devices = True
    length = 3 if session.tiny else 64
    static = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": length}
    tokens, doubled = _tenth_of_image(subject), _doubled(subject)
    contenders: dict[str, Generate] = {
        "stock": functools.partial(generated, subject, **static),
        "stock batch of two": functools.partial(generated, subject, **doubled, **static),
        "ours": functools.partial(generated, subject, ar.EnAR(tokens=tokens), **static),
    }
    timing.whole_runs(contenders, 1)  # compiles
    times = timing.whole_runs(contenders, 1 if session.tiny else 5)
    session.add(mode="EnAR, compiled", tokens=length, **facts(subject), times=times)


def _tenth_of_image(subject: Subject) -> Tensor:
    visual: Tensor = subject.inputs["input_ids"] == subject.model.config.image_token_id
    return visual & (visual.cumsum(1) % 10 == 0)


def _doubled(subject: Subject) -> dict[str, Any]:
    return {name: torch.cat([value, value]) for name, value in subject.inputs.items()}


def _two_passes(
    subject: Subject, hidden: Tensor, cut: int, logits_processor: Any = (), **options: Any
) -> Any:
    """Respond with "mask" on a stock model: a second cache, and a second forward per token."""
    model, inputs, cache = subject.model, subject.inputs, None

    def contrast(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal cache
        if cache is None:
            image = {**inputs, "input_ids": ids[:, :cut], "attention_mask": None}
            cache = model(**image, use_cache=True, logits_to_keep=1)[CACHE]
        start, end = cache.get_seq_length(), ids.shape[1]
        second = model(
            input_ids=ids[:, start:],
            position_ids=torch.arange(start, end, device=ids.device)[None],
            attention_mask=torch.nn.functional.pad(~hidden, (0, end - hidden.shape[1]), value=True),
            logits_to_keep=1,
            **{CACHE: cache},
        ).logits[:, -1]
        return (2 * scores - second).masked_fill(scores < scores.amax() - 2.302585, -torch.inf)

    return model.generate(**inputs, logits_processor=[contrast, *logits_processor], **options)
