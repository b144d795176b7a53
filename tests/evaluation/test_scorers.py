import bisect
import functools
import http.server
import json
import threading

import numpy
import pytest

pytest.importorskip("simplemma")

from attnreal_triton.evaluation import downloads, pope, records, statistics
from attnreal_triton.evaluation.amber import Amber
from attnreal_triton.evaluation.benchmark import Reading
from attnreal_triton.evaluation.chair import Chair


@pytest.fixture(scope="module")
def chair(data):
    return Chair(data / "chair/truth.json", data / "chair/synonyms.txt")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("captions/llava-1.5/greedy.jsonl", (44.8, 12.70, 78.06)),
        ("captions/llava-1.5/beam5.jsonl", (48.8, 13.85, 78.05)),
        ("captions/llava-1.5/ours.jsonl", (44.6, 12.70, 78.45)),
        ("scored/paint_500_a.json", (12.8, 4.68, 67.84)),
        ("scored/paint_500_b.json", (19.6, 4.14, 73.08)),
    ],
)
def test_chair_agrees_with_the_reference_scorer(chair, data, name, expected):
    summary = chair.score(records.read(data / "chair" / name)).summary()
    for figure, value in zip(("chair_s", "chair_i", "f1"), expected, strict=True):
        assert round(abs(summary[figure] - value), 6) <= 0.4
    if name.endswith("_a.json"):
        assert summary["looping"] == 59.8


def test_chair_agrees_caption_by_caption(chair, data):
    scored = [one for path in data.glob("chair/scored/*.json") for one in records.read(path)]
    same = 0
    for record in scored:
        found, truth = chair.objects(record["caption"]), chair.truth[str(record["image_id"])]
        invented = [name for _, name in record["mscoco_hallucinated_words"]]
        same += set(found) == set(record["mscoco_generated_words"]) and invented == [
            name for name in found if name not in truth
        ]
    assert len(scored) == 1000 and same >= 990


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("Two hot dogs and a teddy bear.", ["hot dog", "teddy bear"]),
        ("Home plate is near the train tracks.", []),
        ("A baby elephant, a passenger jet and a bow tie.", ["elephant", "airplane", "tie"]),
        ("A bird\u2019s-eye view of a bird\u2019s nest.", ["bird"]),
        ("The seat of the toilet.", ["toilet"]),
        ("Two men hold an iPhone; there is no dog.", ["dog"]),
        ("The dog's knives, TVs and wine glasses", ["dog", "knife", "tv", "wine glass"]),
    ],
)
def test_chairs_rules(chair, caption, objects):
    assert chair.objects(caption) == objects


def test_cocos_own_files_give_the_same_truth(chair, data):
    files = sorted((data / "coco/with-captions/annotations").glob("*.json"))
    truth = Chair(files, data / "chair/synonyms.txt").truth
    assert len(truth) == 50 and all(truth[key] == chair.truth[key] for key in truth)


CAPTIONS = [(1, 'A "dog", a puppy;\nand a car.'), (2, "A man and a cat"), (3, "Caf\u00e9.")]
QUOTED = '1{0}"A ""dog"", a puppy;\nand a car."\n2{0}A man and a cat\n3{0}Caf\u00e9.\n'
SAVED = {
    "lines": "\n\n".join(json.dumps({"image_id": key, "caption": text}) for key, text in CAPTIONS),
    "array": json.dumps(
        [{"id": f"COCO_val2014_{key:012}.jpg", "response": text} for key, text in CAPTIONS],
        indent=2,
    ),
    "map": "\ufeff" + json.dumps(dict(CAPTIONS)),
    "csv": "image_id,caption\n" + QUOTED.format(","),
    "excel": (
        "\ufeffMy captions;\n;\n Image ID ;Caption;\n" + QUOTED.format(".0;") + ";\n"
    ).replace("\n", "\r\n"),
    "tsv": "image_id\tcaption\n" + QUOTED.format("\t"),
}


