"""The benchmarks beyond CHAIR and POPE. VLMBias, PhD and WHOOPS are tested on made-up files."""

import http.server
import json
import threading

import pytest

pytest.importorskip("simplemma")

from attnreal_triton.evaluation import judge, records

from ..hf.families import picture

PHOTO = f"{1:012}.png"


def test_ambers_yes_or_no_part_needs_no_vectors(score, saved, data, monkeypatch):
    monkeypatch.setattr("attnreal_triton.evaluation.amber._pipeline", None)
    truth = json.loads((data / "amber/annotations.json").read_text())[1004:]
    summary = score(
        "amber",
        saved([{"question_id": one["id"], "answer": "No"} for one in truth]),
        "--data",
        data / "amber",
    )
    noes = 100 * sum(one["truth"] == "no" for one in truth) / len(truth)
    assert (summary["recall"], summary["count"], summary["expected"]) == (100, 14216, 14216)
    assert summary["precision"] == summary["exact_accuracy"] == pytest.approx(noes, abs=0.01)
    counts = {name: own["count"] for name, own in summary["groups"].items()}
    assert (counts["existence"], counts["attribute"], counts["relation"]) == (4924, 7628, 1664)
    texts = {1005: "Yes.", 1006: "No", 1007: "Perhaps"}
    summary = score(
        "amber",
        saved([{"id": key, "response": text} for key, text in texts.items()]),
        "--data",
        data / "amber",
    )
    assert [summary[name] for name in ("accuracy", "exact_accuracy", "unclear")] == [
        66.67,
        33.33,
        33.33,
    ]


def hallusion(category, figure, question, truth, prediction):
    return {
        "category": category, "subcategory": "ocr", "set_id": "0", "figure_id": str(figure),
        "question_id": str(question), "question": f"Is it {question}?", "gt_answer": str(truth),
        "filename": None if (category, figure) == ("VS", 0) else PHOTO,
        "model_prediction": prediction,
    }  # fmt: skip


HALLUSION = [
    hallusion("VS", 0, 0, 1, "I cannot know."),  # right, as there is no figure
    hallusion("VS", 1, 0, 0, "No."),
    hallusion("VS", 1, 1, 1, "Yes."),
    hallusion("VD", 0, 0, 1, "It is so."),  # unclear, and wrong
    hallusion("VD", 0, 1, 0, "No."),
    hallusion("VD", 1, 0, 1, "Yes."),
    hallusion("VD", 1, 1, 1, "No."),
]
ACCURACIES = ("accuracy", "figure_accuracy", "pair_accuracy")


def test_hallusionbench(score, saved):
    summary = score("hallusionbench", saved(HALLUSION))
    assert [summary[name] for name in (*ACCURACIES, "unclear")] == [71.43, 33.33, 50, 28.57]
    assert summary["groups"]["VS"]["accuracy"] == 100


def test_hallusionbenchs_own_files(score, saved, data):
    questions = data / "hallusionbench/HallusionBench.json"
    sample = score(
        "hallusionbench", data / "hallusionbench/result_sample.json", "--questions", questions
    )
    assert (sample["count"], sample["expected"]) == (254, 1129) and 30 < sample["accuracy"] < 90
    rows = [
        {**one, "response": ["No", "Yes"][int(one["gt_answer"])]} for one in records.read(questions)
    ]
    summary = score("hallusionbench", saved(rows[::-1]), "--questions", questions)
    assert [summary[name] for name in ACCURACIES] == [100] * 3


VLMBIAS = [
    {
        "ID": f"q{at}",
        "image_path": PHOTO,
        "prompt": "How many legs?",
        "topic": topic,
        "ground_truth": truth,
        "expected_bias": bias,
    }
    for at, (topic, truth, bias) in enumerate(
        [("Animals", 5, 4)] * 3 + [("Logos", "No", "Yes")] * 2
    )
]


def test_vlmbias(score, saved):
    texts = ["{5}", "It has 4 legs.", "45", "{NO}", "yes"]
    answers = saved([{"id": f"q{at}", "output": text} for at, text in enumerate(texts)])
    summary = score("vlmbias", answers, "--questions", saved(VLMBIAS, "questions"))
    assert [summary[name] for name in ("accuracy", "biased", "neither")] == [40, 40, 20]
    assert summary["groups"]["Logos"]["accuracy"] == 50


