"""DoLa, OPERA, DeGF and AGLA, each against a plain uncached version."""

import functools
import math

import numpy
import pytest
import torch
from torch.nn.functional import kl_div
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.methods import diffusion, opera
from attnreal_triton.methods.search import Explorer, Glimpse, Hypothesis

from ..oracle import DEVICE
from . import plain, slow_opera
from .families import (
    BLIPS,
    FAMILIES,
    ONE,
    OTHER,
    VISION,
    Image,
    build,
    model_of,
    picture,
    processor_of,
    prompt,
    row_for,
    tokenizer,
    transformers,
)
from .plain import UNSCORED
from .test_envision import save_tiny_pipeline
from .test_two_branches import generate


def published_divergence(one, other):
    mean = (one.softmax(-1) + other.softmax(-1)) / 2
    parts = (kl_div(side.log_softmax(-1), mean, reduction="none") for side in (one, other))
    return sum(parts).sum(-1) / 2


def assert_plausible(tokens, main, share):
    probability = main.index_fill(1, torch.arange(7, device=main.device), -math.inf).softmax(-1)
    assert (
        probability.gather(1, tokens[:, None]) >= 0.999 * share * probability.amax(1, True)
    ).all()


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_dola(name, beams):
    model, rows = model_of(name), [row_for(name, row) for row in (ONE, OTHER)]
    generator = model.language_model if name in BLIPS else model
    decoder = generator.get_decoder()
    output = generate(name, rows, ar.DoLa(), ar.AttnReal(0.5), num_beams=beams)
    for row, (tokens, found) in zip(rows, plain.per_sequence(output), strict=True):
        inputs, states = prompt(name, [row]), []
        with (
            decoder.register_forward_pre_hook(
                lambda _, args, kwargs: (args, {**kwargs, "output_hidden_states": True}),
                with_kwargs=True,
            ),
            decoder.register_forward_hook(
                lambda _, __, out, states=states: states.extend(out.hidden_states)
            ),
        ):
            main = plain.logits(model, inputs, tokens, alpha=0.5)
        early = torch.stack([generator.lm_head(states[at][0, -6:]).detach() for at in (0, 2)])
        farthest = early[published_divergence(main, early).argmax(0), torch.arange(6)]
        assert_close(found, main.log_softmax(1) - farthest.log_softmax(1), atol=1e-3, rtol=0)
        assert_plausible(tokens, main, 0.1)


def check_opera(name, rows, method, length, model=None, end=None, alpha=1.0):
    model, returns = model or model_of(name), []
    with ar.apply(model, method, ar.AttnReal(alpha)):
        output = model.generate(
            **prompt(name, rows),
            max_new_tokens=length,
            num_return_sequences=2,
            num_beams=method.beams,
            return_dict_in_generate=True,
            eos_token_id=end,
        )
    answers = output.sequences[:, prompt(name, rows)["input_ids"].shape[1] :].unflatten(0, (-1, 2))
    for row, own, scores in zip(rows, answers, output.sequences_scores.view(-1, 2), strict=True):
        best, back = slow_opera.search(model, prompt(name, [row]), method, length, end, alpha)
        assert [tuple(one[one != 0].tolist()) for one in own] == [tokens for _, tokens in best[:2]]
        assert scores.tolist() == pytest.approx([score for score, _ in best[:2]], abs=2e-3)
        returns += back
    return returns


@pytest.mark.parametrize("name", FAMILIES)
def test_opera(name):
    rows = [row_for(name, row) for row in (ONE, OTHER)]
    check_opera(name, rows, ar.OPERA(beams=2, candidates=2, strength=3.0), 12, alpha=0.5)


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_opera_rolls_back(name, monkeypatch):
    monkeypatch.setattr(opera, "FIRST_ANCHOR", 1)  # a random model's anchors come early
    method = ar.OPERA(beams=2, candidates=2, scale=25.0, patience=2, rollbacks=2)
    returns = check_opera(name, [row_for(name, row) for row in (ONE, OTHER)], method, 12)
    assert len(set(returns)) > 1


@pytest.mark.parametrize("name", FAMILIES)
def test_an_explorer_goes_back_to_other_answers(name):
    rows, seen = [row_for(name, row) for row in (ONE, OTHER)], []
    answers = torch.tensor([[10, 11, 20, 21, 22, 23], [10, 12, 30, 31, 32, 33]], device=DEVICE)

    class Wandering(ar.Method):
        beams: int = 2

        def search(self, explorer):
            for parents, tokens in (([0, 0, 0], [10, 10, 9]), ([1, 0, 2], [12, 11, 9])):
                explorer.extend(*answers.new_tensor([parents, tokens]))
            explorer.restore(answers[:, :-2])
            seen.append(explorer.extend(answers.new_tensor([0, 1]), answers[:, -2]).logits)
            return [Hypothesis(0.0, answers[0])]

    generate(name, rows, Wandering(), ar.AttnReal(0.5), **UNSCORED)
    for row, found in zip(rows, seen, strict=True):
        inputs = prompt(name, [row])
        expected = [plain.logits(model_of(name), inputs, one, alpha=0.5)[-1] for one in answers]
        assert_close(found, torch.stack(expected), atol=2e-4, rtol=0)


