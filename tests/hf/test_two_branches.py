"""Each two-branch method against two separate uncached passes."""

import math
import zlib

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE

from . import plain
from .families import (
    BLIPS,
    FAMILIES,
    IMAGE,
    ONE,
    OTHER,
    build,
    images_of,
    model_of,
    picture,
    processor_of,
    prompt,
    row_for,
)  # fmt: skip
from .plain import SCORED
from .words import current_run


def every_third_visual_token(inputs):
    visual = inputs["input_ids"] == IMAGE
    return visual & (visual.cumsum(1) % 3 == 1)


def masked(name, row, inputs, tokens, **settings):
    ids = inputs["input_ids"][0]
    first_row = min(int((ids == IMAGE).nonzero().max()) + 1, len(ids) - 1)
    plain.logits(model_of(name), inputs, tokens, **settings)
    hidden = (every_third_visual_token(inputs), first_row, dict(plain.states))
    return plain.logits(model_of(name), inputs, tokens, hidden=hidden, **settings)


def embedded(name, row, inputs, tokens, **settings):
    model, chosen = model_of(name), every_third_visual_token(inputs)[0].nonzero()[:, 0]
    order = (inputs["input_ids"][0] == IMAGE).cumsum(0)[chosen] - 1

    def replace(_, args, kwargs):
        kwargs["inputs_embeds"][0, chosen] = model.get_input_embeddings()(
            torch.tensor(IMAGE, device=model.device)
        )
        for features in kwargs.get("deepstack_visual_embeds") or []:
            features[order] = 0

    decoder = model.language_model.get_decoder() if name in BLIPS else model.get_decoder()
    with decoder.register_forward_pre_hook(replace, with_kwargs=True):
        return plain.logits(model, inputs, tokens, **settings)


def text_only(name, row, inputs, tokens, **settings):
    model, ids = model_of(name), inputs["input_ids"]
    text = {"input_ids": ids[ids != IMAGE][None]}
    if name.startswith("paligemma"):
        text["token_type_ids"] = torch.zeros_like(text["input_ids"])
    settings.pop("boost", None)
    return plain.logits(model.language_model if name in BLIPS else model, text, tokens, **settings)


def noised(name, row, inputs, tokens, **settings):
    signal = 1.0
    for step in range(501):
        signal *= 1 - (1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * step / 999)))
    pixels = inputs["pixel_values"]
    parts = [pixels] if pixels.ndim == 2 else pixels.flatten(0, -4)  # a picture, or its tiles
    seeds = (zlib.crc32(part.cpu().numpy().tobytes()) for part in parts)
    drawn = (
        torch.randn(parts[0].shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds
    )
    noise = torch.stack(list(drawn)).view(pixels.shape).to(pixels)
    other = {**inputs, "pixel_values": signal**0.5 * pixels + (1 - signal) ** 0.5 * noise}
    return plain.logits(model_of(name), other, tokens, **settings)


def transformed(name, row, inputs, tokens, **settings):
    row = [item if isinstance(item, int) else ar.RITUAL().transformed(item) for item in row]
    return plain.logits(model_of(name), prompt(name, [row]), tokens, **settings)


def contrast(main, second):
    return 2 * main - second


def growing(main, second):
    steps = torch.arange(len(main), device=main.device)[:, None]
    return main + (torch.exp(0.02 * steps) - 1) * (main - second)


# name: (the method for these inputs, the second pass, the formula)
METHODS = {
    "mask": (
        lambda inputs, **how: ar.EnAR(tokens=every_third_visual_token(inputs), **how),
        masked,
        contrast,
    ),
    "embed": (
        lambda inputs, **how: ar.EnAR(
            tokens=every_third_visual_token(inputs), padding="embed", **how
        ),
        embedded,
        contrast,
    ),
    "vcd": (lambda _, **how: ar.VCD(**how), noised, contrast),
    "m3id": (lambda _, **how: ar.M3ID(**how), text_only, growing),
    "pai": (
        lambda _, **how: ar.PAI(**how),
        text_only,
        lambda a, b: 1.1 * a.log_softmax(-1) - 0.1 * b.log_softmax(-1),
    ),
    "ritual": (lambda _, **how: ar.RITUAL(**how), transformed, lambda a, b: a + 3 * b),
}


def generate(name, rows, *methods, trace=False, **options):
    model = model_of(name)
    with ar.apply(model, *methods, processor=processor_of(name), trace=trace):
        options = {"max_new_tokens": 6, "images": images_of(name, rows), **SCORED, **options}
        return model.generate(**prompt(name, rows), **options)


def check(name, method, rows, alpha=1.0, **options):
    make, second_pass, formula = METHODS[method]
    rows = [row_for(name, row) for row in rows]
    output = generate(name, rows, make(prompt(name, rows)), ar.AttnReal(alpha), **options)
    settings = {"alpha": alpha, "boost": 0.2 if method == "pai" else 0}
    copies = len(output.sequences) // len(rows)
    for index, (tokens, found) in enumerate(plain.per_sequence(output)):
        row = rows[index // copies]
        inputs = prompt(name, [row])
        main = plain.logits(model_of(name), inputs, tokens, **settings)
        second = second_pass(name, row, inputs, tokens, **settings)
        assert (main - second).abs().max() > 0.01
        assert_close(found, formula(main, second), atol=1e-3, rtol=0)
        probability = main.index_fill(1, torch.arange(7, device=main.device), -math.inf).softmax(-1)
        assert (probability.gather(1, tokens[:, None]) >= 0.0999 * probability.amax(1, True)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FAMILIES)
def test_beams_on_a_padded_batch_with_attnreal(name, method):
    check(name, method, [ONE, OTHER], alpha=0.5, num_beams=3, num_return_sequences=2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}])
