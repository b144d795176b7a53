"""Judging a backend against the float64 reference."""

import itertools
from unittest import mock

import torch

import attnreal_triton as ar
from attnreal_triton import reference
from attnreal_triton.ops import dispatch, eager, recent
from attnreal_triton.ops.call import per_row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
H, T, V, O = ar.Role  # noqa: E741


def inputs(batch=2, heads=4, kv_heads=2, queries=1, keys=150, dim=32, value_dim=None, dtype=None):
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)]
    return [torch.randn(batch, *shape).to(DEVICE, dtype or torch.float32) for shape in shapes]


def image_layout(prompt=100):
    return ar.TokenLayout.from_spans((prompt // 10, prompt - prompt // 10), prompt)


def attend(*args, **kwargs):
    return ar.scaled_dot_product_attention(*args, **{"enable_gqa": True, "alpha": 0.5, **kwargs})


def call_of(*args, **kwargs):
    """The checked call that the public function would run."""
    calls = []

    def plan(call, _):
        calls.append(call)
        return lambda layer: None

    with mock.patch.object(dispatch, "plan", plan), mock.patch.object(recent, "_latest"):
        attend(*args, **kwargs)
    return calls[0]


def check(*args, backend, moves=True, **kwargs):
    """Run `backend` and compare; `moves` demands that the reallocation matters."""
    out = attend(*args, backend=backend, **kwargs)
    assert_right(out, call_of(*args, **kwargs), moves)
    return out


def assert_right(out, call, moves=True):
    """Allow twice eager's error. A key within rounding of the threshold may fall either way."""
    call = call.unshared()
    dtype = call.query.dtype
    exact = call._replace(
        **{name: getattr(call, name).double() for name in ("query", "key", "value")}
    )
    found = eager.weights(exact, 0, call.query.shape[2])
    keys = found.before.shape[3]
    unused = ~call.keys_in_use(keys)[1].mT
    key, value = (tensor[:, :, :keys].masked_fill(unused, 0) for tensor in (call.key, call.value))

    def result(weights, sinks):
        weights = reference.reallocate(
            weights, found.roles, found.visible, per_row(call.alpha), sinks
        )
        return eager.grouped_matmul(weights.to(value.dtype), value).double()

    scores = eager.grouped_matmul(call.query, key.mT) * call.scale
    bias = call.visibility(~unused.mT, 0, call.query.shape[2])[1]
    scores = reference.adjust_scores(scores, found.roles, bias, call.softcap, call.visual_boost)
    in_dtype = result(
        reference.softmax(scores.float(), found.visible, call.sink_logits), found.sinks
    )
    value = value.double()
    expected = result(found.before, found.sinks)
    # With few elements eager can be exact by luck; no result is better than its last digit.
    last_digit = torch.finfo(dtype).eps * expected.abs().max()
    tolerance = 2 * max((in_dtype - expected).abs().max(), last_digit)

    assert out.dtype == dtype and out.shape == expected.shape
    error = (out.double() - expected).abs().amax(-1)
    threshold = per_row(call.threshold)
    lenient, strict = (
        reference.find_sinks(found.before, found.roles, found.visible, threshold * factor)
        for factor in (1 - 5e-6, 1 + 5e-6)
    )
    for row in map(tuple, (~(error <= tolerance)).nonzero().tolist()):
        doubtful = (lenient & ~strict)[row].nonzero().flatten()[:6]
        for choice in itertools.product([False, True], repeat=len(doubtful)):
            sinks = found.sinks.clone()
            sinks[row][doubtful] = torch.tensor(choice, dtype=torch.bool, device=sinks.device)
            error[row] = min(error[row], (out[row] - result(found.before, sinks)[row]).abs().max())
        assert error[row] <= tolerance, f"row {row} is off by {error[row]}, over {tolerance}"
    if moves:
        plain = result(found.before, torch.zeros_like(found.sinks))
        factor = 4 if dtype == torch.bfloat16 else 20
        assert (plain - expected).abs().max() > factor * tolerance, "the inputs hold no real sinks"
