"""Faults that other attention kernels have shipped."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import attnreal_triton as ar

from ..oracle import DEVICE, assert_right, attend, call_of, check, image_layout, inputs


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("queries", [1, 40])
def test_offsets_past_two_to_the_31(axis, queries, backend):
    if DEVICE == "cpu" and axis == 2 and backend == "triton":
        attend(*inputs(keys=4), layout=image_layout(2), backend=backend)
        pytest.skip("the interpreter types a small stride as 32-bit; see test_build.py")
    q, k, v = inputs(3, 3, 3, queries, 130, 16, dtype=torch.float16)
    strides = list(k.stride())
    strides[axis] = 2**25 if axis == 2 else 2**30 + 2**20
    spread = torch.empty_strided(k.shape, strides, dtype=k.dtype, device=DEVICE)  # mostly untouched
    check(q, spread.copy_(k), v, layout=image_layout(), alpha=0, backend=backend)


def test_batch_times_heads_past_65535(launches):
    q, k, v = inputs(2100, 32, 32, keys=8, dim=16, dtype=torch.float16)
    if DEVICE == "cuda":
        check(q, k, v, layout=image_layout(4), backend="triton")
    else:  # too slow to interpret; the launcher only has the first axis, which goes to 2**31
        from attnreal_triton.ops.triton_kernels import launch, settings

        launches.append(launch.Plan(call_of(q, k, v, layout=image_layout(4)), -1, settings.A100))
    assert [programs for _, programs in launches[0].launches] == [67200]


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (1, 1100), (40, 300)])
def test_the_first_tiles_are_all_masked(backend, queries, keys):
    q, k, v = inputs(1, queries=queries, keys=keys, dtype=torch.float16)
    leading = torch.arange(keys) < 200
    check(q, k, v, ~leading.to(DEVICE), layout=image_layout(260), alpha=0, backend=backend)
    check(q, k, v, layout=image_layout(260).hide(leading[None, :260]), alpha=0, backend=backend)


@pytest.mark.parametrize(("queries", "capacity"), [(1, 160), (1, 1100), (4, 200), (40, 200)])
def test_capacity_unused_slots_and_empty_rows(backend, queries, capacity):
    q, k, v = inputs(3, 2, 1, queries, capacity)
    lengths = torch.tensor([150, 0, 120], device=DEVICE)
    unused = (torch.arange(capacity, device=DEVICE) >= lengths[:, None]).view(3, 1, -1, 1)
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    common = {"layout": image_layout(), "backend": backend}
    out = check(q, k, v, causal_lower_right(queries, capacity), key_lengths=lengths, **common)
    assert not out[1].any()
    exact = attend(
        q[:1], k[:1, :, :150], v[:1, :, :150], causal_lower_right(queries, 150), **common
    )
    assert_close(out[:1], exact)


@pytest.mark.parametrize("queries", [6, 40])
def test_slots_past_a_causal_prefill_may_hold_anything(backend, queries):
    q, k, v = inputs(1, queries=queries, keys=200)
    expected = attend(q, k, v, is_causal=True, layout=image_layout(3), backend="reference")
    k[:, :, queries:] = v[:, :, queries:] = math.nan
    assert_close(attend(q, k, v, is_causal=True, layout=image_layout(3), backend=backend), expected)


VIEWS = {
    "tokens outside heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "dim outside tokens": lambda x: x.mT.contiguous().mT,
    "every other dim": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "part of a cache": lambda x: torch.nn.functional.pad(x, (0, 0, 0, 9))[:, :, :-9],
    "expanded batch": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("queries", [1, 40])
def test_views(backend, view, queries):
    q, k, v = map(VIEWS[view], inputs(queries=queries, dtype=torch.float16))
    check(q, k, v, layout=image_layout(), backend=backend)


def test_a_growing_length_needs_no_new_kernel(launches):
    for keys in (101, 112, 128, 129, 1025, 1040, 1400):
        attend(
            *inputs(1, 1, 1, keys=keys, dtype=torch.float16),
            layout=image_layout(),
            backend="triton",
        )
    assert len({id(work.kernels) for work in launches}) == 1
    assert {len(work.launches) for work in launches} == {1, 2, 3}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(launches):
    q, k, v = (tensor.to("cuda:1") for tensor in inputs())
    check(q, k, v, layout=image_layout(), backend="triton")
    assert launches and torch.cuda.current_device() == 0


@pytest.mark.parametrize("queries", [1, 40])
def test_scores_are_not_held_in_half_precision(backend, queries):
    q, k, v = inputs(queries=queries, dtype=torch.float16)
    q[..., 0], k[..., 0] = 256, 512  # every raw score is past float16's range
    out = attend(q, k, v, layout=image_layout(), threshold=0.0, backend=backend)
    q[..., 0] = 0  # the same softmax
    expected = attend(q, k, v, layout=image_layout(), threshold=0.0, backend="reference")
    assert_close(out, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("queries", [1, 40])
def test_float32_is_not_tf32(queries, backend):
    q, k, v = inputs(queries=queries, dim=128)
    check(q, k, v, layout=image_layout(), backend=backend)


def test_the_threshold_uses_the_final_normaliser(backend):
    """Early output keys look like sinks until the last key takes nearly all the weight."""
    q, k, v = inputs(1, 1, 1, keys=1200, dim=16)
    q.fill_(1), k.zero_()
    k[:, :, 100:600], k[:, :, -1] = 0.5, 2.5
    check(q, k, v, layout=image_layout(), backend=backend)


def test_a_faint_share_survives_half_precision(backend):
    """Spread over thousands of visual keys, the recycled weight is below float16's range."""
    q, k, v = inputs(1, 1, 1, 40, 3001, 16, dtype=torch.float16)
    q.fill_(1), k.fill_(-5), v.zero_()
    k[:, :, 0], k[:, :, -1], v[:, :, 1:3000] = 0, -2.5, 1000
    layout = ar.TokenLayout.from_spans((1, 3000), 3000)
    out = attend(q, k, v, layout=layout, threshold=0.0, backend=backend)
    assert_close(
        out, attend(q, k, v, layout=layout, threshold=0.0, backend="reference"), atol=0.007, rtol=0
    )
    assert out.min() > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(1, 1, 700), (1, 1, 9000), (40, 1, 2000), (2, 500, 1200)]
)
def test_repeats_are_bit_identical(batch, queries, keys, launches):
    q, k, v = inputs(batch, 28, 4, queries, keys, 128, dtype=torch.float16)
    first = check(q, k, v, layout=image_layout(624), alpha=0, backend="triton")
    for _ in range(300):
        assert torch.equal(attend(q, k, v, layout=image_layout(624), alpha=0), first)
        assert launches.pop()


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True])
def test_a_cuda_graph_replays_at_growing_lengths(shared, launches):
    q, k, v = inputs(4, 8, 2, keys=2000, dim=128, dtype=torch.float16)
    prefix = inputs(2, keys=100, dim=128, dtype=torch.float16)[1:] if shared else None
    lengths = torch.full((4,), 110, dtype=torch.int32, device=DEVICE)
    settings = {"layout": image_layout(), "key_lengths": lengths, "prefix": prefix}
    attend(q, k, v, **settings)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, k, v, **settings)
    for length in (130, 256, 257, 1999):
        lengths.fill_(length)
        graph.replay()
        assert_right(out, call_of(q, k, v, **settings))
    assert len(launches) == 2
