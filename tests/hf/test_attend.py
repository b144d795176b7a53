"""Attend: each mapping from patches to tokens is proved against the model's own features."""

import math

import numpy
import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf import vision
from attnreal_triton.hf.request import Request
from attnreal_triton.hf.vision import Tower
from attnreal_triton.methods.enar import Impression
from attnreal_triton.methods.enar.attend import per_token

from .families import (
    BLIPS,
    FAMILIES,
    IMAGE,
    Image,
    build,
    image_features,
    images_of,
    model_of,
    picture,
    processor_of,
    prompt,
)  # fmt: skip

MAPPED = [name for name in FAMILIES if name not in (*BLIPS, "llava with a window", "paligemma2")]
SIZES = [(48, 24), (24, 56), (32, 32)]


def planted(size):
    """(a flat picture, the same with a patch off its centre, the patch's mask)"""
    flat = numpy.full((size[1], size[0], 3), 60, "uint8")
    mask = numpy.zeros(flat.shape[:2], bool)
    top, left = size[1] // 2 + 1, size[0] // 2 - 7
    mask[top : top + 6, left : left + 6] = True
    odd = numpy.where(mask[..., None], 250, flat).astype("uint8")
    return Image.fromarray(flat), Image.fromarray(odd), torch.from_numpy(mask)


def local_model(name):
    """With its tower's attention outputs zeroed, each token depends on its own patches alone."""
    model = build(name)
    for attention in Tower(model).attentions:
        output = [part for part in attention.children() if isinstance(part, torch.nn.Linear)][-1]
        for weight in output.parameters():
            torch.nn.init.zeros_(weight)
    return model


def changed_tokens(name, model, one, other):
    features = [
        torch.cat(image_features(name, prompt(name, [[item, 2]]), model)) for item in (one, other)
    ]
    return ((features[0] - features[1]).abs().amax(1) > 1e-5).cpu()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", MAPPED)
def test_a_planted_patch_is_found_in_its_own_tokens(name, size, monkeypatch):
    model, (flat, odd, mask) = local_model(name), planted(size)
    truth = changed_tokens(name, model, flat, odd)
    assert 0 < truth.float().mean() < 0.8

    inputs, images = prompt(name, [[odd, 2]]), images_of(name, [[odd]])
    visual = (inputs["input_ids"] == IMAGE).cpu()
    cover = per_token(Request(model, processor_of(name), inputs, images), [mask])[
        visual
    ].nan_to_num(0)
    assert (cover > 0.02).any() and truth[cover > 0.02].all()
    assert (cover[~truth] < 0.02).all()

    # Scored by its own key alone, a patch differs from its impression only where it was planted.
    def own_key(query, key, mask, scale, has_cls):
        return key[:, :, int(has_cls) :].sum((1, 3))

    monkeypatch.setattr(vision, "_patch_scores", own_key)
    attend = ar.Attend("difference", layer=0, share=0.001)
    choice = attend(model, inputs, images, processor_of(name), lambda _: Impression(flat, mask))
    assert torch.equal(choice.attention[visual] > 1e-6, truth)
    assert choice.tokens.sum() == 1 and truth[choice.tokens.cpu()[visual]].all()


@pytest.mark.parametrize("name", MAPPED)
def test_a_batch_equals_each_row_alone(name):
    rows = [[2, picture(0, (48, 24)), 3], [4], [picture(1, (20, 20)), 1, picture(2, (24, 56)), 1]]
    attend = ar.Attend("saliency", layer=1)
    inputs = prompt(name, rows)
    together = attend(model_of(name), inputs)
    assert (
        not together.tokens[1].any()
        and not (together.tokens & (inputs["input_ids"] != IMAGE)).any()
    )
    for index in (0, 2):
        alone = attend(model_of(name), prompt(name, [rows[index]]))
        width = alone.tokens.shape[1]
        assert_close(together.attention[index, -width:], alone.attention[0], equal_nan=True)
        assert alone.tokens.sum() == math.ceil(alone.attention.isfinite().sum() / 10)


@pytest.mark.parametrize(("name", "tower"), [("llava", "cls"), ("paligemma", "received")])
def test_one_layer_is_read_and_later_ones_never_run(name, tower):
    model, inputs = build(name), prompt(name, [[picture(0), 2]])
    attentions, ran = Tower(model).attentions, []
    attentions[2].register_forward_pre_hook(lambda *_: ran.append(True))
    found = ar.Attend("saliency", layer=1)(model, inputs).attention[0, :16]
    assert not ran and attentions[1].config is attentions[0].config

    model.set_attn_implementation("eager")
    weights = model.model.vision_tower(inputs["pixel_values"], output_attentions=True).attentions[1]
    weights = weights[0].mean(0).cpu()
    assert_close(found, weights[0, 1:] if tower == "cls" else weights.sum(0))


def test_uncertain_tokens_come_first_then_the_attention_difference():
    source = picture(0, (16, 16))
    unsure = torch.zeros(16, 16)
    unsure[4:8, 8:12] = 1  # token 6
    choice = ar.Attend(layer=1, share=0.25)(
        model_of("llava"), prompt("llava", [[source, 2]]), source, processor_of("llava"),
        lambda _: Impression(picture(1, (16, 16)), unsure),
    )  # fmt: skip
    ranked = [
        token for token in choice.attention[0, :16].argsort(descending=True).tolist() if token != 6
    ]
    assert set(choice.tokens[0].nonzero().flatten().tolist()) == {6, *ranked[:3]}


def test_enar_from_a_region_or_from_saliency_equals_enar_on_those_tokens():
    model, source = model_of("llava"), picture(0, (16, 16))
    inputs, region = prompt("llava", [[source, 2]]), torch.zeros(16, 16, dtype=torch.bool)
    region[4:8, 4:12] = True
    under = torch.isin(torch.arange(18), torch.tensor([5, 6]))[None]
    saliency = ar.Attend("saliency")

    def logits(method):
        with ar.apply(model, method, processor=processor_of("llava")):
            output = model.generate(
                **inputs,
                images=source,
                max_new_tokens=3,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.stack(output.logits)

    assert torch.equal(logits(ar.EnAR(region=region.numpy())), logits(ar.EnAR(tokens=under)))
    assert torch.equal(
        logits(ar.EnAR(attend=saliency)), logits(ar.EnAR(tokens=saliency(model, inputs).tokens))
    )
    with pytest.raises(ValueError, match=r"shaped \[\(16, 16\)\]"):
        logits(ar.EnAR(region=region[:3]))


def test_query_tokens_have_no_patches():
    with pytest.raises(ar.UnsupportedError, match="tokens="):
        ar.Attend("saliency")(model_of("blip-2"), prompt("blip-2", [[picture(0), 2]]))
