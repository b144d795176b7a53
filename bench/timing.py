"""Timing contenders in turn, so that a slow moment of the machine falls on all of them."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 7
Step = Callable[[int], Any]  # its argument counts the calls, to rotate the buffers


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def race_between_work(
    contenders: dict[str, Step], buffers: int, seconds: float
) -> dict[str, dict[str, float]]:
    """As `race`, for a CPU. Before each call a projection runs, untimed, as it would in a model."""
    weights, states = torch.randn(1024, 1024), torch.randn(1, 1024)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    calls = itertools.count()  # one count for all, so that no contender finds its buffer cached
    for step in contenders.values():
        step(next(calls))
    for _, (name, step) in itertools.product(range(ROUNDS), contenders.items()):
        taken, spent = samples[name], 0.0
        while spent < seconds / ROUNDS and (len(taken) < 3 or sum(taken) < 3 * seconds):
            index = next(calls) % buffers
            torch.nn.functional.linear(states, weights)
            began = time.perf_counter()
            step(index)
            taken.append(time.perf_counter() - began)
            spent += taken[-1] + 1e-4
    return {name: _summary([one * 1e6 for one in taken]) for name, taken in samples.items()}


def whole_runs(
    contenders: dict[str, Callable[[], Any]], rounds: int
) -> dict[str, dict[str, float]]:
    """The median seconds of each, run in turn. Warm them up first."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, run) in itertools.product(range(rounds), contenders.items()):
        began = now()
        run()
        samples[name].append(now() - began)
    return {
        name: {"seconds": round(statistics.median(taken), 4)} for name, taken in samples.items()
    }


def _summary(microseconds: list[float]) -> dict[str, float]:
    low, middle, high = statistics.quantiles(microseconds, method="inclusive")
    return {"us": round(middle, 2), "spread": round((high - low) / middle, 3)}


def race(
    contenders: dict[str, Step], buffers: int, seconds: float, graphs: bool = False
) -> dict[str, dict[str, float]]:
    """Microseconds per call: the median, the spread between quartiles, and the host's part."""
    batches = {}
    for name, step in contenders.items():
        step(0)
        began = now()
        step(1)
        calls = min(int(seconds / ROUNDS / (now() - began)), 200)
        calls = max(calls // buffers, 1) * buffers  # whole rotations, so none stays in a cache
        batches[name] = (_batch(step, calls, graphs), calls)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _, (name, (batch, calls)) in itertools.product(range(ROUNDS), batches.items()):
        if (
            len(samples[name]) < 3
            or sum(total for total, _ in samples[name]) * calls < 3e6 * seconds
        ):
            began = now()
            batch()
            queued = time.perf_counter()
            samples[name].append(((now() - began) / calls * 1e6, (queued - began) / calls * 1e6))
    results = {}
    for name, pairs in samples.items():
        results[name] = _summary([total for total, _ in pairs])
        if torch.cuda.is_available() and not graphs:
            results[name]["host_us"] = round(min(host for _, host in pairs), 2)
    return results


def _batch(step: Step, calls: int, graphs: bool) -> Callable[[], None]:
    def run() -> None:
        for index in range(calls):
            step(index)

    if not graphs:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most memory that `work` holds at once, beyond what was there before."""
    gc.collect()  # or garbage of earlier work, freed meanwhile, would count against it
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events: Any = profile.kineto_results
    changes = sorted(
        (one.start_ns(), one.nbytes()) for one in events.events() if one.name() == "[memory]"
    )
    return int(max(itertools.accumulate(size for _, size in changes), default=0))


def ceilings(device: str, dtype: torch.dtype, tiny: bool) -> dict[str, float]:
    """Copy bandwidth, counting reads and writes, and the rate of a large matrix product."""
    size, side = (2**16, 64) if tiny else (2**30, 8192) if device == "cuda" else (2**28, 2048)
    source, target = (torch.ones(size, dtype=torch.uint8, device=device) for _ in range(2))
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    times = race(
        {"copy": lambda _: target.copy_(source), "product": lambda _: matrix @ matrix}, 1, 0.2
    )
    return {
        "gb_s": round(2 * size / times["copy"]["us"] / 1e3, 1),
        "tflop_s": round(2 * side**3 / times["product"]["us"] / 1e6, 4),
    }
