"""Other people's answer files get the right score, or a message. Never a wrong score."""

import json
import random

import pytest

pytest.importorskip("simplemma")

THINGS = ["dog", "cat", "car", "bench", "cup", "bus", "kite", "tie", "boat"]
SPLITS = ["random", "popular", "adversarial"]


def split(number):
    """As in POPE: the ids, photos, labels and true objects are the same in every split."""
    return [
        {
            "question_id": at + 1,
            "image": f"COCO_val2014_{at // 2:012}.jpg",
            "text": f"Is there a {THINGS[(at + at % 2 * number) % 9]} in the image?",
            "label": "no" if at % 2 else "yes",
        }
        for at in range(12)
    ]


QUESTIONS = split(0)


def perfect(questions=QUESTIONS, answer="answer", **kept):
    """Right answers, with the questions' fields that `kept` gives new names for."""
    return [
        {**{new: one[old] for new, old in kept.items()}, answer: f"{one['label'].title()}, I see."}
        for one in questions
    ]


@pytest.fixture
def pope(score, saved):
    def run(rows, *options, **how):
        return score(
            "pope", saved(rows), "--questions", saved(QUESTIONS, "random"), *options, **how
        )

    return run


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


@pytest.mark.parametrize(
    "rows",
    [
        shuffled(perfect(question_id="question_id", answer="text")),
        shuffled(perfect(id="question_id")),
        shuffled(perfect(image="image", question="text")),
        perfect(question="text"),
        shuffled(
            perfect(question_id="question_id", text="text", label="label", answer="prediction")
        ),
        shuffled(perfect(question_id="question_id", text="text", label="label")),
        [
            {"id": one["question_id"], "answer": "yes", "prediction": int(one["label"] == "yes")}
            for one in QUESTIONS
        ],
        [{**one, "prompt": f"USER: {one.pop('text')}\nOne word."} for one in perfect(text="text")],
        [
            {**row, "question_id": row["question_id"] if at else None}
            for at, row in enumerate(
                shuffled(perfect(question_id="question_id", image="image", question="text"))
            )
        ],
    ],
)
def test_perfect_answers_score_100(pope, rows):
    summary = pope(rows)
    assert (summary["accuracy"], summary["count"], summary["expected"]) == (100, 12, 12)


OTHER_EDITION = [{**one, "question_id": at} for at, one in enumerate(QUESTIONS[1:], 1)]
ONE_ID_MISSING = [
    *perfect(QUESTIONS[:1]),
    *shuffled(perfect(QUESTIONS[1:], question_id="question_id")),
]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (perfect(OTHER_EDITION, question_id="question_id"), "11 answers to 12 questions"),
        (
            perfect(OTHER_EDITION, question_id="question_id", prompt="text"),
            "it answers 'is there a cat",
        ),
        (perfect(OTHER_EDITION, question_id="question_id", image="image"), "its image is 1, not 0"),
        (perfect(OTHER_EDITION, question="text"), "record 1 does not fit question 1"),
        (perfect(split(1), image="image", question="text"), "which no question asks"),
        (shuffled(perfect()), "--in-order"),
        (ONE_ID_MISSING, "record 1 has no question_id"),
        ([{"id": at, "answer": "Yes"} for at in range(12)], "the id 0, which no question has"),
        (perfect(question_id="question_id") * 2, "records 1 and 13 both answer"),
        (QUESTIONS, "no field holds the answer"),
        (
            [{"id": 1, "answer": "yes", "text": "No, none."}],
            "answer or text; say which with --field",
        ),
        ([{"id": 1, "answer": "yes", "text": QUESTIONS[0]["text"]}], "could be the labels"),
        ([{"id": 1, "text": "Yes", "label": 0, "image": "0.jpg"}], "its label is 0, not yes"),
    ],
)
def test_a_file_that_could_be_scored_wrongly_is_refused(pope, rows, message):
    assert message in pope(rows, fails=True)


def test_options_settle_it_and_coverage_stands_beside_the_score(pope, attnreal, saved):
    assert pope(perfect(), "--in-order")["accuracy"] == 100
    rows = [{"n": 1, "answer": "yes", "text": "No, none."}]
    options = ["--field", "answer=text", "--field", "id=n", "--partial"]
    summary = pope(rows, *options)
    assert (summary["accuracy"], summary["count"], summary["expected"]) == (0, 1, 12)
    assert "names no field" in pope(rows, "--field", "answer=reply", fails=True)
    few = saved(perfect(QUESTIONS[:3], question="text"))
    assert "answers 3 of 12" in attnreal("score", "pope", few, "--questions", saved(QUESTIONS, "q"))


