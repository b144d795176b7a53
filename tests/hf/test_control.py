"""Applying and removing, explicit roles, wrappers, threads, the trace, and what is refused."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar

from ..oracle import DEVICE, O, T, V
from . import plain, test_anchored
from .families import ONE, OTHER, TEXT, VISION, build, model_of, picture, prompt, transformers
from .plain import SCORED

STRONG = ar.AttnReal(0.3)


@pytest.fixture
def model():
    return build("llava")


@pytest.fixture
def inputs():
    return prompt("llava", [ONE])


def run(model, inputs, **options):
    return model.generate(**inputs, **{"max_new_tokens": 6, **SCORED, **options})


def stacked(output):
    return torch.stack(output.logits)


def test_removing_restores_the_model_bit_for_bit_even_after_an_exception(model, inputs):
    stock, attributes = stacked(run(model, inputs)), set(vars(model))

    def fail(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ar.apply(model, STRONG) as handle:
        assert not torch.equal(stacked(run(model, inputs)), stock)
        run(model, inputs, logits_processor=[fail])
    handle.remove()  # a second time does no harm
    assert torch.equal(stacked(run(model, inputs)), stock)
    assert set(vars(model)) == attributes
    assert model.config.text_config._attn_implementation == "sdpa"


def test_applying_twice_is_an_error(model):
    with ar.apply(model, STRONG):
        for target in (model, model.model.language_model):
            with pytest.raises(ValueError, match="already applied"):
                ar.apply(target, STRONG)


def test_layers_and_the_count_of_changed_calls(model, inputs):
    with ar.apply(model, ar.AttnReal(0.3, threshold=0.5, layers=[0, -1])) as handle:
        output = run(model, inputs)
    assert handle.calls == 5 * 2  # the first token comes from the prompt, which is plain
    plain.assert_matches(model, output, [inputs], alpha=0.3, threshold=0.5, layers=[0, 2])


@pytest.mark.parametrize("beams", [1, 2])
def test_alpha_per_sequence(model, beams):
    with ar.apply(model, ar.AttnReal([0.2, 1.0], threshold=torch.tensor([2.0, 1.0]))):
        output = run(model, prompt("llava", [ONE, OTHER]), num_beams=beams)
        with pytest.raises(ValueError, match="alpha has 2 values but the batch has 1"):
            run(model, prompt("llava", [ONE]))
    for (tokens, found), row, alpha in zip(
        plain.per_sequence(output), [ONE, OTHER], [0.2, 1], strict=True
    ):
        expected = plain.logits(model, prompt("llava", [row]), tokens, alpha=alpha, threshold=2.0)
        assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ar.AttnReal(1.1)], "alpha must be"),
        (lambda: [ar.AttnReal([0.5, float("nan")])], "alpha must be"),
        (lambda: [ar.AttnReal(threshold=-1)], "threshold must be"),
        (lambda: [ar.AttnReal(layers=[])], "layers must be"),
        (lambda: [ar.AttnReal(layers=2)], "layers must be"),
        (lambda: [ar.AttnReal(layers=[3])], "decoder's are 0 to 2"),
        (lambda: [STRONG, STRONG], "same layer"),
        (lambda: [ar.AttnReal], "is not a method"),
        (lambda: [ar.VCD(), ar.M3ID()], "only one method"),
    ],
)
def test_bad_settings_leave_the_model_alone(model, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ar.apply(model, *make())
    assert "generate" not in vars(model)
    assert model.config.text_config._attn_implementation == "sdpa"


def test_teacher_forcing_with_padding_and_gradients(model):
    prompts = prompt("llava", [ONE, OTHER])
    with ar.apply(model, STRONG) as handle:
        output = run(model, prompts)
        mask = (output.sequences != 0).long()
        whole = {**prompts, "input_ids": output.sequences, "attention_mask": mask}
        whole["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        before = handle.calls
        logits = model(**whole, layout=ar.layout_for(model, prompts["input_ids"])).logits
        assert handle.calls == before + 3
    assert_close(logits[:, -7:-1], stacked(output).transpose(0, 1), atol=2e-4, rtol=0)
    logits.sum().backward()
    assert model.model.language_model.layers[0].self_attn.k_proj.weight.grad.abs().sum() > 0


DECODERS = {
    "llama": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "sliding_window": 9},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 9},
    "gpt2": {"num_key_value_heads": None, "head_dim": None},
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_bare_decoder_driven_by_embeddings(kind):
    """MiniGPT-4's route. Gemma 2 soft-caps its scores, and GPT-OSS has sink logits."""
    options = {key: value for key, value in {**TEXT, **DECODERS[kind]}.items() if value is not None}
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().to(DEVICE).generation_config.eos_token_id = None
    embeds, layout = torch.randn(1, 12, 32, device=DEVICE), ar.TokenLayout.from_spans((2, 10), 12)
    stock = model(inputs_embeds=embeds).logits
    with ar.apply(model, STRONG):
        assert_close(model(inputs_embeds=embeds, layout=layout).logits, stock, atol=1e-4, rtol=0)
        output = run(model, {"inputs_embeds": embeds}, layout=layout, num_beams=2)
        with pytest.raises(ar.UnsupportedError, match="pass layout="):
            run(model, {"inputs_embeds": embeds})
    [(tokens, found)] = plain.per_sequence(output)
    whole = torch.cat([embeds, model.get_input_embeddings()(tokens[None, :-1])], 1)
    results = []
    for alpha in (0.3, 1.0):
        with plain.float64_attention(model, layout.roles, alpha):
            results.append(model(inputs_embeds=whole, use_cache=False).logits[0, -6:])
    assert_close(found, results[0], atol=2e-4, rtol=0)
    assert (found - results[1]).abs().max() > 0.01


