"""Real SmolVLM in vLLM must give the tokens of `ar.apply`, in float32."""

import pytest
import vllm
from vllm.exceptions import VLLMValidationError

import attnreal_triton as ar

from .conftest import ON_CPU, ONE_TILE, SMOLVLM, engine, facts, greedy
from .models import COFFEE, CORNER, Question

DESCRIBE = Question([COFFEE], "Please describe this image in detail.")
TWO = Question([CORNER, COFFEE], "What is in these images?")
NO_PICTURE = Question([], "Tell me about the sea.")
LOOPING = (ar.AttnReal(0.4), ar.LoopGuard())
MIXED = [
    (DESCRIBE, {"alpha": 0.5}, [ar.AttnReal(0.5)]),
    (DESCRIBE, {"off": True}, []),
    (TWO, {"alpha": 0.7}, [ar.AttnReal(0.7)]),
    (NO_PICTURE, {"alpha": 0.5}, []),
    (DESCRIBE, {"alpha": 0.5, "threshold": 20}, [ar.AttnReal(0.5, 20)]),
    (TWO, {"off": True}, []),
]


def generate(llm, real, questions, params):
    outputs = llm.generate([real.prompt(one) for one in questions], params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


@pytest.fixture(scope="module")
def mixed(real):
    expected = [real.tokens(question, 40, *methods) for question, _, methods in MIXED]
    assert len(set(map(tuple, expected))) == len(MIXED)  # or a setting might do nothing

    def check(llm):
        params = [greedy(40, settings) for _, settings, _ in MIXED]
        found = generate(llm, real, [question for question, *_ in MIXED], params)
        assert [list(one.token_ids) for one in found] == expected

    return check


class TestInASmallCache:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        small = {"max_model_len": 320, "num_gpu_blocks_override": 25, "max_num_batched_tokens": 48}
        with engine(SMOLVLM, *LOOPING, **small, **ONE_TILE) as llm:
            yield llm

    def test_mixed_settings_with_chunked_prefill(self, llm, mixed):
        mixed(llm)
        [worker] = facts(llm)
        assert worker["chunked"] and worker["beside vllm"]

    def test_a_preemption(self, llm, real):
        questions = [Question([COFFEE.rotate(at)], DESCRIBE.text) for at in (1, 2, 3)]
        [before] = facts(llm)
        found = generate(llm, real, questions, greedy(110, {"alpha": 0.9}))
        [after] = facts(llm)
        assert all(after[name] > before[name] for name in ("resumed", "answers redone"))
        for question, answer in zip(questions, found, strict=True):
            assert list(answer.token_ids) == real.tokens(question, 110, ar.AttnReal(0.9))

    def test_samples(self, llm, real):
        params = greedy(12, {"alpha": 0.3}, temperature=1, n=3, seed=0, logprobs=0)
        [output] = llm.generate(real.prompt(DESCRIBE), params, use_tqdm=False)
        assert len({one.text for one in output.outputs}) == 3
        for one in output.outputs:
            found = [
                row[token].logprob for row, token in zip(one.logprobs, one.token_ids, strict=True)
            ]
            expected = real.log_probs(DESCRIBE, one.token_ids, ar.AttnReal(0.3))
            assert found == pytest.approx(expected, abs=1e-3)
            plain = real.log_probs(DESCRIBE, one.token_ids, ar.AttnReal(1.0))
            assert found != pytest.approx(plain, abs=0.05)

    def test_an_answer_is_never_another_requests_prompt_and_prompts_are_shared(self, llm, real):
        def ask(answer, settings):
            prompt = {**real.prompt(DESCRIBE)}
            prompt["prompt"] += answer
            [output] = llm.generate(prompt, greedy(40, settings, logprobs=0), use_tqdm=False)
            return output, output.outputs[0]

        llm.reset_prefix_cache()
        first, answer = ask("", {"alpha": 0.3})
        whole_blocks = len(first.prompt_token_ids) // 16 * 16
        assert ask("", {"alpha": 0.8})[0].num_cached_tokens >= whole_blocks - 16 > 0
        for settings in ({"off": True}, {"alpha": 0.3}):
            llm.reset_prefix_cache()
            _, expected = ask(answer.text, settings)
            llm.reset_prefix_cache()
            ask("", {"alpha": 0.3})
            output, found = ask(answer.text, settings)
            assert output.prompt_token_ids == [*first.prompt_token_ids, *answer.token_ids]
            assert output.num_cached_tokens == whole_blocks
            assert found.token_ids == expected.token_ids
            assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)

    def test_the_guard(self, llm, real):
        expected, unguarded = (real.tokens(DESCRIBE, 120, *LOOPING[:count]) for count in (2, 1))
        assert len(expected) < len(unguarded) == 120
        [before] = facts(llm)
        cut, scored = generate(llm, real, [DESCRIBE] * 2, [greedy(120), greedy(120, logprobs=2)])
        assert facts(llm)[0]["steps"] - before["steps"] < 110  # the engine was told to stop
        assert list(cut.token_ids) == list(scored.token_ids) == expected
        assert (cut.finish_reason, cut.stop_reason) == ("stop", "attnreal_guard")
        assert cut.text.strip() == real.vlm.decode(expected) and cut.logprobs is None
        found = [row[token].logprob for row, token in zip(scored.logprobs, expected, strict=True)]
        assert found == pytest.approx(
            [*real.log_probs(DESCRIBE, expected[:-1], LOOPING[0]), 0], abs=1e-3
        )

        [output] = llm.generate(real.prompt(DESCRIBE), greedy(120, temperature=1e-3, n=2))
        assert [(list(one.token_ids), one.logprobs) for one in output.outputs] == [
            (expected, None)
        ] * 2

    def test_the_guard_keeps_to_the_clients_limits(self, llm, real):
        end = real.vlm.processor.tokenizer.eos_token_id
        params = [greedy(70, ignore_eos=True), greedy(70, logit_bias={end: -100})]
        *endless, late = generate(llm, real, [DESCRIBE] * 3, [*params, greedy(120, min_tokens=70)])
        assert [len(one.token_ids) for one in endless] == [70, 70]
        assert list(late.token_ids) == real.tokens(DESCRIBE, 120, *LOOPING, min_new_tokens=70)

    def test_what_cannot_run_is_refused_and_the_engine_goes_on(self, llm, real):
        with pytest.raises(VLLMValidationError, match="attnreal_alpha"):
            generate(llm, real, [DESCRIBE], greedy(5, {"alpha": 2}))
        with pytest.raises(VLLMValidationError, match="beam search"):
            llm.beam_search([real.prompt(DESCRIBE)], vllm.sampling_params.BeamSearchParams(2, 5))
        assert generate(llm, real, [DESCRIBE], greedy(5))[0].text


