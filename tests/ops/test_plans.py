"""Layers share a plan, and a plan never outlives what it was made for."""

import gc
import weakref

import pytest
import torch

import attnreal_triton as ar
from attnreal_triton.ops import dispatch

from ..oracle import DEVICE, attend, check, image_layout, inputs


@pytest.fixture
def planned(monkeypatch):
    plan, backends = dispatch.plan, []

    def counted(call, backend, **options):
        backends.append(backend)
        return plan(call, backend, **options)

    monkeypatch.setattr(dispatch, "plan", counted)
    return backends


def test_the_layers_of_a_step_share_one_plan(backend, planned):
    mask, lengths = torch.rand(2, 1, 1, 150, device=DEVICE) < 0.8, torch.tensor([150, 120])
    settings = {"layout": image_layout(), "attn_mask": mask, "key_lengths": lengths}
    for _ in range(3):
        check(*inputs(), backend=backend, **settings)
    assert planned == [backend]


def test_edits_between_calls_are_seen(backend):
    q, k, v = inputs()
    mask = torch.ones(2, 1, 1, 150, dtype=torch.bool, device=DEVICE)
    lengths, alpha = torch.tensor([150, 120], device=DEVICE), torch.zeros(2, device=DEVICE).double()
    settings = {"layout": image_layout(), "attn_mask": mask, "key_lengths": lengths, "alpha": alpha}
    for tensor, value in ((mask[..., ::3], False), (lengths, 130), (alpha, 0.4)):
        before = attend(q, k, v, backend=backend, **settings)
        tensor.fill_(value)
        assert not torch.equal(check(q, k, v, backend=backend, **settings), before)
    if DEVICE == "cpu":
        lengths.fill_(151)
        with pytest.raises(ValueError, match="between 0 and 150"):
            attend(q, k, v, backend=backend, **settings)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_edited_block_table_is_seen(backend, dtype):
    q, pool = torch.randn(1, 1, 2, 8, device=DEVICE), torch.randn(2, 16, 2, 8, device=DEVICE)
    table = torch.zeros(1, 1, dtype=dtype, device=DEVICE)
    ar.attention_with_kvcache(q, pool, pool, block_table=table, backend=backend)
    out = ar.attention_with_kvcache(q, pool, pool, block_table=table.fill_(1), backend=backend)
    torch.testing.assert_close(out, ar.attention_with_kvcache(q, pool[1:], pool[1:]))


def test_a_later_layer_may_be_broadcast_misaligned_or_need_gradients(backend):
    layout = image_layout()
    for shift in (0, 0, 1):
        q, k, v = inputs()
        k = torch.randn(k.numel() + 1, device=DEVICE)[shift:][: k.numel()].view_as(k)
        check(q[:1], k, v, layout=layout, backend=backend)
    attend(q, k, v, layout=layout)
    assert attend(q.requires_grad_(), k, v, layout=layout).requires_grad


def test_a_plan_keeps_no_cache_alive(backend):
    q, k, v = inputs()
    attend(q, k, v, layout=image_layout(), backend=backend)
    cache = weakref.ref(k)
    del k
    gc.collect()
    assert cache() is None


def test_a_model_plans_once_for_each_step(planned):
    families = pytest.importorskip("tests.hf.families")
    model = families.model_of("llava")
    with ar.apply(model, ar.AttnReal([0.5])):
        model.generate(
            **families.prompt("llava", [families.ONE]), max_new_tokens=4, min_new_tokens=4
        )
    layers = model.config.text_config.num_hidden_layers
    assert layers > 1 and len(planned) in (4, layers + 3)  # a long prefill plans each layer
