import gc
import json
import os
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import calibration, records, runs
from attnreal_triton.evaluation.chair import Chair
from attnreal_triton.hf.vlm import VLM
from attnreal_triton.methods import catalogue

from ..hf import families
from ..hf.test_tensor_parallel import TWO_PROCESSES


@pytest.fixture
def command(saved_model, photos):
    options = ["--max-new-tokens", "12", "--batch-size", "2", "--alpha", "0.5", "--top-p", "0.9"]
    return ["eval", str(photos), "--model", saved_model, *options]


def answers(out):
    return [{**record, "seconds": 0} for record in records.read(out)]


def test_a_run_records_itself_scores_and_goes_past_a_bad_photo(
    attnreal, command, photos, labels, tmp_path
):
    (photos / f"{3:012}.png").write_text("not a picture")
    summary = json.loads(attnreal(*command, "--out", tmp_path / "run", *labels, "--json"))
    assert (summary["count"], summary["unreadable"]) == (6, 1)
    found = records.read(tmp_path / "run")
    assert [record["image_id"] for record in found] == list("1234567")
    assert "cannot read" in found[2]["error"] and found[3]["caption"]
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert header["methods"] == [
        {"name": "attnreal", "alpha": 0.5, "threshold": 1.0, "layers": None}
    ]
    assert (header["format"], header["version"], header["seed"], len(header["items"])) == (
        "attnreal-run",
        1,
        0,
        7,
    )
    assert set(header["versions"][0]) == {"torch", "transformers", "attnreal-triton"}


def test_killed_mid_write_it_resumes_with_nothing_lost_or_repeated(
    attnreal, command, tmp_path, monkeypatch
):
    attnreal(*command, "--out", tmp_path / "whole")
    dies = textwrap.dedent("""
        import os, signal, sys
        from attnreal_triton.cli import main
        writes = iter(range(3))  # the header and two batches
        os.fsync = lambda _: next(writes, None) is None and os.kill(os.getpid(), signal.SIGKILL)
        main(sys.argv[1:])
    """)
    out = tmp_path / "killed"
    assert subprocess.call([sys.executable, "-c", dies, *command, "--out", out]) == -9
    assert "no finished run" in attnreal("score", "pope", out, fails=True)
    assert "other methods" in attnreal(*command, "--out", out, "--alpha", "0.6", fails=True)
    assert "other seed" in attnreal(*command, "--out", out, "--seed", "1", fails=True)

    asked, answer = [], runs.answer
    monkeypatch.setattr(runs, "answer", lambda *a, **k: asked.append(len(a[1])) or answer(*a, **k))
    for _ in range(2):
        attnreal(*command, "--out", out)
    assert asked == [2, 1]
    assert answers(out) == answers(tmp_path / "whole")


def test_two_processes_give_the_same_answers(attnreal, command, tmp_path):
    attnreal(*command, "--out", tmp_path / "one")
    printed = subprocess.check_output(
        [*TWO_PROCESSES, "-m", "attnreal_triton", *command, "--out", tmp_path / "two"], text=True
    )
    assert printed.count("answers.jsonl") == 1
    assert answers(tmp_path / "two") == answers(tmp_path / "one")


def test_a_folder_with_other_files_is_left_alone(attnreal, command, photos):
    assert "holds other files" in attnreal(*command, "--out", photos, fails=True)
    assert len(os.listdir(photos)) == 7


def test_memory_stays_flat_over_ten_times_the_photos(saved_model, photos, tmp_path):
    vlm, settings = (
        VLM.load(saved_model),
        runs.Settings([ar.AttnReal(0.5)], generation={"max_new_tokens": 2}, batch_size=1),
    )
    items, peaks = runs.photos_in(photos, "a"), []
    tracemalloc.start()
    for copies in (1, 1, 10):
        runs.run(vlm, photos, items * copies, tmp_path / f"run{len(peaks)}", settings)
        peaks.append(tracemalloc.get_traced_memory()[1])
        gc.collect()
        tracemalloc.reset_peak()
    tracemalloc.stop()
    assert peaks[2] - peaks[1] < 300_000


def test_questions_with_labels_get_pope_scores(attnreal, command, tmp_path):
    questions = [
        {"question_id": n, "image": f"{1:012}.png", "text": "a dog", "label": "yes"} for n in (5, 6)
    ]
    (tmp_path / "questions.json").write_text("\n".join(map(json.dumps, questions)))
    printed = attnreal(
        *command, "--out", tmp_path / "run", "--questions", tmp_path / "questions.json", "--json"
    )
    summary = json.loads(printed)
    assert summary["count"] == 2 and summary["accuracy"] == summary["yes"]


def test_a_calibration_sweep_matches_single_runs(attnreal, saved_model, photos, labels, tmp_path):
    from attnreal_triton.cli import main

    common = [
        str(part)
        for part in (photos, "--model", saved_model, "--max-new-tokens", 30, *labels, "--json")
    ]
    main(
        [
            "calibrate",
            *common,
            "--out",
            str(tmp_path / "sweep"),
            "--alpha",
            "0.6,0.2",
            "--layers",
            "all,1-2",
        ]
    )
    rows = json.loads((tmp_path / "sweep/calibration.json").read_text())["rows"]
    single = attnreal(
        "eval",
        *common,
        "--out",
        tmp_path / "one",
        "--method",
        "attnreal+guard",
        "--alpha",
        "0.2",
        "--set",
        "layers=1-2",
    )
    assert len(rows) == 5 and rows[4]["guarded"] == json.loads(single)
    assert families.Image.open(tmp_path / "sweep/calibration.png").width > 1000


def test_calibration_saves_the_best_setting_that_is_safe(saved_model, labels, tmp_path):
    vlm, variants = VLM.load(saved_model), calibration.grid([0.9, 0.8, 0.7, 0.6], [1.0], [None])
    texts = [
        "dog cat car bench",  # the baseline; image 1 holds a dog and a cat
        "dog cat car",
        "dog cat cat cat car",  # the best that is safe
        "a",  # loses F1
        "dog cat a " * 12,  # loops, too briefly for the guard
    ]
    lines = [
        {
            "image_id": 1,
            "variant": at,
            "caption": text,
            "cut_off": False,
            "tokens": vlm.processor.tokenizer.encode(text),
        }
        for at, text in enumerate(texts)
    ]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert calibration.conclude(vlm, tmp_path, variants, Chair(labels[1], labels[3]))["best"] == 2
    with ar.apply(vlm.model, settings=tmp_path / "settings.json") as handle:
        assert handle.methods == (ar.AttnReal(0.8), ar.LoopGuard())


def test_settings_files_keep_every_method_and_check_their_version(tmp_path):
    path = tmp_path / "settings.json"
    recipes = ["attnreal+guard", "enar", "vcd", "m3id", "pai", "ritual"]
    for methods in catalogue.parse(
        recipes, ["strength=.5", "signal=saliency", "pai.layers=2-4"], ""
    ):
        catalogue.save_settings(path, methods, "any")
        assert catalogue.describe(catalogue.load_settings(path)) == catalogue.describe(methods)
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="upgrade"):
        catalogue.load_settings(path)