def test_explicit_roles_keep_an_earlier_answer_as_output(model, inputs):
    roles = plain.roles_of(inputs["input_ids"])
    roles[:, -3:-1] = O
    with ar.apply(model, STRONG):
        output = run(model, inputs, layout=ar.TokenLayout(roles), num_beams=2)
    plain.assert_matches(model, output, [inputs], alpha=0.3, roles=roles)


def test_threads_stream_their_own_prompts(model):
    prompts = [prompt("llava", [row]) for row in (ONE, OTHER)]
    together = threading.Barrier(2, timeout=60)

    class Streamer:
        def put(self, tokens):
            together.wait()

        def end(self):
            pass

    with ar.apply(model, STRONG), ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda one: run(model, one, streamer=Streamer()), prompts))
    for output, one in zip(outputs, prompts, strict=True):
        plain.assert_matches(model, output, [one], alpha=0.3)


def test_a_deep_copy_drives_itself(model, inputs):
    with ar.apply(model, STRONG) as handle:
        twin = copy.deepcopy(model)
        torch.nn.init.normal_(twin.lm_head.weight, std=0.2)
        output = run(twin, inputs)
        assert handle.calls == 0
    assert twin.attnreal.calls == 15
    twin.attnreal.remove()
    plain.assert_matches(twin, output, [inputs], alpha=0.3)


def test_a_peft_adapter(model, inputs):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(model, lora).eval()
    with ar.apply(adapted, STRONG):
        output = run(adapted, inputs, num_beams=2)
    plain.assert_matches(model, output, [inputs], alpha=0.3)
    test_anchored.check(model, test_anchored.generate(adapted, inputs)[0], [inputs])


def test_a_device_map_with_offloaded_layers(model, inputs, tmp_path):
    pytest.importorskip("accelerate")
    model.save_pretrained(tmp_path / "model")
    parts = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    parts += [
        f"model.language_model.{name}"
        for name in ("embed_tokens", "norm", "rotary_emb", "layers.0")
    ]
    places = dict.fromkeys(parts, 0 if DEVICE == "cuda" else "cpu")
    places.update({f"model.language_model.layers.{layer}": "disk" for layer in (1, 2)})
    spread = type(model).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path
    )
    with ar.apply(spread, ar.AttnReal([0.3])):
        output = run(spread, inputs, num_beams=2)
    plain.assert_matches(model, output, [inputs], alpha=0.3)
    test_anchored.check(model, test_anchored.generate(spread, inputs)[0], [inputs])


def test_a_model_that_drafts_for_itself(inputs):
    config = transformers.LlamaConfig(**TEXT)
    model = transformers.LlamaForCausalLM(config).eval().to(DEVICE)
    ids, layout = {"input_ids": inputs["input_ids"]}, ar.TokenLayout.from_spans((3, 19), 23)
    with ar.apply(model, STRONG):
        drafted, direct = (
            run(model, ids, layout=layout, **how) for how in ({"assistant_early_exit": 2}, {})
        )
    assert_close(stacked(drafted), stacked(direct), atol=2e-4, rtol=0)


@pytest.mark.parametrize("cache", ["static", "ours"])
def test_decode_steps_compile_whole_and_once(model, cache):
    graphs, options = plain.compiling(model, cache, max_new_tokens=6)
    with ar.apply(model, STRONG) as handle:
        output = run(
            model, prompt("llava", [ONE, OTHER]), do_sample=True, num_return_sequences=2,
            **options,
        )  # fmt: skip
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.attnreal.attention") == 3
    assert handle.calls == 15
    plain.assert_matches(model, output, [prompt("llava", [row]) for row in (ONE, OTHER)], alpha=0.3)


def test_a_compiled_forward_with_the_default_cache(model, inputs):
    torch._dynamo.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    with ar.apply(torch.compile(model, backend="aot_eager"), STRONG) as handle:
        output = run(model, inputs)
    del model.forward
    assert handle.calls == 15
    plain.assert_matches(model, output, [inputs], alpha=0.3)


