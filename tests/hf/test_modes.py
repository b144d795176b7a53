"""Methods that lead, in every decoding mode, under users' constraints, and across threads."""

import copy
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.hf import vlm
from attnreal_triton.hf.anatomy import CACHE
from attnreal_triton.methods import diffusion

from ..oracle import DEVICE, O
from . import plain
from .families import (
    ONE,
    OTHER,
    build,
    images_of,
    model_of,
    picture,
    processor_of,
    prompt,
    transformers,
)
from .plain import SCORED, UNSCORED
from .test_cache import second_turn
from .test_two_branches import METHODS, generate

LEADERS = {
    **{name: entry[0] for name, entry in METHODS.items()},
    "dola": lambda _, **how: ar.DoLa(**how),
}
CONSTRAINTS = [
    {"repetition_penalty": 1.05},
    {"repetition_penalty": 1.3, "num_beams": 2},
    {"sequence_bias": [[[40], 3.0]], "no_repeat_ngram_size": 2, "remove_invalid_values": True},
]


def made(method, rows=(ONE,), name="llava", **how):
    return LEADERS[method](prompt(name, list(rows)), **how)


def run(model, method, rows=(ONE,), name="llava", **options):
    with ar.apply(model, method, processor=processor_of(name)):
        given = {"max_new_tokens": 6, "images": images_of(name, rows), **SCORED}
        given = {**prompt(name, list(rows)), **given, **options}
        return model.generate(**{key: value for key, value in given.items() if value is not None})


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", CONSTRAINTS, ids=str)
@pytest.mark.parametrize("method", LEADERS)
def test_switched_off_each_equals_stock_under_constraints(method, options):
    off = {"strength": 0, "plausibility": 0, **({"boost": 0} if method == "pai" else {})}
    options = {"max_new_tokens": 20, **options}
    found = generate("llava", [ONE, OTHER], made(method, [ONE, OTHER], **off), **options)
    stock = model_of("llava").generate(**prompt("llava", [ONE, OTHER]), **options, **SCORED)
    assert torch.equal(found.sequences, stock.sequences)
    assert_close(
        *(torch.stack(one.scores).softmax(-1) for one in (found, stock)), atol=1e-4, rtol=0
    )


def test_the_cut_off_follows_a_penalty():
    options = {"max_new_tokens": 30, "repetition_penalty": 3.0}
    stock = model_of("llava").generate(**prompt("llava", [ONE]), **options)
    assert torch.equal(generate("llava", [ONE], ar.VCD(strength=0), **options).sequences, stock)


@pytest.mark.parametrize("method", LEADERS)
def test_a_strong_bias_holds(method):
    output = generate("llava", [ONE], made(method), sequence_bias=[[[40], 100.0]])
    assert output.sequences[0, 23:].tolist() == [40] * 6


@pytest.mark.parametrize("ban", [-1e4, -1e9, -math.inf])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_finite_ban_outlasts_any_contrast(ban, beams):
    def only_even(ids, scores):
        return scores.masked_fill(torch.arange(96, device=ids.device) % 2 == 1, ban)

    options = {"logits_processor": [only_even], "remove_invalid_values": True, "num_beams": beams}
    output = generate(
        "llava", [ONE], ar.M3ID(growth=9, plausibility=0), max_new_tokens=12, **options
    )
    assert not (output.sequences[0, 23:] % 2).any()


