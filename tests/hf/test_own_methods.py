"""Methods that users write, with the public names alone."""

import math
import pickle

import attrs
import numpy
import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.methods import catalogue

from . import plain
from .families import FAMILIES, IMAGE, ONE, OTHER, images_of, model_of, picture, prompt
from .test_two_branches import generate


class Mirrored(ar.Contrastive):
    def second_branch(self, request):
        return ar.Branch(request.with_pictures([one.transpose(0) for one in request.pictures()]))


class Unlucky(ar.Method):
    token: int = ar.setting(13, high=95)
    label: str = "none"

    def choose(self, request, token):
        return token.scores.index_fill(1, token.scores.new_tensor([self.token]).long(), -math.inf)


def mirrored(row):
    return [item if isinstance(item, int) else item.transpose(0) for item in row]


def assert_mirrored(name, rows, **options):
    output = generate(name, rows, Mirrored(), **options)
    for row, (tokens, found) in zip(rows, plain.per_sequence(output), strict=True):
        main, second = (
            plain.logits(model_of(name), prompt(name, [one]), tokens)
            for one in (row, mirrored(row))
        )
        assert_close(found, 2 * main - second, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if "blip" not in name and "pali" not in name]
)
def test_several_pictures_in_a_prompt_go_through_the_models_processor(name, is_flat):
    rows = [[2, picture(0), 1, picture(2, (24, 40)), 3], [9], OTHER]
    flat = [item for row in rows for item in row if not isinstance(item, int)]
    assert_mirrored(name, rows, images=flat if is_flat else images_of(name, rows))


def test_a_flat_list_is_shared_out_by_the_prompts_tokens():
    rows, seen = [[picture(0), 2], [3], [picture(1), 1, picture(2), 2]], []

    class Counting(Mirrored):
        def second_branch(self, request):
            seen.extend(request.pictures_by_prompt())
            return super().second_branch(request)

    generate("llava", rows, Counting())
    assert seen == [[picture(0)], [], [picture(1), picture(2)]]


def test_a_method_that_only_chooses_joins_any_other():
    first = int(generate("llava", [ONE], ar.VCD()).sequences[0, 23])
    for others in ([ar.VCD()], []):
        output = generate("llava", [ONE], *others, Unlucky(first))
        assert all(scores[0, first] == -math.inf for scores in output.scores)


def test_a_branch_with_a_prompt_and_rules_of_its_own():
    short = prompt("llava", [[picture(5), 2]])

    class Other(ar.Contrastive):
        def second_branch(self, request):
            return ar.Branch(short, methods=[ar.AttnReal(0.2)])

    [(tokens, found)] = plain.per_sequence(generate("llava", [ONE], Other()))
    main = plain.logits(model_of("llava"), prompt("llava", [ONE]), tokens)
    second = plain.logits(model_of("llava"), short, tokens, alpha=0.2)
    assert_close(found, 2 * main - second, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: None, "gave no second branch"),
        (lambda inputs: inputs, "must return a Branch"),
        (lambda _: ar.Branch(), "takes one of"),
        (lambda inputs: ar.Branch(inputs, without_image=True), "takes one of"),
        (lambda _: ar.Branch(prompt("llava", [[40, picture(0)]])), "no longer"),
        (lambda inputs: ar.Branch(hidden=inputs["input_ids"] != IMAGE), "not a visual token"),
    ],
)
def test_a_branch_that_cannot_act_is_refused(make, message):
    class Broken(ar.Contrastive):
        def second_branch(self, request):
            return make(request.inputs)

    with pytest.raises((ValueError, TypeError), match=message):
        generate("llava", [ONE], Broken())


def test_a_method_that_overrides_nothing_is_refused():
    class Idle(ar.Method):
        def combined(self, main, second, step):
            return main

    with pytest.raises(TypeError, match="Idle would change nothing"):
        ar.apply(model_of("llava"), Idle())
    with pytest.raises(TypeError, match="annotated attribute"):

        class WithInit(ar.Method):
            def __init__(self):
                self.radius = 2


def test_settings_are_checked_frozen_compared_and_saved():
    assert Unlucky(numpy.int64(3)) == Unlucky(token=3) == pickle.loads(pickle.dumps(Unlucky(3)))
    assert Mirrored(strength=torch.tensor(0.5)) == Mirrored(strength=0.5) != Mirrored()
    for bad in ({"token": 96}, {"token": 1.5}, {"label": 3}):
        with pytest.raises((ValueError, TypeError), match=f"{next(iter(bad))} must be"):
            Unlucky(**bad)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        Unlucky().token = 4
    name = f"{__name__}:Unlucky"
    [methods] = catalogue.parse([f"{name}+vcd"], ["Unlucky.token=4", "label=12"], "")
    assert methods == (Unlucky(4, "12"), ar.VCD()) == catalogue.rebuilt(catalogue.describe(methods))
    assert catalogue.describe(methods)[0] == {"name": name, "token": 4, "label": "12"}
    for unsaved in (ar.EnAR(region=[[True]]), ar.EnAR(envision=ar.Envision(ar.Prior()))):
        with pytest.raises(ValueError, match="cannot be written to a file"):
            catalogue.describe([unsaved])


@pytest.mark.parametrize("name", catalogue.METHODS)
def test_every_method_of_ours_survives_a_file(name):
    method = catalogue.METHODS[name]()
    assert catalogue.rebuilt(catalogue.describe([method])) == (method,)
