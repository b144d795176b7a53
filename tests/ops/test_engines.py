"""Paged, ragged and packed caches: each request must equal the dense call on its own keys."""

import itertools
import math

import numpy
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.ops import checks

from ..oracle import DEVICE, assert_right, call_of, image_layout, inputs

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")
LENGTHS, ALPHAS = [150, 0, 97, 300], [0.0, 0.5, 0.3, 0.1]


def requests(queries, lengths=LENGTHS):
    def random(length, heads):
        return torch.randn(length, heads, 32, dtype=torch.float16, device=DEVICE)

    return [
        (random(m, 6), random(n, 2), random(n, 2)) for m, n in zip(queries, lengths, strict=True)
    ]


def method():
    roles = torch.cat([image_layout(prompt).key_roles(100) for prompt in (100, 50, 60, 80)])
    layout = ar.TokenLayout(roles).hide(torch.rand(4, 100) < 0.1)
    return {"layout": layout, "alpha": torch.tensor(ALPHAS, device=DEVICE), "causal": True}


def dense(rows, capacity):
    cache = rows[0].new_full((len(rows), capacity, *rows[0].shape[1:]), math.nan)
    for index, row in enumerate(rows):
        cache[index, : len(row)] = row
    return cache


def paged(all_requests, size, capacity):
    keys, values = (dense([one[part] for one in all_requests], capacity) for part in (1, 2))
    order = torch.randperm(4 * capacity // size, device=DEVICE)
    return *(cache.view(-1, size, 2, 32)[order] for cache in (keys, values)), order.argsort().view(
        4, -1
    ).int()


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def assert_each_right(outs, all_requests, layout):
    for index, (out, request) in enumerate(zip(outs, all_requests, strict=True)):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in request)
        if not q.shape[2] or not k.shape[2]:
            assert not out.any()
            continue
        own = ar.TokenLayout(layout.roles[index : index + 1])
        call = call_of(
            q, k, v, causal_lower_right(q.shape[2], k.shape[2]), layout=own, alpha=ALPHAS[index]
        )
        assert_right(out.transpose(0, 1)[None], call)


@pytest.mark.parametrize(
    ("page", "capacity"), [(None, 320), (16, 320), (16, 1280), (256, 512), (48, 336), (768, 768)]
)
@pytest.mark.parametrize("queries", [1, 4, 20])
def test_ragged_and_paged_caches(backend, page, capacity, queries):
    all_requests, settings = requests([queries] * 4), method()
    q = torch.stack([one[0] for one in all_requests])
    if page:
        *caches, table = paged(all_requests, page, capacity)
        unused = torch.arange(0, capacity, page, device=DEVICE) >= integers(LENGTHS)[:, None]
        settings["block_table"] = table.masked_fill(unused, 2**30)
    else:
        caches = [dense([one[part] for one in all_requests], capacity) for part in (1, 2)]
    out = ar.attention_with_kvcache(
        q, *caches, cache_seqlens=integers(LENGTHS), backend=backend, **settings
    )
    assert out.is_contiguous()
    assert_each_right(out, all_requests, settings["layout"])


@pytest.mark.parametrize("page", [None, 16])
def test_new_keys_are_appended_in_place(backend, page):
    lengths = [150, 3, 97, 300]
    all_requests, settings = requests([3] * 4, lengths), method()
    earlier = [(q, k[:-3], v[:-3]) for q, k, v in all_requests]
    if page:
        *caches, settings["block_table"] = paged(earlier, page, 320)
    else:
        caches = [dense([one[part] for one in earlier], 320) for part in (1, 2)]
    q, k, v = (torch.stack([one[part][-3:] for one in all_requests]) for part in range(3))
    out = ar.attention_with_kvcache(
        q, *caches, k, v, cache_seqlens=integers(lengths) - 3, backend=backend, **settings
    )
    again = ar.attention_with_kvcache(
        q, *caches, cache_seqlens=integers(lengths), backend="reference", **settings
    )
    assert_close(out, again, atol=2e-3, rtol=0)
    assert_each_right(out[:1], all_requests[:1], settings["layout"])


@pytest.mark.parametrize("page", [None, 32])
@pytest.mark.parametrize("queries", [[150, 2, 0, 33], [1, 1, 3, 1]])
def test_packed_queries(backend, page, queries):
    all_requests, settings = requests(queries), method()
    q, k, v = (torch.cat(parts) for parts in zip(*all_requests, strict=True))
    if page:
        k, v, settings["block_table"] = paged(all_requests, page, 320)
    starts = [integers(itertools.accumulate(counts, initial=0)) for counts in (queries, LENGTHS)]
    out = ar.attention_varlen(q, k, v, *starts, max(queries), 300, backend=backend, **settings)
    assert_each_right(out.split(queries), all_requests, settings["layout"])


def test_a_cache_may_have_spare_rows_and_indices_may_be_lists(backend):
    all_requests, settings = requests([1] * 4), {**method(), "backend": backend}
    q = torch.stack([one[0] for one in all_requests])
    caches = [dense([one[part] for one in all_requests * 2], 320) for part in (1, 2)]
    out = ar.attention_with_kvcache(q, *caches, cache_seqlens=LENGTHS, **settings)
    assert_each_right(out, all_requests, settings["layout"])
    *pools, table = paged(all_requests, 64, 320)
    settings["block_table"] = table.tolist()
    out = ar.attention_with_kvcache(q, *pools, cache_seqlens=numpy.array(LENGTHS), **settings)
    assert_each_right(out, all_requests, settings["layout"])
    starts = list(itertools.accumulate(LENGTHS, initial=0))
    out = ar.attention_varlen(
        q[:, 0], *pools, [0, 1, 2, 3, 4], starts, numpy.int64(1), 300, **settings
    )
    assert_each_right(out[:, None], all_requests, settings["layout"])


