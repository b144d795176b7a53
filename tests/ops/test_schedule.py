"""How calls are spread over a GPU, on shapes far too large to interpret."""

import random

import pytest

pytest.importorskip("triton")
from attnreal_triton.ops.triton_kernels import launch, schedule, settings
from bench import counts, every_kernel
from bench.shapes import HEADS, Shape

from ..oracle import DEVICE


def drawn_cases(count):
    draw = random.Random(0)
    for _ in range(count):
        batch, visual, outputs = (int(2 ** draw.uniform(0, top)) for top in (6.1, 16, 13))
        queries = draw.choice([1, 1, 1, 2, 5])
        shape = Shape(draw.choice(list(HEADS)), batch, visual, outputs + queries, queries)
        yield counts.Case("drawn", shape, shares_prompt=1 < batch <= 8 and draw.random() < 0.5)


@pytest.mark.parametrize("gpu", [settings.A100, settings.H100])
def test_no_program_carries_much_more_than_its_share(gpu):
    for case in [*counts.CASES[:-1], *drawn_cases(3000)]:
        call = counts.call_of(case.shape, case.shares_prompt)
        plan = launch.Plan(call, 0, gpu)
        machine, args = plan.kernels.machine, plan.args
        if args.rows <= machine.tile_rows and (args.copies or 1) * args.rows <= machine.shared_rows:
            assert counts.serial_bytes(plan) <= counts.serial_bound(call), (case, plan.launches)


@pytest.mark.parametrize("gpu", settings.GPUS.values())
def test_splitting_never_goes_just_past_a_wave(gpu):
    for case in drawn_cases(1000):
        plan = launch.Plan(counts.call_of(case.shape), 0, gpu)
        wave = gpu.processors * max(plan.kernels.machine.resident, 2)
        programs = plan.launches[0].programs
        assert programs <= wave or programs // plan.args.own_splits > wave, case


@pytest.mark.parametrize(("queries", "kernel"), [(5, "scan"), (100, "scan"), (20_000, "tiled")])
def test_few_queries_on_a_long_cache_are_split_over_its_keys(queries, kernel):
    call = counts.call_of(Shape("Qwen2-VL-7B", visual=64_000, queries=queries))
    first = launch.Plan(call, 0, settings.H100).launches[0]
    assert first.kernel == kernel and first.programs >= 2 * settings.H100.processors


def test_fewer_keys_never_need_more_workspace():
    """The C library promises this."""
    machine = launch.Plan(counts.call_of(Shape("Phi-3.5-vision")), 0, settings.H100).kernels.machine
    for heads in (1, 7, 100, 110, 400, 3000):
        jobs = (
            schedule.Job(heads, 4, 5, 1, 0, keys, max(keys - 624, 0))
            for keys in range(1, 40_000, 37)
        )
        sizes = [schedule.schedule(job, machine).workspace_floats for job in jobs]
        assert sizes == sorted(sizes)


def test_the_sanitizer_is_shown_every_kernel(launches):
    assert all(result.isfinite().all() for result in every_kernel.run(DEVICE))
    assert {one.kernel for plan in launches for one in plan.launches} == set(launch.build.KERNELS)
