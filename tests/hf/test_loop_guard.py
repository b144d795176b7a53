"""The guard, on a tiny model that is told what to say and how sure to be."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE
from attnreal_triton.hf.history import History
from attnreal_triton.methods import catalogue

from ..oracle import O
from . import plain
from .families import ONE, build, picture, prompt
from .plain import SCORED
from .words import END, TEXT, script

DOG, CAT, PROMPT = "A dog sits on the mat.", " The cat sits on a dog.", 23
LOOP = f"{DOG}{CAT} {DOG}{CAT}"
SAME_LENGTH = [3, picture(1), 4]


class Streamer:
    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, tokens):
        self.pieces.append(tokens.view(len(tokens), -1))

    def end(self):
        self.ends += 1


def say(*texts, methods=(), processor=TEXT, sure=0.5, chances=None, model=None, **options):
    """(each answer, why each ended, the output). A streamer must get exactly what is returned."""
    model, streamer = model or build("llava"), None if "num_beams" in options else Streamer()
    options = {"max_new_tokens": 90, "return_dict_in_generate": True, **options}
    with (
        script(model, *texts, sure=sure, chances=chances),
        ar.apply(model, *methods, processor=processor) as handle,
    ):
        inputs = prompt("llava", [ONE, SAME_LENGTH][: len(texts)])
        output = model.generate(**inputs, streamer=streamer, **options)
    sequences = getattr(output, "sequences", output)
    if streamer:
        streamed = torch.cat(streamer.pieces, 1)
        padding = (0, sequences.shape[1] - streamed.shape[1])
        assert padding[1] >= 0 and streamer.ends == 1
        assert torch.equal(torch.nn.functional.pad(streamed, padding), sequences.cpu())
    return TEXT.tokenizer.batch_decode(sequences[:, PROMPT:].tolist()), handle.endings, output


ROW, MILK = "| a dog sits. | on the mat |\n", "The milk costs a $12.50\n"
DOUBTED = {
    "a sentence": (LOOP, DOG + CAT),
    "in another case": (f"{DOG} a Dog sits on the mat. Milk", DOG),
    "the last sentence": (f"{DOG} {DOG}", DOG),
    "a line with a price": (MILK * 3, MILK),
    "a row": (ROW * 3, ROW),
    "with its number": (f"1. {DOG}\n2. {DOG}\n3.{CAT}", f"1. {DOG}\n"),
    "after a sentence that ends in a number": (f"{DOG} Milk 12. {DOG} A", f"{DOG} Milk 12."),
    "after a bracket that closes nothing": (f"1) {DOG}{CAT}{CAT} A", f"1) {DOG}{CAT}"),
    "ideographs": ("\u72d7\u732b\u72d7\u72d7\u3002" * 3, "\u72d7\u732b\u72d7\u72d7\u3002"),
    "a cycle of words": (f"{DOG} A" + " cat and dog" * 20, f"{DOG} A cat and dog"),
    "a cycle of short sentences": (DOG + " A cat." * 20, DOG + " A cat."),
    "a cycle of numbers": ("A" + " 120," * 16, "A 120,"),
}


@pytest.mark.parametrize("case", DOUBTED)
def test_a_doubted_repeat_ends_the_answer_and_is_left_out(case):
    text, kept = DOUBTED[case]
    assert say(text)[:2] == ([kept], ["guard"])


@pytest.mark.parametrize("case", DOUBTED)
@pytest.mark.parametrize("methods", [(), (ar.AttnReal(0.9), ar.LoopGuard())])
def test_a_likely_repeat_is_being_read_and_goes_on(case, methods):
    text, _ = DOUBTED[case]
    assert say(text, methods=methods, sure=0.97)[:2] == ([text], ["itself"])


@pytest.mark.parametrize(
    "text",
    [
        "The milk costs a $12. The milk costs a $12.50 and a cat.",
        "The milk costs $12.50. The milk costs $12.60.",
        "A dog. A cat. A dog. Milk.",
        f"({DOG} {DOG} {DOG} A cat)",
        f"```\n{DOG}\n{DOG}\n```",
        f"| {DOG} {DOG} {DOG} |\n",
        f"{DOG}\t1\n{DOG}\t2\n",
        "Milk 1" + "0" * 60,
        "Milk" + " 1234" * 12,
        "[" + "1, " * 20 + "1]",
    ],
)
def test_it_never_ends_inside_a_number_a_row_or_a_bracket(text):
    assert say(text)[:2] == ([text], ["itself"])


def test_with_no_stock_row_a_likely_repeat_of_composed_text_ends_too():
    how = {"sure": 0.97, "chances": dict.fromkeys(range(14), 0.4)}
    assert say(LOOP, **how)[1] == ["itself"]
    assert say(LOOP, methods=(ar.AttnReal(0.9), ar.LoopGuard()), **how)[0] == [DOG + CAT]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 1},
        {"prompt_lookup_num_tokens": 4},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"repetition_penalty": 1.05},
        {"return_dict_in_generate": False},
        {"methods": (ar.LoopGuard(),)},
        {"methods": (ar.M3ID(), ar.LoopGuard())},
        {"max_new_tokens": 21},  # the limit falls on the repeat's last token
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Anchored cannot run")
def test_every_decoding_mode(options):
    texts, endings, _ = say(LOOP, **options)
    assert (texts, endings) == ([DOG + CAT], ["guard"])


@pytest.mark.parametrize("beams", [{}, {"num_beams": 2}])
def test_each_answer_of_a_batch_has_its_own_ending_and_its_scores_fit(beams):
    model = build("llava")
    texts, endings, output = say(LOOP, "A cat.", model=model, output_scores=True, **beams)
    assert (texts, endings) == ([DOG + CAT, "A cat."], ["guard", "itself"])
    assert output.sequences.shape[1] == PROMPT + 15 and output.sequences[0, -1] == END
    assert len(output.scores) == 15
    scores = model.compute_transition_scores(
        output.sequences, output.scores, output.get("beam_indices")
    )
    assert_close(scores[0, :14].exp().cpu(), torch.full((14,), 0.5), atol=0.01, rtol=0)
    assert say(LOOP, DOG, max_new_tokens=10)[1] == ["limit", "itself"]


def test_the_users_bans_on_ending_hold():
    text = f"{DOG} {DOG}{CAT}{CAT} A"
    assert say(text, min_new_tokens=9)[0] == [f"{DOG} {DOG}{CAT}"]
    assert say(LOOP, suppress_tokens=[END], max_new_tokens=28)[:2] == ([LOOP], ["limit"])


@pytest.mark.parametrize("beams", [{}, {"num_beams": 2}])
def test_with_no_end_token_it_stops_generation(beams):
    texts, endings, output = say(LOOP, eos_token_id=None, **beams)
    assert (texts, endings, output.sequences.shape[1]) == ([DOG + CAT], ["guard"], PROMPT + 14)


def test_with_no_tokenizer_the_default_is_one_row_and_catches_cycles():
    model = build("llava")
    with (
        script(model, DOG + " cat and dog" * 20),
        ar.apply(model) as handle,
        pytest.warns(UserWarning, match="one-row form changes nothing"),
    ):
        sequences = model.generate(**prompt("llava", [ONE]), max_new_tokens=70)
    assert handle.methods == catalogue.CAUTIOUS and handle.endings == ["guard"]
    assert handle.acted == (catalogue.CAUTIOUS[0].one_row(), ar.LoopGuard())
    assert TEXT.tokenizer.decode(sequences[0, PROMPT:]) == DOG + " cat and dog"


def test_streaming_holds_back_only_what_may_be_a_repeat():
    model, streamer, sent = build("llava"), Streamer(), []

    def count(ids, scores):
        sent.append(len(streamer.pieces) - 1)
        return scores

    with script(model, f"{DOG} A dog and cat."), ar.apply(model, processor=TEXT):
        inputs = prompt("llava", [ONE])
        model.generate(**inputs, max_new_tokens=20, streamer=streamer, logits_processor=[count])
    assert sent[:12] == [0, 1, 2, 3, 4, 5, 6, 7, 7, 7, 10, 11]


def later_turn(model, first, **changes):
    ids = torch.cat([first.sequences, first.sequences.new_tensor([[20, 21]] * len(first[0]))], 1)
    turn = {"input_ids": ids, "attention_mask": (ids != 0).long(), CACHE: first[CACHE], **changes}
    with ar.apply(model, ar.AttnReal(0.5)):
        return ids, model.generate(**turn, max_new_tokens=3, eos_token_id=None, **SCORED)


@pytest.mark.parametrize("texts", [[LOOP], [LOOP, f"{DOG} {DOG} A"]])
def test_a_later_turn_does_not_see_what_was_taken_back(texts):
    model = build("llava")
    _, _, first = say(*texts, methods=(ar.AttnReal(0.5), ar.LoopGuard()), model=model)
    if len(texts) > 1:
        with pytest.raises(ar.UnsupportedError, match="pass the whole conversation"):
            later_turn(model, first, input_ids=first.sequences[:, -3:])
    ids, second = later_turn(model, first)
    for row, (tokens, found) in enumerate(plain.per_sequence(second)):
        inputs = prompt("llava", [[ONE, SAME_LENGTH][row]])
        inputs["input_ids"] = ids[row][ids[row] != 0][None]
        roles = plain.roles_of(inputs["input_ids"])
        roles[:, PROMPT:-2] = O
        expected = plain.logits(model, inputs, tokens, roles=roles, alpha=0.5)
        assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_cache_that_cannot_be_cropped_hides_what_was_taken_back():
    results = []
    for text in (f"{DOG}{CAT} {DOG} A", f"{DOG}{CAT}{CAT} A"):
        model = build("llava with a window")
        texts, _, first = say(text, model=model)
        assert texts == [DOG + CAT]
        results.append(later_turn(model, first)[1].logits)
    assert_close(*results)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([DOG, CAT, " A cat.", " 12.", "\n", " (", ")", " and"]), max_size=14)
)
def test_any_text_is_streamed_as_it_is_returned_and_only_loses_its_end(parts):
    text = "".join(parts)
    [found], [ending], _ = say(text, methods=(ar.LoopGuard(5),), max_new_tokens=120)
    assert text.startswith(found) and (found == text) == (ending == "itself")


def test_history_follows_beams_as_they_move():
    history, answers = History(beams=3), torch.zeros((6, 0), dtype=torch.long)
    expected = answers
    for _ in range(70):
        value = answers.sum(1) * 7 + torch.arange(6) // 3
        history.note(answers, value=value)
        order = torch.randint(3, (6,)) + torch.arange(6) // 3 * 3
        answers = torch.cat([answers[order], torch.randint(4, (6, 1))], 1)
        expected = torch.cat([expected, value[:, None]], 1)[order]
    assert torch.equal(history.along(answers, "value")[0], expected)
    assert torch.equal(history.along(answers[::3], "value")[0], expected[::3])


@pytest.mark.parametrize("how", [{"tokens": 4}, {"tokens": 8.0}, {"likely": 0}, {"likely": 2}])
def test_bad_settings(how):
    with pytest.raises(ValueError, match="must be"):
        ar.LoopGuard(**how)
