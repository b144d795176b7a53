"""Write the generated C sources: `generate.py FOLDER` the header, `FOLDER 90` one GPU's kernels.

The kernels, their parameters, their splits and the size of their workspace all come from the
Python package.
"""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path

import torch
import translate

from attnreal_triton import TokenLayout
from attnreal_triton.ops.call import Call
from attnreal_triton.ops.triton_kernels import arguments, build, launch, schedule, settings

DTYPES = (torch.float16, torch.bfloat16)  # in the order of attnreal_dtype
HEAD_DIMS = list(map(int, os.environ["ATTNREAL_HEAD_DIMS"].split(",")))  # CMake sets it
VARIANTS = list(itertools.product(DTYPES, HEAD_DIMS, (False, True)))  # dtype, dim, paged
KERNELS = ("whole", "scan", "tail", "merge")
GROUP = 4  # the kernels serve any GQA ratio; this sets how many rows they merge at a time
C_TYPES = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}
MAX_PARAMETERS = 64
# The sm_80 kernels also run on sm_86 and sm_89, which have less shared memory.
HARDWARE = {80: settings.A100, 90: settings.H100}


def example(dtype: torch.dtype, dim: int, paged: bool) -> Call:
    """A call of the kind that the C API makes: lengths on the device, and perhaps hidden keys."""
    cache, one = torch.empty(1, 1, 16, dim, dtype=dtype), torch.ones(1, dtype=torch.int32)
    query, layout = cache.new_empty(1, GROUP, 1, dim), TokenLayout(torch.tensor([[0, 2]]))
    table = one[None] if paged else None
    return Call(query, cache, cache, layout, 1.0, 0.5, key_lengths=one, block_table=table)


def parameters(call: Call) -> list[build.Parameter]:
    return build.parameters(launch.Plan(call, 0, settings.A100).arguments(call.layer), True)


def header() -> str:
    fields = {
        one.name: C_TYPES.get(one.kind, "const void *")
        for one in parameters(example(*VARIANTS[-1]))
    }
    view = "".join(
        f" {kind} {name.removeprefix('key.')};"
        for name, kind in fields.items()
        if name.startswith("key.")
    )
    members = {name.split(".")[0]: "view" if "." in name else kind for name, kind in fields.items()}
    return "\n".join(
        [
            "#pragma once",
            "#include <stdint.h>",
            f"#define VARIANTS {len(VARIANTS)}",
            f"#define MAX_PARAMETERS {MAX_PARAMETERS}",
            f"#define TOKEN_STRIDE_BITS {arguments.TOKEN_STRIDE_BITS}",
            *translate.to_c(schedule),
            f"typedef struct {{{view} }} view;",
            "typedef struct {",
            *(f"  {kind} {name};" for name, kind in members.items()),
            "  const void *scratch; /* Triton's own, which these kernels do not use */",
            "} arguments;",
            "typedef struct {",
            "  const unsigned char *cubin; const char *name; int threads, shared_bytes;",
            "  void (*pack)(arguments *, void **); void *handle; uint64_t devices;",
            "} kernel;",
            "typedef struct {",
            f"  int dtype, head_dim, paged; Machine machine; kernel {', '.join(KERNELS)};",
            "} variant;",
            "extern variant sm_80[VARIANTS], sm_90[VARIANTS];\n",
        ]
    )


def kernels(architecture: int) -> str:
    lines, table = ['#include "kernels.h"'], []
    for index, (dtype, dim, paged) in enumerate(VARIANTS):
        call = example(dtype, dim, paged)
        made = launch.compiled_plan(call, 0, HARDWARE[architecture]).kernels
        fields = [one.name for one in parameters(call)]
        fields += ["scratch"] * build.scratch_pointers(made.built["scan"].kernel, len(fields))
        assert len(fields) <= MAX_PARAMETERS
        body = "".join(f" p[{at}] = &a->{field};" for at, field in enumerate(fields))
        lines.append(f"static void pack_{index}(arguments *a, void **p) {{{body} }}")
        entries = ["{" + ", ".join(map(str, made.machine)) + "}"]
        for phase in KERNELS:
            (config, kernel, usage), name = made.built[phase], f"{phase}_{index}"
            assert architecture != 80 or usage.shared <= settings.RTX_3090.shared_memory
            data = ",".join(map(str, kernel.asm["cubin"]))
            lines.append(f"static _Alignas(16) const unsigned char {name}[] = {{{data}}};")
            sizes = f"{32 * config.warps}, {usage.shared}"
            entries.append(f'{{{name}, "{kernel.name}", {sizes}, pack_{index}, 0, 0}}')
        table.append(f"  {{{DTYPES.index(dtype)}, {dim}, {int(paged)}, {', '.join(entries)}}},")
    return "\n".join([*lines, f"variant sm_{architecture}[VARIANTS] = {{", *table, "};\n"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    if len(sys.argv) > 2:
        (folder / f"sm_{sys.argv[2]}.c").write_text(kernels(int(sys.argv[2])))
    else:
        (folder / "kernels.h").write_text(header())
