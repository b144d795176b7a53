import os
import subprocess
import sys

import torch
from torch.testing import assert_close

import attnreal_triton as ar

from .families import ONE, OTHER, build, prompt
from .plain import SCORED

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO_PROCESSES = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def test_two_processes_generate_what_one_does(tmp_path):
    model, inputs = (
        build("llava").cpu(),
        {k: v.cpu() for k, v in prompt("llava", [ONE, OTHER]).items()},
    )
    model.save_pretrained(tmp_path)
    torch.save(inputs, tmp_path / "inputs.pt")
    stock = model.generate(**inputs, max_new_tokens=8, num_beams=2)
    with ar.apply(model, ar.AttnReal(0.3)):
        expected = model.generate(**inputs, max_new_tokens=8, num_beams=2, **SCORED)
    assert not torch.equal(stock, expected.sequences)

    on_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.check_call(
        [*TWO_PROCESSES, "-m", "tests.hf.tensor_parallel", tmp_path], env=on_cpu, timeout=300
    )
    for rank in range(2):
        found = torch.load(tmp_path / f"rank{rank}.pt")
        assert found["kv_heads"] == 1
        assert torch.equal(found["sequences"], expected.sequences)
        assert_close(found["logits"], expected.logits, atol=2e-4, rtol=0)
