import pytest
import torch

import attnreal_triton as ar

from ..oracle import DEVICE, H, O, T, V, check, inputs

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


@hypothesis.given(st.data())
@hypothesis.settings(
    max_examples=12 if DEVICE == "cuda" else 60,  # on a GPU each case is a new compilation
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
def test_random_cases(backend, data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    batch, kv_heads, queries = draw(1, 2, 3), draw(1, 2), draw(1, 1, 2, 5, 33, 67)
    keys, prompt = data.draw(st.integers(1, 200)), data.draw(st.integers(0, 220))
    q, k, v = inputs(
        batch,
        kv_heads * draw(1, 2, 3),
        kv_heads,
        queries,
        keys,
        draw(8, 24, 64),
        None,
        torch.float16,
    )
    roles = torch.tensor(draw([H, T, V, O], [T, V, V], [H, V], [V, O]))
    layout = ar.TokenLayout(roles[torch.randint(len(roles), (draw(1, batch), prompt))])
    mask = draw(None, torch.rand(batch, 1, queries, keys, device=DEVICE) < 0.8)
    lengths = draw(None, torch.randint(keys + 1, (batch,), device=DEVICE))
    check(
        q, k, v, mask, is_causal=draw(False, True), layout=layout, key_lengths=lengths,
        alpha=draw(0.0, 0.3, 1.0), threshold=draw(0.0, 1.0, 3.0), backend=backend, moves=False,
    )  # fmt: skip
