"""The public function: drop-in behaviour, errors, gradients, the op and compilation."""

import math
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import attnreal_triton as ar
from attnreal_triton.ops import choice, library, plain

from ..oracle import DEVICE, H, O, T, V, assert_right, attend, call_of, check, image_layout, inputs

SDPA = F.scaled_dot_product_attention
PLAIN = {
    "top left": ([(2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 16)], {"is_causal": True}),
    "upper left": ([(1, 2, 5, 16)] + [(1, 2, 9, 16)] * 2, {"attn_mask": causal_upper_left(5, 9)}),
    "lower right": ([(1, 2, 5, 16)] + [(1, 2, 9, 16)] * 2, {"attn_mask": causal_lower_right(5, 9)}),
    "two dims": ([(5, 16), (9, 16), (9, 8)], {"scale": 0.3}),
    "three dims": ([(3, 5, 16), (1, 9, 16), (3, 9, 16)], {}),
    "five dims": (
        [(2, 3, 2, 5, 16), (1, 3, 2, 9, 16), (2, 1, 2, 9, 16)],
        {"attn_mask": torch.rand(2, 1, 1, 5, 9, device=DEVICE)},
    ),
    "broadcast": ([(1, 4, 5, 16), (2, 1, 9, 16), (2, 4, 9, 24)], {}),
    "uneven gqa": ([(2, 6, 5, 16), (2, 2, 9, 16), (2, 3, 9, 16)], {"enable_gqa": True}),
}


@pytest.mark.parametrize("case", PLAIN)
def test_without_a_layout_it_is_torchs_function(backend, case):
    shapes, options = PLAIN[case]
    tensors = [torch.randn(shape, device=DEVICE) for shape in shapes]
    expected = F.scaled_dot_product_attention(*tensors, **options)
    assert torch.equal(ar.scaled_dot_product_attention(*tensors, **options), expected)
    for name in (backend, "reference"):
        assert_close(ar.scaled_dot_product_attention(*tensors, **options, backend=name), expected)


def test_without_a_layout_dropout_and_gradients_are_torchs():
    q, k, v = (tensor.requires_grad_() for tensor in inputs(kv_heads=4, queries=5))
    results = []
    for function in (F.scaled_dot_product_attention, ar.scaled_dot_product_attention):
        torch.manual_seed(1)
        out = function(q, k, v, dropout_p=0.5)
        results.append((out, *torch.autograd.grad(out.square().sum(), (q, k, v))))
    assert_close(*results)


def test_auto_hands_plain_prefill_to_torch(launches):
    q, k, v = inputs(queries=100, keys=100, dtype=torch.float16)
    out = attend(q, k, v, is_causal=True, layout=image_layout())
    assert torch.equal(
        out, F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )
    assert not launches


def test_auto_uses_the_devices_kernel(request):
    runs = request.getfixturevalue("launches" if DEVICE == "cuda" else "cpu_runs")
    check(*inputs(), layout=image_layout(), backend="auto")
    assert len(runs) == 1


@pytest.mark.parametrize("case", ["square", "draft", "hidden", "bias", "lengths", "no sinks"])
def test_sdpa_takes_the_plain_rows_where_no_kernel_is_faster(case, monkeypatch):
    queries, calls = 300 if case == "square" else 260, []
    q, k, v = inputs(queries=queries, keys=300)
    layout, options = image_layout(200), {"attn_mask": causal_lower_right(queries, 300)}
    if case in ("hidden", "no sinks"):
        k[:, :, :50] = v[:, :, :50] = math.nan
        layout = layout.hide(torch.arange(200)[None] < 50)
    if case == "bias":
        q, options = inputs(queries=300)[0], {"attn_mask": torch.randn(300), "is_causal": True}
    if case == "lengths":
        options["key_lengths"] = torch.tensor([300, 170])
    monkeypatch.setattr(choice, "_HAS_WIDE_VECTORS", False)
    monkeypatch.setattr(plain, "sdpa", lambda *a, **k: calls.append(a[0].shape[2]) or SDPA(*a, **k))
    moves = case != "no sinks"
    tensors = [tensor.cpu() for tensor in (q, k, v)]
    check(*tensors, layout=layout, alpha=0 if moves else 1, backend="auto", moves=moves, **options)
    assert sum(calls) == {"square": 200, "bias": 200, "no sinks": 260}.get(case, 160)


