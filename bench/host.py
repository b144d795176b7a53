"""The host's time for a GPU call, against a fake driver that returns at once. It needs no GPU.

A real driver's own time, and the difference between CUDA's allocator and the CPU's, come on top.
"""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import timeit
from collections.abc import Iterator
from typing import Any

import torch

from attnreal_triton.ops import recent

from . import isolated
from .kernel import LLAVA, QWEN, ours
from .session import Session
from .shapes import Shape

SHAPES = [Shape(LLAVA, 8), Shape(LLAVA), Shape(QWEN, outputs=8192)]  # one, two and three launches


def fake_driver(session: Session) -> None:
    if session.is_gpu:
        print("skipped: `overhead` times the real driver")
        return
    for row in isolated.rows_of(__name__, session):
        session.add(**row)


def _rows(shapes: list[Shape]) -> Iterator[dict[str, Any]]:
    for shape in shapes:
        query, [(key, value)] = shape.tensors(torch.bfloat16, "cpu", 0)
        call = functools.partial(ours(shape.layout("cpu"), backend="triton"), query, key, value)
        call()
        plan: Any = recent._latest.plan
        steps: dict[str, Any] = {
            "first": lambda call=call: (recent.forget(), call()),
            "function": call,
            "layer": functools.partial(plan, (query, key, value, None, None)),
        }
        times = {
            name: round(min(timeit.repeat(step, number=500, repeat=9)) / 500 * 1e6, 1)
            for name, step in steps.items()
        }
        facts = {"model": shape.model, "batch": shape.batch, "keys": shape.keys}
        yield {**facts, "launches": len(plan.launches), "times": times}


if __name__ == "__main__":
    from tests.ops import fake_gpu

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        fake_gpu.install(folder)
        for row in _rows(SHAPES[1:2] if "--tiny" in sys.argv else SHAPES):
            print(json.dumps(row))
