"""Timing other launch settings than the shipped ones. Without a GPU this only rehearses."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from attnreal_triton.ops import recent
from attnreal_triton.ops.building import BuildError

from . import timing
from .kernel import LLAVA, QWEN, Case, ours
from .session import Session
from .shapes import ALPHA, Shape

DECODE = [
    {"block_keys": keys, "warps": warps, "stages": stages, "resident": resident}
    for keys, warps, stages, resident in [
        (64, 4, 3, 3),
        (32, 4, 3, 4),
        (64, 4, 4, 2),
        (128, 8, 3, 1),
    ]
]
TILED = [
    {"rows": rows, "block_keys": keys, "short_block": short, "warps": warps}
    for rows, keys, short, warps in [(128, 64, 64, 8), (128, 64, 32, 8), (64, 64, 32, 4)]
]
RULES: list[dict[str, Any]] = [
    {"SMALLEST_SPLIT": 16384},
    {"SMALLEST_SPLIT": 65536},
    {"SHORT_TAIL": 16384},
    {"MERGE_ROUNDS": 0},
]


def sweep(session: Session) -> None:
    from attnreal_triton.ops.triton_kernels import launch, schedule, settings

    shapes = [
        Shape(LLAVA),
        Shape(LLAVA, 64),
        Shape(QWEN, visual=64_000),
        Shape(LLAVA, visual=3536, outputs=512, queries=0),
    ]
    if not session.is_gpu:
        if not launch.INTERPRETED:
            print("skipped: it needs a GPU, or TRITON_INTERPRET=1 to rehearse")
            return
        shapes = shapes[:1]
    shipped = settings.choices

    def altered(change: dict[str, Any], *args: Any) -> dict[str, Any]:
        choices = shipped(*args)
        for name in choices.keys() & {"whole", "scan", "tiled"}:
            choices[name] = [replace(choices[name][0], **change)] if change else choices[name]
        return choices

    for shape in shapes:
        case = Case(session, shape, torch.bfloat16 if session.is_gpu else torch.float16)
        changes = itertools.chain([{}], DECODE + RULES if shape.queries else TILED)
        for change in itertools.islice(changes, 2 if session.tiny else None):
            patch: Any = mock.patch.object(settings, "choices", functools.partial(altered, change))
            if change in RULES:
                patch = mock.patch.multiple(schedule, **change)
            launch.kernels_for.cache_clear()
            recent.forget()
            with patch:
                try:
                    route = ours(case.layout, is_causal=not shape.queries, backend="triton")
                    case.enter("ours", {"ours": route}, ALPHA)
                except BuildError:  # too much shared memory
                    continue
                took = timing.race(case.steps, len(case.buffers), 0.02, graphs=session.is_gpu)[
                    "ours"
                ]
            session.add(
                model=case.shape.model,
                batch=case.shape.batch,
                keys=case.shape.keys,
                tiled=not shape.queries,
                change=change,
                **took,
            )
    launch.kernels_for.cache_clear()
    recent.forget()
