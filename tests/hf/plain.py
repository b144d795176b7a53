"""The methods done the slow way: uncached passes of one row, with float64 reference attention.

Nothing here uses the package's own transformers code.
"""

import contextlib

import torch
from torch.testing import assert_close

import attnreal_triton as ar

from .families import IMAGE, VIDEO, transformers

SCORED = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
UNSCORED = {"output_logits": False, "output_scores": False}
_now = {}
states = {}  # each layer's keys and values in the latest pass


def _attention(module, query, key, value, mask, scaling=None, softcap=None, s_aux=None, **_):
    roles, acts = _now["roles"], _now["layers"] is None or module.layer_idx in _now["layers"]
    if _now["hidden"] is not None:
        tokens, first_row, first_pass = _now["hidden"]
        key[:, :, :first_row], value[:, :, :first_row] = (
            part[:, :, :first_row] for part in first_pass[module.layer_idx]
        )
        mask = mask.clone()
        mask[:, :, first_row:, : tokens.shape[1]] &= ~tokens[:, None, None]

    states[module.layer_idx] = key, value

    def attend(boost, value=value):
        return ar.scaled_dot_product_attention(
            query.double(),
            key.double(),
            value.double(),
            mask,
            scale=scaling,
            enable_gqa=True,
            layout=ar.TokenLayout(roles),
            alpha=_now["alpha"] if acts else 1.0,
            backend="reference",
            threshold=_now["threshold"],
            softcap=softcap or 0,
            sink_logits=s_aux,
            visual_boost=boost,
        )

    keys = torch.eye(key.shape[2], device=key.device).expand(*key.shape[:2], -1, -1)
    _now["weights"] = lambda: attend(0, keys)
    out, last_prompt_row = attend(0), roles.shape[1] - 1
    if _now["boost"] and module.layer_idx >= 2:
        out[:, :, last_prompt_row:] = attend(_now["boost"])[:, :, last_prompt_row:]
    return out.to(query.dtype).transpose(1, 2), None


def last_weights():
    """`[batch, heads, queries, keys]`, of the last layer in the latest pass."""
    return _now["weights"]()


def _dense_mask(**options):
    return transformers.masking_utils.sdpa_mask(**{**options, "allow_is_causal_skip": False})


transformers.AttentionInterface.register("float64", _attention)
transformers.AttentionMaskInterface.register("float64", _dense_mask)


def roles_of(ids, visual=(IMAGE, VIDEO)):
    is_visual = torch.isin(ids, torch.tensor(visual, device=ids.device))
    return torch.where(is_visual, ar.Role.VISUAL, ar.Role.TEXT)


@contextlib.contextmanager
def float64_attention(model, roles, alpha=1.0, threshold=1.0, layers=None, boost=0, hidden=None):
    config = model.config.get_text_config()
    before = config._attn_implementation
    _now.update(
        roles=roles, alpha=alpha, threshold=threshold, layers=layers, boost=boost, hidden=hidden
    )
    config._attn_implementation_internal = "float64"
    try:
        with torch.no_grad():
            yield
    finally:
        config._attn_implementation_internal = before


def extended(inputs, new_tokens):
    """The inputs of one unpadded row, followed by `new_tokens`."""
    count, whole = len(new_tokens), dict(inputs)
    whole["input_ids"] = torch.cat([inputs["input_ids"], new_tokens[None]], 1)
    whole["attention_mask"] = torch.ones_like(whole["input_ids"])
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:  # in PaliGemma, whose prompt is all 0, 1 marks the answer
            is_answer = (
                name == "token_type_ids" and not inputs[name].any() and "pixel_values" in inputs
            )
            whole[name] = torch.nn.functional.pad(inputs[name], (0, count), value=int(is_answer))
    return whole


def logits(model, inputs, new_tokens, roles=None, **settings):
    """`[len(new_tokens), vocabulary]`: the logits that should have produced `new_tokens`."""
    whole = extended(inputs, new_tokens[:-1])
    if model.config.model_type == "paligemma":
        whole["token_type_ids"][:, inputs["input_ids"].shape[1] :] = 1
    roles = roles_of(inputs["input_ids"]) if roles is None else roles
    with float64_attention(model, roles, **settings):
        return model(**whole, use_cache=False).logits[0, -len(new_tokens) :]


def per_sequence(output, field="logits"):
    """(new tokens, their logits) for each returned sequence, following beams back."""
    steps = torch.stack(getattr(output, field))
    for row, sequence in enumerate(output.sequences):
        beams = output.beam_indices[row].long() if hasattr(output, "beam_indices") else row
        yield sequence[-len(steps) :], steps[torch.arange(len(steps)), beams]


def assert_matches(model, output, rows, **settings):
    """`rows` holds each prompt's inputs alone; the output may have several sequences for each."""
    copies = len(output.sequences) // len(rows)
    for index, (tokens, found) in enumerate(per_sequence(output)):
        inputs = rows[index // copies]
        assert_close(found, logits(model, inputs, tokens, **settings), atol=2e-4, rtol=1e-4)
        if index == 0 and settings.get("alpha", 1) != 1:
            unchanged = logits(model, inputs, tokens, **{**settings, "alpha": 1.0})
            assert (found - unchanged).abs().max() > 0.01, "the method made no difference"


def compiling(model, cache, max_new_tokens):
    """(the graphs that get compiled, the options that make `generate` compile its steps)."""
    graphs = []

    def count(graph, example):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=count, mode=None)
    config._compile_all_devices = True
    model.generation_config.disable_compile = False
    model.get_compiled_call = lambda _: torch.compile(model.__call__, fullgraph=True, backend=count)
    torch._dynamo.reset()
    options = {"cache_implementation": "static"}
    if cache == "ours":
        options = {"past_key_values": ar.PromptCache(model.config, max_new_tokens)}
    return graphs, {"compile_config": config, **options}
