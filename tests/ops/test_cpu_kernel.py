"""What is particular to the CPU kernel: threads, processes, builds and the edges of memory."""

import ctypes
import mmap
import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import attnreal_triton as ar

from ..oracle import DEVICE, DTYPES, assert_right, attend, call_of, check, image_layout, inputs

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the inputs are on a GPU")
CALL = """
import torch, attnreal_triton as ar
def call(keys, heads=2, queries=1, **options):
    q, k = torch.randn(1, heads, queries, 8), torch.randn(1, 1, keys, 8)
    layout = ar.TokenLayout.from_spans((0, 4), 5)
    return ar.scaled_dot_product_attention(q, k, k, layout=layout, alpha=0.5, **options)
"""


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def python(code, **environment):
    command = [sys.executable, "-c", CALL + code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def division(plan):
    from attnreal_triton.ops.cpu_kernel.arguments import RECORD

    [record] = pytest.importorskip("numpy").frombuffer(plan.record, RECORD)
    return record["threads"], record["splits"]


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_head_is_split_over_torchs_threads(count, dtype, threads, cpu_runs, poisoned_memory):
    threads(count)
    q, k, v = inputs(1, 7, 1, keys=3000, dim=128, dtype=dtype)
    settings = {"layout": image_layout(900), "alpha": 0, "backend": "cpu"}
    first = check(q, k, v, **settings)
    assert division(cpu_runs[0]) == (count, count)
    assert all(torch.equal(attend(q, k, v, **settings), first) for _ in range(20))


@pytest.mark.parametrize("seed", range(30))
def test_every_feature_under_every_division(seed, threads, cpu_runs, poisoned_memory, monkeypatch):
    from attnreal_triton.ops.cpu_kernel import launch

    def draw(*options):
        return options[torch.randint(len(options), ())]

    torch.manual_seed(seed)
    threads(draw(2, 3, 7))
    monkeypatch.setattr(launch, "THREAD_COST", 1)
    monkeypatch.setattr(launch, "SPLIT_COST", 0)
    monkeypatch.setattr(launch, "RUN_BYTES", draw(128, 4096))
    copies, queries, shared, own = draw(1, 2, 5), draw(1, 1, 3, 20), draw(0, 70, 200), draw(30, 260)
    batch, keys, dtype = 2 * copies, shared + own, draw(torch.float16, torch.bfloat16)
    q, k, v = inputs(batch, 3 * draw(1, 3), 3, queries, own, dtype=dtype)
    k, v = draw((k, v), [one.transpose(1, 2).contiguous().transpose(1, 2) for one in (k, v)])
    mask = draw(None, causal_lower_right(queries, keys), torch.randn(batch, 1, queries, keys))
    check(
        q, k, v, mask,
        layout=image_layout(150).hide(torch.rand(draw(1, batch), 150) < draw(0, 0.3, 1)),
        prefix=inputs(2, kv_heads=3, keys=shared, dtype=dtype)[1:],
        key_lengths=draw(None, torch.randint(keys + 1, (batch,))),
        sink_logits=draw(None, torch.randn(q.shape[1])), softcap=draw(0, 2),
        alpha=torch.rand(batch), backend="cpu", moves=False,
    )  # fmt: skip
    assert cpu_runs


def test_nan_in_a_visible_key_shows_in_the_result(cpu_runs):
    q, k, v = inputs()
    k[0, 0, 7, 3] = torch.nan
    out = attend(q, k, v, layout=image_layout(), backend="cpu")
    assert out.isnan().all(-1).flatten().tolist() == [True] * 2 + [False] * 6


def test_two_python_threads(threads, cpu_runs):
    threads(2)
    layout, cases = image_layout(), [inputs(1, 4, 1, keys=4000, dim=64) for _ in range(2)]
    expected = [check(*case, layout=layout, backend="cpu") for case in cases]

    def repeat(index):
        outs = [attend(*cases[index], layout=layout, backend="cpu") for _ in range(200)]
        return all(torch.allclose(out, expected[index], atol=1e-6) for out in outs)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(repeat, range(2)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork(threads, cpu_runs):
    threads(2)
    case, layout = inputs(1, 4, 1, keys=4000, dim=64), image_layout()
    expected = check(*case, layout=layout, backend="cpu")
    assert division(cpu_runs[0])[0] == 2  # so the parent's pool is running

    def child():
        found = attend(*case, layout=layout, backend="cpu")
        os._exit(not torch.allclose(found, expected, atol=1e-6))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def fenced(tensor, forbidden=()):
    """A copy that ends where unreadable memory starts. So are the `forbidden` pages of it."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(
        memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes
    )
    copy.copy_(tensor.flatten())
    start = copy.data_ptr() + tensor.nbytes - size
    for page in (*forbidden, size // mmap.PAGESIZE):
        address = ctypes.c_void_p(start + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_past_a_tensor_is_read(dtype, cpu_runs):
    q, k, v = inputs(1, dim=20, dtype=dtype)
    mask, layout = torch.randn(150), image_layout()
    out = attend(*map(fenced, (q, k, v, mask)), layout=layout, alpha=0, backend="cpu")
    assert_right(out, call_of(q, k, v, mask, layout=layout, alpha=0))


def test_hidden_keys_are_not_read_and_the_cache_is_not_copied(cpu_runs):
    keys_per_page = mmap.PAGESIZE // (64 * 4)
    q, k, v = inputs(1, 2, 1, keys=12 * keys_per_page, dim=64)
    page = torch.arange(8 * keys_per_page)[None] // keys_per_page
    layout = image_layout(8 * keys_per_page).hide((page == 0) | (page == 3))
    out = attend(q, fenced(k, (0, 3)), fenced(v, (0, 3)), layout=layout, backend="cpu")
    assert_right(out, call_of(q, k, v, layout=layout))


def test_it_is_cached_on_disk_and_no_length_compiles_again(cpu_runs):
    attend(*inputs(dim=8), layout=image_layout(), backend="cpu")
    done = python(
        "for keys in (6, 64, 999, 70_000): call(keys, keys % 9 + 1, keys % 5 + 1, backend='cpu')",
        NUMBA_DEBUG_CACHE="1",
    )
    assert done.stdout.count("data loaded") == 4 and "saved" not in done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_a_build_for_avx2_alone(tmp_path):
    code = """
import pytest, re
from attnreal_triton.ops.cpu_kernel import build
chosen = 'dtypes and cpu or head_dims and cpu and 80 or gqa and cpu or masks and cpu or one_head'
assert pytest.main(['-q', 'tests/ops', '-k', chosen, '-p', 'no:cacheprovider']) == 0
products = [build._product(name, 1, 128) for name in ('score', 'mix')]
for function in (*products, build._driver()[1]):
    code = function._library.get_asm_str()
    assert 'zmm' not in code and re.search('vfmadd.*ymm', code)
"""
    features = "+avx,+avx2,+fma,+f16c"
    python(
        code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path)
    )


@pytest.mark.parametrize(
    ("setup", "environment", "cause"),
    [
        ("import sys; sys.modules['numba'] = None", {}, "numba"),
        ("", {"NUMBA_DISABLE_JIT": "1"}, "NUMBA_DISABLE_JIT"),
        ("", {"NUMBA_CPU_NAME": "generic"}, "AVX2"),
    ],
)
def test_where_it_cannot_be_built_auto_warns_once(setup, environment, cause):
    if cause == "AVX2" and platform.machine() != "x86_64":
        pytest.skip("needs an x86 processor")
    code = f"""{setup}
import pytest, warnings
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for keys in (20, 21):
        outs = [(torch.manual_seed(0), call(keys, backend=name))[1] for name in ("auto", "torch")]
        assert torch.equal(*outs)
[warning] = warned
assert "cannot be built" in str(warning.message) and {cause!r} in str(warning.message)
with pytest.raises(RuntimeError, match={cause!r}):
    call(20, backend="cpu")
"""
    python(code, **environment)


def test_it_refuses_other_devices():
    q, k, v = (tensor.to("meta") for tensor in inputs())
    with pytest.raises(ValueError, match="cannot run with tensors on meta"):
        ar.scaled_dot_product_attention(q, k, v, enable_gqa=True, backend="cpu")
