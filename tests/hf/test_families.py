"""Every family, in every decoding mode, against an uncached pass with float64 attention."""

import pytest
import torch

import attnreal_triton as ar
from attnreal_triton.hf.encode_once import encode_once
from attnreal_triton.hf.vision import towers_of

from . import plain
from .families import (
    BLIPS,
    FAMILIES,
    ONE,
    OTHER,
    VIDEO,
    build,
    model_of,
    picture,
    prompt,
    row_for,
    transformers,
)
from .plain import SCORED

# Newer releases encode images before the first forward; older ones, inside it.
ENCODES_FIRST = hasattr(transformers.GenerationMixin, "_supports_mm_encoder_outputs")
MODES = {
    "greedy": {},
    "nucleus": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
    "no cache": {"use_cache": False},
}


def generate(name, rows, alpha=0.3, share_prompt=True, **options):
    model, rows = model_of(name), [row_for(name, row) for row in rows]
    with ar.apply(model, ar.AttnReal(alpha), share_prompt=share_prompt) as handle:
        output = model.generate(**prompt(name, rows), max_new_tokens=8, **SCORED, **options)
    assert handle.calls > 0
    plain.assert_matches(model, output, [prompt(name, [row]) for row in rows], alpha=alpha)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_batch_equals_each_row_alone(name, mode):
    if (name.startswith("paligemma") and mode == "no cache") or (
        name == "paligemma2" and "static" in mode
    ):
        with pytest.raises(ar.UnsupportedError, match="transformers itself"):
            generate(name, [ONE, OTHER], **MODES[mode])
    elif name == "internvl" and mode == "static beams" and not ENCODES_FIRST:
        with pytest.raises(ar.UnsupportedError, match="mixes up the images or tiles"):
            generate(name, [ONE, OTHER], **MODES[mode])
    else:
        generate(name, [ONE, OTHER], **MODES[mode])


@pytest.mark.parametrize("name", FAMILIES)
def test_one_row(name):
    generate(name, [ONE])
    generate(name, [ONE], share_prompt=False)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in BLIPS])
def test_several_images_beside_a_text_only_row(name):
    generate(name, [[2, picture(2), 1, picture(3, (16, 16)), 3], [9], ONE], num_beams=2)


@pytest.mark.parametrize("name", FAMILIES)
def test_assisted_decoding(name):
    if name.startswith("paligemma"):
        with pytest.raises(ar.UnsupportedError, match="assisted"):
            generate(name, [ONE], prompt_lookup_num_tokens=3)
    elif name in BLIPS:  # their drafts cannot come from a second vision-language model
        generate(name, [[picture(0), 60]], prompt_lookup_num_tokens=3, max_matching_ngram_size=1)
    elif name in ("gemma3", "llava with a window"):  # a stock drafter with a window fails on 5.17
        generate(name, [[3, picture(0), 2]], prompt_lookup_num_tokens=3, max_matching_ngram_size=1)
    else:
        assistant = build(name)
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        generate(name, [ONE], assistant_model=assistant)


@pytest.mark.parametrize("name", FAMILIES)
def test_chunked_prefill_works_or_is_refused(name):
    if ENCODES_FIRST and name not in BLIPS and not name.startswith("paligemma"):
        generate(name, [ONE], prefill_chunk_size=8, num_beams=2)
    else:
        with pytest.raises(ar.UnsupportedError, match="prefill_chunk_size"):
            generate(name, [ONE], prefill_chunk_size=8)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_video(name):
    model = model_of(name)
    if name == "llava_onevision":
        ids = [9, 10] + [VIDEO] * 9 + [11]
        inputs = {"pixel_values_videos": torch.randn(1, 2, 3, 16, 16)}
    else:
        frames = [[5] + [VIDEO] * 4 + [6]] * 2 if name == "qwen3_vl" else [[5] + [VIDEO] * 8 + [6]]
        ids = [9, 10, *(token for frame in frames for token in frame), 11]
        inputs = {
            "pixel_values_videos": torch.randn(32, 96),
            "video_grid_thw": torch.tensor([[2, 4, 4]]),
            "mm_token_type_ids": 2 * (torch.tensor([ids]) == VIDEO).int(),
        }
    inputs["input_ids"] = torch.tensor([ids])
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    with ar.apply(model, ar.AttnReal(0.3)):
        output = model.generate(**inputs, max_new_tokens=8, num_beams=2, **SCORED)
    plain.assert_matches(model, output, [inputs], alpha=0.3)


@pytest.mark.parametrize("name", ["llava", "gemma3", "paligemma2"])
def test_through_the_triton_kernel(name, launches):
    model, rows = model_of(name), [row_for(name, row) for row in (ONE, OTHER)]
    with ar.apply(model, ar.AttnReal(0.3), backend="triton"):
        output = model.generate(**prompt(name, rows), max_new_tokens=3, num_beams=2, **SCORED)
    assert len(launches) == 9
    assert any(work.args.prefix_key is not None for work in launches)
    plain.assert_matches(model, output, [prompt(name, [row]) for row in rows], alpha=0.3)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "paligemma2"])
def test_alpha_one_is_the_stock_model(name):
    """PaliGemma 2 is left out because stock SDPA cannot soft-cap; Gemma 2 is checked elsewhere."""
    model, inputs = model_of(name), prompt(name, [row_for(name, ONE)])
    inputs.pop("token_type_ids", None)
    stock = model.generate(**inputs, max_new_tokens=4, **SCORED)
    with ar.apply(model, ar.AttnReal(1.0)):
        ours = model.generate(**inputs, max_new_tokens=4, **SCORED)
    torch.testing.assert_close(ours.logits, stock.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_asked_about_twice_are_encoded_once(name):
    model, passes = model_of(name), []
    one, other = (prompt(name, [row_for(name, row)]) for row in (ONE, OTHER))

    def logits(inputs):
        return model.generate(**inputs, max_new_tokens=2, **SCORED).logits

    expected = [logits(inputs) for inputs in (one, other, one)]
    [tower] = towers_of(model)
    first = next(
        part for part in tower.modules() if isinstance(part, torch.nn.modules.conv._ConvNd)
    )
    with first.register_forward_hook(lambda *_: passes.append(1)), encode_once(model):
        torch.testing.assert_close([logits(inputs) for inputs in (one, other, one)], expected)
    assert len(passes) == 2 and "forward" not in vars(tower)
