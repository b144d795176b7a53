import os
import subprocess
import sys

import pytest
import torch

from ..oracle import call_of, image_layout, inputs

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_the_hardest_variants_fit_each_gpu_with_no_spills(capability):
    command = [sys.executable, "-m", "tests.ops.offline_build", str(capability)]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert [line for line in done.stdout.splitlines() if "FAULT" in line] == []
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) > 25


def test_far_apart_tokens_get_the_build_with_64_bit_strides():
    from attnreal_triton.ops.triton_kernels import build, launch, settings

    q, k, v = (tensor.to("meta") for tensor in inputs(1))
    for stride, kind in [(32, "i32"), (2**25, "i64")]:
        spread = torch.empty_strided(k.shape, (0, 0, stride, 1), device="meta")
        call = call_of(q, spread, v, layout=image_layout())
        plan = launch.Plan(call, -1, settings.A100)
        source = build.source(
            plan.arguments(call.layer), plan.kernels.configs["scan"], plan.kernels.problem.aligned
        )
        assert source.signature["args"].key[1:4] == ("i64", "i64", kind)


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="the real driver is tested instead")
def test_the_launcher_hands_the_driver_what_the_kernel_expects():
    command = [sys.executable, "-m", "tests.ops.fake_gpu"]
    assert subprocess.call(command, env={**os.environ, "TRITON_INTERPRET": "0"}) == 0
