"""Counting what the decode kernel loads, element by element, under the interpreter."""

import numpy
import pytest
import torch

from ..oracle import DEVICE, check, image_layout, inputs

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter shows each load")


@pytest.fixture
def reads(monkeypatch):
    """reads(tensor) tells how often each of its elements was loaded."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    load, addresses = interpreter.InterpreterBuilder.create_masked_load, []

    def recorded(self, pointers, mask, *args, **kwargs):
        addresses.append(pointers.data[mask.data].astype(numpy.int64))
        return load(self, pointers, mask, *args, **kwargs)

    def counts(tensor):
        index = (numpy.concatenate(addresses) - tensor.data_ptr()) // tensor.element_size()
        index = index[(index >= 0) & (index < tensor.numel())]
        return torch.from_numpy(numpy.bincount(index, minlength=tensor.numel())).view(tensor.shape)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", recorded)
    return counts


@pytest.mark.parametrize(("keys", "launch_count"), [(300, 1), (1200, 2)])
def test_each_element_is_read_once(reads, launches, keys, launch_count):
    q, k, v = inputs(1, 14, 2, keys=keys, dim=64, dtype=torch.float16)
    check(q, k, v, layout=image_layout(200), alpha=0, backend="triton")
    assert (reads(k) == 1).all() and (reads(v) == 1).all()
    assert len(launches[0].launches) == launch_count


def test_hidden_keys_are_not_read(reads):
    q, k, v = inputs(1, dtype=torch.float16)
    hidden = torch.rand(1, 100) < 0.3
    check(q, k, v, layout=image_layout().hide(hidden), backend="triton")
    expected = torch.nn.functional.pad(~hidden, (0, 50), value=True).view(1, 1, 150, 1)
    assert (reads(k) == expected).all() and (reads(v) == expected).all()


def test_five_beams_read_their_prompt_once(reads):
    q, k, v = inputs(5, 8, 2, keys=64, dtype=torch.float16)
    prefix = inputs(1, keys=624, dtype=torch.float16)[1:]
    check(q, k, v, layout=image_layout(624), prefix=prefix, alpha=0, backend="triton")
    counts = [reads(tensor) for tensor in (*prefix, k, v)]
    assert all((count == 1).all() for count in counts)
    expanded = 2 * 5 * 2 * (624 + 64) * 32
    assert expanded / sum(count.sum() for count in counts) > 3.6