class Planted(Explorer):
    """A model that likes low tokens, and attends almost only to one place in the answer."""

    first_logits, is_visual, length_penalty = -torch.arange(96.0), torch.ones(4).bool(), 1.0

    def __init__(self, anchor):
        self.anchor, self.length, self.returns = anchor, 0, []

    def extend(self, parents, tokens):
        self.length += 1
        attention = torch.full((len(tokens), 1, 4 + self.length), 1e-3)
        attention[..., 4 + self.anchor if self.length > self.anchor else 0] = 1
        return Glimpse(self.first_logits.expand(len(tokens), -1), attention)

    def restore(self, answers):
        self.returns.append((self.length, answers.shape[1]))
        self.length = answers.shape[1]

    def allowed(self, answers, log_probs):
        return log_probs

    def has_ended(self, answers):
        return torch.full((len(answers),), answers.shape[1] == 80)


def test_opera_as_published_rolls_back_five_times_to_each_of_two_places():
    early, late = Planted(9), Planted(12)
    unbanned, best = (ar.OPERA().search(explorer)[0] for explorer in (early, late))
    assert early.returns == [] and not unbanned.tokens.any()
    assert late.returns == [(28, 13)] * 5 + [(28, 12)] * 5
    assert best.tokens[12] >= 5 and math.isfinite(best.score)  # though 50 ** 68 passes float32


def test_opera_finishes_beams_at_the_end_token():
    model, method = build("llava"), ar.OPERA(beams=3, candidates=3)
    common = generate("llava", [ONE], method, max_new_tokens=8, **UNSCORED).sequences[0, 26]
    check_opera("llava", [ONE, OTHER], method, 14, model, end=int(common))


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}])
def test_opera_with_no_penalty_and_every_candidate_is_beam_search(options):
    options = {"max_new_tokens": 8, "eos_token_id": 30, "num_beams": 3, **options}
    stock = model_of("llava").generate(**prompt("llava", [ONE, OTHER]), **options)
    for strength in (0, 30):
        method = ar.OPERA(beams=3, candidates=96, strength=strength, rollbacks=0)
        found = generate("llava", [ONE, OTHER], method, **options, **UNSCORED).sequences
        assert (found.shape == stock.shape and bool((found == stock)[stock > 30].all())) == (
            not strength
        )


def test_opera_tries_its_candidates_as_one_batch_on_one_prompt(launches):
    model, seen = build("llava"), []
    model.get_decoder().norm.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2]))
    with ar.apply(model, ar.OPERA(beams=2, candidates=3), backend="triton"):
        model.generate(**prompt("llava", [ONE]), max_new_tokens=2)
    assert seen == [(1, 23), (6, 1), (6, 1)] and launches[-1].args.copies == 6


@pytest.mark.parametrize(
    ("others", "options", "message"),
    [
        ([], {"do_sample": True}, "do_sample=False"),
        ([], {"num_beams": 3}, "num_beams"),
        ([], {"output_scores": True}, "output_scores"),
        ([], {"cache_implementation": "static"}, "static cache"),
        ([ar.LoopGuard()], {}, "a guard"),
        ([ar.VCD()], {}, "only one method"),
    ],
)
def test_what_opera_refuses(others, options, message):
    with pytest.raises(ar.UnsupportedError, match=message):
        generate("llava", [ONE], ar.OPERA(), *others, **{**UNSCORED, **options})


def replaced(row, change):
    return [item if isinstance(item, int) else change(item) for item in row]


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return save_tiny_pipeline(tmp_path_factory.mktemp("painter"))


@pytest.mark.parametrize("name", FAMILIES)
def test_degf(name, painter, monkeypatch):
    model, rows = model_of(name), [row_for(name, row) for row in (ONE, OTHER)]
    pipeline, asked = diffusion.load_pipeline(painter, model.device), []
    draw = type(pipeline).__call__
    monkeypatch.setattr(
        type(pipeline),
        "__call__",
        lambda it, text, **how: asked.append(text) or draw(it, text, **how),
    )
    pairs = []
    output = generate(
        name, rows, ar.DeGF(painter=painter, steps=2, answer_tokens=4, agreement=0.02)
    )
    for row, text, (tokens, found) in zip(
        rows, list(asked), plain.per_sequence(output), strict=True
    ):
        inputs = prompt(name, [row])
        first = model.generate(**inputs, max_new_tokens=4)[0, -4:]
        assert text == processor_of(name).tokenizer.decode(first)
        generator = torch.Generator().manual_seed(0)
        drawing = pipeline(text, num_inference_steps=2, generator=generator).images[0]
        drawn = prompt(name, [replaced(row, lambda one, drawing=drawing: drawing.resize(one.size))])
        main, second = (plain.logits(model, one, tokens) for one in (inputs, drawn))
        agrees = published_divergence(main, second)[:, None] < 0.02
        assert_close(
            found, torch.where(agrees, main + 3 * second, 2 * main - second), atol=1e-3, rtol=0
        )
        assert_plausible(tokens, main, 0.1)
        pairs.append((main - second).abs().max())
    assert max(pairs) > 0.01


