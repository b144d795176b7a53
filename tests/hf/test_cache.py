"""The two-part cache: one prefill, one copy of the prompt, later turns, and sweeps."""

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf.anatomy import CACHE
from attnreal_triton.hf.cache import TwoPartLayer

from ..oracle import DEVICE, O
from . import plain
from .families import ONE, OTHER, TEXT, build, model_of, picture, prompt, transformers
from .plain import SCORED

STRONG = ar.AttnReal(0.3)
SAMPLES = {"do_sample": True, "num_return_sequences": 4}


def run(model, inputs, **options):
    torch.manual_seed(0)
    return model.generate(**inputs, **{"max_new_tokens": 6, **SCORED, **options})


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "gemma3"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 4}, SAMPLES])
def test_it_matches_the_stock_cache_past_several_growths(name, options):
    model, outputs = model_of(name), []
    for share_prompt in (True, False):
        with ar.apply(model, STRONG, share_prompt=share_prompt):
            outputs.append(run(model, prompt(name, [ONE, OTHER]), max_new_tokens=70, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    ours, stock = (output[CACHE] for output in outputs)
    assert isinstance(ours, ar.PromptCache) and type(stock) is transformers.DynamicCache
    assert ours.is_sliding == stock.is_sliding
    for layer, expected in zip(ours.layers, stock.layers, strict=True):
        assert_close(
            (layer.keys, layer.values), (expected.keys, expected.values), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("options", [{"num_beams": 4}, SAMPLES])
def test_the_image_is_encoded_and_the_prompt_run_once(options):
    model, seen = build("llava"), []
    for module in (model.model.multi_modal_projector, model.model.language_model.norm):
        module.register_forward_hook(lambda _, args, out: seen.append(tuple(out.shape[:2])))
    with ar.apply(model, STRONG):
        output = run(
            model, prompt("llava", [ONE]), max_new_tokens=3, output_hidden_states=True, **options
        )
    assert seen == [(1, 16), (1, 23), (4, 1), (4, 1)]
    assert len(output.hidden_states[0][0]) == 4


def test_beams_move_only_tails_and_append_in_place():
    model, addresses = model_of("llava"), []
    cache = ar.PromptCache(model.config)

    def watch(ids, scores):
        layer = cache.layers[0]
        addresses.append((layer.prefix[0].data_ptr(), layer.buffers[0].data_ptr()))
        return scores

    with ar.apply(model, STRONG):
        inputs = prompt("llava", [[300, picture(0), 308]])
        run(
            model,
            inputs,
            num_beams=5,
            max_new_tokens=128,
            logits_processor=[watch],
            **{CACHE: cache},
        )
    assert len({prefix for prefix, _ in addresses}) == 1
    assert len({tail for _, tail in addresses}) <= 5
    layer = cache.layers[0]
    assert layer.nbytes < 0.4 * (layer.keys.nbytes + layer.values.nbytes)


def test_a_cache_of_the_users_is_the_one_filled():
    model, cache = model_of("llava"), transformers.DynamicCache()
    with ar.apply(model, STRONG):
        output = run(model, prompt("llava", [ONE]), num_beams=2, **{CACHE: cache})
    assert output[CACHE] is cache and cache.layers[0].keys.shape == (2, 2, 28, 8)


def second_turn(first, question):
    ids = torch.cat([first.sequences, question.expand(len(first.sequences), -1).to(DEVICE)], 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE: first[CACHE]}


@pytest.mark.parametrize("options", [{}, SAMPLES, {"cache": "stock"}, {"cache": "static"}])
@pytest.mark.parametrize("name", ["llava", "llava with a window"])
@pytest.mark.parametrize("all_ids", [True, False])
def test_a_returned_cache_keeps_the_answer_as_output(name, options, all_ids):
    model, inputs = model_of(name), prompt(name, [ONE])
    if "cache" in options:
        static = transformers.StaticCache(model.config, 50)
        options = {
            CACHE: static
            if options["cache"] == "static"
            else transformers.DynamicCache(config=model.config)
        }
    with ar.apply(model, STRONG):
        with torch.inference_mode(not options):
            first = run(model, inputs, max_new_tokens=3, **options)
        turn = second_turn(first, torch.tensor([[20, 21]]))
        ids = turn["input_ids"]
        second = run(model, turn if all_ids else {**turn, "input_ids": ids[:, -3:]})
    roles = plain.roles_of(ids[:1])
    roles[:, 23:26] = O
    rows = [{**inputs, "input_ids": row[None]} for row in ids]
    plain.assert_matches(model, second, rows, alpha=0.3, roles=roles)


def test_a_returned_cache_works_on_the_stock_model():
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    with ar.apply(model, ar.AttnReal(1.0)):
        first = run(model, inputs, **SAMPLES)
    turn = second_turn(first, torch.tensor([[20, 21]]))
    rows = [{**inputs, "input_ids": row[None]} for row in turn["input_ids"]]
    plain.assert_matches(model, run(model, turn), rows)


def test_cropping_and_selecting_reach_into_the_prompt():
    model = model_of("llava")
    with ar.apply(model, STRONG):
        cache = run(model, prompt("llava", [ONE, OTHER]), **SAMPLES)[CACHE]
    keys = cache.layers[0].keys.clone()
    cache.crop(-8)
    cache.batch_select_indices(torch.tensor([5, 0]))
    assert torch.equal(cache.layers[0].keys, keys[[5, 0], :, :-8])


def test_a_model_that_transforms_cached_keys_gets_no_prefix():
    config = transformers.AutoConfig.for_model("llama", **TEXT)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().to(DEVICE)

    class Doubling(ar.PromptCache):
        def update(self, *args, **kwargs):
            keys, values = super().update(*args, **kwargs)
            return 2 * keys, values

    inputs = {"input_ids": torch.arange(7, 19, device=DEVICE)[None]}
    stock = run(model, inputs, num_beams=2, **{CACHE: Doubling(config)})
    with ar.apply(model, ar.AttnReal(1.0)):
        layout = ar.TokenLayout.from_spans((2, 9), 12)
        ours = run(model, inputs, num_beams=2, layout=layout, **{CACHE: Doubling(config)})
    assert_close(ours.logits, stock.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_a_cache_with_fixed_addresses(name):
    model = model_of(name)
    with ar.apply(model, STRONG):
        cache = ar.PromptCache(model.config, max_new_tokens=6)
        output = run(model, prompt(name, [ONE, OTHER]), num_beams=3, **{CACHE: cache})
        with pytest.raises(ValueError, match="room for 5 new tokens"):
            run(model, prompt(name, [ONE]), **{CACHE: ar.PromptCache(model.config, 5)})
        with pytest.raises(ValueError, match="room for"):
            run(model, {"input_ids": output.sequences.repeat(3, 1), CACHE: cache})
    plain.assert_matches(model, output, [prompt(name, [row]) for row in (ONE, OTHER)], alpha=0.3)


@pytest.mark.gpu
def test_a_decode_step_replays_from_a_cuda_graph(launches):
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    cache, layout = (
        ar.PromptCache(model.config, max_new_tokens=8),
        ar.layout_for(model, inputs["input_ids"]),
    )
    with ar.apply(model, STRONG), torch.no_grad():
        expected = run(model, inputs, **SAMPLES)
        token = (
            run(model, inputs, max_new_tokens=1, **SAMPLES, **{CACHE: cache})
            .sequences[:, -1:]
            .clone()
        )
        position = torch.full_like(token, 23)

        def step():
            return model(
                input_ids=token, position_ids=position, layout=layout, **{CACHE: cache}
            ).logits

        step()  # compiles the kernels
        cache.crop(-1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = step()
        for index in range(1, 6):
            token.copy_(expected.sequences[:, 22 + index, None]), position.fill_(22 + index)
            graph.replay()
            assert_close(logits[:, 0], expected.logits[index], atol=2e-4, rtol=0)
    assert launches


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "blip-2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_sweep_equals_separate_runs(name, beams):
    model = model_of(name)
    settings = [ar.AttnReal(1.0), ar.AttnReal(0.5, 2.0), ar.AttnReal(0.1, layers=[1])]
    rows = [[picture(0), 4], [picture(1), 7]]
    options = {"max_new_tokens": 6, "num_beams": beams, **SCORED}
    output = ar.sweep(model, settings, **prompt(name, rows), **options)
    assert len(output[CACHE].layers[0].prefix[0]) == 2 and len(output.sequences) == 6
    for index, (tokens, found) in enumerate(plain.per_sequence(output)):
        inputs = prompt(name, [rows[index // 3]])
        assert_close(
            found,
            plain.logits(model, inputs, tokens, **vars(settings[index % 3])),
            atol=2e-4,
            rtol=0,
        )
    assert "generate" not in vars(model)


@pytest.mark.parametrize("room", [None, 60])
def test_reordering_equals_a_full_copy_through_appends_crops_and_selections(room):
    layer, expected = TwoPartLayer(), torch.randn(6, 2, 3, 4)
    layer.update(expected, -expected)
    if room:
        layer.fix(room)
    for step in range(50):
        new, order = torch.randn(6, 2, 1, 4), torch.randint(6, (6,))
        layer.update(new, -new)
        expected = torch.cat([expected, new], 2)[order]
        (layer.batch_select_indices if step % 11 == 10 else layer.reorder_cache)(order)
        if step % 7 == 6:
            layer.crop(-4)
            expected = expected[:, :, :-4]
        length = expected.shape[2]
        assert torch.equal(layer.keys[:, :, :length], expected)
        assert torch.equal(layer.values[:, :, :length], -expected)
