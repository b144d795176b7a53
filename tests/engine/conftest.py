"""Tests against the real engine. `scripts/test-vllm` runs them, on a GPU if there is one."""

import contextlib
import functools
import os
import sys
import tempfile

import pytest
import torch

import attnreal_triton as ar

from . import cpu_platform

ON_CPU = not torch.cuda.is_available()
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_plug_in = tempfile.TemporaryDirectory()
os.environ.update(cpu_platform.LOOPBACK)
if ON_CPU:
    os.environ.update(cpu_platform.environment(_plug_in.name))
    sys.path.insert(0, _plug_in.name)
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 8,
    "block_size": 16,
    "worker_extension_cls": "tests.engine.probe.Probe",
    **(cpu_platform.CPU_OPTIONS if ON_CPU else {"gpu_memory_utilization": 0.3}),
}
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


@contextlib.contextmanager
def engine(model, *methods, **options):
    import vllm

    llm = vllm.LLM(**ar.vllm_options(str(model), *methods, **{**OPTIONS, **options}))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def greedy(tokens, settings=None, **options):
    import vllm

    extra = {f"attnreal_{name}": value for name, value in (settings or {}).items()}
    return vllm.SamplingParams(**{"temperature": 0, **options}, max_tokens=tokens, extra_args=extra)


def facts(llm):
    """Of each worker."""
    return llm.collective_rpc("probe")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by family."""
    from . import models

    return functools.cache(lambda name: models.saved(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def real():
    from . import models

    return models.Real(SMOLVLM)
