"""What a server and a request may ask for, and what is refused. None of it needs vLLM."""

import importlib.metadata
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnreal_triton as ar
from attnreal_triton.cli import main
from attnreal_triton.methods import catalogue
from attnreal_triton.serving import refusals
from attnreal_triton.serving.choices import Choice, Service

GUARDED = Service.of([ar.AttnReal(0.9, 2.0, range(3)), ar.LoopGuard()])
DEFAULT = Service.of(catalogue.recommended("any"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, Choice(0.9, 2.0, is_guarded=True)),
        ({"another_plugin": 1, "attnreal_off": 0}, Choice(0.9, 2.0, is_guarded=True)),
        ({"attnreal_threshold": 3}, Choice(0.9, 3.0, is_guarded=True)),
        ({"attnreal_alpha": 0.5}, Choice(0.5, 2.0)),  # the paper's method has no guard
        ({"attnreal_alpha": 0, "attnreal_threshold": math.inf}, Choice(0.0, 1e30)),
        ({"attnreal_off": True}, Choice()),
    ],
)
def test_a_requests_settings(given, expected):
    assert GUARDED.choice(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(({"attnreal_alpha": bad}, "attnreal_alpha") for bad in (-1, 2, math.nan, 10**400)),
        *(({"attnreal_alpha": bad}, "attnreal_alpha.* number") for bad in ("0.5", [0.5], None)),
        ({"attnreal_alpha": 0.5, "attnreal_threshold": -1}, "attnreal_threshold"),
        ({"attnreal_threshold": 2}, "attnreal_threshold needs attnreal_alpha"),
        ({"attnreal_off": "false"}, "attnreal_off must be"),
        ({"attnreal_off": 1, "attnreal_alpha": 0.5}, "attnreal_off cannot go with attnreal_alpha"),
        *(({name: 1}, name) for name in ("attnreal", "AttnReal_alpha", "attnreal_choice")),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        DEFAULT.choice(given)


def test_anchored_is_served_in_one_row_and_the_log_says_so():
    assert DEFAULT.default == Choice(is_guarded=True)
    assert "one-row" in DEFAULT.announcement() and "not lowered" in DEFAULT.announcement()
    tuned = Service.of([ar.Anchored(0.6, layers=range(2), one_row_alpha=0.95), ar.LoopGuard()])
    assert tuned.default == Choice(0.95, in_all_layers=True, is_guarded=True)
    assert tuned.layers == (0, 1) and not tuned.choice({"attnreal_alpha": 0.5}).in_all_layers
    assert "alpha 0.95" in tuned.announcement() and "not lowered" not in tuned.announcement()


def test_a_version_1_settings_file_is_served():
    path = Path(__file__).parents[1] / "evaluation/stored-v1/settings.json"
    methods = catalogue.load_settings(path)[:2]
    assert Service.of(methods).default.alpha == methods[0].alpha < 1


@pytest.mark.parametrize(
    "name", sorted(catalogue.METHODS.keys() - {"attnreal", "anchored", "guard"})
)
def test_other_methods_are_refused_by_name(name):
    with pytest.raises(ar.UnsupportedError, match=catalogue.METHODS[name].__name__):
        ar.vllm_options("model", catalogue.METHODS[name]())


@pytest.mark.parametrize("methods", [[ar.AttnReal([0.5, 0.6])], [ar.AttnReal(), ar.Anchored()]])
def test_a_server_has_one_default(methods):
    with pytest.raises(ar.UnsupportedError, match="one"):
        Service.of(methods)


def test_an_untested_release_or_none_is_named(monkeypatch, capsys):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.2.0")
    assert main(["serve", "model", "--port", "1"]) == 1
    assert "vLLM 0.2.0 is installed" in capsys.readouterr().err
    monkeypatch.setattr(importlib.metadata, "version", lambda _: real("no-such-package"))
    assert main(["serve", "model"]) == 1
    assert "pip install '.[vllm]'" in capsys.readouterr().err


def test_only_serve_passes_options_on():
    with pytest.raises(SystemExit):
        main(["harm", "--port", "1"])


class Config(SimpleNamespace):
    def __getattr__(self, name):
        return None


def config(part, **changes):
    parts = {
        "model_config": Config(
            runner_type="generate", supports_multimodal_inputs=True, logprobs_mode="raw_logprobs"
        ),
        "parallel_config": Config(decode_context_parallel_size=1, prefill_context_parallel_size=1),
        "cache_config": Config(cache_dtype="auto"),
        "compilation_config": Config(pass_config=Config()),
    }
    whole = Config(**parts, use_v2_model_runner=True)
    vars(parts.get(f"{part}_config", whole)).update(changes)
    return whole


@pytest.mark.parametrize(
    ("part", "changes", "reason"),
    [
        ("model", {"supports_multimodal_inputs": False}, "no pictures"),
        ("model", {"is_mm_prefix_lm": True}, "both ways"),
        ("model", {"logprobs_mode": "raw_logits"}, "raw_logits"),
        ("cache", {"cache_dtype": "fp8"}, "fp8"),
        ("parallel", {"decode_context_parallel_size": 2}, "context parallelism"),
        ("", {"kv_transfer_config": Config()}, "KV connector"),
        ("", {"speculative_config": Config(method="eagle")}, "eagle"),
        ("", {"use_v2_model_runner": False}, "V1"),
    ],
)
def test_options_that_would_turn_it_off_are_refused(part, changes, reason):
    refusals.check_config(config("", speculative_config=Config(method="ngram")), DEFAULT)
    with pytest.raises(ar.UnsupportedError, match=reason):
        refusals.check_config(config(part, **changes), DEFAULT)
