"""Compile the shipped configurations with no GPU, and print what each build uses as JSON.

A script, because a process that interprets kernels cannot also compile them.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnreal_triton import TokenLayout
from attnreal_triton.ops.call import BOTTOM_RIGHT, Call
from attnreal_triton.ops.triton_kernels import build, launch

HARDWARE = {80: launch.A100, 90: launch.H100}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def call(dtype=BF16, dim=128, group=4, queries=1, copies=0, hidden=False, mask=None, **features):
    batch = copies or 2
    layout = TokenLayout.from_spans((35, 611), 624)
    if hidden:
        layout = layout.hide(torch.arange(624).expand(batch, -1) == 40)
    key = torch.empty(batch, 2, 704, dim, dtype=dtype)
    if copies:
        features.update(prefix_key=key[:1, :, :624], prefix_value=key[:1, :, :624])
    if mask:
        features.update(mask=torch.empty(batch, 1, queries, 704, dtype=mask))
    query = torch.empty(batch, 2 * group, queries, dim, dtype=dtype)
    causal = BOTTOM_RIGHT if queries > 1 else 0
    return Call(query, key, key, layout, 0.1, 0.5, causal=causal, **features)


LENGTHS = torch.zeros(2, dtype=torch.int32)
PAGED = {"block_table": LENGTHS.view(2, 1), "key_lengths": LENGTHS, "longest_key": 704}
CASES = {
    "decode": call(),
    "decode float16 64": call(FP16, 64),
    "decode 256": call(dim=256, softcap=50.0),
    "decode float32": call(FP32),
    "decode masked": call(hidden=True, key_lengths=LENGTHS),
    "decode biased": call(FP16, dim=80, mask=FP16, visual_boost=0.2, sink_logits=torch.empty(8)),
    "decode draft": call(queries=6),
    "decode paged": call(**PAGED),
    "decode shared": call(group=1, copies=5),
    "decode shared masked": call(group=7, copies=8, hidden=True),
    "tiled": call(queries=200),
    "tiled float16 64": call(FP16, 64, queries=200, hidden=True),
    "tiled 256": call(dim=256, queries=200),
    "tiled float32": call(FP32, queries=200),
    "tiled masked": call(queries=200, hidden=True),
    "tiled with mask": call(queries=200, mask=torch.bool),
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "wide_loads": bool(re.search(r"cp\.async\.cg.*0x10|ld\.global\S*\.v4\.b32", ptx)),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", ptx)),
        "tf32": ".tf32" in ptx,
        "parameters": len(re.findall(r"^\s*\.param .*_param_\d+", ptx, re.MULTILINE)),
    }


def main(architecture):
    builds = {}
    for name, case in CASES.items():
        _, args, plan, _ = launch.prepare(case, 0, HARDWARE[architecture])
        for phase, config in plan.configs._asdict().items():
            if config:
                target = GPUTarget("cuda", architecture, 32)
                kernel = build.compile_kernel(args, config, plan.aligned, target)
                builds[f"{name}: {phase}"] = describe(kernel)
    print(json.dumps(builds))


if __name__ == "__main__":
    main(int(sys.argv[1]))
