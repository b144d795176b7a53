"""Queueing compiled kernels through the CUDA driver.

Triton's launcher converts and checks each of some 45 arguments at every launch. Here a plan packs
them once, and a layer adds its pointers.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

from . import build
from .arguments import Arguments

LAYER_POINTERS = (*(f"{name}.data" for name in build.DATA_VIEWS), "workspace")
_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}  # each parameter has a cell of 8 bytes
_CELL = 8


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(result: int) -> None:
    if result:
        reason = ctypes.c_char_p()
        _cuda().cuGetErrorString(result, ctypes.byref(reason))
        raise RuntimeError(f"CUDA error {result}: {(reason.value or b'unknown').decode()}")


def _use_primary_context(device: int) -> None:
    """A new thread has no context until torch's first call into CUDA, which may be yet to come."""
    context, handle = ctypes.c_void_p(), ctypes.c_int()
    _check(_cuda().cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check(_cuda().cuDeviceGet(ctypes.byref(handle), device))
        _check(_cuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
        _check(_cuda().cuCtxSetCurrent(context))


class Launcher:
    """The compiled kernels of one kind of call, which all take the same parameters."""

    def __init__(
        self, kernels: dict[str, Any], args: Arguments, aligned: bool, device: int
    ) -> None:
        self.kernels, self.device = kernels, device
        parameters = build.parameters(args, aligned)
        fixed = [one for one in parameters if one.name not in LAYER_POINTERS]
        self._read = operator.attrgetter(*(one.name for one in fixed))
        self._tensors = [at for at, one in enumerate(fixed) if one.kind not in _FORMATS]
        self._fixed = struct.Struct("=" + "".join(_FORMATS.get(one.kind, "Q") for one in fixed))
        self._whole = struct.Struct(f"={len(LAYER_POINTERS)}Q{self._fixed.size}s")
        cells = [*LAYER_POINTERS, *(one.name for one in fixed)]
        self._cells = [cells.index(one.name) for one in parameters]
        self._scratch = max(
            build.scratch_pointers(kernel, len(parameters)) for kernel in kernels.values()
        )
        self._launch = _cuda().cuLaunchKernelEx
        self._threads = threading.local()

    def pack(self, args: Arguments) -> bytes:
        """All but a layer's pointers. The caller keeps the tensors alive."""
        values = list(self._read(args))
        for at in self._tensors:
            values[at] = values[at].data_ptr()
        return self._fixed.pack(*values)

    def run(
        self,
        launches: Sequence[tuple[str, int]],
        pointers: tuple[int, ...],
        packed: bytes,
        stream: int,
    ) -> None:
        """`pointers` are LAYER_POINTERS. The driver copies the parameters before it returns."""
        try:
            own = self._threads.own
        except AttributeError:
            own = self._threads.own = _ThreadMemory(self)
        self._whole.pack_into(own.cells, 0, *pointers, packed)
        for kernel, programs in launches:
            config, grid, arguments = own.calls[kernel]
            grid[0], config.stream = programs, stream
            if result := self._launch(*arguments):
                _check(result)


class _ThreadMemory:
    """What the driver reads during a launch, when another thread may be preparing its own."""

    def __init__(self, launcher: Launcher) -> None:
        _use_primary_context(launcher.device)
        self.cells = (ctypes.c_uint64 * (launcher._whole.size // _CELL))()
        self.null = ctypes.c_void_p()
        addresses = [ctypes.addressof(self.cells) + _CELL * cell for cell in launcher._cells]
        addresses += [ctypes.addressof(self.null)] * launcher._scratch
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.calls = {}
        for name, kernel in launcher.kernels.items():
            block = (32 * kernel.metadata.num_warps, 1, 1)
            config = LaunchConfig((1, 1, 1), block, kernel.metadata.shared)
            arguments = (ctypes.byref(config), ctypes.c_void_p(kernel.function), table, None)
            self.calls[name] = (config, config.grid, arguments)
