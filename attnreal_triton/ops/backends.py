"""The backends, in the order in which "auto" tries them, and what each can run."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, eager, ragged, torch_path
from .building import building
from .call import Call, Layer, Plan

HAS_TRITON = importlib.util.find_spec("triton") is not None
MAX_KERNEL_DIM = 256
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Backend(NamedTuple):
    obstacle: Callable[[Call], str | None]  # what keeps it from running a call
    is_meant_for: Callable[[Call], bool]  # whether "auto" may choose it
    plan: Callable[[Call], Plan]  # a kernel's raises BuildError if it cannot be built


def _kernel_obstacle(call: Call) -> str | None:
    if call.trains:
        return "gradients or dropout"
    if call.query.dtype not in KERNEL_DTYPES:
        return f"{call.query.dtype} inputs"
    if call.query.shape[3] > MAX_KERNEL_DIM or call.value.shape[3] > MAX_KERNEL_DIM:
        return f"a head dim above {MAX_KERNEL_DIM}"
    return None


def _triton_obstacle(call: Call) -> str | None:
    if not HAS_TRITON:
        return "no Triton installed"
    if call.query.is_cuda and not _is_modern(call.query.get_device()):
        return "a GPU other than NVIDIA's Ampere or later"
    return _kernel_obstacle(call)


_modern: dict[int, bool] = {}


def _is_modern(device: int) -> bool:
    if device not in _modern:
        major = torch.cuda.get_device_properties(device).major
        _modern[device] = major >= 8 and not torch.version.hip
    return _modern[device]


def _cpu_obstacle(call: Call) -> str | None:
    return _kernel_obstacle(call) if call.query.is_cpu else f"tensors on {call.query.device}"


# Triton and Numba are slow to import, so each waits for its first call.
@functools.cache
def _triton() -> Any:
    with building():
        from .triton_kernels import launch
    return launch


@functools.cache
def _numba() -> Any:
    with building():
        from .cpu_kernel import launch
    return launch


def in_pytorch(attend: Callable[[Call], Tensor], call: Call) -> Plan:
    """PyTorch's operations have nothing to work out ahead."""
    return functools.partial(_run_in_pytorch, attend, call.without_layer())


def _run_in_pytorch(attend: Callable[[Call], Tensor], call: Call, layer: Layer) -> Tensor:
    device = layer[0].device.type
    if checks.is_autocasting() and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # scores stay in float32
            return ragged.gathered(attend, call.with_layer(layer))
    return ragged.gathered(attend, call.with_layer(layer))


BACKENDS = {
    "triton": Backend(
        _triton_obstacle, lambda call: call.query.is_cuda, lambda call: _triton().plan(call)
    ),
    "cpu": Backend(_cpu_obstacle, lambda call: call.query.is_cpu, lambda call: _numba().plan(call)),
    "torch": Backend(
        lambda _: None, lambda _: True, functools.partial(in_pytorch, torch_path.attend)
    ),
    "reference": Backend(
        lambda _: None, lambda _: False, functools.partial(in_pytorch, eager.attend)
    ),
}


def check_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of auto, {', '.join(BACKENDS)}")
