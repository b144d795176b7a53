"""The default: its two rows against uncached passes, and its choice against plain Python."""

import math

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE
from attnreal_triton.hf.endings import Endings
from attnreal_triton.hf.request import Request
from attnreal_triton.hf.scoring import Logits, Scoring
from attnreal_triton.methods.method import Answers, NextToken

from ..oracle import DEVICE, O
from . import plain
from .families import FAMILIES, ONE, OTHER, TEXT, build, model_of, picture, prompt, row_for
from .families import transformers as hf
from .plain import SCORED
from .test_cache import second_turn
from .words import PROSE, current_run

METHOD = ar.Anchored(0.3, strength=1.0, plausibility=0.1, one_row_alpha=0.6)
PIECES = PROSE.tokenizer.pieces


def ranked(answer, scores, stock, moved):
    """The candidates in stock's order and in the anchored one, the slow way."""
    order = scores.argsort(descending=True)[:10].tolist()
    text = PROSE.tokenizer.decode(answer)
    is_word = [PIECES[token] not in ("", *"a0123|") for token in order]
    if len(answer) < 2 or not is_word[0] or "|" in text or PIECES[answer[-1]].isdigit():
        return order[:1], order[:1]
    phrases = [answer[at : at + 4] for at in range(len(answer) - 3)]
    candidates = order[:1] + [
        token
        for token, word in zip(order[1:], is_word[1:], strict=True)
        if word
        and scores[token] >= scores[order[0]] + math.log(0.1)
        and [*answer[-3:], token] not in phrases
    ]
    return candidates, sorted(candidates, key=lambda at: -(scores + 2 * (moved - stock))[at])


def generate(model, inputs, *methods, **options):
    torch.manual_seed(0)
    with ar.apply(model, *(methods or [METHOD]), processor=PROSE) as handle:
        output = model.generate(**inputs, **{"max_new_tokens": 8, **SCORED, **options})
    return output, handle


def check(model, output, rows, roles=None, is_beam=False, temperature=1):
    """The logits are stock's, and the scores are stock's with the candidates' swapped."""
    copies, changed = len(output.sequences) // len(rows), 0
    steps = zip(plain.per_sequence(output), plain.per_sequence(output, "scores"), strict=True)
    for index, ((tokens, logits), (_, scores)) in enumerate(steps):
        stock, moved = (
            plain.logits(model, rows[index // copies], tokens, roles, alpha=one) for one in (1, 0.3)
        )
        assert_close(logits, stock, atol=2e-4, rtol=1e-4)
        allowed = (logits.log_softmax(1) if is_beam else logits).clone()
        allowed[:, :7] = -math.inf
        for step, expected in enumerate(allowed):
            before, after = ranked(tokens[:step].tolist(), expected, stock[step], moved[step])
            expected[after] = expected[before]
            changed += before != after
        assert_close(scores, allowed / temperature, atol=1e-4, rtol=0)
    assert changed, "the method made no difference"


@pytest.mark.parametrize("name", FAMILIES)
def test_beams_on_a_padded_batch(name):
    rows = [row_for(name, row) for row in (ONE, OTHER)]
    output, _ = generate(model_of(name), prompt(name, rows), num_beams=3, num_return_sequences=2)
    check(model_of(name), output, [prompt(name, [row]) for row in rows], is_beam=True)


MODES = {
    "greedy": lambda model: {},
    "samples": lambda model: {
        "do_sample": True, "num_return_sequences": 3, "top_k": 0, "temperature": 0.7,
    },
    "static": lambda model: {"cache_implementation": "static"},
    "static beams": lambda model: {"cache_implementation": "static", "num_beams": 2},
    "the user's cache": lambda model: {CACHE: hf.DynamicCache(config=model.config)},
    "fixed addresses": lambda model: {CACHE: ar.PromptCache(model.config, 8), "num_beams": 2},
}  # fmt: skip


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "gemma3"])
def test_decoding_modes(name, mode):
    model, options = model_of(name), MODES[mode](model_of(name))
    output, handle = generate(model, prompt(name, [ONE, OTHER]), **options)
    assert handle.acted == (METHOD,) and handle.calls == 7 * 3
    rows = [prompt(name, [row]) for row in (ONE, OTHER)]
    check(model, output, rows, None, "num_beams" in options, options.get("temperature", 1))


