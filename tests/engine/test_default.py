"""A request with no settings keeps to the bounds of the default in Hugging Face."""

import pytest

from attnreal_triton.evaluation import harm, pages
from attnreal_triton.evaluation.statistics import repeats_a_sentence
from attnreal_triton.hf.vlm import Answer

from .conftest import ONE_TILE, SMOLVLM, engine, greedy
from .models import COFFEE, Question
from .test_exact import DESCRIBE, generate


@pytest.fixture(scope="module")
def both(real):
    """Answers with the method off, and then with no settings."""

    def answer(found):
        ended = "guard" if found.stop_reason == "attnreal_guard" else "itself"
        return Answer(found.text, [], "limit" if found.finish_reason == "length" else ended)

    with engine(SMOLVLM, max_num_seqs=32, **ONE_TILE) as llm:
        yield lambda questions, tokens: [
            list(map(answer, generate(llm, real, questions, greedy(tokens, settings))))
            for settings in ({"off": True}, None)
        ]


def test_the_harm_check(both):
    asked = [(page, request) for page in pages.draw(1, harm.REQUESTS) for request in page.requests]
    questions = [Question([page.picture], request.question) for page, request in asked]
    answers = both(questions, harm.MAX_NEW_TOKENS)
    trials = zip(asked, *answers, strict=True)
    report = harm.report(
        [harm.Trial(page.kind, page.language, request, *two) for (page, request), *two in trials]
    )
    print({name: report[name] for name in ("right", "spoiled", "mended")})
    assert report["passes"]


def test_no_caption_repeats_a_sentence(both):
    crops = [COFFEE.crop((25 * at, 15 * at, 25 * at + 200, 15 * at + 150)) for at in range(12)]
    stock, default = (
        sum(repeats_a_sentence(one.text) for one in answers)
        for answers in both([Question([crop], DESCRIBE.text) for crop in crops], 256)
    )
    print({"stock repeats": stock, "default repeats": default})
    assert stock > default == 0