@pytest.mark.parametrize("cache", ["static", "ours"])
@pytest.mark.parametrize("method", ["mask", "vcd", "pai", "dola"])
def test_one_graph_on_a_static_cache(method, cache):
    model, rows = build("llava"), [ONE, OTHER]
    expected = run(model, made(method, rows), rows)
    graphs, options = plain.compiling(model, cache, max_new_tokens=6)
    assert_same(run(model, made(method, rows), rows, **options), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3", "smolvlm"])
@pytest.mark.parametrize("method", ["mask", "m3id"])
def test_a_static_cache_in_other_families(name, method):
    rows = [ONE, OTHER]
    found, expected = (
        run(model_of(name), made(method, rows, name), rows, name, cache_implementation=kind)
        for kind in ("static", None)
    )
    assert_same(found, expected)


@pytest.mark.parametrize("cache", ["returned", "fixed", "stock", "static"])
@pytest.mark.parametrize("method", ["embed", "vcd"])
def test_a_later_turn(method, cache):
    model, inputs = model_of("llava"), prompt("llava", [ONE])
    given = {
        "returned": None,
        "fixed": ar.PromptCache(model.config, 30),
        "stock": transformers.DynamicCache(config=model.config),
        "static": transformers.StaticCache(model.config, 50),
    }[cache]
    first = run(model, made(method), max_new_tokens=3, **({} if given is None else {CACHE: given}))
    assert given is None or first[CACHE] is given
    turn = second_turn(first, torch.tensor([[20, 21]]))
    row = {**inputs, "input_ids": turn["input_ids"]}
    later = LEADERS[method](row)
    with pytest.raises(ar.UnsupportedError, match="whole conversation"):
        run(model, ar.M3ID(), **turn, pixel_values=None)
    second = run(model, later, **turn)
    [(tokens, found)] = plain.per_sequence(second)
    main, other = plain.logits(model, row, tokens), METHODS[method][1]("llava", ONE, row, tokens)
    assert_close(found, 2 * main - other, atol=1e-3, rtol=0)
    assert second[CACHE].get_seq_length() == second.sequences.shape[1] - 1

    third = second_turn(second, torch.tensor([[22]]))  # the cache serves the stock model too
    output = model.generate(**third, max_new_tokens=2, **SCORED)
    plain.assert_matches(model, output, [{**inputs, "input_ids": third["input_ids"]}])


def test_dola_on_a_used_cache_and_a_chunked_prompt():
    model = model_of("llava")
    first = run(model, ar.DoLa(), max_new_tokens=3)
    turn = second_turn(first, torch.tensor([[20, 21]]))
    expected = run(model, ar.DoLa(), **{**turn, CACHE: None})
    found = run(model, ar.DoLa(), **turn, pixel_values=None)
    assert_same(found, expected)
    text = {
        "input_ids": turn["input_ids"].clamp(min=7),
        "attention_mask": turn["attention_mask"],
        "pixel_values": None,
    }
    text["layout"] = ar.TokenLayout.from_spans((3, 19), 28)
    assert_same(run(model, ar.DoLa(), **text, prefill_chunk_size=5), run(model, ar.DoLa(), **text))


@pytest.mark.parametrize("kind", ["ours", "stock"])
@pytest.mark.parametrize("rows", [[1], [1, 0], [1, 1, 0]])
def test_a_cache_keeps_the_roles_of_the_rows_that_stay(kind, rows):
    model, prompts = model_of("llava"), [[9, picture(0), 4], [picture(1), 7]]
    with ar.apply(model, ar.AttnReal(0.3), share_prompt=kind == "ours"):
        first = model.generate(**prompt("llava", prompts), max_new_tokens=3, **SCORED)
        first[CACHE].batch_select_indices(torch.tensor(rows, device=DEVICE))
        ids = torch.nn.functional.pad(first.sequences[rows], (0, 2), value=20)
        turn = {"input_ids": ids, "attention_mask": (ids != 0).long(), CACHE: first[CACHE]}
        output = model.generate(**turn, max_new_tokens=3, **SCORED)
    for row, own, (tokens, found) in zip(rows, ids, plain.per_sequence(output), strict=True):
        inputs = {**prompt("llava", [prompts[row]]), "input_ids": own[own != 0][None]}
        roles = plain.roles_of(inputs["input_ids"])
        roles[:, -5:-2] = O
        assert_close(
            found, plain.logits(model, inputs, tokens, roles, alpha=0.3), atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("method", [*LEADERS, "opera", "degf", "agla", "enar"])
def test_text_alone_is_answered_plainly_with_a_warning(method):
    model, inputs = model_of("llava"), prompt("llava", [[9]])
    others = {"opera": ar.OPERA(), "degf": ar.DeGF(), "agla": ar.AGLA(), "enar": ar.EnAR()}
    stock = model.generate(**inputs, max_new_tokens=8)
    with ar.apply(model, others.get(method) or made(method)), pytest.warns(match="no image"):
        first = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
        turn = {"input_ids": first.sequences, CACHE: first[CACHE]}
        assert torch.equal(model.generate(**turn, max_new_tokens=5), stock)


@pytest.mark.parametrize("method", ["mask", "vcd", "m3id", "dola"])
def test_a_peft_adapter(method):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(build("llava"), lora).eval()
    found = run(adapted, made(method))
    assert not torch.equal(found.logits[0], run(model_of("llava"), made(method)).logits[0])
    searched = run(adapted, ar.OPERA(), **UNSCORED).sequences
    merged = adapted.merge_and_unload()
    assert_same(found, run(merged, made(method)))
    assert torch.equal(searched, run(merged, ar.OPERA(), **UNSCORED).sequences)


@pytest.mark.parametrize("offloaded", ["embed_tokens", "vision_tower", "lm_head", "layers.1"])
def test_offloading(offloaded, tmp_path):
    pytest.importorskip("accelerate")
    model = model_of("llava")
    model.save_pretrained(tmp_path / "model")
    inner = ["embed_tokens", "norm", "rotary_emb", *(f"layers.{at}" for at in range(3))]
    parts = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    parts += [f"model.language_model.{name}" for name in inner]
    places = {
        part: "disk" if part.endswith(offloaded) else (0 if DEVICE == "cuda" else "cpu")
        for part in parts
    }
    spread = type(model).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path
    )
    assert any(weight.is_meta for weight in spread.parameters())
    methods = [
        *map(made, LEADERS),
        ar.EnAR(attend=ar.Attend("saliency")),
        ar.AttnReal([0.3]),
        ar.Anchored(0.3),
    ]
    for method in methods:
        assert_same(run(spread, method), run(model, method))
    assert torch.equal(*(run(one, ar.OPERA(), **UNSCORED).sequences for one in (spread, model)))


def test_a_pipeline():
    model, processor = model_of("llava"), processor_of("llava")
    pipe = transformers.pipeline(
        "image-text-to-text", model=model, processor=processor, device=DEVICE
    )
    text, photo = "w9 <image> w20 w21", picture(0)
    inputs = processor(text=text, images=photo, return_tensors="pt").to(DEVICE)
    stock = model.generate(**inputs, max_new_tokens=12)[0, -12:]
    for method in (ar.VCD(), ar.RITUAL(), ar.DoLa(), ar.OPERA()):
        with ar.apply(model, method, processor=processor):
            options = {"max_new_tokens": 12, "do_sample": False, "images": [photo]}
            expected = model.generate(**inputs, **options)[0, -12:]
            [answer] = pipe(photo, text=text, generate_kwargs=options, return_full_text=False)
        assert answer["generated_text"].split() == processor.decode(expected).split()
        assert not torch.equal(expected, stock)


class Collector:
    def __init__(self, gate=None):
        self.tokens, self.gate, self.has_begun = [], gate, threading.Event()

    def put(self, tokens):
        self.has_begun.set()
        assert self.gate is None or self.gate.wait(60)
        self.tokens.append(tokens)

    def end(self):
        pass


@pytest.mark.parametrize("when", ["begun", "bound", "looked up later"])
@pytest.mark.parametrize(
    "method",
    [ar.RITUAL(), ar.VCD(), ar.DoLa(), ar.AttnReal(0.1)],
    ids=lambda one: type(one).__name__,
)
def test_a_thread_started_in_the_block_gets_the_method_outside_it(method, when):
    model, inputs, is_outside = build("llava"), prompt("llava", [ONE]), threading.Event()
    attributes, stock = set(vars(model)), model.generate(**inputs, max_new_tokens=12)
    expected = run(model, method, max_new_tokens=12).sequences
    assert not torch.equal(expected, stock)
    streamer = Collector(is_outside)

    def work(generate):
        assert when == "begun" or is_outside.wait(60)
        (model.generate if when == "looked up later" else generate)(
            **inputs, images=images_of("llava", [ONE]), max_new_tokens=12, streamer=streamer
        )

    with ar.apply(model, method, processor=processor_of("llava")):
        thread = threading.Thread(target=work, args=[model.generate])
        thread.start()
        assert when != "begun" or streamer.has_begun.wait(60)
    if when != "begun":
        assert torch.equal(model.generate(**inputs, max_new_tokens=12), stock)
    is_outside.set()
    assert streamer.has_begun.wait(60)
    assert torch.equal(model.generate(**inputs, max_new_tokens=12), stock)  # this waits its turn
    thread.join()
    assert torch.equal(torch.cat(streamer.tokens[1:]), expected[0, 23:].cpu())
    assert set(vars(model)) == attributes


def test_a_pools_worker_has_the_method_only_for_jobs_that_took_it_along():
    model, inputs = build("llava"), {**prompt("llava", [ONE]), "max_new_tokens": 12}
    stock = model.generate(**inputs)
    with ThreadPoolExecutor(1) as pool:
        with ar.apply(model, ar.AttnReal(0.1)):
            pool.submit(int).result()
            generate = model.generate
        assert torch.equal(pool.submit(lambda: model.generate(**inputs)).result(), stock)
        assert not torch.equal(pool.submit(generate, **inputs).result(), stock)


def test_sweeps_in_two_threads_take_turns():
    model, inputs = build("llava"), prompt("llava", [ONE])

    def work(alphas):
        return ar.sweep(model, list(map(ar.AttnReal, alphas)), **inputs, max_new_tokens=8)

    jobs = [(0.1, 0.9), (1.0, 0.5, 0.2)] * 4
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(work, jobs))
    assert all(torch.equal(found, work(job)) for found, job in zip(together, jobs, strict=True))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_an_applied_model_keeps_the_method(duplicate):
    model, inputs = build("llava"), prompt("llava", [ONE])
    options = {"max_new_tokens": 6, **SCORED}
    with ar.apply(model, ar.DoLa(), ar.AttnReal(0.3)):
        twin = duplicate(model)  # a stock LLaVA that has run cannot be pickled either
        expected = model.generate(**inputs, **options)
    stock = model.generate(**inputs, **options)
    with twin.attnreal:
        assert_same(twin.generate(**inputs, **options), expected)
    assert_same(twin.generate(**inputs, **options), stock)