def test_the_prompt_is_run_and_stored_once_for_both_rows(monkeypatch):
    model, seen, stored = build("llava"), [], []
    model.get_decoder().norm.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2]))

    def watch(ids, scores):
        layer = current_run(model).decoding.cache.layers[0]
        stored.append((len(layer.prefix[0]), len(layer.buffers[0])))
        return scores

    options = {"max_new_tokens": 3, "output_hidden_states": True, "logits_processor": [watch]}
    output, _ = generate(model, prompt("llava", [ONE]), num_beams=2, **options)
    assert seen == [(1, 23), (4, 1), (4, 1)] and stored == [(1, 4)] * 3
    assert [len(step[0]) for step in output.hidden_states] == [2] * 3


@pytest.mark.parametrize("cache", ["ours", "fixed", "stock", "static"])
def test_a_reused_cache(cache):
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    given = {
        "ours": None,
        "fixed": ar.PromptCache(model.config, 30),
        "stock": hf.DynamicCache(config=model.config),
        "static": hf.StaticCache(model.config, 50),
    }[cache]
    first, _ = generate(model, inputs, max_new_tokens=3, **({CACHE: given} if given else {}))
    turn = second_turn(first, torch.tensor([[20, 21]]))
    assert len(turn[CACHE].layers[0].keys) == 1
    seen = []

    class Watched(ar.Anchored):
        def choose(self, request, token):
            seen.append(token.second[0])
            return super().choose(request, token)

    second, _ = generate(model, turn, Watched(0.3))
    roles = plain.roles_of(turn["input_ids"])
    roles[:, 23:26] = O
    row, [(tokens, logits)] = {**inputs, "input_ids": turn["input_ids"]}, plain.per_sequence(second)
    assert_close(logits, plain.logits(model, row, tokens), atol=2e-4, rtol=0)
    # Both rows start from the stock row's keys for the whole conversation so far.
    first_pass = (torch.zeros_like(roles).bool(), roles.shape[1], dict(plain.states))
    moved = plain.logits(model, row, tokens, roles, alpha=0.3, hidden=first_pass)
    assert_close(torch.stack(seen[1:]), moved[1:], atol=2e-4, rtol=0)


def test_an_exception_leaves_the_users_cache_with_its_own_rows():
    model, cache = model_of("llava"), hf.DynamicCache()

    def fail(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt("llava", [ONE]), logits_processor=[fail], **{CACHE: cache})
    assert len(cache.layers[0].keys) == 1


@pytest.mark.parametrize("cache", ["static", "ours"])
def test_decode_steps_compile_whole_and_once(cache):
    model = build("llava")
    graphs, options = plain.compiling(model, cache, max_new_tokens=8)
    inputs = prompt("llava", [ONE, OTHER])
    output, _ = generate(model, inputs, METHOD, ar.LoopGuard(), **options)
    assert len(graphs) == 1
    check(model, output, [prompt("llava", [row]) for row in (ONE, OTHER)])


def test_the_users_processors_hold():
    model, inputs = model_of("llava"), prompt("llava", [ONE])

    def only_even(ids, scores):
        return scores.masked_fill(torch.arange(96, device=ids.device) % 2 == 1, -math.inf)

    options = {"logits_processor": [only_even], "no_repeat_ngram_size": 1, "max_new_tokens": 20}
    tokens = generate(model, inputs, **options)[0].sequences[0, 23:].tolist()
    assert len(set(tokens)) == 20 and not any(token % 2 for token in tokens)
    biased = generate(model, inputs, sequence_bias=[[[40], 100.0]])[0].sequences
    assert biased[0, 23:].tolist() == [40] * 8
    options = {"repetition_penalty": 1.3, "max_new_tokens": 20}
    off = generate(model, inputs, ar.Anchored(1.0), **options)[0].sequences
    assert torch.equal(off, model.generate(**inputs, **options))


