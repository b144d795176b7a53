"""Drive the real launch code against a fake CUDA driver, and check what reaches the driver.

Given libattnreal's path, also check that it launches just as Python does. A script, because the
driver must be loaded before Triton, and the kernels must not be interpreted.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from attnreal_triton.ops.call import Call

from .offline_build import CASES, build, launch, triton

STREAM = 1234
C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
Callback = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def install(folder):
    source = Path(__file__).parents[2] / "kernels/tests/fake_driver.c"
    library = f"{folder}/libcuda.so.1"
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library]
    )
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    fake = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda _: (9, 0)
    driver.get_current_stream = lambda _: STREAM
    triton.runtime.driver.set_active(driver)
    return fake


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def recorded(fake, work, action):
    """The launches that `action` makes, and those that `work` should."""
    kinds = leaves(
        build.source(work.args, work.launches[0][0], work.kernels.aligned).signature["args"]
    )
    expected = [
        C_TYPES.get(kind, ctypes.c_uint64)(value.data_ptr() if kind[0] == "*" else value)
        for kind, value in zip(kinds, leaves(work.args), strict=True)
        if kind != "constexpr"
    ]
    seen = []

    @Callback
    def note(programs, threads, shared, stream, values):
        found = [type(one).from_address(values[at]).value for at, one in enumerate(expected)]
        seen.append((programs, threads, shared, stream, found))

    ctypes.c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(note, ctypes.c_void_p).value
    action()
    ctypes.c_void_p.in_dll(fake, "on_launch").value = None
    values, compiled = [one.value for one in expected], work.kernels.compiled
    return seen, [
        (programs, 32 * config.warps, compiled[id(config)].metadata.shared, STREAM, values)
        for config, programs in work.launches
    ]


def check_python(fake):
    assert launch._hardware(0) == launch.H100
    for name in (
        "decode",
        "decode biased",
        "decode shared masked",
        "decode paged",
        "tiled with mask",
    ):
        work = launch.prepare(CASES[name], 0, launch.H100)
        launch.compile_all(work)
        seen, expected = recorded(fake, work, lambda work=work: launch.run(work, STREAM))
        assert seen == expected and seen, name


class View(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), *((axis, ctypes.c_int64) for axis in "bht")]


class DecodeArguments(ctypes.Structure):
    _types = (
        [ctypes.c_size_t] + [ctypes.c_int32] * 6 + [View] * 4 + [ctypes.c_void_p] * 2
        + [ctypes.c_int32] * 3 + [ctypes.c_float] * 3
        + [ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p, ctypes.c_size_t]
        + [ctypes.c_int32]
    )  # fmt: skip
    _fields_ = [(f"field{at}", kind) for at, kind in enumerate(_types)]


def check_c(fake, library):
    from attnreal_triton import TokenLayout

    for batch, keys, paged, alpha in [
        (2, 700, False, 0.5),
        (2, 9000, False, 0.5),
        (2, 3000, True, 1.0),
        (80, 2048, True, 0.0),
    ]:
        query, cache = (
            torch.empty(batch, *shape, 128, dtype=torch.bfloat16)
            for shape in ((14, 1), (2, 16 if paged else keys))
        )
        lengths, table = (
            torch.zeros(batch, dtype=torch.int32),
            torch.zeros(batch, 200, dtype=torch.int32),
        )
        layout = TokenLayout(torch.tensor([[0] + [2] * 623] * batch))
        call = Call(
            query, cache, cache, layout, 0.1, alpha, 2.0,
            key_lengths=lengths, block_table=table if paged else None, longest_key=keys,
        )  # fmt: skip
        work = launch.prepare(call, 0, launch.H100)
        launch.compile_all(work)
        work = work._replace(args=work.args._replace(visual_start=0, visual_end=0))  # tiled only
        views = [
            View(tensor.data_ptr(), *tensor.stride()[:3])
            for tensor in (query, cache, cache, work.out)
        ]
        args = DecodeArguments(
            ctypes.sizeof(DecodeArguments),
            1,
            batch,
            14,
            2,
            128,
            keys,
            *views,
            lengths.data_ptr(),
            layout.snapshot().roles.data_ptr(),
            624,
            624,
            624,
            0.1,
            alpha,
            2.0,
            table.data_ptr() if paged else None,
            200,
            16,
            work.args.workspace.data_ptr(),
            2**40,
            batch,
        )
        needed = ctypes.c_size_t()
        assert library.attnreal_workspace_bytes(ctypes.byref(args), ctypes.byref(needed)) == 0
        assert needed.value >= work.args.workspace.nbytes
        seen, expected = recorded(
            fake,
            work,
            lambda args=args: library.attnreal_decode(ctypes.byref(args), ctypes.c_void_p(STREAM)),
        )
        assert seen == expected, (batch, keys, seen, expected)


if __name__ == "__main__":
    if Path("/dev/nvidiactl").exists():
        sys.exit(77)  # a real driver cannot be replaced, and the real tests can run
    with tempfile.TemporaryDirectory() as folder:
        fake = install(folder)
        if len(sys.argv) > 1:
            check_c(fake, ctypes.CDLL(sys.argv[1]))
        else:
            check_python(fake)
