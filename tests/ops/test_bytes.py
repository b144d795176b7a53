"""Counting what the decode kernel loads, element by element, under the interpreter."""

import numpy
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from ..oracle import DEVICE, check, image_layout, inputs

interpreter = pytest.importorskip("triton.runtime.interpreter")
counts = pytest.importorskip("bench.counts")
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter shows each load")


class Reads:
    """Every address that was loaded, by launch and program."""

    def __init__(self):
        self.launches = []

    def __call__(self, tensor):
        """How often each of its elements was loaded."""
        loads = [one for programs in self.launches for loads in programs for one in loads]
        found = numpy.bincount(self._within(tensor, loads), minlength=tensor.numel())
        return torch.from_numpy(found).view(tensor.shape)

    def serial_bytes(self, *tensors, launches=slice(None)):
        def size(loads):
            return sum(len(self._within(one, loads)) * one.element_size() for one in tensors)

        return sum(max(map(size, programs)) for programs in self.launches[launches])

    def _within(self, tensor, loads):
        index = (numpy.concatenate(loads) - tensor.data_ptr()) // tensor.element_size()
        return index[(index >= 0) & (index < tensor.numel())]


@pytest.fixture
def reads(monkeypatch):
    builder, seen = interpreter.InterpreterBuilder, Reads()
    load, start = builder.create_masked_load, builder.set_grid_idx

    def started(self, program, *others):
        seen.launches += [] if program else [[]]
        seen.launches[-1].append([])
        return start(self, program, *others)

    def recorded(self, pointers, mask, *args, **kwargs):
        seen.launches[-1][-1].append(pointers.data[mask.data].astype(numpy.int64))
        return load(self, pointers, mask, *args, **kwargs)

    monkeypatch.setattr(builder, "set_grid_idx", started)
    monkeypatch.setattr(builder, "create_masked_load", recorded)
    return seen


@pytest.mark.parametrize(("keys", "launch_count"), [(230, 1), (400, 2), (1200, 3)])
def test_each_element_is_read_once(reads, launches, keys, launch_count):
    q, k, v = inputs(1, 14, 2, keys=keys, dim=64, dtype=torch.float16)
    check(q, k, v, layout=image_layout(200), alpha=0, backend="triton")
    assert (reads(k) == 1).all() and (reads(v) == 1).all()
    assert len(launches[0].launches) == launch_count
    assert reads.serial_bytes(k, v) == counts.serial_bytes(launches[0])


def test_drafts_read_each_element_once(reads):
    q, k, v = inputs(1, 7, 1, 5, keys=1200, dim=64, dtype=torch.float16)
    check(q, k, v, causal_lower_right(5, 1200), layout=image_layout(1000), backend="triton")
    assert (reads(k) == 1).all() and (reads(v) == 1).all()


@pytest.mark.parametrize("knows_bounds", [True, False])
def test_a_roomy_cache_is_split_by_the_keys_that_it_holds(reads, knows_bounds):
    q, k, v = inputs(1, 1, 1, keys=2048, dim=128, dtype=torch.float16)
    layout = image_layout(624) if knows_bounds else image_layout(624).fixed(2048)
    check(q, k, v, layout=layout, key_lengths=torch.tensor([752]), backend="triton")
    assert reads.serial_bytes(k, v) <= 48 * 1024
    assert reads.serial_bytes(v, launches=slice(1, None)) == 64 * 256  # the tail alone waits


def test_hidden_keys_are_not_read(reads):
    q, k, v = inputs(1, dtype=torch.float16)
    hidden = torch.rand(1, 100) < 0.3
    check(q, k, v, layout=image_layout().hide(hidden), backend="triton")
    expected = torch.nn.functional.pad(~hidden, (0, 50), value=True).view(1, 1, 150, 1)
    assert (reads(k) == expected).all() and (reads(v) == expected).all()


def test_five_beams_of_qwen_read_their_prompt_once(reads, launches):
    q, k, v = inputs(5, 14, 2, keys=64, dtype=torch.float16)
    prefix = inputs(1, keys=624, dtype=torch.float16)[1:]
    check(q, k, v, layout=image_layout(624), prefix=prefix, alpha=0, backend="triton")
    loaded = [reads(tensor) for tensor in (*prefix, k, v)]
    assert all((count == 1).all() for count in loaded)
    assert reads.serial_bytes(*prefix, k, v) == counts.serial_bytes(launches[0])
    expanded = 2 * 5 * 2 * (624 + 64) * 32
    assert expanded / sum(count.sum() for count in loaded) > 3.6