def chosen(answer, first, second, gap=0.5, sure=0.3):
    """The winner when stock ranks `first` over `second`, and AttnReal much prefers `second`."""
    ids = {**{piece: at for at, piece in enumerate(PIECES)}, "end": 2, "special": 1}
    stock, tokens = torch.full((1, 96), -20.0), [ids[first], ids[second]]
    stock[0, tokens] = torch.tensor([1.0, 1.0 - gap])
    moved = stock.index_fill(1, torch.tensor(tokens[1:]), 9.0)
    said = torch.tensor([PROSE.tokenizer.encode(answer)])
    answers = Answers(said, torch.full(said.shape, math.log(sure)), said >= 0, True)
    request = Request(None, PROSE, {}, None, config=hf.GenerationConfig(eos_token_id=2))
    scores = METHOD.choose(request, NextToken(answers, stock, stock, stock, moved))
    assert_close(scores.sort().values, stock.sort().values)
    return [first, second][tokens.index(scores.argmax())]


@pytest.mark.parametrize(
    ("answer", "first", "second"),
    [
        (" aa ab", " ab", " ac"),
        (" aa ab", " ab", "."),
        (" aa ab.", " ab", "end"),
        (" aa1 ab", " ab", " ac"),
        (" aa ab ac ad aa ab ac", " ad", " ae"),
    ],
)
def test_attnreal_chooses_among_plausible_words(answer, first, second):
    assert chosen(answer, first, second) == second
    assert chosen(answer, first, second, gap=2.4) == first
    assert chosen(answer, first, second, sure=0.8) == first  # it is being read


def test_attnreals_choice_wins_a_tie():
    assert chosen(" aa ab", " ab", " ac", gap=0) == " ac"
    assert chosen(" aa ab", " ac", " ab", gap=0) == " ab"


@pytest.mark.parametrize(
    ("answer", "first", "second"),
    [
        (" aa ab", "1", " ac"),
        (" aa ab", " ab", "1"),
        (" aa ab", " ab", "|"),
        (" aa ab", "a", " ac"),  # within a word
        (" aa ab", " ab", "a"),
        (" aa ab", "end", " ac"),
        (" aa ab", " ab", "end"),  # within a sentence
        (" aa ab.", " ab", "special"),
        (" aa1", ".", " ac"),
        ("| aa", " ab", " ac"),
        (" aa ab ac ad aa ab ac", " ae", " ad"),
    ],
)
def test_the_rest_stays_as_stock_gives_it(answer, first, second):
    assert chosen(answer, first, second) == first


def test_choosing_a_token_never_reads_a_value_on_the_host():
    """Meta tensors have no values, so any wait for a device would raise."""
    model, answers = build("llava"), torch.zeros((4, 40), dtype=torch.long, device="meta")
    logits = torch.zeros((4, 96), device="meta")
    with ar.apply(model, processor=PROSE) as handle:
        request = handle._request({"num_beams": 2, "eos_token_id": 2}, None, None)
        call = handle._call(request, handle._cast)._replace(branch=ar.Branch())
    scoring = Scoring(call, Endings(request, call.cast))
    scoring.logits = Logits(logits, logits, logits)
    assert scoring.last(answers, scoring.first(answers, logits)).shape == logits.shape


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"prompt_lookup_num_tokens": 2}, {"assistant_model": "built"}],
    ids=str,
)
def test_one_row_serves_where_two_cannot_run(options):
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    if "assistant_model" in options:
        options = {"assistant_model": build("llava")}
    output, handle = generate(model, inputs, METHOD, ar.LoopGuard(), **options)
    assert handle.acted == (ar.AttnReal(0.6), ar.LoopGuard())
    plain.assert_matches(model, output, [inputs], alpha=0.6)


