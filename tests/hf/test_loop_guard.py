from types import SimpleNamespace

import pytest
import torch

import attnreal_triton as ar
from attnreal_triton.methods import catalogue

from .families import ONE, OTHER, build, prompt

LETTERS = SimpleNamespace(decode=lambda tokens: chr(tokens[0]))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A dog. A cat. A dog. More.", "A dog. A cat. A dog."),
        (
            "One dog sits on the old table. Two dogs lie on the old table. More.",
            "One dog sits on the old table. Two dogs lie on the old table.",
        ),
        ("A dog sits. A cat sits. No. No. Fine.", None),
        ("x" + "ab," * 30, "x" + "ab," * 16),
        ("0, 0, 0, 0, 0, 0, 1", None),
    ],
)
def test_where_it_ends(text, kept):
    assert bytes(ar.LoopGuard().cut(list(text.encode()), LETTERS)).decode() == (kept or text)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_default_needs_no_processor_and_ends_a_loop(options):
    model, inputs = build("llava"), prompt("llava", [ONE, OTHER])
    model.generation_config.update(eos_token_id=2, suppress_tokens=None)

    def stuck(ids, scores):
        return scores - 99.0 * (
            torch.arange(96, device=ids.device).expand_as(scores) != 10 + ids.shape[1] % 3
        )

    with ar.apply(model) as handle:
        assert handle.methods == catalogue.CAUTIOUS
        for minimum, length in ((0, 49), (55, 56)):
            sequences = model.generate(
                **inputs,
                max_new_tokens=70,
                min_new_tokens=minimum,
                logits_processor=[stuck],
                **options,
            )
            assert sequences.shape[1] == 25 + length and (sequences[:, -1] == 2).all()
    assert handle.calls


def test_with_no_end_token_it_stops_generation():
    model = build("llava")
    with ar.apply(model):
        only_one_token = {"suppress_tokens": list(range(95)), "max_new_tokens": 70}
        assert model.generate(**prompt("llava", [ONE]), **only_one_token).shape[1] == 23 + 48