@pytest.mark.parametrize("form", SAVED)
def test_captions_however_they_are_saved(attnreal, labels, tmp_path, form):
    (tmp_path / "captions").write_bytes(SAVED[form].encode())
    summary = json.loads(attnreal("score", "chair", tmp_path / "captions", *labels, "--json"))
    expected = {
        "chair_s": 66.67,
        "chair_i": 40,
        "precision": 50,
        "recall": 33.33,
        "f1": 40,
        "cut_off": 33.33,
    }
    assert {name: summary[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "neither JSON nor a table"),
        (b"[]", "no records"),
        (b'{"image_id": 1, "caption": "a"}\n{"image_id": 2', "line 2"),
        (b"image_id,caption\n1,A dog, a cat\n", "line 2: more cells than the header"),
        (b"image_id,caption\n1,Caf\xe9\n", "not UTF-8"),
        (b'{"1": "a", "1": "b"}', "the key '1' comes twice"),
        (b'[{"image_id": 1, "caption": "a", "Caption": "b"}]', "the key 'caption' comes twice"),
        (b'[{"image_id": 1, "caption": "a"}, {"image_id": 2}]', "record 2 has no caption"),
        (b'[{"image_id": 1, "caption": "a", "output": "b"}]', "caption or output; say which"),
        (b'[{"caption": "a"}]', "--field id=NAME"),
        (b"image_id,caption\n99,a\n", "the truth has no image 99"),
        (b'[{"image_id": 1}]', "no field holds the answer"),
    ],
)
def test_bad_captions_get_one_line(attnreal, labels, tmp_path, content, message):
    (tmp_path / "captions").write_bytes(content)
    assert message in attnreal("score", "chair", tmp_path / "captions", *labels, fails=True)


def test_intervals_cover_and_pairing_narrows_them(chair, data):
    greedy = records.read(data / "chair/captions/llava-1.5/greedy.jsonl")
    whole, short = chair.score(greedy), chair.score(greedy, Reading(max_words=80))
    low, high = whole.summary()["intervals"]["chair_s"]
    assert (high - low) / 2 == pytest.approx(4.4, abs=0.4)  # the binomial figure for 500 captions
    difference = short.summary(against=whole)["difference"]
    assert difference["chair_s"] == pytest.approx(short["chair_s"] - whole["chair_s"], abs=0.01)
    low, high = difference["intervals"]["chair_s"]
    assert high < 0 and (high - low) / 2 < 3.5
    with pytest.raises(ValueError, match="same items"):
        chair.score(greedy[1:]).summary(against=whole)


def test_what_counts_as_a_loop():
    assert statistics.loops("the dog is on the table " * 4)
    assert not statistics.loops("the dog is on the table and the cat is on the floor")


def test_pope(attnreal, data):
    summary = json.loads(attnreal("score", "pope", data / "pope/llava-answers.jsonl", "--json"))
    assert summary["accuracy"] == pytest.approx(89.9, abs=0.05) and summary["count"] == 910
    questions = records.read(data / "pope/coco_pope_random.json")
    answers = [{"question_id": 2, "text": "Yes. No."}, {"question_id": 1, "text": "There is one"}]
    answers += [{"question_id": 4, "text": "No, none"}, {"question_id": 3, "text": "It is not"}]
    scores = pope.score(answers, questions, is_partial=True)  # the labels go yes, no, yes, no
    assert [scores[name] for name in ("accuracy", "precision", "recall", "yes")] == [50] * 4


def test_amber(data):
    """Image 1 holds sky, forest, grass, person, lake, mountain and road; its lures include dog."""
    spacy = pytest.importorskip("spacy")
    language = spacy.blank("en")
    nouns = {
        "dogs": "dog",
        **{word: word for word in ("sky", "ground", "hill", "light", "wall", "idea")},
    }
    ruler = language.add_pipe("attribute_ruler")
    for word, lemma in nouns.items():
        ruler.add([[{"ORTH": word}]], {"TAG": "NN", "LEMMA": lemma})
    for word, vector in {"wall": [1, 0.1], "road": [1, 0], "dog": [0, 1]}.items():
        language.vocab.set_vector(word, numpy.array(vector, "float32"))
    amber = Amber(data / "amber", language)
    # True, related, safe, similar to a true one, not counted, and a lure twice.
    scores = amber.score([{"id": 1, "response": "sky ground light wall idea dogs and dogs."}])
    assert scores["chair"] == pytest.approx(100 * 2 / 6) and scores["hal"] == 100
    assert scores["cover"] == pytest.approx(100 * 3 / 7) and scores["cog"] == 20
    with pytest.raises(ValueError, match="no id 15221"):
        amber.score([{"id": 15221, "response": "Yes"}])
    with pytest.raises(ValueError, match=r"caption of AMBER_1\.jpg, not of AMBER_2"):
        amber.score([{"id": 1, "image": "AMBER_2.jpg", "response": "sky"}])
    both = amber.score([{"question_id": 1, "text": "sky"}, {"question_id": 1005, "text": "Yes"}])
    assert (both["cover"], both["accuracy"]) == (pytest.approx(100 / 7), 100)


