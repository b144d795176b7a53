import pytest


@pytest.fixture(params=["torch", "triton"])
def backend(request, poisoned_memory):
    """Each fast backend. A Triton test fails if no kernel was launched."""
    if request.param == "torch":
        yield "torch"
    else:
        launches = request.getfixturevalue("launches")
        yield "triton"
        assert launches, "no kernel ran"
