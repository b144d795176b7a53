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
    {"block_keys": keys, "warps": warps, "stages": stages}
    for keys, warps, stages in [(64, 4, 3), (64, 8, 3), (32, 4, 6), (128, 8, 3)]
]
TILED = [
    {"rows": rows, "block_keys": keys, "warps": warps}
    for rows, keys, warps in [(128, 32, 8), (128, 64, 8), (64, 64, 4), (128, 128, 8)]
]
RULES = [
    {"PROGRAMS_PER_SM": 1},
    {"PROGRAMS_PER_SM": 4},
    {"SINGLE_LAUNCH_KEYS": 0},
    {"VALUE_SLICE": 16},
]


def sweep(session: Session) -> None:
    from attnreal_triton.ops.triton_kernels import launch, settings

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
    shipped = settings.configs

    def altered(change: dict[str, Any], *args: Any) -> settings.Configs:
        single, scan, finish = shipped(*args)
        return settings.Configs(
            single and replace(single, **change), scan and replace(scan, **change), finish
        )

    for shape in shapes:
        case = Case(session, shape, torch.bfloat16 if session.is_gpu else torch.float16)
        changes = itertools.chain([{}], DECODE + RULES if shape.queries else TILED)
        for change in itertools.islice(changes, 2 if session.tiny else None):
            is_rule = change in RULES
            patches = change if is_rule else {"configs": functools.partial(altered, change)}
            launch.kernels_for.cache_clear()
            recent.forget()
            with mock.patch.multiple(settings, **patches):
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
