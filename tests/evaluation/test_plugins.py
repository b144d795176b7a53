"""A user's file, through the commands, settings files, resume and lmms-eval."""

import json
import re
import sys
from pathlib import Path

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import records
from attnreal_triton.methods import catalogue

PAGE = Path(__file__).parents[2] / "docs/own-methods.md"


@pytest.fixture
def blurred(tmp_path):
    """The manual's example, as a file."""
    path = tmp_path / "blurred.py"
    path.write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    yield path
    sys.modules.pop("blurred", None)


@pytest.fixture
def evaluate(attnreal, saved_model, photos, tmp_path):
    def run(out, *options, fails=False):
        common = ["--model", saved_model, "--max-new-tokens", 8, "--batch-size", 4]
        printed = attnreal("eval", photos, "--out", tmp_path / out, *common, *options, fails=fails)
        return printed if fails else [one["tokens"] for one in records.read(tmp_path / out)]

    return run


def test_by_path_and_from_a_settings_file_that_imports_nothing_itself(
    evaluate, blurred, tmp_path, monkeypatch
):
    found = evaluate("path", "--method", f"{blurred}:Blurred", "--set", "radius=2")
    assert found != evaluate("none", "--method", "none")
    header = json.loads((tmp_path / "path/run.json").read_text())
    assert header["methods"] == [
        {"name": "blurred:Blurred", "strength": 1, "plausibility": 0.1, "radius": 2}
    ]

    settings = tmp_path / "settings.json"
    ar.save_settings(settings, [sys.modules.pop("blurred").Blurred(radius=2)])
    monkeypatch.syspath_prepend(tmp_path)
    assert "imports nothing" in evaluate("file", "--settings", settings, fails=True)
    assert "blurred" not in sys.modules
    assert evaluate("file", "--settings", settings, "--import", "blurred") == found
    for name in (f"{blurred}:Blurred", "os:system", "attnreal_triton:apply"):
        with pytest.raises(ValueError, match=r"imports nothing|not a subclass"):
            catalogue.rebuilt([{"name": name}])


def test_a_run_resumes_until_the_file_changes(evaluate, blurred, tmp_path):
    method = ["--method", f"{blurred}:Blurred"]
    found, answers = evaluate("run", *method), tmp_path / "run/answers.jsonl"
    (tmp_path / "run/parts").mkdir()
    (tmp_path / "run/parts/0.jsonl").write_text("\n".join(answers.read_text().splitlines()[:4]))
    answers.unlink()
    source = blurred.read_text()
    blurred.write_text(source.replace("GaussianBlur", "BoxBlur"))
    assert "answered differently" in evaluate("run", *method, fails=True)
    blurred.write_text(source)
    assert evaluate("run", *method) == found


def test_by_entry_point(evaluate, blurred, tmp_path, monkeypatch):
    package = tmp_path / "blurring-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: blurring\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[attnreal.methods]\nblur = blurred:Blurred\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = evaluate("point", "--method", "blur", "--set", "blur.radius=2")
    assert found == evaluate("path", "--method", "blurred:Blurred", "--set", "radius=2")
    assert json.loads((tmp_path / "path/run.json").read_text())["methods"][0]["name"] == "blur"


def test_files_that_cannot_serve(evaluate, tmp_path):
    (tmp_path / "json.py").write_text("")
    assert "would hide the module json" in evaluate(
        "a", "--method", f"{tmp_path}/json.py:X", fails=True
    )
    assert "missing.py" in evaluate("a", "--method", "missing.py:X", fails=True)


def test_lmms_eval_with_a_text_only_item(saved_model, blurred):
    pytest.importorskip("lmms_eval")
    from types import SimpleNamespace

    from attnreal_triton.evaluation.lmms import AttnRealModel

    from ..hf.families import picture

    def answers(method, **settings):
        model = AttnRealModel(saved_model, method, **settings)
        model.task_dict = {"task": {"test": [[picture(0)], []]}}
        given = ("dog", {"max_new_tokens": 8}, lambda pictures: pictures)
        return model.generate_until(
            [SimpleNamespace(args=(*given, at, "task", "test")) for at in (0, 1)]
        )

    with pytest.warns(match="no image"):
        ours = answers(f"{blurred}:Blurred", radius=9, strength=5)
    stock = answers("none")
    assert ours[0] != stock[0] and ours[1] == stock[1]


def test_lmms_eval_refuses_settings_that_would_not_run(saved_model):
    pytest.importorskip("lmms_eval")
    from attnreal_triton.evaluation.lmms import AttnRealModel

    for more in ({"method": "vcd"}, {"alpha": 0.5}):
        with pytest.raises(ValueError, match="a settings file holds the methods"):
            AttnRealModel(saved_model, settings="settings.json", **more)


def test_an_edit_to_a_module_that_the_method_imports_is_seen(evaluate, blurred, monkeypatch):
    monkeypatch.syspath_prepend(blurred.parent)
    (helper := blurred.with_name("blur_helper.py")).write_text("def radius(): return 2")
    blurred.write_text(f"from blur_helper import radius\n{blurred.read_text()}")
    evaluate("run", "--method", f"{blurred}:Blurred")
    helper.write_text("def radius(): return 3")
    assert "answered differently" in evaluate("run", "--method", f"{blurred}:Blurred", fails=True)
