import json

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import harm, pages
from attnreal_triton.hf.vlm import VLM, Answer
from attnreal_triton.methods import catalogue


def said(text, ended="itself"):
    return Answer(text, [], ended)


def test_pages_follow_from_their_seed_and_cover_every_kind_and_language():
    first, again, other = (list(pages.draw(seed, 64)) for seed in (3, 3, 4))
    assert first == again and sum(len(page.requests) for page in first) == 64
    assert all(one.picture != two.picture for one, two in zip(first, other, strict=True))
    assert len({(page.kind, page.language) for page in first}) == len(pages.KINDS) * 3
    for page in first:
        assert page.picture.convert("L").getextrema()[0] < 200
        for request in page.requests:
            assert harm.is_right(page.kind, request.expected, said(request.expected))
        if page.kind in ("transcription", "receipt"):
            lines = page.requests[0].expected.splitlines()
            assert len(set(lines)) < len(lines)


@pytest.mark.parametrize(
    ("kind", "expected", "found", "is_right"),
    [
        ("number", "4821-7733", said("It is 4821 7733."), True),
        ("number", "4821", said("48210"), False),
        ("receipt", "tea $12.50\ntea $12.50", said("Tea $12.50 Tea $12.50"), True),
        ("receipt", "tea $12.50\ntea $12.50", said("tea $12.50\ntea $12."), False),
        ("receipt", "tea $12.50\ntea $12.50", said("tea $12.50"), False),
        ("list", "tea rice", said("rice, tea"), False),
        ("list", "tea rice", said("tea rice " * 20, "limit"), False),
        ("json", "Marit 31", said('{"name": "Marit", "age": 31'), False),
        ("counting", "5", said("Es sind fünf Kreise."), True),
        ("counting", "5", said("There are 4 circles, or 5."), False),
    ],
)
def test_what_is_right(kind, expected, found, is_right):
    assert harm.is_right(kind, expected, found) == is_right


@pytest.mark.parametrize(
    ("right", "spoiled", "mended", "passes"),
    [
        (100, 3, 3, True),
        (100, 4, 9, False),
        (100, 2, 1, False),
        (20, 0, 0, True),
        (19, 0, 0, False),
    ],
)
def test_the_verdict(right, spoiled, mended, passes):
    pairs = ["77"] * (right - spoiled) + ["78"] * spoiled + ["87"] * mended + ["89"] * 5
    request = pages.Request("", "7")
    report = harm.report([harm.Trial("number", "en", request, *map(said, pair)) for pair in pairs])
    assert [report[name] for name in ("right", "spoiled", "mended")] == [right, spoiled, mended]
    assert report["passes"] == passes and len(report["changes"]) == spoiled + mended
    if (right, spoiled) == (100, 3):
        assert report["interval"] == [1.03, 8.45]


def test_the_command_cannot_pass_a_model_that_reads_nothing(attnreal, saved_model):
    command = ["harm", "--model", saved_model, "--requests", 6, "--max-new-tokens", 4]
    assert attnreal(*command).startswith("default: fails, 0 of 0 right")
    printed = attnreal(*command, "--method", "default,one-row", "--json").splitlines()
    assert [json.loads(line)["requests"] for line in printed] == [6, 6]
    with pytest.raises(ValueError, match="float32"):
        harm.check(VLM.load(saved_model, dtype="bfloat16"), [[ar.LoopGuard()]])


@pytest.mark.weights
def test_a_real_model_reads_a_repeated_line_as_stock_does_where_plain_attnreal_fails(smolvlm):
    vlm = VLM.load(smolvlm, dtype="float32", tiles=False)
    recipes = [catalogue.recommended(smolvlm), [ar.AttnReal(0.5), ar.LoopGuard()]]
    default, strong = harm.check(vlm, recipes, seed=2, requests=8, max_new_tokens=48)
    assert default["right"] >= 3 and not default["spoiled"] and strong["spoiled"]