def test_ngram_speculation_and_the_layers_of_a_calibrate_file(real, tmp_path):
    tuned = (ar.Anchored(layers=range(10), one_row_alpha=0.5), ar.LoopGuard())
    ar.save_settings(path := tmp_path / "settings.json", tuned, SMOLVLM)
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with engine(SMOLVLM, settings=path, speculative_config=drafts, **ONE_TILE) as llm:
        params = [greedy(80), greedy(80, {"alpha": 0.2}), greedy(80, {"off": True})]
        found = generate(llm, real, [DESCRIBE] * 3, params)
        assert facts(llm)[0]["drafts"]
    recipes = [(ar.AttnReal(0.5), ar.LoopGuard()), (ar.AttnReal(0.2, layers=range(10)),), ()]
    expected = [real.tokens(DESCRIBE, 80, *methods) for methods in recipes]
    assert [list(one.token_ids) for one in found] == expected


def test_the_default_and_the_metadata_of_full_graphs(real, mixed):
    with engine(SMOLVLM, **ONE_TILE) as llm:
        if ON_CPU:
            llm.collective_rpc("replay_as_graphs")
        mixed(llm)
        assert facts(llm)[0]["replays"] or not ON_CPU
        blank = Question([COFFEE.resize((1, 1))], DESCRIBE.text)
        found = generate(llm, real, [DESCRIBE, blank], greedy(256))
    one_row = (ar.Anchored().one_row(), ar.LoopGuard())
    expected = [real.tokens(question, 256, *one_row) for question in (DESCRIBE, blank)]
    assert [list(one.token_ids) for one in found] == expected
