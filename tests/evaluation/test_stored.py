"""What release 0.1.0 stored still opens, whole."""

import json
import re
import shutil
from pathlib import Path

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import calibration, records, runs
from attnreal_triton.methods import catalogue

from ..hf import families

STORED = Path(__file__).parent / "stored-v1"


def test_settings_open_and_say_when_the_model_is_another():
    path, expected = STORED / "settings.json", (ar.AttnReal(0.8, layers=range(10)), ar.LoopGuard())
    assert catalogue.load_settings(path, "models/SmolVLM-256M-Instruct") == expected
    model = families.build("llava", text_config={**families.TEXT, "num_hidden_layers": 10})
    with pytest.warns(UserWarning, match="tuned for HuggingFaceTB/SmolVLM-256M-Instruct, not"):
        assert ar.apply(model, settings=path).methods == expected


@pytest.mark.parametrize("name", ["run", "tuning"])
def test_runs_open(name):
    stored = json.loads((STORED / name / "run.json").read_text())
    header = runs.read_header(STORED / name / "run.json")
    assert header == {
        **stored,
        "methods": catalogue.describe([ar.AttnReal(0.75), ar.LoopGuard()] * (name == "run")),
        "variants": [[variant] for variant in stored["variants"]],
        "revisions": {"guard": 0},
    }
    lines = (STORED / name / "answers.jsonl").read_text().splitlines()
    assert records.read(STORED / name) == list(map(json.loads, lines))


def test_a_calibration_opens_and_is_not_overwritten(attnreal, labels, photos, tmp_path):
    out = shutil.copytree(STORED / "tuning", tmp_path / "old")
    before = {path: path.read_bytes() for path in out.iterdir()}
    stored = json.loads(before[out / "calibration.json"])["rows"]
    rows = calibration.read(out / "calibration.json")["rows"]
    assert [row["scores"] for row in rows] == [
        row[at] for row in stored for at in ("alone", "guarded")
    ]
    assert catalogue.rebuilt(rows[5]["methods"]) == (ar.AttnReal(0.8), ar.LoopGuard())
    assert "no harm check" in attnreal("calibrate", photos, "--out", out, *labels, fails=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("method", ["attnreal", "attnreal+guard"])
def test_a_run_resumes_unless_its_guard_has_changed(
    attnreal, saved_model, photos, tmp_path, method
):
    command = [
        "eval",
        photos,
        "--model",
        saved_model,
        "--out",
        tmp_path / "run",
        "--method",
        method,
    ]
    command += ["--max-new-tokens", 5, "--batch-size", 4]
    attnreal(*command)
    path, answers = tmp_path / "run/run.json", tmp_path / "run/answers.jsonl"
    header, lines = json.loads(path.read_text()), answers.read_text().splitlines()
    header["methods"][-1].pop("likely", None)
    del header["weights"], header["revisions"]
    lines = [re.sub(r', "photo": "\w+"', "", line) for line in lines]
    answers.write_text("\n".join(lines))
    path.write_text(stored := json.dumps({**header, "version": 1}))
    attnreal(*command)
    assert path.read_text() == stored
    assert "Reusing 7 answers; 7 are from an earlier release" in attnreal.said
    assert ("an earlier guard" in attnreal.said) == ("guard" in method)

    (tmp_path / "run/parts").mkdir()
    (tmp_path / "run/parts/0.jsonl").write_text("\n".join(lines[:4]))
    answers.unlink()
    if "guard" in method:
        assert "guard that answered differently" in attnreal(*command, fails=True)
        assert path.read_text() == stored
    else:
        attnreal(*command)
        found = answers.read_text().splitlines()
        assert found[:4] == lines[:4] and len(found) == 7


def test_a_stored_calibration_compares_as_a_row_for_each_variant(attnreal, data, tmp_path):
    truth = ["--truth", data / "coco/people/truth.json", "--synonyms", data / "chair/synonyms.txt"]
    options = ["--format", "json", "--page", tmp_path / "page.html"]
    rows = json.loads(attnreal("compare", "chair", STORED / "tuning", *truth, *options))["rows"]
    stored = json.loads((STORED / "tuning/calibration.json").read_text())["rows"]
    assert [row["chair_i"] for row in rows] == [row["alone"]["chair_i"] for row in stored]
    assert rows[2]["name"] == "tuning: attnreal 0.8"
