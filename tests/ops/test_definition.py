"""The reference against figures worked by hand, and the special cases on every backend."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import attnreal_triton as ar

from ..oracle import DEVICE, H, O, T, V, attend, check, image_layout, inputs


def weights_of(probabilities, roles, backend, **kwargs):
    """With the identity for V, the result is the weights."""
    count = len(probabilities)
    key = torch.tensor(probabilities, device=DEVICE).log().view(1, 1, count, 1)
    value = torch.eye(count, device=DEVICE)[None, None]
    layout = ar.TokenLayout(torch.tensor([roles]))
    query = torch.ones(1, 1, 1, 1, device=DEVICE)
    return attend(query, key, value, layout=layout, backend=backend, **kwargs).flatten().tolist()


WORKED = [
    ({}, [0.2, 0.2, 0.2, 0, 0.3, 0.1]),
    ({"alpha": 0.0}, [0.2, 0.35, 0.35, 0, 0, 0.1]),
    ({"threshold": 0.0}, [0.2, 0.225, 0.225, 0, 0.3, 0.05]),
    ({"threshold": 3.1}, [0.2, 0.05, 0.05, 0, 0.6, 0.1]),
    ({"threshold": 2.9}, [0.2, 0.2, 0.2, 0, 0.3, 0.1]),
    ({"threshold": math.inf}, [0.2, 0.05, 0.05, 0, 0.6, 0.1]),
]


@pytest.mark.parametrize(("settings", "expected"), WORKED)
def test_worked_example(backend, settings, expected):
    for name in ("reference", backend):
        found = weights_of([0.2, 0.05, 0.05, 0.9, 0.6, 0.1], [T, V, V, H, O], name, **settings)
        assert found == pytest.approx(expected, abs=1e-6)


def test_worked_example_with_a_sink_logit_and_a_boost(backend):
    logit = torch.zeros(1, device=DEVICE)  # as heavy as all the keys together
    for name in ("reference", backend):
        found = weights_of([0.1, 0.1, 0.8], [T, V], name, sink_logits=logit)
        assert found == pytest.approx([0.05, 0.25, 0.2], abs=1e-6)
        found = weights_of([0.25, 0.25, 0.25], [T, V], name, visual_boost=0.5)
        assert found == pytest.approx([0.25, 0.5, 0.25], abs=1e-6)


@pytest.mark.parametrize("queries", [1, 70])
def test_without_visual_keys_attention_is_plain(backend, queries):
    q, k, v = inputs(queries=queries)
    roles = torch.tensor([[T] * 100, [T] * 50 + [V] * 50])
    out = check(q, k, v, layout=ar.TokenLayout(roles), backend=backend)
    assert_close(out[0], F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0])


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("excluded", [False, -math.inf, torch.finfo(torch.float32).min])
def test_a_row_that_sees_nothing_is_zero(backend, queries, excluded):
    q, k, v = inputs(queries=queries)
    mask = torch.full((2, 1, 1, 150), True if excluded is False else 0.0, device=DEVICE)
    mask[0] = excluded
    assert not check(q, k, v, mask, layout=image_layout(), backend=backend)[0].any()
    assert not attend(q, k, v, mask, layout=image_layout(), alpha=1)[0].any()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("keys", [107, 333, 1201])
@pytest.mark.parametrize("score", [0.0, 0.37, -21.3, 55.1])
def test_ties_are_not_sinks(backend, queries, keys, score):
    q, k, v = inputs(batch=1, heads=1, kv_heads=1, queries=queries, keys=keys, dim=16)
    out = attend(q.fill_(0.25), k.fill_(score), v, layout=image_layout(), alpha=0, backend=backend)
    assert_close(out, v.mean(2, keepdim=True).expand_as(out))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_lies_under_a_hidden_key_never_matters(backend, queries, poison):
    q, k, v = inputs(queries=queries)
    hidden = torch.rand(2, 140) < 0.3
    layout = ar.TokenLayout(image_layout().key_roles(140)).hide(hidden)
    under = F.pad(hidden, (0, 10)).view(2, 1, 150, 1).to(DEVICE)
    k, v = k.masked_fill(under, poison), v.masked_fill(under, poison)
    check(q, k, v, layout=layout, backend=backend)
    check(q, k, v, layout=layout, alpha=1, backend=backend, moves=False)


@pytest.mark.parametrize("queries", [1, 150])
def test_alpha_one_is_plain_attention(backend, queries):
    q, k, v = inputs(queries=queries)
    causal = queries > 1
    out = attend(q, k, v, is_causal=causal, layout=image_layout(), alpha=1, backend=backend)
    assert_close(out, F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True))


def test_a_padded_row_equals_the_row_alone(backend):
    q, k, v = inputs(batch=1)
    padded = ar.TokenLayout(F.pad(image_layout().roles, (37, 0), value=H))
    wide_k, wide_v = (F.pad(tensor, (0, 0, 37, 0), value=3.0) for tensor in (k, v))
    alone = check(q, k, v, layout=image_layout(), backend=backend)
    assert_close(attend(q, wide_k, wide_v, layout=padded, backend=backend), alone)


def test_teacher_forcing_equals_decoding(backend):
    q, k, v = inputs(batch=1, queries=110, keys=110)
    whole = check(q, k, v, is_causal=True, layout=image_layout(), backend=backend)
    for end in (100, 101, 105, 110):
        step = attend(
            q[:, :, end - 1 : end], k[:, :, :end], v[:, :, :end],
            layout=image_layout(), backend=backend,
        )  # fmt: skip
        assert_close(step, whole[:, :, end - 1 : end])