def test_a_label_under_answer_is_not_guessed(score, saved):
    path = saved([{"question": "A dog?", "answer": "yes", "prediction": "No."}])
    assert "--field label=NAME" in score("pope", path, fails=True)
    assert score("pope", path, "--field", "label=answer")["accuracy"] == 0


def test_unclear_and_empty_answers_count_as_yes_and_are_shown(score, saved):
    texts = ["", "I can't tell.", "NO", "Yes, it is.", "No."]
    summary = score("pope", saved([{"label": "yes", "response": text} for text in texts]))
    assert [summary[name] for name in ("yes", "unclear", "empty")] == [80, 60, 20]


def test_an_error_column_drops_only_errors(score, tmp_path):
    errors = ["False", "0", "", "None", "out of memory"]
    (tmp_path / "a.csv").write_text(
        "label,response,error\n" + "".join(f"yes,Yes,{e}\n" for e in errors)
    )
    summary = score("pope", tmp_path / "a.csv")
    assert (summary["count"], summary["unreadable"]) == (4, 1)


def three_splits(**kept):
    """Right for random, half right for popular and wrong for adversarial; the last comes first."""
    rows = []
    for number in (2, 0, 1):
        for at, row in enumerate(perfect(split(number), answer="response", **kept)):
            is_right = at >= 6 * number
            says = row["response"].startswith("Yes") == is_right
            rows.append({**row, "response": "Yes" if says else "No"})
    return rows


@pytest.fixture
def three(score, saved):
    files = [saved(split(at), f"coco_pope_{name}") for at, name in enumerate(SPLITS)]
    options = [part for path in files for part in ("--questions", path)]
    return lambda rows, *more, **how: score("pope", saved(rows), *options, *more, **how)


