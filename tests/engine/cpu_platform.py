"""Runs vLLM's CUDA wheel on a CPU, which has none of its compiled ops. For tests and benchmarks.

Importing this changes nothing; `environment` gives the variables under which vLLM loads it.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CPU_OPTIONS = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 2**29,
}


def environment(folder):
    """`folder` gets the entry point, so that no other program on the machine finds it."""
    info = Path(folder) / "cpu_platform-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\ncpu_tests = {__name__}:find\n"
    )
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "TRITON_INTERPRET": "1",  # with the next, it selects the model runner that GPUs use
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
    }


def find():
    return "tests.engine.shims.Platform"
