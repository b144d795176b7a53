"""Each thread's latest plan, which the layers of a step share through the public functions."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout
from . import checks, threads
from .call import FEW_QUERIES, Call, Layer, Plan

_COMPARABLE = {type(None), bool, int, float, str}


class _Latest(threading.local):
    key: Any = None
    plan: Plan
    settings: tuple[Any, ...]  # kept alive, so that no other tensor can take their addresses


_latest = _Latest()


def plan(make: Callable[..., tuple[Call, Plan]], layer: Layer, settings: tuple[Any, ...]) -> Plan:
    """The plan of `make(layer, *settings)`, which is skipped if it would repeat the last one."""
    if is_watched() or checks.is_autocasting():
        return make(layer, *settings)[1]
    key = [make, torch.is_grad_enabled(), threads.available(), describe(layer)]
    key += [one if type(one) in _COMPARABLE else _identify(one) for one in settings]
    if key == _latest.key:
        return _latest.plan
    call, made = make(layer, *settings)
    if call.most_queries <= FEW_QUERIES and _stays_true(settings, call):
        _latest.key, _latest.plan, _latest.settings = key, made, settings
    return made


@atexit.register  # Triton complains if one of its kernels outlives it
def forget() -> None:
    vars(_latest).clear()


def is_watched() -> bool:
    """Whether a compiler or a counter needs to see the call."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def describe(layer: Layer) -> tuple[Any, ...]:
    """Layers that are alike in this can share a plan."""
    return tuple([
        (one.shape, one.stride(), one.dtype, one.device, one.requires_grad)
        for one in layer
        if one is not None
    ])  # fmt: skip


def _identify(setting: Any) -> Any:
    if type(setting) is TokenLayout:
        return setting.snapshot()
    if type(setting) is not Tensor:
        return object()  # equal to nothing
    values = setting.tolist() if _is_checked(setting) else None
    facts = (setting.shape, setting.stride(), setting.dtype, setting.requires_grad)
    return setting.data_ptr(), facts, values


def _is_checked(setting: Tensor) -> bool:
    """The checks read these values, so an edit to them calls for a new plan."""
    return setting.is_cpu and setting.ndim < 2


def _stays_true(settings: tuple[Any, ...], call: Call) -> bool:
    """Any other tensor must be read in place: a converted copy would miss an edit."""
    snapshot = call.layout.snapshot()
    fields = (*call.without_layer(), snapshot.roles, snapshot.first_outputs)
    in_place = [field.data_ptr() for field in fields if isinstance(field, Tensor)]
    for setting in settings:
        if type(setting) is not Tensor:
            if type(setting) not in _COMPARABLE and type(setting) is not TokenLayout:
                return False
        elif setting.requires_grad:
            return False
        elif not _is_checked(setting):
            if setting.data_ptr() not in in_place:
                return False
            in_place.remove(setting.data_ptr())  # one tensor may be given twice, and copied once
    return True
