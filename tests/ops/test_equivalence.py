"""Each backend against the float64 reference, over shapes, dtypes and features."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import attnreal_triton as ar

from ..oracle import (
    DEVICE,
    DTYPES,
    H,
    O,
    T,
    V,
    attend,
    check,
    image_layout,
    inputs,
)

# (queries, keys): one launch, split keys, a draft, tiled.
SIZES = [(1, 150), (1, 1100), (3, 150), (70, 150)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_dtypes(backend, dtype, queries, keys):
    q, k, v = inputs(batch=1, queries=queries, keys=keys, dtype=dtype)
    check(
        q, k, v, causal_lower_right(queries, keys), layout=image_layout(), alpha=0, backend=backend
    )


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 3), (20, 20), (80, 80), (96, 40), (192, 128), (256, 256)]
)
@pytest.mark.parametrize("queries", [1, 40])
def test_head_dims(backend, dim, value_dim, queries):
    q, k, v = inputs(1, 2, 1, queries, 150, dim, value_dim, torch.float16)
    check(q, k, v, layout=image_layout(), alpha=0, backend=backend)


@pytest.mark.parametrize("ratio", [1, 3, 6, 7, 20, 71])
@pytest.mark.parametrize("queries", [1, 6])
def test_gqa_ratios(backend, ratio, queries):
    q, k, v = inputs(1, 2 * ratio, 2, queries, dtype=torch.float16)
    check(q, k, v, layout=image_layout(), backend=backend)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_settings_per_sequence(backend, queries, keys):
    q, k, v = inputs(3, 2, 1, queries, keys, dtype=torch.float16)
    alpha, threshold = torch.tensor([[0.0, 1.0, 0.6], [0.5, 1.0, 2.0]], device=DEVICE)
    check(q, k, v, layout=image_layout(), alpha=alpha, threshold=threshold, backend=backend)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
@pytest.mark.parametrize("kind", ["bool", "float", "half"])
@pytest.mark.parametrize("per_row", [False, True])
def test_masks(backend, queries, keys, kind, per_row):
    q, k, v = inputs(2, 2, 1, queries, keys, dtype=torch.float16)
    mask = torch.rand((2, queries, keys) if per_row else (2, 1, 1, keys), device=DEVICE) < 0.7
    if kind != "bool":
        dtype = torch.float32 if kind == "float" else torch.float16
        floor = -math.inf if per_row else torch.finfo(dtype).min
        mask = torch.randn_like(mask, dtype=dtype).masked_fill(~mask, floor)
    check(q, k, v, mask, layout=image_layout(), alpha=0, backend=backend)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("excluded", [-8192, -1e4, -1e9])
def test_a_very_negative_mask_excludes_as_false_does(backend, queries, excluded):
    q, k, v = inputs(1, queries=queries)
    kept = torch.rand(150, device=DEVICE) < 0.6
    common = {"layout": image_layout(), "alpha": 0}
    expected = attend(q, k, v, kept, backend="reference", **common)
    for name in (backend, "reference", "auto"):
        found = attend(q, k, v, torch.where(kept, 0.0, excluded), backend=name, **common)
        assert_close(found, expected)
    faint = attend(q, k, v, torch.where(kept, 0.0, -8000), backend=backend, **common)
    assert (faint - expected).abs().max() > 0.01  # those visual keys still get their share


def test_without_a_layout_a_very_negative_mask_is_only_a_bias(backend):
    q, k, v = inputs(kv_heads=4)
    mask = torch.full((150,), -8192.0, device=DEVICE)
    found = ar.scaled_dot_product_attention(q, k, v, mask, backend=backend)
    assert_close(found, ar.scaled_dot_product_attention(q, k, v), atol=1e-3, rtol=0)


@pytest.mark.parametrize("softcap", [math.inf, 1e39, None])
def test_a_cap_that_no_score_can_reach_is_no_cap(backend, softcap):
    q, k, v = inputs(1)
    common = {"layout": image_layout(), "alpha": 0.5, "backend": backend}
    assert torch.equal(attend(q, k, v, softcap=softcap, **common), attend(q, k, v, **common))
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    outs = [ar.attention_with_kvcache(q, k, v, softcap=cap, **common) for cap in (softcap, 0)]
    assert torch.equal(*outs)


@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (130, 200), (200, 130)])
@pytest.mark.parametrize("corner", ["top left", "bottom right"])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causality(backend, queries, keys, corner):
    q, k, v = inputs(1, 2, 1, queries, keys, dtype=torch.float16)
    mask = causal_lower_right(queries, keys) if corner == "bottom right" else None
    check(q, k, v, mask, is_causal=mask is None, layout=image_layout(60), backend=backend)


def test_the_image_leaves_a_sliding_window(backend):
    q, k, v = inputs(1, queries=150, dtype=torch.float16)
    window = torch.ones(150, 150, dtype=torch.bool, device=DEVICE).triu(-40)
    check(q, k, v, window, is_causal=True, layout=image_layout(60), backend=backend)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_a_later_turn_brings_another_image(backend, queries, keys):
    roles = [[T] * 5 + [V] * 70 + [O] * 20 + [T] * 5 + [V] * 40, [H] * 9 + [O] * 91 + [V] * 40]
    q, k, v = inputs(2, 2, 1, queries, keys, dtype=torch.float16)
    layout = ar.TokenLayout(torch.tensor(roles))
    check(q, k, v, causal_lower_right(queries, keys), layout=layout, backend=backend)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
@pytest.mark.parametrize("feature", ["softcap", "wide softcap", "sink_logits", "visual_boost"])
def test_score_features(backend, queries, keys, feature):
    q, k, v = inputs(1, queries=queries, keys=keys)
    value = {"softcap": 1.5, "wide softcap": 50.0, "visual_boost": 0.3}.get(feature)
    value = value or torch.tensor([-3.0, 0.0, 3.0, 9.0], device=DEVICE)
    check(q, k, v, layout=image_layout(), backend=backend, **{feature.split()[-1]: value})


@pytest.mark.parametrize(
    ("copies", "heads", "queries"), [(5, 2, 1), (8, 14, 1), (2, 4, 3), (2, 4, 40)]
)
@pytest.mark.parametrize("roles_for", ["all", "each prompt", "each sequence"])
def test_a_shared_prefix(backend, copies, heads, queries, roles_for):
    batch = 2 * copies
    q, k, v = inputs(batch, heads, 2, queries, 60, dtype=torch.float16)
    prefix = inputs(2, keys=140, dtype=torch.float16)[1:]
    rows = {"all": 1, "each prompt": 2, "each sequence": batch}[roles_for]
    layout = image_layout(150).hide(torch.rand(rows, 150) < 0.2)
    check(
        q, k, v, causal_lower_right(queries, 200), layout=layout, prefix=prefix, backend=backend,
        alpha=torch.rand(batch, device=DEVICE) / 2, threshold=torch.rand(batch, device=DEVICE) * 2,
    )  # fmt: skip


@pytest.mark.parametrize("own_keys", [0, 30])
def test_a_prefix_may_hold_output_keys_and_take_a_mask(backend, own_keys):
    q, k, v = inputs(4, keys=own_keys)
    prefix = inputs(2, keys=140)[1:]
    mask = torch.rand(4, 1, 1, 140 + own_keys, device=DEVICE) < 0.8
    for prompt in (100, 140):
        moves = prompt < 140 + own_keys
        check(
            q, k, v, mask, layout=image_layout(prompt), prefix=prefix, backend=backend, moves=moves
        )


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 300])
def test_alpha_one_matches_flash_attn(queries, launches):
    flash_attn = pytest.importorskip("flash_attn")
    q, k, v = inputs(queries=queries, keys=300, dim=128, dtype=torch.float16)
    mask = causal_lower_right(queries, 300)
    out = check(q, k, v, mask, layout=image_layout(), alpha=1, backend="triton", moves=False)
    theirs = flash_attn.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=True)
    torch.testing.assert_close(out, theirs.transpose(1, 2), atol=2e-3, rtol=2e-3)
    assert launches


@pytest.mark.parametrize("queries", [1, 40])
def test_float32_with_the_image_of_llava(backend, queries):
    q, k, v = inputs(1, 2, 2, queries, 752, 128)
    layout = ar.TokenLayout.from_spans((35, 611), 624)
    check(q, k, v, causal_lower_right(queries, 752), layout=layout, backend=backend)


@pytest.mark.parametrize("feature", ["mask by head", "sink logits", "many queries"])
def test_a_long_tail_with_an_image_in_it(backend, feature):
    queries = 20 if feature == "many queries" else 2
    q, k, v = inputs(1, 2, 1, queries, 1100, 64, dtype=torch.float16)
    layout = ar.TokenLayout(torch.tensor([[T] * 5 + [V] * 70 + [O] * 600 + [V] * 90 + [H] * 9]))
    options = {
        "mask by head": {"attn_mask": torch.rand(2, queries, 1100, device=DEVICE) < 0.7},
        "sink logits": {"sink_logits": torch.tensor([-2.0, 6.0], device=DEVICE)},
        "many queries": {"attn_mask": causal_lower_right(queries, 1100)},
    }
    check(q, k, v, layout=layout, alpha=0, backend=backend, **options[feature])


def test_a_long_cache_in_half_precision(backend):
    q, k, v = inputs(1, 2, 1, keys=9000, dim=128, dtype=torch.float16)
    check(q, k, v, layout=image_layout(), alpha=0, backend=backend)
