"""The PyTorch backend: the definition, a block of queries at a time, so memory stays linear.

It serves gradients, dropout, float64, MPS, and machines on which no kernel can be built.
"""

import functools

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import eager
from .call import Call, Result, query_blocks


def attend(call: Call) -> Tensor:
    call, attend_rows = call.unshared(), eager.attend_rows
    if call.trains:  # backward works each block out again, so that no matrix is kept
        attend_rows = functools.partial(checkpoint, attend_rows, use_reentrant=False)
    out = Result.of(call.query, call.value).allocate(call.query)
    for start, stop in query_blocks(call.query.shape[2]) or [(0, 0)]:
        out[:, :, start:stop] = attend_rows(call, start, stop)
    return out
