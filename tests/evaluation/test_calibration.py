"""The choice of settings, on captions and harm reports that each test sets."""

import json

import pytest

import attnreal_triton as ar
from attnreal_triton.evaluation import calibration, harm, records, runs
from attnreal_triton.hf.vlm import Answer
from attnreal_triton.methods import catalogue

from ..hf.families import Image

# Every photo holds a dog, and none a bench or a person.
CAPTIONS = {
    1.0: "bench person dog",
    0.9: "bench dog",
    0.8: "dog",  # the best
    0.7: "a",  # names nothing
    0.6: "A dog is here. A dog is here.",
}


@pytest.fixture
def calibrate(attnreal, saved_model, photos, labels, tmp_path, monkeypatch):
    def answer(vlm, pictures, questions, recipes, **_):
        texts = [CAPTIONS[recipe[0].alpha] for recipe in recipes]
        return [[Answer(text, [], "itself")] * len(pictures) for text in texts]

    def run(*options, harmful=(), **how):
        def check(vlm, recipes, *_, **__):
            assert str(vlm.model.dtype) == "torch.float32"
            figures = dict.fromkeys(("right", "spoiled", "mended", "spoiled_share"), 0)
            return [{"passes": recipe[0] not in harmful, **figures} for recipe in recipes]

        monkeypatch.setattr(harm, "check", check)
        common = [photos, "--model", saved_model, "--out", tmp_path / "out", "--dtype", "bfloat16"]
        return attnreal("calibrate", *common, *labels, "--alpha", ".9,.8,.7,.6", *options, **how)

    monkeypatch.setattr(runs, "answer", answer)
    return run


def saved(tmp_path):
    return catalogue.load_settings(tmp_path / "out/settings.json")


def test_it_saves_both_forms_and_reports_on_other_photos(calibrate, tmp_path):
    result = json.loads(calibrate("--json", harmful=[ar.AttnReal(0.9)]))
    assert saved(tmp_path) == (ar.Anchored(0.8, one_row_alpha=0.95), ar.LoopGuard())
    assert result["best"] == 2 and result["held_out"]["scores"]["ratios"]["false_objects"] == 0
    tuned, held = (
        {record["image_id"] for record in records.read(tmp_path / name)}
        for name in ("out", "out/held-out-2")
    )
    assert (len(tuned), len(held), len(tuned | held)) == (6, 1, 7)
    assert Image.open(tmp_path / "out/calibration.png").width > 800
    assert "<- chosen" in calibrate(harmful=[ar.AttnReal(0.9)])


def test_a_harmful_setting_is_never_saved(calibrate, tmp_path):
    every_one_row = list(map(ar.AttnReal, calibration.ONE_ROW_ALPHAS))
    for harmful in ([ar.Anchored(0.8), ar.Anchored(0.9)], every_one_row):
        assert "none was saved" in calibrate(harmful=harmful, fails=True)
        assert not (tmp_path / "out/settings.json").exists()
    calibrate(harmful=[ar.Anchored(0.8)])
    assert saved(tmp_path)[0] == ar.Anchored(0.9, one_row_alpha=0.9)


def test_held_out_photos_must_be_other_ones(calibrate, photos):
    assert "among both" in calibrate("--held-out", photos, fails=True)
    assert "at least two" in calibrate("--limit", 1, fails=True)
