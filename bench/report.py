"""docs/performance.md, its plot, and a page of tables beside each file of saved results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from attnreal_triton import files
from attnreal_triton.evaluation import plots

from .targets import TARGETS, Row, fastest, over, speedup, took

KERNEL_SUITES = ("decode", "untuned", "growing", "shared", "masked", "tiled", "paged", "overhead")
GENERATION_SUITES = ("generate", "default", "long-answers", "enar")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return (
        "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        if len(lines) > 2
        else "Not measured."
    )


def write(folder: Path, docs: Path) -> None:
    paths = sorted(folder.glob("*.json"))
    machines = list(map(files.read_json, paths))
    for path, machine in zip(paths, machines, strict=True):
        files.write_whole(path.with_suffix(".md"), [_machine(machine)])
    if not any(machine["device"] == "cuda" for machine in machines):
        machines.append({"hardware": "GPU", "device": "cuda", "suites": {}})
    measured = [machine for machine in machines if _rows(machine, "generate")]
    parts = {
        "targets": _targets(machines),
        "flops": _flops([row for machine in machines for row in _rows(machine, "flops")]),
        "machines": ", ".join(f"[{path.stem}](../bench/results/{path.stem}.md)" for path in paths),
    }
    template = files.read_text(Path(__file__).with_name("performance_template.md"))
    (docs / "images").mkdir(parents=True, exist_ok=True)
    files.write_whole(docs / "performance.md", [template.format(**parts).strip()])
    _plot(measured).savefig(docs / "images/performance.png")


def _rows(machine: dict[str, Any], *suites: str) -> list[Row]:
    return [row for suite in suites for row in machine["suites"].get(suite, {}).get("rows", [])]


def _targets(machines: list[dict[str, Any]]) -> str:
    def bound(text: str | None) -> str:
        return (text or "").replace("<=", "≤").replace(">=", "≥")

    header = ["Ratio", "CPU target", "GPU target", *(machine["hardware"] for machine in machines)]
    return table(
        header, ([t.label, bound(t.cpu), bound(t.gpu), *map(t.verdict, machines)] for t in TARGETS)
    )


def _flops(rows: list[Row]) -> str:
    methods = {row["method"]: row for row in rows if "method" in row}
    paper = {"none": 102, "AttnReal": 104}
    lines = (
        [name, row["prefill"], row["step"], row["spread"], paper.get(name, "")]
        for name, row in methods.items()
    )
    stages = {row["stage"]: f"{row['once']:,.0f}" for row in rows if "stage" in row}
    header = [
        "Method",
        "Prefill",
        "Decode step",
        "Per token, prefill spread",
        "AttnReal paper, Table 1",
    ]
    once = table(["EnAR stage", "GFLOPs, once for each picture"], stages.items())
    return f"{table(header, lines)}\n\n{once}"


def _machine(machine: dict[str, Any]) -> str:
    versions = {
        f"{name} {number}"
        for suite in machine["suites"].values()
        for name, number in suite["versions"].items()
    }
    kernels = _rows(machine, *KERNEL_SUITES)
    ceilings = {row["dtype"]: row for row in reversed(kernels) if row["call"] == "ceilings"}
    limits = "; ".join(
        f"{one['gb_s']:g} GB/s copied and {one['tflop_s']:.3g} TFLOP/s in {dtype}"
        for dtype, one in sorted(ceilings.items())
    )
    real = next((row for row in _rows(machine, "generate") if "vision_s" in row), None)
    sections = [
        f"# {machine['hardware']}",
        "Written by `python -m bench report`. docs/performance.md says how each is timed.",
        f"With {', '.join(sorted(versions))}. Ceilings: {limits or 'not measured'}.",
        "## One attention call",
        table(
            [
                "Call",
                "Shape",
                "dtype",
                "Batch",
                "Keys",
                "Ours, µs",
                "Spread",
                "GB/s",
                "TFLOP/s",
                "Of ceiling",
                "Peak MB",
                "÷ fastest plain",
                "÷ fastest rival",
            ],
            _kernel_lines(kernels),
        ),
        "## Whole `generate` calls",
        "Each cell has stock transformers with no mitigation, then ours.",
        table(
            [
                "Mode",
                "Model",
                "dtype",
                "Layers",
                "Prompt + new",
                "First token, s",
                "Tokens/s",
                "Total, s",
                "Speed-up",
                "Cache MB",
                "Peak MB",
            ],
            map(_generation_line, _rows(machine, *GENERATION_SUITES)),
        ),
        "## Sweeps, EnAR, DoLa and OPERA, in seconds",
        table(
            ["Mode", "Model", "dtype", "Prompt + new", "Times"],
            map(_times_line, _rows(machine, "alphas", "enar", "enar-compiled", "baselines")),
        ),
    ]
    sections += [
        "## vLLM",
        "Each cell has a stock engine, then ours.",
        table(
            ["Mode", "Requests", "Tokens/s", "First token, s"],
            map(_serving_line, _rows(machine, "serving")),
        ),
    ]
    sections += [
        "## Commands, in seconds",
        table(["Mode", "Model", "Times"], map(_command_line, _rows(machine, "commands"))),
    ]
    if real:
        sections.append(
            f"SmolVLM's vision encoder takes {real['vision_s']} s on these ten tiles, which the "
            f"tables leave out. Attend's pass up to its layer takes {real['attend_s']} s."
        )
    return "\n\n".join(sections)


def _kernel_lines(rows: list[Row]) -> Iterable[list[Any]]:
    ceiling: Row = {}
    for row in rows:
        if row["call"] == "ceilings":
            ceiling = row
        elif "times" in row and row["call"] != "host":
            ours = row["times"]["ours"]
            share = max(row[rate] / ceiling[rate] for rate in ("gb_s", "tflop_s"))
            share = speedup(row, "read") or share
            against = [fastest(row, kind) for kind in ("plain", "rival")]
            yield [
                row["call"] + " in a graph" * row["graph"],
                row["model"],
                row["dtype"],
                row["batch"],
                row["keys"],
                f"{ours['us']:,.0f}",
                f"{ours['spread']:.0%}",
                row["gb_s"],
                f"{row['tflop_s']:.3g}",
                f"{share:.0%}",
                ours["peak_mb"],
                *(f"{over(row, name):.2f} ({name})" if name else "" for name in against),
            ]


def _generation_line(row: Row) -> list[Any]:
    def both(measure: str, style: str) -> str:
        return " / ".join(format(took(row, name, measure), style) for name in ("stock", "ours"))

    return [
        row["mode"],
        row["model"],
        row["dtype"],
        row["layers"],
        f"{row['prompt']} + {row['tokens']}",
        both("first_token_s", ".2f"),
        both("tokens_per_s", ".0f"),
        both("seconds", ".2f"),
        f"{speedup(row, 'stock'):.2f}",
        both("cache_mb", ".1f"),
        both("peak_mb", ".0f"),
    ]


def _serving_line(row: Row) -> list[Any]:
    cells = (
        " / ".join(format(took(row, name, measure), style) for name in ("stock", "ours"))
        for measure, style in (("tokens_per_s", ".1f"), ("first_token_s", ".3f"))
    )
    return [row["mode"], row["requests"], *cells]


def _command_line(row: Row) -> list[Any]:
    times = "; ".join(f"{name} {took(row, name):.1f}" for name in row["times"])
    return [row["mode"], row.get("model", ""), times]


def _times_line(row: Row) -> list[Any]:
    times = "; ".join(f"{name} {took(row, name):.2f}" for name in row["times"])
    return [row["mode"], row["model"], row["dtype"], f"{row['prompt']} + {row['tokens']}", times]


def _plot(machines: list[dict[str, Any]]) -> Any:
    drawing = plots.figure(12, 5 * len(machines))
    for machine, (left, right) in zip(
        machines, drawing.subplots(len(machines), 2, squeeze=False), strict=True
    ):
        calls = [
            row
            for row in _rows(machine, "decode", "shared")
            if "times" in row and row["keys"] < 760 and not row["graph"]
        ]
        runs = [row for row in _rows(machine, "generate") if row["tokens"] != 64]
        _bars(
            left,
            {
                f"{r['call']}, {r['model']}, {r['dtype']}": speedup(r, fastest(r, "plain"))
                for r in calls
            },
        )
        _bars(
            right, {f"{r['mode']}, {r['model']}, {r['dtype']}": speedup(r, "stock") for r in runs}
        )
        left.set(
            title=f"One call ({machine['hardware']})",
            xlabel="speed-up over the fastest plain attention",
        )
        right.set(title="Whole generate", xlabel="speed-up over stock transformers")
    return drawing


def _bars(axes: Any, values: dict[str, Any]) -> None:
    axes.bar_label(
        axes.barh(list(values), list(values.values()), color=plots.BLUE), fmt=" %.2f", size=8
    )
    axes.axvline(1, color=plots.GREY, linewidth=1)
    axes.tick_params(labelsize=8)
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
