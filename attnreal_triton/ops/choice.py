"""Choosing who runs a call: a backend, torch's SDPA for its plain rows, or each a part."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from . import plain
from .backends import BACKENDS, in_pytorch
from .building import BuildError
from .call import BOTTOM_RIGHT, FEW_QUERIES, Call, Layer, Plan, Result

# With AVX-512 the CPU kernel also wins for many queries, unless torch has matrix units to use.
_FEATURES = torch.cpu.get_capabilities()
_HAS_WIDE_VECTORS = _FEATURES.get("avx512_bw", False) and not _FEATURES.get("amx_tile", False)
_unbuildable: set[str] = set()


def beats_sdpa(call: Call) -> bool:
    """Whether the CPU kernel takes this call, and is faster even where it is plain attention."""
    return (call.most_queries <= FEW_QUERIES or _HAS_WIDE_VECTORS) and _candidates(call)[0] == "cpu"


def by_sdpa(call: Call, rows: int) -> Plan:
    return in_pytorch(functools.partial(plain.attend, rows), call)


def for_inference(call: Call, backend: str) -> Plan:
    """A plan for real tensors that need no gradient. A named backend has been checked."""
    if not (call.query.numel() and call.value.numel() + call.prefix_length and call.most_keys):
        result = Result.of(call.query, call.value, has_gaps=True)
        return lambda layer: result.allocate(layer[0])
    if backend != "auto":
        return BACKENDS[backend].plan(call)
    queries = call.query.shape[2]
    # A GPU kernel needs no mask built, and no second call for the rows after the plain ones.
    is_kernel_faster = beats_sdpa(call) or _candidates(call)[0] == "triton"
    rows = 0 if is_kernel_faster else plain.leading_rows(call)
    if rows == 0:
        return _by_first_that_builds(call)
    first = by_sdpa(call, rows)
    if rows == queries:
        return first
    rest = _by_first_that_builds(call._replace(causal=BOTTOM_RIGHT).last_queries(queries - rows))
    result = Result.of(call.query, call.value)

    def in_two_parts(layer: Layer) -> Tensor:
        query, *others = layer
        out = result.allocate(query)
        out[:, :, :rows] = first(layer)
        out[:, :, rows:] = rest((query[:, :, rows:], *others))  # type: ignore[arg-type]
        return out

    return in_two_parts


def _candidates(call: Call) -> list[str]:
    return [
        name
        for name, backend in BACKENDS.items()
        if name not in _unbuildable and backend.is_meant_for(call) and not backend.obstacle(call)
    ]


def _by_first_that_builds(call: Call) -> Plan:
    *kernels, last = _candidates(call)
    for name in kernels:
        try:
            return BACKENDS[name].plan(call)
        except BuildError as error:
            _unbuildable.add(name)
            warnings.warn(
                f"the {name} attention kernel cannot be built ({error}), so the slower PyTorch "
                "path takes its place",
                RuntimeWarning,
                stacklevel=2,
            )
    return BACKENDS[last].plan(call)