def test_degf_adds_what_agrees_and_contrasts_the_rest():
    main = torch.tensor([[2.0, 0.0, 0.0]] * 2)
    second = torch.tensor([[1.8, 0.1, 0.0], [0.0, 2.0, 0.0]])
    expected = torch.stack([main[0] + 3 * second[0], 2 * main[1] - second[1]])
    assert_close(ar.DeGF().combine(main, second, 0), expected)


@pytest.fixture(scope="module")
def matcher(tmp_path_factory):
    """A tiny random model of BLIP-ITM's class."""
    torch.manual_seed(1)
    folder, sizes = tmp_path_factory.mktemp("matcher"), {**VISION, "initializer_range": 0.3}
    text = {
        **sizes,
        "vocab_size": 100,
        "encoder_hidden_size": 16,
        "bos_token_id": 1,
        "sep_token_id": 2,
    }
    config = transformers.BlipConfig(
        text_config=text, vision_config=sizes, initializer_range=0.3, image_text_hidden_size=4
    )
    model = transformers.BlipForImageTextRetrieval(config)
    for projection in (model.vision_proj, model.text_proj):  # so that similarities are above 0
        torch.nn.init.constant_(projection.bias, 3)
    model.save_pretrained(folder)
    images = transformers.BlipImageProcessor(size={"height": 16, "width": 16})
    transformers.BlipProcessor(images, tokenizer()).save_pretrained(folder)
    return str(folder)


def slow_mask(matcher, question, photo):
    from torchvision.transforms.functional import gaussian_blur

    model = transformers.BlipForImageTextRetrieval.from_pretrained(matcher)
    inputs = transformers.BlipProcessor.from_pretrained(matcher)(
        photo, question, return_tensors="pt"
    )
    seen = []
    attention = model.text_encoder.encoder.layer[1].crossattention.self
    with attention.dropout.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        match = model(**inputs).itm_score[0, 1]
    seen[0].retain_grad()
    match.backward()
    heat = (seen[0] * seen[0].grad.relu())[0, :, :, 1:].mean(0).mean(0).view(1, 1, 4, 4).detach()
    heat = gaussian_blur(torch.nn.functional.interpolate(heat, 16, mode="bicubic"), 3, 0.32)
    heat = torch.nn.functional.interpolate(heat, photo.size[::-1], mode="bilinear")[0, 0]
    similarity = model(**inputs, use_itm_head=False).itm_score.item()
    floor = heat.flatten().sort().values[max(int(heat.numel() * similarity / 2), 1) - 1]
    return Image.fromarray(numpy.array(photo) * (heat >= floor)[..., None].numpy()), similarity


@pytest.mark.parametrize("name", FAMILIES)
def test_agla(name, matcher):
    model, rows = model_of(name), [row_for(name, row) for row in (ONE, OTHER)]
    with torch.inference_mode():  # Grad-CAM must get its gradients even so
        output = generate(name, rows, ar.AGLA(matcher=matcher, block=1))
    for row, (tokens, found) in zip(rows, plain.per_sequence(output), strict=True):
        inputs = prompt(name, [row])
        question = " ".join(f"w{token}" for token in inputs["input_ids"][0].tolist() if token > 6)
        masks = functools.partial(slow_mask, matcher, question)
        photo = next(item for item in row if not isinstance(item, int))
        masked, similarity = masks(photo)
        assert similarity > 0.1 and (numpy.array(masked) == 0).all(2).mean() == pytest.approx(
            similarity / 2, abs=0.01
        )
        other = prompt(name, [replaced(row, lambda _, masked=masked: masked)])
        main, second = (plain.logits(model, one, tokens.clone()) for one in (inputs, other))
        assert_close(found, main + 2 * second, atol=1e-3, rtol=0)
        assert_plausible(tokens, main, 0.5)


def test_a_helper_that_is_missing_or_of_another_kind_is_named(tmp_path):
    with pytest.raises(OSError, match="cannot load the helper model"):
        generate("llava", [ONE], ar.AGLA(matcher=str(tmp_path)))
    model_of("llava").save_pretrained(tmp_path), processor_of("llava").save_pretrained(tmp_path)
    with pytest.raises(ar.UnsupportedError, match="not a BLIP model"):
        generate("llava", [[picture(0), 2]], ar.AGLA(matcher=str(tmp_path)))