@pytest.mark.parametrize("entry", [-1, -2, 3, 2**31 - 1, 2**32])
@pytest.mark.parametrize("all_idle", [False, True])
def test_an_idle_row_writes_nothing_and_gives_zeros(backend, entry, all_idle):
    pools, (q, k, v) = (
        torch.randn(2, 3, 16, 2, 8, device=DEVICE),
        torch.randn(3, 3, 1, 2, 8).to(DEVICE),
    )
    table = torch.tensor([[entry], [entry if all_idle else 2], [entry]], device=DEVICE)
    expected = pools.clone()
    if not all_idle:
        expected[:, 2, 5] = torch.stack([k[1, 0], v[1, 0]])
    out = ar.attention_with_kvcache(
        q, *pools, k, v, cache_seqlens=integers([5, 5, 0]), block_table=table, backend=backend
    )
    assert torch.equal(pools, expected)
    assert out.flatten(1).any(1).tolist() == [False, not all_idle, False]


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_on_a_missing_page_are_hidden(backend, queries):
    q, k, v = inputs(1, queries=queries, keys=160)
    pools = [tensor[0].transpose(0, 1).unflatten(0, (10, 16)) for tensor in (k, v)]
    table = integers([-1, 1, 2, 99, 4, 5, 6, -7, 8, 9])[None]
    out = ar.attention_with_kvcache(
        q.transpose(1, 2), *pools, block_table=table, layout=image_layout(), alpha=0.5,
        backend=backend,
    )  # fmt: skip
    exists = ((table >= 0) & (table < 10)).repeat_interleave(16)
    assert_right(out.transpose(1, 2), call_of(q, k, v, exists, layout=image_layout()))


@pytest.mark.parametrize("longest", [2, 40])
def test_packed_rows_outside_every_sequence_are_zeros(backend, longest):
    q, k = torch.randn(2, 50, 2, 16, device=DEVICE)
    out = ar.attention_varlen(q, k, k, [3, 5, 7], [0, 20, 30], longest, 20, backend=backend)
    assert out.flatten(1).any(1).nonzero().flatten().tolist() == [3, 4, 5, 6]


WILD = [-(2**31), -70, -1, 0, 3, 40, 70, 2**31 - 1]


@pytest.mark.parametrize("kind", ["lengths", "pages", "packed"])
def test_no_index_leads_outside_the_tensors(backend, kind, monkeypatch):
    """On a GPU, and in a compiled graph, nothing reads the indices before the kernel does."""
    monkeypatch.setattr(checks, "is_readable", lambda _: False)

    def wild(*shape):
        return integers(WILD)[torch.randint(len(WILD), shape)]

    def moated(*shape):
        memory = torch.full((3, 100, *shape), math.nan, device=DEVICE)
        return memory, memory[1, 50].normal_()

    for _ in range(12):
        (memory, k), (_, q) = moated(4, 16, 2, 8), moated(4, 1, 2, 8)
        if kind == "packed":
            k = k.flatten(0, 1)
            out = ar.attention_varlen(q[:, 0], k, k, wild(3), wild(3), 2, 50, backend=backend)
        else:
            table = wild(4, 3) if kind == "pages" else None
            out = ar.attention_with_kvcache(
                q, k, k, q, q, cache_seqlens=wild(4), block_table=table, backend=backend
            )
        assert out.isfinite().all() and memory.isfinite().sum() == k.numel()


def test_without_a_layout_it_is_plain_and_compiles():
    q, cache = torch.randn(2, 1, 4, 16, device=DEVICE), torch.randn(2, 32, 4, 16, device=DEVICE)
    used = cache[:, :20].transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), used, used)
    compiled = torch.compile(ar.attention_with_kvcache, fullgraph=True, backend="aot_eager")
    for function in (ar.attention_with_kvcache, compiled):
        out = function(q, cache, cache, cache_seqlens=20, window_size=(-1, -1), num_splits=0)
        assert_close(out.transpose(1, 2), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_size": (128, 0)}, "window_size is not supported"),
        ({"rotary_cos": torch.ones(2)}, "rotary_cos is not supported"),
        ({"return_softmax_lse": True}, "return_softmax_lse is not supported"),
        ({"windows": 1}, "unknown argument 'windows'"),
        ({"block_table": [[0], [1], [0]]}, r"block_table has shape \[3, 1\]"),
        ({"block_table": [[0], [1, 0]]}, "block_table must be a tensor, or lists"),
        ({"cache_seqlens": torch.tensor([2**32 + 1, 1])}, "between 0 and 24"),
        ({"cache_seqlens": 25}, "between 0 and 24"),
        ({"alpha": 0.5}, "needs a layout"),
        ({"k": torch.ones(2, 1, 4, 16)}, "give k, v and cache_seqlens"),
    ],
)
def test_what_we_lack_is_refused_by_name(arguments, message):
    cache = torch.randn(2, 24, 4, 16)
    with pytest.raises((ValueError, TypeError), match=message):
        ar.attention_with_kvcache(torch.randn(2, 1, 4, 16), cache, cache, **arguments)