WHOOPS = [
    {"image": PHOTO, "question": f"What is {answer}?", "answer": answer, "category": category}
    for answer, category in [
        ("chess", "Celebrity occupation"),
        ("two", "Un-typical behavior"),
        ("a candle", "Physics rules"),
    ]
]


def test_whoops(score, saved):
    answers = [
        {**one, "prediction": text}
        for one, text in zip(WHOOPS, ["Chess", "three", "a candle"], strict=True)
    ]
    summary = score("whoops", saved(answers), "--questions", saved(WHOOPS, "questions"))
    assert {name: own["accuracy"] for name, own in summary["groups"].items()} == {
        "Celebrity occupation": 100, "Un-typical behavior": 0, "all social": 50,
        "Physics rules": 100, "all natural": 100,
    }  # fmt: skip


def test_a_full_stop_fails_the_official_match_and_the_loose_one_shows_it(score, saved):
    answers = [
        {**one, "prediction": text}
        for one, text in zip(WHOOPS, ["Chess.", "three.", "a candle"], strict=True)
    ]
    summary = score("whoops", saved(answers), "--questions", saved(WHOOPS, "questions"))
    assert (summary["accuracy"], summary["loose_accuracy"]) == (33.33, 66.67)


ASKED = {"task": "object", "yes_question": "A dog?", "no_question": "A cat?"}
PHD = [
    {**ASKED, "image_id": "139", "context": {"iac": "Pets are near.", "icc": "It is a cat."}},
    {**ASKED, "image_id": "0", "ccs_description": "A blue dog."},
]


def test_phd(score, saved):
    said = {
        ("139", ""): ("Yes", "No"),
        ("139", "Pets are near. Trust the image. "): ("Yes", "Yes"),
        ("139", "It is a cat. "): ("No", "Yes"),
        ("0", ""): ("Yes", "Hard to say"),
    }
    rows = [
        {"image_id": image, "question": context + question, "response": text}
        for (image, context), texts in said.items()
        for question, text in zip(("A dog?", "A cat?"), texts, strict=True)
    ]
    summary = score("phd", saved(rows[::-1]), "--questions", saved(PHD, "data"))
    assert [summary[name] for name in ("yes_recall", "no_recall", "index")] == [75, 25, 37.5]
    modes = {name: summary["groups"][name]["accuracy"] for name in ("base", "iac", "icc", "ccs")}
    assert modes == {"base": 100, "iac": 50, "icc": 0, "ccs": 50}


KEY = "key-of-the-test-judge"


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """A judge on loopback. It replies with `.reply(text)`, and keeps what it got in `.seen`."""
    pytest.importorskip("openai")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers, body))
            reply = server.reply(json.dumps(body["messages"]))
            found = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
            self.send_response(401 if reply is None else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"error": f"bad {KEY}"} if reply is None else found).encode()
            )

        def log_message(self, *_): ...

    monkeypatch.setenv(judge.KEY_VARIABLE, KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-the-judge")
    monkeypatch.setenv("OPENAI_ORG_ID", "not-for-the-judge")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.reply = [], lambda _: "Rating: 4\nCorrectness: 4\nDetail: 2"
        server.options = [
            "--judge-url", f"http://127.0.0.1:{server.server_port}/v1", "--judge-model", "rater",
            "--judge-cache", tmp_path / "verdicts",
        ]  # fmt: skip
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_mmhal_with_a_cached_judge_whose_key_is_never_stored(score, endpoint, data, tmp_path):
    def reply(text):
        return (
            "It is fine."
            if "fire hydrant cap" in text
            else f"**Rating: {1 if 'How many' in text else 5}** {KEY}"
        )

    path, endpoint.reply = data / "mmhal/llava_7b.json", reply
    low = sum("How many" in one["question"] + one["model_answer"] for one in records.read(path))
    summary = score("mmhal", path, *endpoint.options)
    assert (summary["count"], summary["unjudged"], len(summary["groups"])) == (96, 1, 8)
    assert summary["hallucinating"] == round(100 * low / 95, 2) > 0
    assert (
        summary["rating"] == round((5 * 95 - 4 * low) / 95, 2)
        and summary["model_labelled_by"] == "rater"
    )
    assert (
        score("mmhal", path, "--questions", path, *endpoint.options)["rating"] == summary["rating"]
    )
    assert len(endpoint.seen) == 96
    route, headers, body = endpoint.seen[0]
    assert (route, body["temperature"], headers["Authorization"]) == (
        "/v1/chat/completions",
        0,
        f"Bearer {KEY}",
    )
    assert "not-for-the-judge" not in str(headers)
    assert not any(KEY in one.read_text() for one in (tmp_path / "verdicts").iterdir())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Good.\nRating: 5", 5), ("**Rating:** 0.", 0), ("rating: 3/6", 3),
        ("Rating: 2\nRating: 2", 2),
        ("Rating: 7", None), ("Rating: 4.5", None), ("Rating: -1", None), ("Rating: 3-4", None),
        ("It says Rating: 6. Rating: 1", None), ("5", None), ("", None),
    ],
)  # fmt: skip
def test_an_unreadable_verdict_is_not_guessed(reply, expected):
    assert judge.rating(reply, "rating", 6) == expected


