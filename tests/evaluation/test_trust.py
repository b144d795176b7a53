"""A run keeps only answers that are still true, and says what it did."""

import json
import os
import shutil

import pytest

from attnreal_triton.evaluation import records, runs
from attnreal_triton.evaluation.workers import Worker
from attnreal_triton.hf.vlm import VLM

from ..hf.families import picture


@pytest.fixture
def asked(monkeypatch):
    """The questions of each batch that the model got."""
    seen, answer = [], runs.answer
    monkeypatch.setattr(runs, "answer", lambda *a, **k: seen.append(a[2]) or answer(*a, **k))
    return seen


@pytest.fixture
def evaluate(attnreal, saved_model, photos, tmp_path):
    def run(*options, fails=False, out="run"):
        common = ["--model", saved_model, "--max-new-tokens", 6, "--batch-size", 2, "--alpha", 0.5]
        printed = attnreal("eval", photos, "--out", tmp_path / out, *common, *options, fails=fails)
        return printed if fails else [{**row, "seconds": 0} for row in records.read(tmp_path / out)]

    return run


def test_a_changed_or_mended_photo_is_answered_again(evaluate, attnreal, photos, asked):
    (photos / f"{7:012}.png").write_text("not a picture")
    first = evaluate()
    asked.clear()
    assert evaluate() == first and not asked and "Reusing 6 answers" in attnreal.said
    picture(30).save(photos / f"{3:012}.png")
    picture(7).save(photos / f"{7:012}.png")
    second = evaluate()
    assert "Reusing 4 answers; 2 batches are done again" in attnreal.said and len(asked) == 2
    assert second == evaluate(out="fresh") and second[2]["tokens"] != first[2]["tokens"]


def test_a_photo_that_has_gone_costs_no_answer(evaluate, photos, saved, tmp_path):
    questions = ["--questions", saved([{"image": f"{n:012}.png", "text": "a"} for n in (1, 2)])]
    first = evaluate(*questions)
    (photos / f"{1:012}.png").rename(tmp_path / "moved")
    assert "put it back" in evaluate(*questions, fails=True)
    assert len(records.read(tmp_path / "run")) == len(first)


def test_changed_local_weights_are_refused(evaluate, saved_model, tmp_path):
    model = shutil.copytree(saved_model, tmp_path / "model")
    evaluate("--model", model)
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert "other weights in" in evaluate("--model", model, fails=True)


def test_the_question_is_asked_and_not_its_answer(evaluate, saved, asked):
    row = {"image": f"{1:012}.png", "text": "What colour is the cup?", "answer": "red"}
    [found] = evaluate("--questions", saved([row]))
    assert asked == [["What colour is the cup?"]] and found["label"] == "red"


ROW = {"image": f"{1:012}.png", "text": "a dog", "label": "yes"}


@pytest.mark.parametrize(
    ("options", "questions", "message"),
    [
        (["--top-p", 90], None, "top_p must be above 0 and at most 1, not 90"),
        (["--set", "layers=7"], None, "the decoder's are 0 to 2"),
        (["--seed", 2**70], None, "seed must be"),
        (["--benchmark", "chair"], None, "needs --truth"),
        (["--synonyms", "a.txt"], None, "takes no --synonyms"),
        ([], [ROW, ROW, {**ROW, "label": "maybe"}], "question 3: its label is 'maybe'"),
        ([], [{**ROW, "id": 1}] * 2, "the id 1 occurs 2 times"),
        ([], [{**ROW, "image": "gone.png"}], "lacks 1 of 1 photos"),
        ([], [{**ROW, "image": None}], "names no image"),
        ([], [{**ROW, "question": "a", "query": "b"}], "--question-field question=NAME"),
        (["--prompt", "a"], [ROW], "--prompt cannot go with --questions"),
    ],
)
def test_mistakes_are_found_before_the_first_token(
    evaluate, saved, asked, options, questions, message
):
    given = ["--questions", saved(questions)] if questions else []
    assert message in evaluate(*options, *given, fails=True) and not asked
    assert len(evaluate()) == 7  # and the corrected command is not blocked


def test_two_photos_of_one_image_are_found_before_the_first_token(evaluate, photos, labels):
    picture(0).save(photos / "1.jpg")
    assert "are both image 1" in evaluate(*labels, fails=True)


def test_nothing_readable_fails_and_blocks_nothing(evaluate, photos):
    for path in photos.iterdir():
        path.write_text("")
    assert "no photo could be read" in evaluate(fails=True)
    picture(0).save(photos / "new.png")
    assert "caption" in evaluate("--seed", 1)[-1]


@pytest.mark.parametrize("rank", [None, "0", "1"])
def test_a_stray_world_size_still_gives_a_whole_run(evaluate, monkeypatch, rank):
    whole = evaluate(out="whole")
    monkeypatch.setenv("WORLD_SIZE", "2")
    if rank:
        monkeypatch.setenv("RANK", rank)
    assert evaluate() == whole


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_second_launch_is_told(evaluate, tmp_path, monkeypatch, rank):
    (tmp_path / "run").mkdir()
    with Worker().joined(tmp_path / "run"):
        monkeypatch.setenv("WORLD_SIZE", str(int(rank) + 1))
        monkeypatch.setenv("RANK", rank)
        assert "another launch is at work" in evaluate(fails=True)
    assert len(evaluate()) == 7


def test_hidden_folders_and_our_own_plots_are_not_photos(evaluate, photos):
    for path in (".thumbs/a.png", "__MACOSX/a.png", "old/calibration.png", "cat-inspect.png"):
        (photos / path).parent.mkdir(exist_ok=True)
        picture(0).save(photos / path)
    (photos / "old/run.json").write_text("{}")
    assert len(evaluate()) == 7


def test_no_name_or_picture_ends_a_run(evaluate, attnreal, photos, monkeypatch):
    names = [os.fsdecode(b"caf\xe9.png"), "line\u2028break\n.png", "\x1b[2J.png"]
    for name in names:
        picture(0).save(photos / name)
    picture(0, (1, 300)).save(photos / "strip\x1b.png")
    inputs = VLM.inputs

    def fussy(vlm, pictures, questions):
        assert all(one.width > 1 for [one] in pictures), "too narrow"
        return inputs(vlm, pictures, questions)

    monkeypatch.setattr(VLM, "inputs", fussy)
    found = {row["image"]: row for row in evaluate()}
    assert "\x1b" not in attnreal.said and "too narrow" in found.pop("strip\x1b.png")["error"]
    assert set(names) < found.keys() and all("caption" in row for row in found.values())
    evaluate()
    assert "Reusing 10 answers" in attnreal.said and "again" not in attnreal.said


def test_three_splits_are_asked_and_scored_each(
    attnreal, evaluate, saved, saved_model, photos, tmp_path
):
    options = [
        part for name in "ab" for part in ("--questions", saved([{**ROW, "text": name}], name))
    ]
    run = ["--model", saved_model, "--max-new-tokens", 2, "--out", tmp_path / "run", "--json"]
    groups = json.loads(attnreal("eval", photos, *options, *run))["groups"]
    assert {name: own["count"] for name, own in groups.items()} == {"a": 1, "b": 1}
