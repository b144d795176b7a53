import json
import os
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import records, runs
from attnreal_triton.evaluation.benchmark import Sources
from attnreal_triton.hf.vlm import VLM
from attnreal_triton.methods import catalogue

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
    assert {(one["ended"], one["cut_off"]) for one in found if "error" not in one} <= {
        ("itself", False),
        ("limit", True),
    }
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert header["methods"] == [
        {"name": "attnreal", "alpha": 0.5, "threshold": 1.0, "layers": None}
    ]
    assert (header["format"], header["version"], header["seed"], len(header["items"])) == (
        "attnreal-run",
        3,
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
        writes = iter(range(4))  # the launch, the header and two batches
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
    items, peaks = runs.items_for(None, Sources(), photos, "a"), []
    tracemalloc.start()
    for copies in (10, 1, 10):  # the first fills Python's own free lists
        runs.run(lambda: vlm, photos, items * copies, tmp_path / f"run{len(peaks)}", settings)
        peaks.append(tracemalloc.get_traced_memory()[1])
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


def test_variants_equal_single_runs_and_encode_each_photo_once(saved_model, photos, tmp_path):
    vlm, encoded = VLM.load(saved_model), []
    vlm.model.model.vision_tower.embeddings.register_forward_hook(
        lambda _, args, out: encoded.append(len(out))
    )
    guard, items = ar.LoopGuard(), runs.items_for(None, Sources(), photos, "a")
    variants = [(), (ar.AttnReal(0.2), guard), (ar.Anchored(0.2), guard), (ar.AttnReal(0.6), guard)]
    settings = runs.Settings((), variants, {"max_new_tokens": 20}, batch_size=4)
    runs.run(lambda: vlm, photos, items, tmp_path / "all", settings)
    assert encoded == [4, 3] and "forward" not in vars(vlm.model.model.vision_tower)
    found = [record["tokens"] for record in records.read(tmp_path / "all")]
    assert len({str(found[at::4]) for at in range(4)}) == 4
    for at, methods in enumerate(variants):
        runs.run(
            lambda: vlm,
            photos,
            items,
            tmp_path / str(at),
            runs.Settings(methods, (), settings.generation),
        )
        assert [record["tokens"] for record in records.read(tmp_path / str(at))] == found[at::4]


def test_settings_files_keep_every_method_and_check_their_version(tmp_path):
    path = tmp_path / "settings.json"
    recipes = ["attnreal+guard", "anchored", "enar", "vcd", "m3id", "pai", "ritual"]
    for methods in catalogue.parse(
        recipes, ["strength=.5", "signal=saliency", "pai.layers=2-4"], ""
    ):
        catalogue.save_settings(path, methods, "any")
        assert catalogue.describe(catalogue.load_settings(path)) == catalogue.describe(methods)
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="upgrade"):
        catalogue.load_settings(path)