def test_one_row_serves_a_plain_forward_and_beside_another_second_branch():
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    tokens = torch.arange(20, 26, device=DEVICE)
    with ar.apply(model, METHOD, processor=PROSE):
        layout = ar.layout_for(model, inputs["input_ids"])
        logits = model(**plain.extended(inputs, tokens[:-1]), layout=layout).logits[0, -6:]
    assert_close(logits, plain.logits(model, inputs, tokens, alpha=0.6), atol=2e-4, rtol=0)
    found, expected = (
        generate(model, inputs, one, ar.M3ID())[0] for one in (METHOD, ar.AttnReal(0.6))
    )
    assert_close(found.logits, expected.logits)


def test_a_decoding_loop_of_the_users_gets_one_row_and_is_told_if_it_skips_the_guard():
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    loop = type(model)._sample
    output, _ = generate(model, inputs, METHOD, ar.LoopGuard(), custom_generate=loop)
    plain.assert_matches(model, output, [inputs], alpha=0.6)

    def bare(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        nothing = hf.LogitsProcessorList()
        return loop(model, input_ids, nothing, stopping_criteria, generation_config, **kwargs)

    with pytest.warns(UserWarning, match="no guard"):
        generate(model, inputs, METHOD, ar.LoopGuard(), custom_generate=bare)


def test_text_alone_is_answered_as_stock():
    model, inputs = model_of("llava"), prompt("llava", [[9]])
    stock = model.generate(**inputs, max_new_tokens=8)
    with pytest.warns(UserWarning, match="no image"):
        assert torch.equal(generate(model, inputs)[0].sequences, stock)
    beside = generate(model, prompt("llava", [ONE, [9]]))[0].sequences
    assert torch.equal(beside[1, -8:], stock[0, -8:])


def test_a_decoder_that_takes_its_ids_by_position_and_a_chunked_prompt():
    options = {
        key: value for key, value in TEXT.items() if "head_dim" not in key and "_key" not in key
    }
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("gpt2", **options))
    model.eval().to(DEVICE).generation_config.update(eos_token_id=None, suppress_tokens=range(7))
    inputs = {"input_ids": torch.arange(7, 19, device=DEVICE)[None]}
    layout = ar.TokenLayout.from_spans((2, 10), 12)
    output, _ = generate(model, inputs, layout=layout, prefill_chunk_size=5, max_new_tokens=20)
    check(model, output, [inputs], layout.roles)


def test_the_trace_shows_the_attnreal_row():
    model = model_of("llava")
    with ar.apply(model, METHOD, processor=PROSE, trace=True) as handle:
        model.generate(**prompt("llava", [ONE, OTHER]), max_new_tokens=6)
    assert handle.trace.moved.shape == (6, 3, 2) and (handle.trace.moved.sum((0, 1)) > 0.1).all()


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU keeps finished rows, so as not to be waited for")
@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
@pytest.mark.parametrize("method", [METHOD, ar.AttnReal([0.2, 0.4, 0.6, 0.8]), ar.M3ID()])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}])
def test_finished_prompts_leave_the_batch_and_change_nothing(name, method, options):
    model, rows = build(name), []
    inputs = prompt(name, [ONE, OTHER, [1, picture(2), 2], [5, picture(3), 1]])
    options = {"eos_token_id": list(range(20, 32)), "max_new_tokens": 30, **options}
    whole = generate(model, inputs, method, **options)[0].sequences
    model.get_decoder().norm.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    plain_result = {
        "return_dict_in_generate": False,
        "output_scores": False,
        "output_logits": False,
    }
    assert torch.equal(generate(model, inputs, method, **options, **plain_result)[0], whole)
    assert rows[-1] < max(rows)


@pytest.mark.parametrize(
    "how", [{"alpha": 2}, {"strength": -1}, {"plausibility": 2}, {"one_row_alpha": math.nan}]
)
def test_bad_settings(how):
    with pytest.raises(ValueError, match=f"{next(iter(how))} must be"):
        ar.Anchored(**how)
