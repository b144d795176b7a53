import pytest

from ..oracle import DEVICE


@pytest.fixture(params=["torch", "triton", "cpu"])
def backend(request, poisoned_memory):
    """Each fast backend. A kernel's test fails if the kernel did not run."""
    name = request.param
    if name == "cpu" and DEVICE != "cpu":
        pytest.skip("the inputs are on a GPU")
    record = {"triton": "launches", "cpu": "cpu_runs"}.get(name)
    runs = record and request.getfixturevalue(record)
    yield name
    assert runs is None or runs, "no kernel ran"
