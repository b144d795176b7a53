"""What a compiled kernel takes of a GPU, read from its cubin. This needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

from .settings import RESERVED_SHARED_BYTES, Hardware

REGISTERS = 65536  # of a processor


class Usage(NamedTuple):
    registers: int  # for each thread
    spilled: int  # bytes, likewise
    shared: int
    resident: int  # programs that one processor holds


def dump(kernel: Any, option: str) -> str:
    """Run the cuobjdump that comes with Triton."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output(
            [tool, option, cubin.name],
            text=True,
            stderr=subprocess.DEVNULL,
            env={"PATH": str(tool.parent)},  # it calls nvdisasm, which lies beside it
        )


def usage(kernel: Any, hardware: Hardware) -> Usage:
    facts = dict(re.findall(r"(\w+):(\d+)", dump(kernel, "-res-usage")))
    registers, shared = int(facts["REG"]), kernel.metadata.shared
    allocated = -(-registers // 8) * 8 * 32 * kernel.metadata.num_warps
    room = (hardware.shared_memory + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES)
    return Usage(registers, int(facts["STACK"]), shared, min(REGISTERS // allocated, room))