@pytest.mark.parametrize("shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
@pytest.mark.parametrize("name", ["auto", "torch", "triton", "cpu", "reference"])
def test_empty_inputs(shape, name):
    q, k, v = inputs(**shape)
    assert torch.equal(attend(q, k, v, layout=image_layout(), backend=name), torch.zeros_like(q))


def test_gradients_hold_the_sinks_constant():
    q, k, v = (tensor.double().requires_grad_() for tensor in inputs(1, 2, 1, 3, 9, 4))
    bias = torch.randn(3, 9, dtype=torch.float64, device=DEVICE, requires_grad=True)
    alpha = torch.tensor([0.3], dtype=torch.float64, device=DEVICE, requires_grad=True)
    layout = ar.TokenLayout(torch.tensor([[T, V, H, V]]))

    def function(q, k, v, bias, alpha):
        return attend(q, k, v, bias, layout=layout, alpha=alpha)

    assert torch.autograd.gradcheck(function, (q, k, v, bias, alpha), fast_mode=True)
    assert torch.autograd.grad(function(q, k, v, bias, alpha).sum(), alpha)[0].abs() > 1e-3


def test_gradients_over_several_blocks_with_poison_and_blind_rows():
    q, k, v = inputs(queries=300, keys=300)
    k[:, :, :3] = v[:, :, :3] = math.nan
    layout = image_layout().hide(torch.arange(100)[None] < 3)
    tensors = [tensor.requires_grad_() for tensor in (q, k, v)]
    gradients = [
        torch.autograd.grad(
            attend(*tensors, is_causal=True, layout=layout, backend=name).square().sum(), tensors
        )
        for name in ("auto", "reference")
    ]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dropout_drops_the_reallocated_weights():
    q, k, _ = inputs(queries=4)
    identity = torch.eye(150, device=DEVICE).expand(2, 2, -1, -1)
    full, dropped = (attend(q, k, identity, dropout_p=p, layout=image_layout()) for p in (0, 0.25))
    assert_close(dropped[dropped > 0], full[dropped > 0] / 0.75)
    assert 0.2 < (dropped == 0).float().mean() < 0.3


def test_autocast_casts_the_inputs_but_not_the_scores():
    q, k, v = inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = attend(q, k, v.bfloat16(), layout=image_layout())
    assert torch.equal(out, attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), layout=image_layout()))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.size = max(self.size, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("gradients", [False, True])
def test_memory_is_linear_in_the_length(gradients):
    from attnreal_triton.ops import torch_path

    def largest(length):
        q, k, v = inputs(1, 2, 1, length, length, 8)
        call = call_of(q.requires_grad_(gradients), k, v, is_causal=True, layout=image_layout(128))
        kept = {}

        def keep(tensor):
            kept[tensor.data_ptr()] = tensor.numel()
            return tensor

        with LargestTensor() as mode, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            torch_path.attend(call)
        return mode.size + 4 * sum(kept.values())

    assert largest(2560) <= 10 * largest(256)


BAD_CALLS = [
    ({"alpha": 1.5}, "alpha must be between 0 and 1"),
    ({"alpha": -0.1}, "alpha must be between 0 and 1"),
    ({"alpha": math.nan}, "alpha must be between 0 and 1"),
    ({"alpha": "0.5"}, "alpha must be a number"),
    ({"alpha": torch.tensor([0.5, 2.0])}, "alpha must be between 0 and 1"),
    ({"alpha": torch.rand(3)}, "one value for each of the 2 sequences"),
    ({"threshold": -1}, "threshold must be 0 or more"),
    ({"threshold": math.nan}, "threshold must be 0 or more"),
    ({"layout": None}, "alpha other than 1 needs a layout"),
    ({"layout": None, "alpha": torch.tensor([1, 0.5])}, "alpha other than 1 needs a layout"),
    ({"layout": None, "alpha": 1, "visual_boost": 1}, "visual_boost needs a layout"),
    ({"layout": torch.ones(1, 5)}, "layout must be a TokenLayout"),
    ({"layout": ar.TokenLayout(torch.ones(3, 5).long())}, "layout has 3 rows but the batch has 2"),
    ({"backend": "cuda"}, "unknown backend 'cuda'"),
    ({"backend": "triton", "dropout_p": 0.1}, "cannot run with gradients or dropout"),
    ({"backend": "cpu", "dropout_p": 0.1}, "backend='cpu' cannot run with"),
    ({"visual_boost": math.inf}, "visual_boost must be between"),
    ({"prefix": (inputs()[1], None)}, "prefix must be a pair"),
    ({"dropout_p": 2}, "dropout_p must be between"),
    ({"enable_gqa": False}, "enable_gqa=True"),
    ({"attn_mask": torch.ones(7, device=DEVICE)}, "must broadcast"),
    ({"attn_mask": torch.ones(150).long()}, "attn_mask must be bool"),
    ({"attn_mask": causal_lower_right(2, 3)}, "made for 1 queries and 150 keys"),
    ({"softcap": -1}, "softcap must be 0 or more"),
    ({"key_lengths": torch.ones(2)}, "key_lengths must be an int32"),
    ({"prefix": inputs(batch=3)[1:]}, "prompts that divides 2"),
    ({"sink_logits": torch.ones(3)}, "one per head"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_CALLS)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attend(*inputs(), **{"layout": image_layout(), **arguments})


@pytest.mark.parametrize(
    ("shape", "message"), [({"dtype": torch.float64}, "float64"), ({"dim": 257}, "above 256")]
)
def test_what_the_kernel_cannot_take_goes_to_torch_or_raises(shape, message):
    q, k, v = inputs(**shape)
    assert_close(
        *(attend(q, k, v, layout=image_layout(), backend=b) for b in ("auto", "reference"))
    )
    with pytest.raises(ValueError, match=message):
        attend(q, k, v, layout=image_layout(), backend="triton")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ar.TokenLayout(torch.tensor([[1, 4]])), "unknown role 4"),
        (lambda: ar.TokenLayout(torch.tensor([[-1]])), "unknown role -1"),
        (lambda: ar.TokenLayout(torch.ones(1, 3)), "integer tensor"),
        (lambda: ar.TokenLayout([[1, 2]]), "integer tensor"),
        (lambda: ar.TokenLayout(torch.tensor([1, 2])), "batch or 1"),
        (lambda: ar.TokenLayout.from_spans((5, 11), 10), "outside the prompt"),
        (lambda: ar.TokenLayout.from_spans([(0, 2), (7, 3)], 10), "outside the prompt"),
        (lambda: ar.TokenLayout.from_spans((5, 1), 2**24), "outside the prompt"),
        (lambda: ar.TokenLayout.from_spans((5, 1), 2 * 10**8), "from 0 to 16,777,216"),
        (lambda: ar.TokenLayout.from_spans((1.5, 3), 10), "two whole numbers"),
        (lambda: ar.TokenLayout.from_spans(3, 10), "two whole numbers"),
        (lambda: image_layout().hide(torch.ones(1, 100)), "bool tensor"),
        (lambda: image_layout().hide(torch.ones(1, 99).bool()), "batch or 1, 100"),
    ],
)
def test_bad_layouts(build, message):
    with LargestTensor() as mode, pytest.raises((ValueError, TypeError), match=message):
        build()
    assert mode.size < 10_000


