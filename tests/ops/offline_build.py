"""Compile kernels with no GPU, and list those that spill, do not fit or are built badly.

    python -m tests.ops.offline_build 80 90             the hardest cases, for those GPUs
    pytest --kernels kernels.jsonl                      note every variant that the tests launch
    python -m tests.ops.offline_build 80 90 --kernels kernels.jsonl

A script, because a process that interprets kernels cannot also compile them.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch

from attnreal_triton import TokenLayout
from attnreal_triton.ops.call import BOTTOM_RIGHT, Call
from attnreal_triton.ops.triton_kernels import launch, settings
from attnreal_triton.ops.triton_kernels.arguments import Arguments, Problem, View
from attnreal_triton.serving.table import Table

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LENGTHS = torch.zeros(2, dtype=torch.int32)


def call(dtype=BF16, dim=128, group=4, queries=1, copies=0, hidden=False, mask=None, **features):
    batch = copies or 2
    layout = TokenLayout.from_spans((35, 611), 624)
    if hidden:
        layout = layout.hide(torch.arange(624).expand(batch, -1) == 40)
    key = torch.empty(batch, 2, 16 if "block_table" in features else 704, dim, dtype=dtype)
    if copies:
        features.update(prefix_key=key[:1, :, :624], prefix_value=key[:1, :, :624])
    if mask:
        features.update(mask=torch.empty(batch, 1, queries, 704, dtype=mask))
    query = torch.empty(batch, 2 * group, queries, dim, dtype=dtype)
    causal = BOTTOM_RIGHT if queries > 1 else 0
    return Call(query, key, key, layout, 0.1, 0.5, causal=causal, **features)


PAGED = {"block_table": LENGTHS.view(2, 1), "key_lengths": LENGTHS, "longest_key": 704}
# With these, a processor must hold three programs of each kernel.
COMMON = {
    "decode": call(),
    "decode paged": call(**PAGED),
    "decode EnAR": call(group=7, copies=2, hidden=True),
}
CASES = {
    **COMMON,
    "decode served": call(**PAGED)._replace(
        layout=Table(2, 704, "cpu").layout(slice(2), 0),
        alpha=torch.empty(2),
        threshold=torch.empty(2),
    ),
    "decode 256": call(dim=256, softcap=50.0),
    "decode float32": call(FP32),
    "decode biased": call(FP16, dim=80, mask=FP16, visual_boost=0.2, sink_logits=torch.empty(8)),
    "decode masked draft": call(queries=6, mask=torch.bool),
    "decode padded samples": call(group=7, copies=8, hidden=True),
    "tiled": call(queries=200),
    "tiled hidden": call(FP16, 64, queries=200, hidden=True),
    "tiled Gemma 3": call(dim=256, queries=200, hidden=True, mask=torch.bool),
    "tiled float32 256": call(FP32, dim=256, queries=200),
}


def variant_of(plan, layer):
    """What decides a plan's kernels, as a line of JSON."""

    def kind(value):
        if isinstance(value, View):
            return [kind(part) for part in value]
        if isinstance(value, torch.Tensor):
            return str(value.dtype)
        return None if value is None else type(value)()

    problem = [str(one) if isinstance(one, torch.dtype) else one for one in plan.kernels.problem]
    return json.dumps([problem, [kind(value) for value in plan.arguments(layer)]])


def note_variants(path):
    run, known = launch.Plan.__call__, set()

    def noted(plan, layer):
        if plan.kernels not in known:
            known.add(plan.kernels)
            with open(path, "a") as file:
                print(variant_of(plan, layer), file=file)
        return run(plan, layer)

    launch.Plan.__call__ = noted


def compiled(variant, hardware):
    def dtype(name):
        return getattr(torch, name.removeprefix("torch.")) if isinstance(name, str) else name

    def value(kind):
        if isinstance(kind, list):
            return View._make(map(value, kind))
        return torch.empty(0, dtype=dtype(kind)) if isinstance(kind, str) else kind

    problem, kinds = json.loads(variant)
    args = Arguments._make(map(value, kinds))
    types = (type(args.alpha), type(args.threshold))
    kernels = launch.kernels_for.__wrapped__(Problem._make(map(dtype, problem)), types, 0, hardware)
    kernels.compile(args)
    return kernels


def faults(name, built, problem):
    ptx, is_half = built.kernel.asm["ptx"], problem.dtype != FP32
    is_merge = built.config.kernel == "merge"
    checks = {
        "spills": built.usage.spilled,
        "does not fit": not built.usage.resident,
        "under three programs": name in COMMON and not is_merge and built.usage.resident < 3,
        "narrow loads": problem.aligned
        and problem.dim % 8 == problem.value_dim % 8 == 0
        and name in CASES
        and not re.search(r"cp\.async\.cg.*0x10|ld\.global\S*\.v4\.b32", ptx),
        "tensor cores": bool(re.search(r"mma\.sync|wgmma\.mma", ptx)) != (is_half and not is_merge),
        "TF32": ".tf32" in ptx,
    }
    return [fault for fault, is_found in checks.items() if is_found]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capabilities", nargs="+", type=int, choices=settings.GPUS)
    parser.add_argument("--kernels", type=Path)
    options = parser.parse_args()
    variants = {
        name: variant_of(launch.Plan(case, 0, settings.A100), case.layer)
        for name, case in CASES.items()
    }
    if options.kernels:
        variants = dict(enumerate(sorted(set(options.kernels.read_text().splitlines()))))
    failed = False
    for capability in options.capabilities:
        for name, variant in variants.items():
            kernels = compiled(variant, settings.GPUS[capability])
            for kernel, built in kernels.built.items():
                found, config = faults(name, built, kernels.problem), built.config
                failed |= bool(found)
                tile = f"{config.shared_rows or config.rows} x {config.block_keys}"
                line = f"sm_{capability} {name}: {kernel} {tile}, {config.stages} stages"
                print(line, built.usage, *(f"FAULT: {one}" for one in found), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
