import json
import os
import subprocess
import sys

import pytest
import torch

from ..oracle import call_of, image_layout, inputs

pytest.importorskip("triton")
A100_SHARED_MEMORY = 163 * 1024


@pytest.mark.parametrize("architecture", [80, 90])
def test_shipped_configurations_compile_well(architecture):
    command = [sys.executable, "-m", "tests.ops.offline_build", str(architecture)]
    builds = json.loads(
        subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    )
    assert len(builds) > 30
    assert {name: build["spilled"] for name, build in builds.items() if build["spilled"]} == {}
    for name, build in builds.items():
        assert build["shared"] <= A100_SHARED_MEMORY, name
        assert build["wide_loads"], name
        assert build["tensor_cores"] == ("float32" not in name), name
        assert not build["tf32"], name


def test_far_apart_tokens_get_the_build_with_64_bit_strides():
    from attnreal_triton.ops.triton_kernels import build, launch

    q, k, v = (tensor.to("meta") for tensor in inputs(1))
    for stride, kind in [(32, "i32"), (2**25, "i64")]:
        spread = torch.empty_strided(k.shape, (0, 0, stride, 1), device="meta")
        work = launch.prepare(call_of(q, spread, v, layout=image_layout()), -1, launch.A100)
        source = build.source(work.args, work.launches[0][0], work.kernels.aligned)
        assert source.signature["args"].key[1:4] == ("i64", "i64", kind)


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="the real driver is tested instead")
def test_the_launcher_hands_the_driver_what_the_kernel_expects():
    command = [sys.executable, "-m", "tests.ops.fake_gpu"]
    assert subprocess.call(command, env={**os.environ, "TRITON_INTERPRET": "0"}) == 0
