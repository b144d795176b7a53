"""Drive the real launch code against a fake CUDA driver, and check what reaches the driver.

Given libattnreal's path, also check that it launches just as Python does. A script, because the
driver must be loaded before Triton, and the kernels must not be interpreted.
"""

import concurrent.futures
import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from attnreal_triton import TokenLayout
from attnreal_triton.ops.call import Call
from attnreal_triton.ops.triton_kernels import build, launch, settings

from .offline_build import CASES

STREAM = 1234
C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
Callback = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def install(folder):
    """From here on the Triton backend takes CPU tensors for an H100's."""
    source = Path(__file__).parents[2] / "kernels/tests/fake_driver.c"
    library = f"{folder}/libcuda.so.1"
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library]
    )
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    fake = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda _: (9, 0)
    driver.get_current_stream = lambda _: STREAM
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = lambda _: contextlib.nullcontext()
    stand_ins = {
        "_cuda_getDevice": lambda: 0,
        "_cuda_getCurrentRawStream": lambda _: STREAM,
        "_cuda_isCurrentStreamCapturing": lambda: False,
    }
    for name, function in stand_ins.items():
        assert hasattr(torch._C, name) or not torch.version.cuda, name
        setattr(torch._C, name, function)
    launch.plan = lambda call: launch.plan_on(0, call)
    return fake


def recorded(fake, plan, args, action):
    """What `action` hands the driver, read as the parameters of `plan`'s kernels."""
    kinds = [one.kind for one in build.parameters(args, plan.kernels.problem.aligned)]
    kernel = next(iter(plan.kernels.built.values())).kernel
    kinds += ["*"] * build.scratch_pointers(kernel, len(kinds))
    seen = []

    @Callback
    def note(programs, threads, shared, stream, values):
        found = [
            C_TYPES.get(kind, ctypes.c_uint64).from_address(values[at]).value
            for at, kind in enumerate(kinds)
        ]
        seen.append((programs, threads, shared, stream, found))

    ctypes.c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(note, ctypes.c_void_p).value
    result = action()
    ctypes.c_void_p.in_dll(fake, "on_launch").value = None
    return seen, result


def by_triton(fake, plan, args):
    """What Triton's own launcher hands the driver for these arguments."""

    def run():
        for name, programs in plan.launches:
            config, kernel, _ = plan.kernels.built[name]
            kernel[(programs, 1, 1)](args, config, stream=STREAM)

    return recorded(fake, plan, args, run)[0]


def check_python(fake):
    assert launch._hardware(0) == settings.H100
    other_thread = concurrent.futures.ThreadPoolExecutor(1)
    for name in ("decode", "decode biased", "decode EnAR", "decode paged", "tiled Gemma 3"):
        call = CASES[name]._replace(threshold=1e39 if name == "decode" else 1.0)  # past float32
        plan = launch.plan(call)
        args = plan.arguments(call.layer)
        for run in (plan, lambda layer, plan=plan: other_thread.submit(plan, layer).result()):
            seen, out = recorded(fake, plan, args, lambda run=run, call=call: run(call.layer))
            args = args._replace(out=args.out._replace(data=out), workspace=plan.workspaces[STREAM])
            assert seen == by_triton(fake, plan, args) and seen, name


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
    used = set()
    cases = [
        (2, 700, False, 0.5),
        (2, 9000, False, 0.5),
        (2, 3000, True, 1.0),
        (80, 2048, True, 0.0),
        (3, 700, True, 0.5),
    ]
    dims = map(int, os.environ["ATTNREAL_HEAD_DIMS"].split(","))
    for dim, (batch, keys, paged, alpha) in itertools.product(dims, cases):
        query, cache = (
            torch.empty(batch, *shape, dim, dtype=torch.bfloat16)
            for shape in ((8, 1), (2, 16 if paged else keys))
        )
        lengths = torch.zeros(batch, dtype=torch.int32)
        table = torch.zeros(batch, 200, dtype=torch.int32) if paged else None
        layout = TokenLayout(torch.tensor([[0] + [2] * 623] * batch))
        call = Call(
            query, cache, cache, layout, 0.1, alpha, 2.0,
            key_lengths=lengths, block_table=table, longest_key=keys,
        )  # fmt: skip
        plan = launch.plan(call)
        used |= {one.kernel for one in plan.launches}
        args = plan.arguments(call.layer)._replace(visual_start=0, visual_end=0)  # tiled only
        views = [View(view.data.data_ptr(), *view[1:4]) for view in args[:4]]
        given = DecodeArguments(
            ctypes.sizeof(DecodeArguments), 1, batch, 8, 2, dim, keys, *views,
            lengths.data_ptr(), args.roles.data_ptr(), 624, 624, 624, 0.1, alpha, 2.0,
            table.data_ptr() if paged else None, 200, 16, args.workspace.data_ptr(), 2**40, batch,
        )  # fmt: skip
        needed, pointer = ctypes.c_size_t(), ctypes.byref(given)
        assert library.attnreal_workspace_bytes(pointer, ctypes.byref(needed)) == 0
        assert needed.value >= args.workspace.nbytes
        seen, status = recorded(
            fake,
            plan,
            args,
            lambda at=pointer: library.attnreal_decode(at, ctypes.c_void_p(STREAM)),
        )
        assert status == 0 and seen == by_triton(fake, plan, args), (batch, keys, dim)
    assert used == {"whole", "scan", "tail", "merge"}


if __name__ == "__main__":
    if Path("/dev/nvidiactl").exists():
        sys.exit(77)  # a real driver cannot be replaced, and the real tests can run
    with tempfile.TemporaryDirectory() as folder:
        fake = install(folder)
        if len(sys.argv) > 1:
            check_c(fake, ctypes.CDLL(sys.argv[1]))
        else:
            check_python(fake)
