import os

import pytest
import torch

from attnreal_triton.ops import recent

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
    recent.forget()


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

    def poisoned(allocate):
        def filled(self, *args, **kwargs):
            tensor = allocate(self, *args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return filled

    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))


@pytest.fixture
def launches(monkeypatch):
    """The work that was handed to Triton, one entry for each call."""
    launch = pytest.importorskip("attnreal_triton.ops.triton_kernels.launch")
    work, seen = launch.Plan.work, []

    def recorded(plan, layer, *stream):
        made = work(plan, layer, *stream)
        seen.extend([made] if stream else [])  # with none it is only for compiling
        return made

    monkeypatch.setattr(launch.Plan, "work", recorded)
    return seen


@pytest.fixture
def cpu_runs(monkeypatch):
    """The plan of each call that the CPU kernel ran."""
    pytest.importorskip("numba")
    from attnreal_triton.ops.cpu_kernel import launch

    run, seen = launch.Plan.__call__, []
    monkeypatch.setattr(
        launch.Plan, "__call__", lambda plan, layer: seen.append(plan) or run(plan, layer)
    )
    return seen
