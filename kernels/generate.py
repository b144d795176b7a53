"""Write the generated C sources: `generate.py FOLDER` the header, `FOLDER 90` one GPU's kernels.

The kernels, their parameters and their launch settings all come from the Python package.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from attnreal_triton import TokenLayout
from attnreal_triton.ops.call import Call
from attnreal_triton.ops.triton_kernels import arguments, build, launch, settings

DTYPES = (torch.float16, torch.bfloat16)  # in the order of attnreal_dtype
VARIANTS = list(itertools.product(DTYPES, (64, 128), (False, True)))  # dtype, head dim, paged
VIEW_FIELDS = ("data", "batch_stride", "head_stride", "token_stride")
C_TYPES = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}
MAX_PARAMETERS = 64


def example(dtype: torch.dtype, dim: int, paged: bool, hardware: launch.Hardware) -> launch.Work:
    """A call of the kind that the C API makes: lengths on the device, and perhaps hidden keys."""
    cache, one = torch.empty(1, 1, 16, dim, dtype=dtype), torch.ones(1, dtype=torch.int32)
    layout = TokenLayout(torch.tensor([[0, 2]]))
    table = one[None] if paged else None
    call = Call(cache[:, :, :1], cache, cache, layout, 1.0, 0.5, key_lengths=one, block_table=table)
    return launch.prepare(call, 0, hardware)


def parameters(work: launch.Work) -> Iterator[tuple[str, str]]:
    """(C field, C type) of each kernel parameter, in order."""
    types = build.source(work.args, work.launches[0][0], work.kernels.aligned).signature["args"]
    for name, kind in types._asdict().items():
        fields = [f"{name}.{part}" for part in VIEW_FIELDS] if isinstance(kind, tuple) else [name]
        for field, part in zip(fields, kind if isinstance(kind, tuple) else [kind], strict=False):
            if part != "constexpr":
                yield field, C_TYPES.get(part, "const void *")


def header() -> str:
    work = example(*VARIANTS[-1], launch.A100)
    fields = dict(parameters(work))
    constants = {
        name: getattr(module, name)
        for module, names in (
            (settings, "PROGRAMS_PER_SM CHUNK_UNIT LONGEST_CHUNK SINGLE_LAUNCH_KEYS VALUE_SLICE"),
            (arguments, "STATISTICS TAIL_UNIT TOKEN_STRIDE_BITS"),
        )
        for name in names.split()
    }
    constants.update(
        ROWS=work.launches[0][0].rows, VARIANTS=len(VARIANTS), MAX_PARAMETERS=MAX_PARAMETERS
    )
    view = "".join(f" {fields[f'key.{part}']} {part};" for part in VIEW_FIELDS)
    members = {name.split(".")[0]: "view" if "." in name else kind for name, kind in fields.items()}
    return "\n".join(
        [
            "#pragma once",
            "#include <stdint.h>",
            *(f"#define {name} {value}" for name, value in constants.items()),
            f'#define KERNEL_NAME "{build.decode_kernel.__name__}"',
            f"typedef struct {{{view} }} view;",
            "typedef struct {",
            *(f"  {kind} {name};" for name, kind in members.items()),
            "  const void *scratch; /* Triton's own, which these kernels do not use */",
            "} arguments;",
            "typedef struct {",
            "  const unsigned char *cubin; int threads, shared_bytes;",
            "  void (*pack)(arguments *, void **); void *handle; uint64_t devices;",
            "} kernel;",
            "typedef struct { int dtype, head_dim, paged; kernel single, scan, finish; } variant;",
            "extern variant sm_80[VARIANTS], sm_90[VARIANTS];\n",
        ]
    )


def kernels(architecture: int) -> str:
    hardware = {80: launch.A100, 90: launch.H100}[architecture]
    lines, table = ['#include "kernels.h"'], []
    for index, (dtype, dim, paged) in enumerate(VARIANTS):
        work, entries = example(dtype, dim, paged, hardware), []
        for phase, config in work.kernels.configs._asdict().items():
            target = GPUTarget("cuda", architecture, 32)
            compiled, name = (
                build.compile_kernel(work.args, config, True, target),
                f"{phase}_{index}",
            )
            data = ",".join(map(str, compiled.asm["cubin"]))
            lines.append(f"static _Alignas(16) const unsigned char {name}[] = {{{data}}};")
            lines.append(_packer(name, [field for field, _ in parameters(work)], compiled))
            entries.append(
                f"{{{name}, {32 * config.warps}, {compiled.metadata.shared}, pack_{name}, 0, 0}}"
            )
        table.append(f"  {{{DTYPES.index(dtype)}, {dim}, {int(paged)}, {', '.join(entries)}}},")
    return "\n".join([*lines, f"variant sm_{architecture}[VARIANTS] = {{", *table, "};\n"])


def _packer(name: str, fields: list[str], compiled: Any) -> str:
    count = len(re.findall(r"^\s*\.param .*_param_\d+", compiled.asm["ptx"], re.MULTILINE))
    scratch = compiled.metadata.global_scratch_size + compiled.metadata.profile_scratch_size
    if scratch or not len(fields) <= count <= MAX_PARAMETERS:
        raise RuntimeError(f"this Triton gives {name} parameters that the C launcher does not know")
    fields = fields + ["scratch"] * (count - len(fields))
    body = "".join(f" p[{at}] = &a->{field};" for at, field in enumerate(fields))
    return f"static void pack_{name}(arguments *a, void **p) {{{body} }}"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    if len(sys.argv) > 2:
        (folder / f"sm_{sys.argv[2]}.c").write_text(kernels(int(sys.argv[2])))
    else:
        (folder / "kernels.h").write_text(header())
