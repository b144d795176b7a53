"""SmolVLM-256M with its real weights, on a real photo."""

import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.methods import catalogue
from attnreal_triton.ops import dispatch
from attnreal_triton.pictures import open_picture

from ..oracle import assert_right
from . import plain
from .families import transformers
from .plain import SCORED
from .test_envision import save_tiny_pipeline

pytestmark = pytest.mark.weights
PHOTO = Path(__file__).parents[2] / "examples/coffee.jpg"
QUESTION = "Please describe this image in detail."


@pytest.fixture(scope="module")
def vlm(smolvlm):
    from attnreal_triton.hf.vlm import VLM

    vlm = VLM.load(smolvlm, dtype="float32", tiles=False)
    assert len(vlm.revision) == 40
    # Encoding is most of the time, and the same picture comes again and again.
    tower, known = vlm.model.model.vision_model, {}
    encode = tower.forward

    def remembered(pixel_values, **options):
        key = (len(pixel_values), float(pixel_values.double().sum()))
        if key not in known:
            known[key] = encode(pixel_values, **options)
        return type(known[key])(**known[key])

    tower.remembered = remembered
    return vlm


@pytest.fixture
def inputs(vlm, monkeypatch):
    tower = vlm.model.model.vision_model
    monkeypatch.setattr(tower, "forward", tower.remembered)
    return vlm.inputs([[open_picture(PHOTO)]], [QUESTION])


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}]
)
def test_generation_matches_float64_attention(vlm, inputs, options):
    with ar.apply(vlm.model, ar.AttnReal(0.7)):
        output = vlm.model.generate(**inputs, max_new_tokens=12, **SCORED, **options)
    roles = ar.layout_for(vlm.model, inputs["input_ids"]).roles
    plain.assert_matches(vlm.model, output, [inputs], alpha=0.7, roles=roles)


def test_the_kernel_gives_the_references_tokens(vlm, inputs, launches, monkeypatch):
    """Prefill is left to torch, as `auto` leaves it; every decode step is the kernel's."""
    plan = dispatch.plan

    def through_triton(call, backend, **options):
        is_decode = call.query.shape[2] == 1
        return plan(call, "triton" if is_decode else backend, **options)

    with ar.apply(vlm.model, ar.AttnReal(0.6), backend="reference"):
        expected = vlm.model.generate(**inputs, max_new_tokens=5, **SCORED)
    monkeypatch.setattr(dispatch, "plan", through_triton)
    with ar.apply(vlm.model, ar.AttnReal(0.6)):
        found = vlm.model.generate(**inputs, max_new_tokens=5, **SCORED)
    assert len(launches) == 4 * 30
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "triton", "cpu"])
def test_captured_queries_keys_and_values(vlm, inputs, backend, launches, monkeypatch):
    if backend == "cpu" and vlm.model.device.type != "cpu":
        pytest.skip("the model is on a GPU")
    answer = vlm.processor.tokenizer(
        "The image shows a cup of coffee on a red saucer.", return_tensors="pt"
    )
    whole = plain.extended(inputs, answer.input_ids[0].to(vlm.model.device))
    plan, calls = dispatch.plan, []

    def recorded(call, *args, **options):
        run = plan(call, *args, **options)
        return lambda layer: calls.append(call.with_layer(layer)) or run(layer)

    monkeypatch.setattr(dispatch, "plan", recorded)
    with ar.apply(vlm.model, ar.AttnReal(0.2)), torch.no_grad():
        vlm.model(**whole, layout=ar.layout_for(vlm.model, inputs["input_ids"]))
    for call in (calls[1], calls[20]):
        half = call._replace(query=call.query.half(), key=call.key.half(), value=call.value.half())
        for one in (half, call.last_queries(1), half.last_queries(1)):
            assert_right(plan(one, backend)(one.layer), one)
    assert len(launches) >= 6 * (backend == "triton")


def test_a_pipeline_and_a_streaming_thread(vlm, inputs):
    content = [{"type": "image", "image": open_picture(PHOTO)}, {"type": "text", "text": QUESTION}]
    pipeline = transformers.pipeline("image-text-to-text", vlm.model, processor=vlm.processor)
    streamer = transformers.TextIteratorStreamer(
        vlm.processor.tokenizer, skip_prompt=True, timeout=120
    )
    with ar.apply(vlm.model) as handle:
        assert handle.methods == catalogue.CALIBRATED["SmolVLM-256M-Instruct"]
        [result] = pipeline(
            [{"role": "user", "content": content}], max_new_tokens=16, return_full_text=False
        )
        assert handle.calls == 15 * 30 and handle.acted == handle.methods
        thread = threading.Thread(
            target=vlm.model.generate, kwargs={**inputs, "max_new_tokens": 16, "streamer": streamer}
        )
        thread.start()
        streamed = "".join(streamer)
        thread.join()
    assert streamed.strip() == result["generated_text"].strip() and "cup" in streamed


@pytest.mark.parametrize("name", ["vcd", "m3id", "pai", "ritual", "enar mask", "enar embed"])
def test_each_method_describes_the_photo(vlm, inputs, name, tmp_path, monkeypatch):
    settings = {}
    if name.startswith("enar"):
        monkeypatch.undo()  # Attend must see the tower run
        settings = {"padding": name.split()[1], "signal": "saliency"}
    if name == "enar mask":
        settings.update(signal="full", prior=save_tiny_pipeline(tmp_path), inversion_steps=2)
    with ar.apply(
        vlm.model, catalogue.build(name.split()[0], settings), processor=vlm.processor
    ) as handle:
        sequences = vlm.model.generate(**inputs, images=open_picture(PHOTO), max_new_tokens=20)
    assert handle.calls >= 20 * 30
    assert any(word in vlm.answers(sequences, inputs)[0].text for word in ("cup", "coffee"))
