"""Parallelism, vLLM's own attention kernel, refusals and memory, on a tiny random LLaVA."""

import importlib.metadata

import psutil
import pytest
import torch
import vllm

import attnreal_triton as ar
from attnreal_triton.serving import hooks

from ..hf.families import picture
from .conftest import ON_CPU, OPTIONS, engine, facts, greedy
from .models import Question, Real
from .probe import live_objects

QUESTIONS = [Question([picture(at)], f"w{at + 7} w30 w41") for at in range(3)]
ALPHAS = (0.2, 1.0, 0.6)
NO_MARKS = {"logit_bias": {token: -100 for token in range(7)}}
TWO_DEVICES = pytest.mark.skipif(not ON_CPU and torch.cuda.device_count() < 2, reason="one GPU")


def expected_tokens(model, alphas=ALPHAS):
    banned = {"suppress_tokens": list(range(7))}
    return [
        model.tokens(question, 12, ar.AttnReal(alpha), **banned)
        for question, alpha in zip(QUESTIONS, alphas, strict=True)
    ]


def found_tokens(llm, model):
    params = [greedy(12, {"alpha": alpha}, **NO_MARKS) for alpha in ALPHAS]
    outputs = llm.generate(list(map(model.prompt, QUESTIONS)), params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


@pytest.fixture(scope="module")
def model(tiny):
    model = Real(tiny("llava"), tiles=True)
    assert expected_tokens(model) != expected_tokens(model, [1.0] * 3)
    return model


@TWO_DEVICES
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_processes(kind, tiny, model):
    with engine(tiny("llava"), **{f"{kind}_parallel_size": 2}) as llm:
        assert found_tokens(llm, model) == expected_tokens(model)
        assert [bool(worker["kernel"]) for worker in facts(llm)] == [True, True]


def test_beside_vllms_real_kernel_and_sampler(tiny, model, monkeypatch):
    monkeypatch.setenv("REAL_SAMPLER", "1")
    with engine(tiny("llava"), attention_backend="TRITON_ATTN", max_num_batched_tokens=18) as llm:
        assert found_tokens(llm, model) == expected_tokens(model)
        assert facts(llm)[0]["beside vllm"]


def test_an_engine_without_it_is_left_alone(tiny, model):
    ar.vllm_options("another model")
    points = importlib.metadata.distribution("attnreal-triton").entry_points
    assert points and not any(point.group.startswith("vllm") for point in points)
    llm = vllm.LLM(str(tiny("llava")), **OPTIONS)
    assert found_tokens(llm, model) == expected_tokens(model, [1.0] * 3)
    assert facts(llm)[0]["held"] is None
    llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize(
    ("methods", "options", "reason"),
    [
        ([], {"kv_cache_dtype": "fp8"}, "cache in fp8"),
        ([], {"language_model_only": True}, "pictures are turned off"),
        (
            [],
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "KV connector",
        ),
        ([ar.AttnReal(layers=[2])], {}, "the decoder's are 0 to 1"),
    ],
)
def test_options_are_refused_before_the_model_loads(methods, options, reason, tiny):
    with pytest.raises(ValueError, match=reason), engine(tiny("llava"), *methods, **options):
        pass


def test_a_draft_model_is_refused(tiny, model, tmp_path):
    config = model.vlm.model.config.text_config
    config.update({"architectures": ["LlamaForCausalLM"]})
    config.save_pretrained(tmp_path)
    drafts = {"model": str(tmp_path), "method": "draft_model", "num_speculative_tokens": 2}
    with (
        pytest.raises(ar.UnsupportedError, match="drafts by draft_model"),
        engine(tiny("llava"), speculative_config=drafts),
    ):
        pass


def test_a_sliding_window_is_refused_by_the_worker(tiny, capfd):
    with pytest.raises(RuntimeError), engine(tiny("llava with a window")):
        pass
    assert "cannot be served with a sliding window" in "".join(capfd.readouterr())


def test_a_hook_that_has_moved_is_named():
    class Changed:
        def process_outputs(self, batch): ...

    with pytest.raises(ar.UnsupportedError, match=r"no OutputProcessor\.process_outputs"):
        hooks._wrap(Changed, "OutputProcessor.process_outputs", None)


def test_memory_is_flat_over_ten_times_the_requests(tiny, model):
    with engine(tiny("llava"), ar.AttnReal(0.5), ar.LoopGuard()) as llm:
        core, marks = llm.llm_engine, {"logit_bias": {3: -100}}

        def serve(rounds):
            for _ in range(rounds):
                names = [
                    core.add_request(str(at), model.prompt(QUESTIONS[at % 3]), params)
                    for at, params in enumerate([greedy(3, **marks), greedy(99, **marks)] * 4)
                ]
                core.step()
                core.abort_request(names[1::2], internal=True)
                while core.has_unfinished_requests():
                    core.step()
            llm.generate("w9", greedy(1), use_tqdm=False)  # workers hear of ends with the next step
            [worker] = facts(llm)
            assert not worker["held"] and not core.output_processor.request_states
            resident = psutil.Process(worker["pid"]).memory_info().rss
            return worker["kernel"], worker["blocks"], live_objects(), resident

        serve(5)
        first, later = serve(5), serve(50)
    print("kernel calls, worker's objects, front end's objects, worker's bytes:", first, later)
    kernel, *objects, resident = (new - old for old, new in zip(first, later, strict=True))
    assert kernel > 0 and max(objects) < 400 and resident < 2**24  # under one for each request