def test_noise_and_transforms_belong_to_the_picture():
    one, other = torch.randn(2, 3, 8, 8)
    noise = [ar.VCD(noise_step=999).noised(pixels) for pixels in (one, other, one)]
    assert torch.equal(noise[0], noise[2]) and (noise[0] - noise[1]).std() > 1
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.random, "fork_rng")
        state = torch.get_rng_state()
        pictures = [ar.RITUAL(seed=seed).transformed(picture(0)) for seed in range(40)]
    assert torch.equal(torch.get_rng_state(), state)
    assert {one.size for one in pictures} == {(40, 24)} and len(
        {one.tobytes() for one in pictures}
    ) > 20


def test_the_prior_is_loaded_beside_the_model(monkeypatch):
    asked = []

    def load(name, device):
        asked.append(device)
        raise OSError("enough")

    monkeypatch.setattr(diffusion, "_load", load)
    monkeypatch.setattr(ar.hf.request.Request, "device", torch.device("cuda", 5))
    methods = [ar.EnAR(), ar.DeGF(), ar.EnAR(envision=ar.Envision(device="cpu"))]
    for method in methods:
        with pytest.raises(OSError, match="enough"):
            generate("llava", [ONE], method)
    assert list(map(str, asked)) == ["cuda:5", "cuda:5", "cpu"]


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_float16_is_only_for_models_saved_in_it(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: False)
    chosen = [
        vlm.safe_dtype(torch.device(device), saved)
        for saved in (torch.bfloat16, torch.float16, None)
    ]
    assert chosen == ["float32", "float16", "float32"]


def test_the_trace_drops_a_step_that_generation_undid():
    """As transformers' deferred stop check does, on MPS and in compiled steps on a GPU."""
    model = model_of("llava")

    def undoing(model, input_ids, logits_processor, stopping_criteria, generation_config, **given):
        loop = type(model)._sample
        return loop(
            model, input_ids, logits_processor, stopping_criteria, generation_config, **given
        )[:, :-1]

    with ar.apply(model, ar.AttnReal(0.3), trace=True) as handle:
        model.generate(**prompt("llava", [ONE]), max_new_tokens=6, custom_generate=undoing)
    assert len(handle.trace.moved) == 5
