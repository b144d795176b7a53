"""The loops of a compiled kernel, read from its machine code."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from attnreal_triton.ops.triton_kernels.resources import dump


class Loop(NamedTuple):
    """One turn of a loop, for one warp."""

    instructions: int
    barriers: int
    products: int  # tensor-core instructions


def loops(kernel: Any) -> list[Loop]:
    """The innermost loops, in the order of the code. A loop ends with a jump backwards."""
    code = re.findall(
        r"^\s+/\*(\w+)\*/\s+(?:@\S+ )?([A-Z]\w*)([^;]*);", dump(kernel, "-sass"), re.M
    )
    places = {int(address, 16): at for at, (address, _, _) in enumerate(code)}
    found, last_end = [], 0
    for end, (_, operation, operands) in enumerate(code):
        target = re.search(r"0x(\w+)", operands) if operation == "BRA" else None
        if target and last_end < (start := places[int(target[1], 16)]) < end:
            body = [operation for _, operation, _ in code[start : end + 1]]
            found.append(Loop(len(body), body.count("BAR"), sum("MMA" in one for one in body)))
            last_end = end
    return found