def test_greedy_and_sampling(method, options):
    check("llava", method, [ONE], **options)


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "gemma3"])
def test_a_prompt_that_ends_on_the_image_and_one_with_two(name):
    check(name, "mask", [[4, picture(0)], [picture(2), 2, picture(3), 5]])


@pytest.mark.parametrize("method", ["mask", "embed", "vcd", "m3id", "ritual"])
def test_a_text_only_row_has_nothing_to_contrast(method):
    rows = [ONE, [9]]
    output = generate("llava", rows, METHODS[method][0](prompt("llava", rows)))
    tokens, found = list(plain.per_sequence(output))[1]
    expected = plain.logits(model_of("llava"), prompt("llava", [[9]]), tokens)
    assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_zero_strength_with_no_cut_off_is_the_baseline(method):
    inputs = prompt("llava", [ONE, OTHER])
    off = {"strength": 0, "plausibility": 0, **({"boost": 0} if method == "pai" else {})}
    output = generate("llava", [ONE, OTHER], METHODS[method][0](inputs, **off))
    stock = model_of("llava").generate(**inputs, max_new_tokens=6, **SCORED)
    assert torch.equal(output.sequences, stock.sequences)
    assert_close(
        *(torch.stack(one.scores).log_softmax(-1) for one in (output, stock)), atol=2e-4, rtol=0
    )


def test_the_cut_off_applies_to_the_tokens_that_bans_leave():
    inputs = prompt("llava", [ONE])
    best = model_of("llava")(**inputs).logits[0, -1].argsort(descending=True).tolist()
    method = ar.EnAR(tokens=every_third_visual_token(inputs), plausibility=1.0)
    output = generate("llava", [ONE], method, suppress_tokens=best[:5], max_new_tokens=1)
    assert output.scores[0].isfinite().nonzero()[:, 1].tolist() == [best[5]]


def test_mask_runs_the_image_once_and_both_branches_in_one_pass():
    model, seen = build("llava"), []
    inputs = prompt("llava", [[595, picture(0), 13]])
    model.get_decoder().norm.register_forward_hook(
        lambda _, args, out: seen.append(tuple(out.shape[:2]))
    )
    sizes = []

    def watch(ids, scores):
        sizes.append(current_run(model).decoding.cache.layers[0].nbytes)
        return scores

    with ar.apply(model, ar.EnAR(tokens=every_third_visual_token(inputs))) as handle:
        output = model.generate(**inputs, max_new_tokens=64, logits_processor=[watch], **SCORED)
    assert seen == [(1, 624), (1, 13)] + [(2, 1)] * 63
    assert handle.calls == 3 * 64
    layer = output[CACHE].layers[0]  # what is returned is the main branch
    assert layer.keys.shape == (1, 2, 687, 8)
    assert max(sizes) <= 1.2 * 2 * layer.keys.nbytes


@pytest.mark.parametrize("method", ["mask", "pai"])
def test_through_the_triton_kernel(method, launches):
    model, inputs = model_of("llava"), prompt("llava", [ONE, OTHER])
    results = []
    for backend in ("triton", "reference"):
        with ar.apply(model, METHODS[method][0](inputs), ar.AttnReal(0.5), backend=backend):
            results.append(model.generate(**inputs, max_new_tokens=3, **SCORED).logits)
    assert_close(*results, atol=1e-3, rtol=0)
    assert any(work.args.visual_boost for work in launches) == (method == "pai")
    assert launches


def test_a_sweep_and_a_trace_with_a_second_branch():
    model, inputs = model_of("llava"), prompt("llava", [ONE, OTHER])
    method, options = METHODS["mask"][0](inputs), {"max_new_tokens": 5, **SCORED}
    swept = ar.sweep(model, [ar.AttnReal(1.0), ar.AttnReal(0.3)], method, **inputs, **options)
    with ar.apply(model, method, ar.AttnReal(0.3), trace=True) as handle:
        alone = model.generate(**inputs, **options)
    assert_close(torch.stack(swept.logits)[:, 1::2], torch.stack(alone.logits), atol=1e-3, rtol=0)
    assert handle.trace.moved.shape == (5, 3, 2)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (ar.VCD(), {"use_cache": False}, "cache of its own"),
        (ar.VCD(), {"prefill_chunk_size": 4}, "prefill_chunk_size"),
        (ar.M3ID(), {"prompt_lookup_num_tokens": 2}, "assisted"),
        (ar.RITUAL(), {"images": None}, r"generate\(\.\.\., images="),
        (ar.RITUAL(), {"images": [picture(9)]}, "does not give this call's pixel_values"),
        (ar.EnAR(), {"images": None}, r"generate\(\.\.\., images="),
        (ar.EnAR(tokens=torch.zeros(1, 23).bool()), {}, "no token is chosen"),
        (ar.EnAR(tokens=torch.ones(1, 23).bool()), {}, "not a visual token"),
        (ar.EnAR(tokens=torch.ones(1, 5).bool()), {}, r"the prompt is \[1, 23\]"),
    ],
)
def test_refusals(method, options, message):
    with pytest.raises(ValueError, match=message):
        generate("llava", [ONE], method, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ar.VCD(strength=-1),
        lambda: ar.VCD(noise_step=1000),
        lambda: ar.PAI(boost=math.nan),
        lambda: ar.M3ID(plausibility=2),
        lambda: ar.EnAR(padding="zero"),
        lambda: ar.Attend(share=0),
        lambda: ar.Attend("luck"),
        lambda: ar.Envision(inversion_steps=51),
        lambda: ar.Envision(samples=1),
    ],
)
def test_bad_settings(make):
    with pytest.raises(ValueError, match="must be"):
        make()
