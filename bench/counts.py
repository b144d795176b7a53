"""What the Triton kernels ask of a GPU, beside plain attention. These are counts, not times.

They come from offline builds, so they need no GPU.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from attnreal_triton.ops.call import BOTTOM_RIGHT, NOT_CAUSAL, Call
from attnreal_triton.ops.triton_kernels import launch, resources, settings
from attnreal_triton.ops.triton_kernels.schedule import ceil_div

from . import isolated, machine_code, plain_kernel
from .kernel import LLAVA, QWEN, SMOL
from .session import Session
from .shapes import ALPHA, HEADS, Shape

VIDEO = 64_000


class Case(NamedTuple):
    name: str
    shape: Shape
    shares_prompt: bool = False


CASES = [
    Case("LLaVA-7B", Shape(LLAVA)),
    Case("LLaVA-7B, batch 9", Shape(LLAVA, 9)),
    Case("LLaVA-7B, batch 64", Shape(LLAVA, 64)),
    Case("LLaVA-7B, 8k outputs", Shape(LLAVA, outputs=8192)),
    Case("LLaVA-7B, 5 beams", Shape(LLAVA, 5), shares_prompt=True),
    Case("LLaVA-13B", Shape("LLaVA-1.5-13B")),
    Case("InternVL3.5", Shape("InternVL3.5-8B")),
    Case("SmolVLM", Shape(SMOL)),
    Case("Qwen2-VL", Shape(QWEN)),
    Case("Qwen2-VL, 8k outputs", Shape(QWEN, outputs=8192)),
    Case("Qwen2-VL, 5 beams", Shape(QWEN, 5), shares_prompt=True),
    Case("Qwen2-VL, video", Shape(QWEN, visual=VIDEO)),
    Case("Qwen2-VL, video, batch 8", Shape(QWEN, 8, visual=VIDEO)),
    Case("Qwen2-VL, video, 5 drafts", Shape(QWEN, visual=VIDEO, queries=5)),
    Case("LLaVA-7B, teacher forcing", Shape(LLAVA, visual=3536, outputs=512, queries=0)),
]


def call_of(shape: Shape, shares_prompt: bool = False) -> Call:
    heads, kv_heads, dim = HEADS[shape.model]
    queries = shape.queries or shape.keys

    def empty(*size: int) -> torch.Tensor:
        return torch.empty(*size, dim, dtype=torch.bfloat16, device="meta")

    prefix = empty(1, kv_heads, shape.prompt) if shares_prompt else None
    own = empty(shape.batch, kv_heads, shape.outputs if shares_prompt else shape.keys)
    return Call(
        empty(shape.batch, heads, queries), own, own, shape.layout("cpu"), dim**-0.5, ALPHA,
        causal=BOTTOM_RIGHT if queries > 1 else NOT_CAUSAL, prefix_key=prefix, prefix_value=prefix,
    )  # fmt: skip


def serial_bytes(plan: launch.Plan) -> int:
    """The most K and V that one program of a decode call loads, summed over the launches."""
    args, machine, configs = plan.args, plan.kernels.machine, plan.kernels.configs
    pair, tail = machine.key_bytes + machine.value_bytes, args.keys - args.tail_start
    prompt = args.tail_start - args.prefix_length
    if plan.launches[0].kernel == "whole":
        return args.keys * pair

    def shares(blocks: int, splits: int) -> Iterator[tuple[int, int]]:
        ends = (blocks // splits * at + min(at, blocks % splits) for at in range(splits + 1))
        return itertools.pairwise(ends)

    def longest(keys: int, splits: int, block: int) -> int:
        return min(ceil_div(ceil_div(keys, block), splits) * block, keys) if splits else 0

    block = configs["scan"].block_keys
    scans, prompt_work = (
        [longest(args.prefix_length, args.prefix_splits, block) * pair],
        2 * ceil_div(prompt, block),
    )
    for first, last in shares(prompt_work + ceil_div(tail, block), args.own_splits):
        in_prompt = min(last // 2 * block, prompt) - first // 2 * block
        in_tail = min((last - prompt_work) * block, tail) - max(first - prompt_work, 0) * block
        scans.append(max(in_prompt, 0) * pair + max(in_tail, 0) * machine.key_bytes)
    return (
        max(scans)
        + longest(tail, args.tail_splits, configs["tail"].block_keys) * machine.value_bytes
    )


def serial_bound(call: Call) -> int:
    """The target: 1.5 times an even share on 108 processors, plus 96 KB."""
    total = sum(tensor.nbytes for tensor in call.layer[1:] if tensor is not None)
    return int(1.5 * total / 108) + 96 * 1024


def count(case: Case, hardware: settings.Hardware) -> dict[str, Any]:
    call = call_of(case.shape, case.shares_prompt)
    plan = launch.compiled_plan(call, 0, hardware)
    config, kernel, usage = plan.kernels.built[plan.launches[0].kernel]
    plain = plain_kernel.built_like(config, hardware)
    # Plain attention has no tail and no shared prompt, and is split by the same rule.
    unshared = call_of(case.shape)._replace(alpha=1.0)
    sides = {
        "ours": (plan, kernel, usage),
        "plain": (
            launch.compiled_plan(unshared, 0, hardware),
            plain,
            resources.usage(plain, hardware),
        ),
    }
    row: dict[str, Any] = {"shape": case.name, "gpu": f"sm_{hardware.capability}"}
    for side, (its_plan, its_kernel, its_usage) in sides.items():
        loop = machine_code.loops(its_kernel)[0]
        row[side] = {
            "programs": [programs for _, programs in its_plan.launches],
            "resident": its_usage.resident,
            "shared_kb": round(its_usage.shared / 1024),
            "serial_kb": round(serial_bytes(its_plan) / 1024) if case.shape.queries else None,
            "instructions_per_key": round(loop.instructions / config.block_keys, 2),
        }
    return {**row, "bound_kb": round(serial_bound(call) / 1024) if case.shape.queries else None}


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Shape | GPU | Programs in each launch | Programs on an SM | Shared memory, KB "
        "| Serial path, KB | Its bound | Instructions per key | Ratio |",
        "| --- " * 9 + "|",
    ]
    for row in rows:
        ours, plain = row["ours"], row["plain"]
        cells = [
            " / ".join(_cell(side[name]) for side in (ours, plain)) if ours[name] else ""
            for name in ours
        ]
        ratio = ours["instructions_per_key"] / plain["instructions_per_key"]
        cells[4:4] = [_cell(row["bound_kb"] or "")]
        lines.append(f"| {' | '.join([row['shape'], row['gpu'], *cells, f'{ratio:.2f}'])} |")
    return "\n".join(lines)


def _cell(value: Any) -> str:
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)


def offline(session: Session) -> None:
    rows = isolated.rows_of(__name__, session)
    for row in rows:
        session.add(**row)
    print("Each cell is ours / plain attention.", table(rows), sep="\n\n")


if __name__ == "__main__":
    is_tiny = "--tiny" in sys.argv
    for gpu in [settings.H100, settings.A100, settings.RTX_4090][: 1 if is_tiny else None]:
        for case in CASES[:1] if is_tiny else CASES:
            print(json.dumps(count(case, gpu)))