def test_judged_captions(score, saved, endpoint, photos):
    captions = saved([{"image_id": key, "caption": "A dog."} for key in (1, 2)])
    assert "--judge-url" in score("judged", captions, "--photos", photos, fails=True)
    summary = score("judged", captions, "--photos", photos, *endpoint.options)
    assert (summary["correctness"], summary["detail"]) == (4, 2)
    urls = {body["messages"][0]["content"][0]["image_url"]["url"] for *_, body in endpoint.seen}
    assert len(urls) == 2 and all(url.startswith("data:image/jpeg") for url in urls)

    outside = saved([{"image": "../elsewhere.png", "caption": "A dog."}])
    picture(0).save(photos.parent / "elsewhere.png")
    assert "lacks the photo" in score(
        "judged", outside, "--photos", photos, *endpoint.options, fails=True
    )
    other = ["judged", saved([{"id": 3, "caption": "A."}]), "--photos", photos, *endpoint.options]
    endpoint.reply = lambda _: None
    line = score(*other, fails=True)
    assert "the judge rater failed" in line and KEY not in line
    endpoint.reply = lambda _: "No idea."
    assert "none of the judge's verdicts" in score(*other, fails=True)


def test_a_judge_reads_only_hallusionbenchs_unclear_answers(score, saved, endpoint):
    endpoint.reply = lambda text: "Verdict: yes" if "It is so" in text else "Hm."
    summary = score("hallusionbench", saved(HALLUSION), *endpoint.options)
    assert (summary["accuracy"], summary["unjudged"], len(endpoint.seen)) == (83.33, 1, 2)


MMHAL = [
    {
        "image_id": "ab12",
        "image_src": f"folder/{PHOTO}",
        "image_content": ["Dog"],
        "question": "What?",
        "gt_answer": "A dog.",
        "question_type": "other",
    }
]
RUNS = {
    "hallusionbench": (HALLUSION, 7),
    "vlmbias": (VLMBIAS, 5),
    "whoops": (WHOOPS, 3),
    "phd": (PHD, 8),
    "mmhal": (MMHAL, 1),
    "judged": (None, 9),
    "amber": ([{"id": 1005, "image": PHOTO, "query": "Is it?"}], 1),
}


@pytest.mark.parametrize("name", RUNS)
def test_eval_and_score_agree(
    name, attnreal, score, saved, saved_model, photos, endpoint, tmp_path, request
):
    for path in ("train2014/COCO_train2014_000000000139.jpg", "CCS_images/0.png"):
        (photos / path).parent.mkdir()
        picture(0).save(photos / path)
    questions, count = RUNS[name]
    options = ["--questions", saved(questions, "questions")] if questions else []
    options += endpoint.options if name in ("mmhal", "judged") else []
    options += ["--data", request.getfixturevalue("data") / "amber"] if name == "amber" else []
    run = [
        "--model",
        saved_model,
        "--max-new-tokens",
        3,
        "--suffix",
        "no",
        "--out",
        tmp_path / "run",
    ]
    summary = json.loads(attnreal("eval", photos, "--benchmark", name, *options, *run, "--json"))
    assert (summary["count"], summary["unreadable"]) == (count, 0)
    assert score(name, tmp_path / "run", *options, "--photos", photos) == summary
