import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
torch.backends.cudnn.allow_tf32 = False  # vision towers convolve, and tests compare their results


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test, from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard::shards]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def smolvlm():
    """The real model's name. With no network, set HF_HUB_OFFLINE=1 or deselect `weights`."""
    hub, name = pytest.importorskip("huggingface_hub"), "HuggingFaceTB/SmolVLM-256M-Instruct"
    if hub.constants.HF_HUB_OFFLINE and not hub.try_to_load_from_cache(name, "config.json"):
        pytest.skip(f"{name} is not downloaded, and the hub is switched off")
    return name


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fresh results and workspaces hold NaN, so that a slot never written shows."""
    new_empty = torch.Tensor.new_empty

    def filled(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", filled)


@pytest.fixture
def launches(monkeypatch):
    """The work that was handed to Triton, one entry for each call."""
    launch = pytest.importorskip("attnreal_triton.ops.triton_kernels.launch")
    prepare, seen = launch.prepare, []

    def recorded(*args):
        seen.append(prepare(*args))
        return seen[-1]

    monkeypatch.setattr(launch, "prepare", recorded)
    return seen
