import csv
import html.parser
import io
import json
import os
import shutil
import subprocess

import pytest

pytest.importorskip("simplemma")

from attnreal_triton.evaluation import records
from attnreal_triton.hf.vlm import VLM

NAME = r"@SUM(1) <img src=x onerror=alert(1)> | $\input{x}$ 5% [a](b) _c_"
SCRIPT = "</p><script>document.title='ran'</script> A puppy\x1b and a bench."


def test_methods_run_once_on_one_model_and_resume(
    attnreal, saved_model, photos, labels, tmp_path, monkeypatch
):
    common = ["--model", saved_model, "--max-new-tokens", 12, *labels]
    command = ["compare", "chair", "--photos", photos, "--out", tmp_path / "all", *common]
    command += ["--method", "attnreal,vcd", "--alpha", "0.6,0.2", "--format", "json"]
    loads, load = [], VLM.load
    monkeypatch.setattr(VLM, "load", lambda *a, **k: loads.append(1) or load(*a, **k))
    rows = json.loads(attnreal(*command))["rows"]
    assert [row["name"] for row in rows] == ["none", "alpha 0.6", "alpha 0.2", "vcd"]
    assert loads == [1]
    assert json.loads(attnreal(*command))["rows"] == rows and "Reusing 28" in attnreal.said
    assert (tmp_path / "all/compare.html").read_text().count("data:image/jpeg") == 7

    attnreal("eval", photos, "--out", tmp_path / "one", *common, "--alpha", 0.2)
    tokens = [row["tokens"] for row in records.read(tmp_path / "all")]
    assert [row["tokens"] for row in records.read(tmp_path / "one")] == tokens[2::4] != tokens[::4]
    monkeypatch.chdir(tmp_path)
    later = json.loads(attnreal("compare", "chair", "all", *labels, "one", "--format", "json"))
    assert [row["name"] for row in later["rows"]][2::2] == ["all: alpha 0.2", "one"]
    assert later["rows"][-1]["difference"]["f1"] == rows[2]["difference"]["f1"]
    assert (tmp_path / "compare.html").read_text().count("data:image/jpeg") == 7


@pytest.fixture
def compare(attnreal, saved, labels, photos, tmp_path):
    first = saved([{"image_id": key, "caption": "A dog and a bench."} for key in (1, 2)], "stock")
    second = saved(
        [{"image_id": 1, "caption": SCRIPT}, {"image": "2.jpg", "caption": "A cat."}], "b"
    )
    command = ["compare", "chair", first, f"{NAME.replace('=', ':')}={second}", *labels]
    command += ["--photos", photos, "--page", tmp_path / "page.html"]
    return lambda *options, **how: attnreal(*command, *options, **how)


SHOWN = NAME.replace("=", ":")


def test_the_table_in_each_format(compare):
    header, first, second, caption = compare().splitlines()
    for title in ("CHAIRi change", "False at equal recall", "Words", "Repeating", "Answers"):
        assert title in header
    assert first.split()[:2] == ["stock", "100.0"] and first.endswith("2 of 7")
    assert second.startswith(SHOWN) and "-50.0 (-100.0 to +0.0)" in second
    assert "paired against stock" in caption

    rows = list(csv.DictReader(io.StringIO(compare("--format", "csv"))))
    assert (rows[1]["name"], float(rows[1]["chair_s_change"])) == (f"'{SHOWN}", -50)
    assert json.loads(compare("--format", "json"))["rows"][1]["name"] == SHOWN
    assert r"{[}a{]}(b) \_c\_ & 50.0" in (latex := compare("--format", "latex"))
    assert r"\input" not in latex and r"5\%" in latex


def test_markdown_shows_a_name_as_it_is(compare):
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    assert Page(markdown.render(compare("--format", "markdown"))).texts["td"].count(SHOWN) == 1


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip() and self.tags:
            tag, attrs = self.tags[-1]
            self.texts.setdefault(attrs.get("class", tag), []).append(data)


def check_page(page):
    assert page.texts["title"] == ["Comparison"] and SHOWN in page.texts["th"]
    assert not {"script", "a", "link"} & {tag for tag, _ in page.tags}
    sources = [attrs["src"][:14] for tag, attrs in page.tags if tag == "img"]
    assert sources == ["data:image/png", "data:image/jpe", "data:image/jpe"]
    assert {"dog", "puppy", "cat"} < set(page.texts["true"]) and "bench" in page.texts["false"]
    assert any(text.startswith("</p><script>") for text in page.texts["p"])


def test_the_page(compare, tmp_path):
    compare()
    check_page(Page((tmp_path / "page.html").read_text()))


def test_the_page_in_a_browser(compare, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    compare()
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--no-first-run", f"--user-data-dir={tmp_path}/browser"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    check_page(Page(subprocess.check_output(command, text=True, timeout=60)))


def test_mistakes(attnreal, compare, saved, labels, tmp_path):
    assert "--photos and --out" in attnreal("compare", "chair", *labels, fails=True)
    assert "an .html file" in compare("--page", tmp_path / "stock.jsonl", fails=True)
    odd = saved([{"image_id": 1, "caption": "a"}]).rename(tmp_path / "odd.html")
    assert "it is an input" in compare(odd, "--page", odd, fails=True)
    assert "odd and stock: a paired comparison needs the same items" in compare(odd, fails=True)


def test_methods_answer_what_the_others_answered(
    attnreal, saved, saved_model, photos, labels, tmp_path
):
    theirs = saved([{"image_id": key, "text": "a", "reply": "A dog."} for key in (2, 5)], "theirs")
    command = ["compare", "chair", theirs, "--field", "answer=reply", "--photos", photos, *labels]
    command += ["--model", saved_model, "--max-new-tokens", 4, "--format", "json", "--out"]
    rows = json.loads(attnreal(*command, tmp_path / "run"))["rows"]
    assert [(row["name"], row["count"]) for row in rows] == [
        ("none", 2),
        ("default", 2),
        ("theirs", 2),
    ]
    (photos / f"{5:012}.png").unlink()
    assert "lacks 1 of the photos" in attnreal(*command, tmp_path / "other", fails=True)
