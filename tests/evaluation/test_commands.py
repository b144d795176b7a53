import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..hf.families import Image
from ..hf.test_envision import save_tiny_pipeline


@pytest.fixture
def describe(attnreal, saved_model, photos):
    def run(*options, **how):
        return attnreal(
            "describe",
            photos / f"{1:012}.png",
            "--model",
            saved_model,
            "--max-new-tokens",
            10,
            *options,
            **how,
        )

    return run


def texts(printed):
    return {record["method"]: record["text"] for record in map(json.loads, printed.splitlines())}


def test_compare_streams_the_same_texts_that_single_runs_give(describe):
    plain, mitigated = (
        describe(*options).strip() for options in (["--method", "none"], ["--alpha", "0.2"])
    )
    assert plain != mitigated
    assert (
        describe("--alpha", "0.2", "--compare")
        == f"== no mitigation ==\n{plain}\n\n== alpha 0.2 ==\n{mitigated}\n\n"
    )
    swept = texts(describe("--alpha", "1,0.6,0.2", "--json"))
    assert (swept["alpha 1"], swept["alpha 0.2"], len(swept)) == (plain, mitigated, 3)


def test_every_method_by_name(describe):
    names = "none,default,one-row,vcd,m3id,pai,ritual,attnreal+enar"
    printed = describe(
        "--method",
        names,
        "--set",
        "signal=saliency",
        "--set",
        "strength=4",
        "--set",
        "m3id.growth=.5",
        "--json",
    )
    found = texts(printed)
    assert list(found) == names.split(",")
    assert all(found[name] != found["none"] for name in names.split(",")[3:])
    assert json.loads(printed.splitlines()[4])["settings"][0]["growth"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "1.5"], "alpha must be between 0 and 1"),
        (["--method", "magic"], "unknown method 'magic'"),
        (["--method", "vcd", "--alpha", "0.5"], "no method in vcd has the setting 'alpha'"),
        (["--set", "layers=0-9"], "the decoder's are 0 to 2"),
        (["--set", "attnreal.alpha=0.5", "--alpha", "0.9,0.8"], "both give alpha"),
        (["--set", "alpha=0.5", "--set", "alpha=0.6"], "alpha is set twice"),
        (["--set", "alpha"], "looks like alpha=0.8"),
        (["--settings", "missing.json"], "missing.json"),
        (["--model", "./no/such/model"], "cannot load the vision-language model './no/such/model'"),
    ],
)
def test_mistakes_get_one_clear_line(describe, options, message):
    assert message in describe(*options, fails=True)


def test_a_missing_photo_is_reported_before_the_model_loads(attnreal):
    line = attnreal("describe", "missing.jpg", "--model", "./no/such/model", fails=True)
    assert line == "attnreal: cannot read the picture missing.jpg: No such file or directory"


def test_inspect_draws_the_trace_and_enar(attnreal, saved_model, photos, tmp_path):
    common = ["inspect", photos / f"{1:012}.png", "--model", saved_model, "--max-new-tokens", 30]
    enar = [
        "--method",
        "enar",
        "--set",
        f"prior={save_tiny_pipeline(tmp_path / 'prior')}",
        "--set",
        "inversion_steps=2",
    ]
    for options, width in (([], 1265), (enar, 1760)):
        attnreal(*common, *options, "-o", tmp_path / "out.png")
        assert Image.open(tmp_path / "out.png").width == width


def test_inspect_never_overwrites_its_photo(attnreal, photos):
    photo = photos / f"{1:012}.png"
    (photos / "link.png").hardlink_to(photo)
    for out in (photo.with_suffix(""), photos / "link.png"):
        assert "it is an input" in attnreal("inspect", photo, "-o", out, fails=True)


def test_control_codes_never_reach_the_terminal(attnreal, saved_model, photos, monkeypatch):
    from attnreal_triton.hf.vlm import VLM

    name = "a\x1b]0;title\x07\x9b\udcff.png"
    assert "\\x1b]0" in attnreal("describe", name, fails=True) and "\x1b" not in attnreal.said
    photo = (photos / f"{1:012}.png").rename(photos / name)
    monkeypatch.setattr(VLM, "decode", lambda *_: "red\x1b[2J\r")
    options = ["--model", saved_model, "--max-new-tokens", 3, "--alpha", "1,0.5"]
    printed = attnreal("describe", photo, photo, *options)
    assert "red\\x1b[2J" in printed and printed.replace("\n", "").isprintable()


def test_lmms_eval_runs_a_local_task_with_our_methods(describe, saved_model, photos, tmp_path):
    pytest.importorskip("lmms_eval")
    question = {"image": str(photos / f"{1:012}.png"), "question": "a dog", "answer": "no"}
    (tmp_path / "data.json").write_text(json.dumps([question] * 3))
    (tmp_path / "task_code.py").write_text(
        "from PIL import Image\ndef visual(doc): return [Image.open(doc['image'])]"
    )
    (tmp_path / "task.yaml").write_text(
        f"""task: local_task
dataset_path: json
dataset_kwargs: {{data_files: {{test: {tmp_path / "data.json"}}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function task_code.visual
doc_to_text: question
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 10, temperature: 0}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
    )
    arguments = f"pretrained={saved_model},method=attnreal+vcd,alpha=0.3"
    subprocess.check_call(
        [
            sys.executable,
            "-m",
            "lmms_eval",
            "--model",
            "attnreal",
            "--model_args",
            arguments,
            "--tasks",
            "local_task",
            "--include_path",
            tmp_path,
            "--log_samples",
            "--output_path",
            tmp_path / "out",
        ],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )
    [samples] = Path(tmp_path / "out").rglob("*samples*.jsonl")
    expected = describe("--prompt", "a dog", "--method", "attnreal+vcd", "--alpha", "0.3").strip()
    assert expected != describe("--prompt", "a dog", "--method", "none").strip()
    assert [
        expected in json.dumps(json.loads(line)["filtered_resps"])
        for line in samples.read_text().splitlines()
    ] == [True] * 3


def test_describe_prints_a_search_that_cannot_stream(attnreal, saved_model, photos):
    command = ["describe", next(photos.iterdir()), "--model", saved_model, "--max-new-tokens", 6]
    printed = attnreal(*command, "--method", "opera,dola")
    for line in attnreal(*command, "--method", "opera,dola", "--json").splitlines():
        record = json.loads(line)
        assert record["text"] and f"== {record['method']} ==\n{record['text']}" in printed


def test_a_reader_that_stops_early_is_no_error_and_loses_no_file(tmp_path):
    (tmp_path / "synonyms.txt").write_text("cup, mug")
    (tmp_path / "truth.json").write_text('{"1": ["cup"]}')
    (tmp_path / "answers.json").write_text('{"1": "A mug."}')
    reader, writer = os.pipe()
    os.close(reader)
    command = [
        "compare",
        "chair",
        "answers.json",
        "--truth",
        "truth.json",
        "--synonyms",
        "synonyms.txt",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "attnreal_triton", *command],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=writer,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.close(writer)
    assert done.returncode == 0 and "pipe" not in done.stderr
    assert "mug" in (tmp_path / "compare.html").read_text()
