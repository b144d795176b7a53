import importlib.util
import os

import pytest
import torch

from attnreal_triton.ops import recent

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from . import interpreter

    interpreter.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
torch.backends.cudnn.allow_tf32 = False  # vision towers convolve, and tests compare their results


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test, from the Ith")
    parser.addoption("--kernels", help="a file that gets each Triton variant; see offline_build.py")


def pytest_configure(config):
    if path := config.getoption("kernels"):
        from .ops import offline_build

        offline_build.note_variants(path)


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
    """The plan of each call that a Triton kernel ran."""
    launch = pytest.importorskip("attnreal_triton.ops.triton_kernels.launch")
    return recorded(launch, monkeypatch)


@pytest.fixture
def cpu_runs(monkeypatch):
    """The plan of each call that the CPU kernel ran."""
    pytest.importorskip("numba")
    from attnreal_triton.ops.cpu_kernel import launch

    return recorded(launch, monkeypatch)


def recorded(launch, monkeypatch):
    run, seen = launch.Plan.__call__, []
    monkeypatch.setattr(
        launch.Plan, "__call__", lambda plan, layer: seen.append(plan) or run(plan, layer)
    )
    return seen


@pytest.fixture(params=["torch", "triton", "cpu"])
def backend(request, poisoned_memory):
    """Each fast backend. A kernel's test fails if the kernel did not run."""
    name = request.param
    if name == "cpu" and torch.cuda.is_available():
        pytest.skip("the inputs are on a GPU")
    record = {"triton": "launches", "cpu": "cpu_runs"}.get(name)
    runs = record and request.getfixturevalue(record)
    yield name
    assert runs is None or runs, "no kernel ran"