def test_amber_counts_nouns_as_the_official_scorer_does(data):
    spacy = pytest.importorskip("spacy")
    language = spacy.blank("en")
    lemmas = {"TV": "tv", "Dog": "dog", "men": "man", "leaves": "leave", "snow": "snow"}
    ruler = language.add_pipe("attribute_ruler")
    for word, lemma in {**lemmas, "e-book": "e"}.items():
        ruler.add([[{"ORTH": word}]], {"TAG": "NN", "LEMMA": lemma})
    text = "Dog, men, leaves, a snow-covered TV, an e-book and snow"
    [answer] = Amber(data / "amber", language).score([{"id": 1, "response": text}]).answers
    assert [text[mark.start : mark.end] for mark in answer.marks] == ["TV", "e-book", "snow"]


def test_amber_with_its_real_vectors(attnreal, data, tmp_path):
    pytest.importorskip("en_core_web_lg")
    (tmp_path / "a.json").write_text(
        json.dumps([{"id": 1, "response": "Two dogs run by a lake under the sky."}])
    )
    summary = json.loads(
        attnreal("score", "amber", tmp_path / "a.json", "--data", data / "amber", "--json")
    )
    assert [summary[name] for name in ("chair", "cover", "hal", "cog")] == [33.33, 28.57, 100, 20]


def test_fetched_files_are_checked_and_kept(data, tmp_path, monkeypatch):
    pooch = pytest.importorskip("pooch")
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = f"http://127.0.0.1:{server.server_port}"
        for name, (_, checksum) in downloads.SOURCES.items():
            folder = "chair" if name == "synonyms.txt" else "amber"
            monkeypatch.setitem(downloads.SOURCES, name, (f"{local}/{folder}", checksum))
            assert (
                downloads.fetch(name, "--data").read_bytes() == (data / folder / name).read_bytes()
            )
        monkeypatch.setitem(downloads.SOURCES, "truth.json", (f"{local}/chair", "0" * 64))
        with pytest.raises(OSError, match="give a copy with --data"):
            downloads.fetch("truth.json", "--data")
        server.shutdown()
    assert downloads.fetch("synonyms.txt", "--synonyms").exists()


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("A dog sits here. It is red. a dog sits here", True),
        ("1. The **dog** is red.\n2. The dog is red!", True),
        ("- Color: red and white\n- Color: red and white\n", True),
        ("\u72d7\u5728\u8fd9\u91cc\u3002" * 2, True),
        ("It is red. It is red.", False),
        ("The tea costs $12.50 now. The tea costs $12.60 now.", False),
    ],
)
def test_a_repeated_sentence(text, repeats):
    assert statistics.repeats_a_sentence(text) == repeats


def test_equal_recall_is_a_cut_of_the_side_with_more_true_objects(data):
    chair = Chair(data / "chair/truth.json", data / "chair/synonyms.txt")
    folder = data / "chair/captions/llava-1.5"
    first, second = (records.read(path) for path in sorted(folder.iterdir())[:2])
    more, fewer = sorted((first, second), key=lambda one: -chair.score(one)["true_objects"])
    target = chair.score(fewer)

    def cut(words):
        return chair.score(more, Reading(max_words=words))

    words = bisect.bisect_left(
        range(300), target["true_objects"], key=lambda n: cut(n)["true_objects"]
    )
    expected = cut(words)["false_objects"] / target["false_objects"]
    ratios = chair.score(more).summary(target)["ratios"]
    assert ratios["false_at_equal_recall"] == pytest.approx(expected, abs=0.001)
    low, high = ratios["intervals"]["false_at_equal_recall"]
    assert low < expected < high and ratios["true_objects"] > 1
    reverse = target.summary(chair.score(more))["ratios"]["false_at_equal_recall"]
    assert reverse == pytest.approx(1 / expected, abs=0.001)


def test_short_text_alone_wins_nothing_at_equal_recall(attnreal, labels, tmp_path):
    captions = {1: "a dog a bench a cat a car", 2: "dog person cat bench car", 3: "dog bench"}
    (tmp_path / "long.json").write_text(json.dumps(captions))
    (tmp_path / "true.json").write_text(json.dumps(dict.fromkeys(captions, "dog")))
    command = ["score", "chair", tmp_path / "long.json", *labels, "--against"]
    cut = attnreal(*command, tmp_path / "long.json", "--max-words", 3, "--json")
    ratios = json.loads(cut)["ratios"]
    assert (ratios["false_at_equal_recall"], ratios["false_objects"]) == (1, 0.4)
    assert "false_objects ÷ the other's: - (- to -)" in attnreal(*command, tmp_path / "true.json")