@pytest.mark.parametrize("convert", [numpy.array, torch.tensor, list])
def test_spans_may_hold_any_kind_of_whole_number(convert):
    start, end, length = convert([1, 3, 4])
    for visual in ((start, end), [(start, end)], convert([1, 3]), convert([[1, 3]])):
        assert ar.TokenLayout.from_spans(visual, length).roles.tolist() == [[T, V, V, T]]


@pytest.mark.parametrize("mode", ["plain", "inference", "numpy", "compiled"])
def test_an_edit_to_the_roles_reaches_every_backend(backend, mode):
    q, k, v = inputs()
    layout, roles = image_layout(), image_layout().roles
    roles[0, 2:6], roles[0, 30:50], roles[0, 60:] = V, H, O

    def function():
        return attend(q, k, v, layout=layout, backend=backend)

    if mode == "compiled":
        function = torch.compile(function, fullgraph=True, backend="eager")
    with torch.inference_mode(mode == "inference"):
        function()
        if mode == "numpy":
            layout.roles.numpy()[:] = roles.numpy()
        else:
            layout.roles[:] = roles
        assert_right(function(), call_of(q, k, v, layout=ar.TokenLayout(roles)))
    layout.roles[0, 0] = 7
    with pytest.raises(ValueError, match="unknown role 7"):
        attend(q, k, v, layout=layout, backend=backend)


def test_layouts_share_no_roles():
    roles = torch.tensor([[T, V, V]], dtype=torch.int32)
    layout = ar.TokenLayout(roles)
    roles[0, 0] = V
    hidden = layout.hide(torch.tensor([[False, True, False], [False, False, False]]))
    assert layout.roles.tolist() == [[T, V, V]]
    assert hidden.roles.tolist() == [[T, H, V], [T, V, V]]


@pytest.mark.parametrize("queries", [1, 40])
def test_opcheck(backend, queries):
    q, k, v = inputs(queries=queries, value_dim=16)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    call = call_of(q, k, v, layout=image_layout(), alpha=torch.rand(2, device=DEVICE))
    torch.library.opcheck(library.attention_op, library.op_arguments(call, backend))


def test_it_compiles_whole_and_once_for_growing_lengths(backend):
    layout, graphs = image_layout().to(DEVICE), []

    def count(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    def function(q, k, v):
        return attend(q, k, v, layout=layout, backend=backend) * 2

    torch._dynamo.reset()
    compiled = torch.compile(function, fullgraph=True, backend=count)
    for keys in range(120, 125):
        tensors = inputs(keys=keys)
        assert_close(compiled(*tensors), function(*tensors))
    assert len(graphs) == 2  # the first length, then any length
    assert "attnreal.attention" in graphs[1].code


def test_it_compiles_with_inductor_and_a_layout_built_inside():
    def function(q, k, v, roles):
        return attend(q, k, v, is_causal=True, layout=ar.TokenLayout(roles))

    arguments = (*inputs(queries=150), image_layout().roles.to(DEVICE))
    assert_close(torch.compile(function, fullgraph=True)(*arguments), function(*arguments))


def test_flops_are_counted_without_data():
    q, k, v = (tensor.to("meta") for tensor in inputs(batch=1))
    with FlopCounterMode(display=False) as counter:
        attend(q, k, v, layout=image_layout())
    assert counter.get_total_flops() == 4 * 2 * (150 * 64 + 80 * 32)


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, torch; before = set(sys.modules); import attnreal_triton;"
        "heavy = {'transformers', 'diffusers', 'triton', 'numba'};"
        "print(sorted(heavy & (set(sys.modules) - before)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