def test_no_square_mask_is_built_for_a_padded_prompt(model):
    masks = []
    attention = model.model.language_model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    with ar.apply(model, STRONG):
        run(model, prompt("llava", [ONE, OTHER]))
    assert [mask.shape[2] for mask in masks] == [1] * 6


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}]
)
def test_the_trace(model, options):
    prompts = prompt("llava", [ONE, OTHER])
    with ar.apply(model, ar.AttnReal(0.3, layers=[0, 1]), trace=True) as handle:
        run(model, prompts, **options)
    trace, batch = handle.trace, 2 * options.get("num_beams", 1)
    assert trace.before.shape == trace.after.shape == (6, 3, batch, 4)
    assert_close(trace.after.sum(-1), torch.ones(6, 3, batch))
    assert_close(trace.after[..., V] - trace.before[..., V], trace.moved)
    assert_close(trace.after[..., T], trace.before[..., T])
    assert not trace.before[..., ar.Role.HIDDEN].any()
    assert (
        trace.moved[1:, :2].sum() > 0.1 and not trace.moved[0].any() and not trace.moved[:, 2].any()
    )
    assert trace.sinks.shape == (6, 3, batch, 5)
    assert torch.equal(trace.sinks[:, :2].any(-1), trace.moved[:, :2] > 0)
    assert not trace.sinks[2, ..., 2:].any()


def test_the_trace_agrees_with_eager_attention(model, inputs):
    with ar.apply(model, ar.AttnReal(1.0), trace=True) as handle:
        sequences = run(model, inputs).sequences
    model.set_attn_implementation("eager")
    whole = plain.extended(inputs, sequences[0, -6:-1])
    weights = (
        torch.stack(model(**whole, output_attentions=True).attentions).mean(2)[:, 0, -6:].cpu()
    )
    assert_close(handle.trace.before[:, :, 0, V], weights[..., 3:19].sum(-1).T)
    assert_close(handle.trace.before[:, :, 0, O], weights[..., 23:].sum(-1).T)


def test_a_prompt_with_no_image_says_so(model):
    with ar.apply(model, STRONG) as handle, pytest.warns(UserWarning, match="no image"):
        run(model, prompt("llava", [[5]]))
    assert handle.calls == 0


REFUSED = {
    "plain forward": lambda model, inputs: model(**inputs),
    "4D attention_mask": lambda model, inputs: model(
        **{**inputs, "attention_mask": torch.ones(1, 1, 23, 23)},
        layout=ar.layout_for(model, inputs["input_ids"]),
    ),
    "continuous batching": lambda model, inputs: model.generate_batch([[7, 8]]),
    "batching replaces": lambda model, inputs: run(model, inputs, cache_implementation="paged"),
    "trace=True": lambda model, inputs: run(model, inputs, output_attentions=True),
    "guidance_scale": lambda model, inputs: run(model, inputs, guidance_scale=2.0),
    "was changed to 'eager'": lambda model, inputs: (
        model.set_attn_implementation("eager"),
        run(model, inputs),
    ),
    "no visual token": lambda model, inputs: run(
        model, {**inputs, "input_ids": inputs["input_ids"] + 4}
    ),
    "no longer than the prompt": lambda model, inputs: run(
        model, inputs, layout=ar.TokenLayout.from_spans((0, 5), 99)
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_work_is_refused(model, inputs, reason):
    with ar.apply(model, STRONG), pytest.raises(ValueError, match=reason):
        REFUSED[reason](model, inputs)


def test_models_that_cannot_work_are_refused():
    t5 = {"model_type": "t5", "d_model": 32, "d_ff": 8, "num_layers": 1, "vocab_size": 96}
    with pytest.raises(ar.UnsupportedError, match=r"encoder-decoder language model \(t5\)"):
        ar.apply(build("blip-2", text_config=t5), STRONG)
    with torch.device("meta"):
        config = transformers.MllamaConfig(
            text_config={**TEXT, "cross_attention_layers": [1]},
            vision_config={**VISION, "num_global_layers": 1, "attention_heads": 2},
        )
        mllama = transformers.MllamaForConditionalGeneration(config)
    with pytest.raises(ar.UnsupportedError, match="cross-attention"):
        ar.apply(mllama, STRONG)
    with pytest.raises(TypeError, match="transformers model"):
        ar.apply(torch.nn.Linear(1, 1), STRONG)


def test_blip_with_no_text():
    model = model_of("blip-2")
    with ar.apply(model, STRONG) as handle:
        model.generate(prompt("blip-2", [[picture(0)]])["pixel_values"], max_new_tokens=3)
    assert handle.calls == 6


@pytest.mark.parametrize("cache", ["static", "ours"])
def test_two_graphs_serve_any_prompts_and_settings(model, cache):
    graphs, options = plain.compiling(model, cache, max_new_tokens=6)
    for index, alpha in enumerate([0.3, 0.5, 1.0, 0.1, 0.7, 0.3]):
        inputs = prompt("llava", [[2 + index % 3, picture(index), 3 + 3 * index]])
        if cache == "ours":
            options["past_key_values"] = ar.PromptCache(model.config, 6)
        with ar.apply(model, ar.AttnReal(alpha, threshold=1 - index / 10)) as handle:
            output = run(model, inputs, **options)
        plain.assert_matches(model, output, [inputs], alpha=alpha, threshold=1 - index / 10)
        assert handle.calls == (15 if alpha < 1 else 0)
    assert 0 < len(graphs) <= 2