NAMED = [
    {**row, "category": SPLITS[(at // 12 + 2) % 3]}
    for at, row in enumerate(three_splits(id="question_id"))
]


@pytest.mark.parametrize(
    "rows",
    [
        three_splits(question_id="question_id", prompt="text"),
        three_splits(question="text"),
        [{**row, "question_id": at} for at, row in enumerate(three_splits(prompt="text"))],
        shuffled(NAMED),
    ],
    ids=["ids start again", "no ids", "ids run on", "named"],
)
def test_three_splits_in_one_file(three, rows):
    summary = three(rows)
    found = {name: (own["accuracy"], own["expected"]) for name, own in summary["groups"].items()}
    assert found == {f"coco_pope_{name}": (100 - 50 * at, 12) for at, name in enumerate(SPLITS)}
    assert (summary["accuracy"], summary["count"]) == (50, 36)


def test_splits_are_not_told_apart_by_order_unless_asked(three):
    rows = three_splits(question_id="question_id")
    assert "alike" in three(rows, fails=True)
    assert three(rows, "--in-order")["groups"]["coco_pope_random"]["accuracy"] == 0
    assert three(rows[:12] + rows[12:15], "--in-order", "--partial")["count"] == 15


def test_the_real_splits_and_another_edition(score, saved, data):
    paths = [data / f"pope/coco_pope_{name}.json" for name in SPLITS]
    questions = [list(map(json.loads, path.read_text().splitlines())) for path in paths]
    rows = perfect(
        [one for own in questions for one in own], question_id="question_id", prompt="text"
    )
    summary = score(
        "pope", saved(rows), *(part for path in paths for part in ("--questions", path))
    )
    assert [(own["f1"], own["count"]) for own in summary["groups"].values()] == [(100, 3000)] * 3
    kept = [one for at, one in enumerate(questions[0]) if at % 100 > 2]
    older = perfect([{**one, "n": at} for at, one in enumerate(kept, 1)], question_id="n")
    assert "2,910 answers to 3,000" in score(
        "pope", saved(older), "--questions", paths[0], fails=True
    )
    summary = score("pope", data / "pope/llava-answers.jsonl", "--questions", paths[0])
    assert (round(summary["accuracy"], 1), summary["count"], summary["expected"]) == (
        89.9,
        910,
        3000,
    )


def test_accents_match_however_they_are_composed(score, saved):
    questions = saved([{"image": "\u00e9.jpg", "text": "A caf\u00e9?", "label": "no"}], "questions")
    answers = saved([{"image": "e\u0301.jpg", "question": "A cafe\u0301?", "answer": "No."}])
    assert score("pope", answers, "--questions", questions)["accuracy"] == 100


def test_a_question_csv(score, saved, tmp_path):
    lines = (f"{one['image']},{one['text']},{one['label']}\r\n" for one in QUESTIONS)
    (tmp_path / "q.csv").write_text("\ufeffimage,question,label\r\n" + "".join(lines))
    answers = saved(shuffled(perfect(image="image", question="text")))
    assert score("pope", answers, "--questions", tmp_path / "q.csv")["accuracy"] == 100


@pytest.fixture
def coco(tmp_path, labels):
    """Image 1 is the file 2.jpg, with a dog; image 2 is 1.jpg, with a cat."""
    truth = {
        "images": [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "1.jpg"}],
        "categories": [{"id": 7, "name": "dog"}, {"id": 8, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 7}, {"image_id": 2, "category_id": 8}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(truth))
    return ["--truth", tmp_path / "coco.json", *labels[2:]]


@pytest.mark.parametrize(
    "row",
    [
        {"image": "photos/2.jpg"},
        {"id": 2, "file_name": "2.png"},
        {"image_id": "2", "image": "2.jpg"},  # as a run writes it
        {"image_id": 1, "id": 2},
        {"image_id": "2.jpg"},
    ],
)
def test_the_truths_own_file_names_decide(score, saved, coco, row):
    assert score("chair", saved([{**row, "caption": "a dog"}]), *coco)["precision"] == 100


def test_an_id_beside_a_file_name(score, saved, labels):
    caption = {"image": "2.jpg", "caption": "a car"}  # only image 2 has one
    assert score("chair", saved([{"id": 1, **caption}]), *labels)["precision"] == 100
    both = saved([{"image_id": 1, **caption}])
    assert "image_id 1, but its file 2.jpg" in score("chair", both, *labels, fails=True)
    assert score("chair", both, *labels, "--field", "id=image_id")["precision"] == 0


def test_several_answers_for_each_image(score, saved, labels):
    rows = [{"image_id": key, "caption": text} for key in (1, 2) for text in ("a dog", "a bench")]
    listed = [{"image_id": key, "captions": ["a dog", "a bench"]} for key in (1, 2)]
    for summary in (score("chair", saved(one), *labels) for one in (rows, listed)):
        assert (summary["chair_s"], summary["count"], summary["answered"]) == (50, 4, 2)
        assert summary["intervals"]["chair_s"] == [50, 50]  # photos are resampled, not captions
    paired = score("chair", saved(rows * 3, "more"), *labels, "--against", saved(rows))
    assert paired["ratios"]["false_at_equal_recall"] == paired["ratios"]["true_objects"] == 1


def test_several_systems_in_one_file_are_never_pooled(attnreal, saved, labels):
    rows = [{"image_id": 1, "caption": text, "model": text} for text in ("dog", "bench")]
    lines = attnreal("score", "chair", saved(rows), *labels, "--json").splitlines()
    assert [(one["name"], one["chair_s"]) for one in map(json.loads, lines)] == [
        ("answers: model dog", 0),
        ("answers: model bench", 100),
    ]


def test_each_side_is_named_with_its_cut(attnreal, saved, labels):
    paths = [saved([{"image_id": 1, "caption": "a dog and a bench"}], name) for name in "abc"]
    against = [part for path in (*paths[1:], paths[0]) for part in ("--against", path)]
    printed = attnreal("score", "chair", paths[0], *labels, *against, "--max-words", 2, "--json")
    found = [json.loads(line) for line in printed.splitlines()]
    assert {one["name"] for one in found} == {"a, cut to 2 words"}
    assert [(one["against"], one["difference"]["chair_s"]) for one in found] == [
        ("b, cut to 2 words", 0),
        ("c, cut to 2 words", 0),
        ("a", -100),
    ]


def test_answers_to_other_questions_are_not_paired_by_order(score, saved):
    first, second = (
        saved(perfect(split(at), question="text", label="label"), str(at)) for at in (0, 1)
    )
    assert "question 2 differs" in score("pope", first, "--against", second, fails=True)
    assert score("pope", first, "--against", first)["difference"]["f1"] == 0
