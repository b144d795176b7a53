"""Each speed target, and how its figure follows from the saved rows."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, Any]


def took(row: Row, name: str, measure: str | None = None) -> float:
    times = row["times"][name]
    return float(times[measure or ("us" if "us" in times else "seconds")])


def fastest(row: Row, kind: str) -> str | None:
    names = [name for name, times in row["times"].items() if times["kind"] == kind]
    return min(names, key=lambda name: took(row, name), default=None)


def over(row: Row, name: str | None, measure: str | None = None) -> float | None:
    """Ours divided by the contender `name`."""
    return took(row, "ours", measure) / took(row, name, measure) if name in row["times"] else None  # type: ignore[arg-type]


def speedup(row: Row, name: str | None) -> float | None:
    ratio = over(row, name)
    return ratio and 1 / ratio


class Target(NamedTuple):
    label: str
    suite: str  # or several, with spaces between
    figure: Callable[[Row], float | None]  # None where the row does not count
    cpu: str | None  # such as "<= 1.1" or "mean >= 2, each >= 1.2"; the mean is geometric
    gpu: str | None

    def figures(self, results: dict[str, Any]) -> list[float]:
        found = (results["suites"].get(name, {"rows": []}) for name in self.suite.split())
        suite = [row for one in found for row in one["rows"]]
        copy = next((row["gb_s"] for row in suite if row.get("call") == "ceilings"), None)
        rows = [{**row, "copy": copy} for row in suite if "times" in row or "bytes" in row]
        return [figure for row in rows if (figure := self.figure(row)) is not None]

    def verdict(self, results: dict[str, Any]) -> str:
        bound, figures = (
            self.gpu if results["device"] == "cuda" else self.cpu,
            self.figures(results),
        )
        if not figures:
            return "not measured" if bound else ""
        low, high = min(figures), max(figures)
        text = f"{low:.2f}" if len(figures) == 1 else f"{low:.2f} to {high:.2f}"
        if bound is None:
            return text
        mean, missed = statistics.geometric_mean(figures) if "mean" in bound else None, []
        for part in bound.split(", "):
            *kind, sign, limit = part.split()
            judged = [mean] if mean and kind == ["mean"] else figures
            count = sum(
                one > float(limit) if sign == "<=" else one < float(limit) for one in judged
            )
            if count:
                missed.append(f" in {count} of {len(judged)}" if count < len(judged) else "")
        text = f"{mean:.2f} ({text})" if mean else text
        return f"{text}: **missed**{missed[0]}" if missed else f"{text}: met"


def _over_plain(row: Row) -> float | None:
    return over(row, fastest(row, "plain"))


def _host(name: str) -> Callable[[Row], float | None]:
    return lambda row: row["times"][name]


def _mode(mode: str, figure: Callable[[Row], float | None]) -> Callable[[Row], float | None]:
    return lambda row: figure(row) if row["mode"] == mode else None


def _speedup_over(kind: str) -> Callable[[Row], float | None]:
    return lambda row: speedup(row, fastest(row, kind))


def _pages(size: int, dense: str) -> Callable[[Row], float | None]:
    return lambda row: over(row, dense) if row["call"] == f"pages of {size}" else None


TARGETS = [
    Target("Decode ÷ fastest plain attention", "decode", _over_plain, None, "<= 1.05"),
    *(
        Target(f"Decode, {shapes} shapes: speed-up over {peer}", suite, _speedup_over(kind), *bound)
        for suite, shapes in (("decode", "listed"), ("untuned", "untuned"))
        for kind, peer, gpu in (
            ("plain", "the fastest plain attention", None),
            ("rival", "the fastest rival", ">= 1" if suite == "decode" else None),
        )
        for bound in [("mean >= 2, each >= 1.2", gpu)]
    ),
    Target("Decode at growing lengths ÷ fastest plain", "growing", _over_plain, None, "<= 1.05"),
    Target(
        "Decode: speed-up over eager AttnReal",
        "decode",
        lambda r: speedup(r, "eager"),
        None,
        ">= 2",
    ),
    Target(
        "Decode at batch 1: speed-up over the fastest rival",
        "decode",
        lambda r: speedup(r, fastest(r, "rival")) if r["batch"] == 1 else None,
        None,
        ">= 2",
    ),
    Target(
        "Decode: share of read bandwidth, KV over 64 MB",
        "decode untuned",
        lambda r: speedup(r, "read") if r["kv_mb"] > 64 else None,
        ">= 0.8",
        None,
    ),
    Target(
        "Decode: share of copy bandwidth, KV over 256 MB",
        "decode",
        lambda r: r["gb_s"] / r["copy"] if r["kv_mb"] > 256 else None,
        None,
        ">= 0.9",
    ),
    Target(
        "Host time over SDPA, µs",
        "overhead",
        lambda r: took(r, "ours") - took(r, "sdpa") if "times" in r else None,
        "<= 10",
        None,
    ),
    Target(
        "The same for a step's first call, which makes the plan",
        "overhead",
        lambda r: took(r, "first of a step") - took(r, "sdpa") if "times" in r else None,
        None,
        None,
    ),
    Target(
        "Host time of one call, µs",
        "overhead",
        lambda r: r.get("times", {}).get("ours", {}).get("host_us"),
        None,
        "<= 15",
    ),
    *(
        Target(f"Against a fake CUDA driver, µs: {label}", "host", _host(name), bound, None)
        for name, label, bound in (
            ("layer", "a layer that reuses its step's plan", "<= 8"),
            ("function", "the same through the public function", "<= 15"),
            ("first", "a step's first call, which makes the plan", "<= 15"),
        )
    ),
    Target("Tiled ÷ fastest plain attention", "tiled", _over_plain, "<= 1.3", None),
    Target(
        "Tiled: speed as a share of SDPA's flash backend",
        "tiled",
        lambda r: speedup(r, "sdpa flash"),
        None,
        ">= 0.9",
    ),
    Target(
        "Masked KV ÷ SDPA with that mask", "masked", lambda r: over(r, "sdpa"), "<= 1.3", "<= 1"
    ),
    *(
        Target(
            f"Pages of {size} ÷ dense, {dense}", "paged", _pages(size, dense), "<= 1.2", "<= 1.1"
        )
        for dense in ("keys first", "heads first")
        for size in (16, 256)
    ),
    Target(
        "Memory at 10 times the length ÷ memory",
        "overhead",
        lambda r: r["bytes"][1] / r["bytes"][0] if "bytes" in r else None,
        "<= 10",
        "<= 10",
    ),
    Target(
        "Decode call with 5 beams: speed-up over the fastest plain",
        "shared",
        _speedup_over("plain"),
        ">= 2",
        ">= 2",
    ),
    Target(
        "Greedy `generate` ÷ stock",
        "generate",
        _mode("greedy", lambda r: over(r, "stock")),
        "<= 1",
        "<= 1",
    ),
    Target(
        "The same on SmolVLM-256M",
        "generate",
        _mode("greedy", lambda r: over(r, "stock") if "Smol" in r["model"] else None),
        "<= 0.8",
        None,
    ),
    Target(
        "The default ÷ stock, for each token",
        "default",
        lambda r: took(r, "stock", "tokens_per_s") / took(r, "ours", "tokens_per_s"),
        "<= 1",
        "<= 1.1",
    ),
    Target(
        "`generate`, 5 beams, 512 new tokens: speed-up over stock",
        "long-answers",
        _mode("5 beams", lambda r: speedup(r, "stock")),
        ">= 2",
        None,
    ),
    Target(
        "`generate`, 5 beams: speed-up over stock",
        "generate",
        _mode("5 beams", lambda r: speedup(r, "stock")),
        ">= 2",
        ">= 1.5",
    ),
    Target(
        "`generate`, 8 samples: speed-up over stock",
        "generate",
        _mode("8 samples", lambda r: speedup(r, "stock")),
        ">= 2",
        ">= 1.5",
    ),
    Target(
        "Beams and samples: cache ÷ stock",
        "generate",
        lambda r: None if r["mode"] == "greedy" else over(r, "stock", "cache_mb"),
        "<= 0.5",
        "<= 0.5",
    ),
    Target(
        "8 alphas: speed-up over 8 runs", "alphas", lambda r: speedup(r, "8 runs"), ">= 4", ">= 4"
    ),
    Target("EnAR mask ÷ stock greedy", "enar", lambda r: over(r, "stock"), None, "<= 1.2"),
    Target(
        "EnAR mask ÷ stock batch of two",
        "enar",
        lambda r: over(r, "stock batch of two"),
        "<= 0.85",
        None,
    ),
    Target(
        "EnAR mask ÷ stock batch of two, both compiled on a static cache",
        "enar-compiled",
        lambda r: over(r, "stock batch of two"),
        "<= 0.85",
        None,
    ),
    Target("The same ÷ stock greedy", "enar-compiled", lambda r: over(r, "stock"), None, "<= 1.2"),
    *(
        Target(
            f"{mode}: speed-up over eager",
            "baselines",
            _mode(mode, lambda r: speedup(r, "eager")),
            ">= 2",
            ">= 2",
        )
        for mode in ("DoLa", "OPERA")
    ),
    Target(
        "DoLa: speed-up over eager that batches its head as we do",
        "baselines",
        _mode("DoLa", lambda r: speedup(r, "eager, with one product")),
        None,
        None,
    ),
    Target(
        "EnAR mask: cache ÷ stock greedy",
        "enar",
        lambda r: over(r, "stock", "cache_mb"),
        "<= 1.2",
        "<= 1.2",
    ),
    Target(
        "`compare` of six alphas ÷ six `eval` runs",
        "commands",
        lambda r: over(r, "six evals"),
        "<= 0.5",
        "<= 0.5",
    ),
    Target(
        "`score` of 10,000 captions, seconds",
        "commands",
        _mode("10,000 captions", lambda r: took(r, "ours")),
        "<= 10",
        None,
    ),
    *(
        Target(
            f"vLLM, {name}: {label}",
            "serving",
            _mode(name, functools.partial(over, name="stock", measure=measure)),
            bound,
            bound,
        )
        for name in ("alpha", "alpha and guard")
        for label, measure, bound in (
            ("tokens/s ÷ stock", "tokens_per_s", ">= 0.95"),
            ("time to first token ÷ stock", "first_token_s", "<= 1.05"),
        )
    ),
]
