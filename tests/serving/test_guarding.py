"""The guard on tokens as an engine sends them must do what it does in `generate`."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import attnreal_triton as ar
from attnreal_triton.methods.loop_guard import RepeatGuard
from attnreal_triton.serving.guarding import GuardedAnswer

from ..hf.test_loop_guard import CAT, DOG, DOUBTED, say
from ..hf.words import END, TEXT


def served(text, guard, limit=120, fewest=0, at_once=1, sure=0.5, tokenizer=TEXT.tokenizer):
    """(The text that the client gets, whether the guard cut it)."""
    tokens = [*TEXT.tokenizer.encode(text), END][:limit]
    answer, sent = GuardedAnswer(RepeatGuard(guard, tokenizer), True, fewest), []
    for at in range(0, len(tokens), at_once):
        new = tokens[at : at + at_once]
        ending = None if at + at_once < len(tokens) else "itself" if END in new else "limit"
        released, is_cut = answer.add(new, [math.log(sure)] * len(new), ending)
        sent += released
        if is_cut:
            return TEXT.tokenizer.decode(sent), True
    assert sent == tokens
    return TEXT.tokenizer.decode(sent), False


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("case", DOUBTED)
def test_a_doubted_repeat_is_never_sent_and_a_likely_one_is(case, at_once):
    text, kept = DOUBTED[case]
    assert served(text, ar.LoopGuard(), at_once=at_once) == (kept, True)
    assert served(text, ar.LoopGuard(), at_once=at_once, sure=0.97) == (text, False)


PARTS = [DOG, CAT, " A cat.", " 12.", "\n", " (", ")", " and", " a dog sits on the mat"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=14), st.integers(1, 60), st.integers(1, 5))
@example([DOG, CAT, CAT, CAT], 21, 1)
@example([DOG, CAT, CAT, CAT], 22, 2)
def test_any_text_ends_as_in_generate(parts, limit, at_once):
    text, guard = "".join(parts), ar.LoopGuard(5)
    [found], [ending], _ = say(text, methods=(guard,), max_new_tokens=limit)
    assert served(text, guard, limit, at_once=at_once) == (found, ending == "guard")


def test_min_tokens_and_no_tokenizer():
    text = DOG + CAT * 3
    assert served(text, ar.LoopGuard(), fewest=15) == (DOG + CAT * 2, True)
    assert served(text, ar.LoopGuard(), tokenizer=None) == (text, False)
    assert served(DOG + CAT * 9, ar.LoopGuard(), tokenizer=None)[1]


def test_text_that_does_not_repeat_never_wakes_the_guard(monkeypatch):
    monkeypatch.setattr(RepeatGuard, "kept", None)
    text = f"{DOG}{CAT} Milk costs $12. A dog and a cat."
    assert served(text, ar.LoopGuard()) == (text, False)
