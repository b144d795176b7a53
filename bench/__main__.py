"""Run benchmark suites, or turn saved results into docs/performance.md."""

from __future__ import annotations

import argparse
import importlib
import math
import sys
import time
import traceback
from pathlib import Path

import torch

from .session import RESULTS, OutOfTime, Session

# name: (where it is, its share of the time in `all`), the most valuable first.
SUITES = {
    "decode": ("kernel.decode", 12),
    "tests": ("checks.tests", 26),
    "sanitizer": ("checks.sanitizer", 9),
    "untuned": ("kernel.untuned", 0),
    "shared": ("kernel.shared", 3),
    "overhead": ("kernel.overhead", 1),
    "tiled": ("kernel.tiled", 4),
    "paged": ("kernel.paged", 2),
    "growing": ("kernel.growing", 2),
    "masked": ("kernel.masked", 4),
    "launch-settings": ("launch_settings.sweep", 10),
    "generate": ("generation.generate", 10),
    "default": ("generation.default", 4),
    "enar": ("generation.enar", 6),
    "enar-compiled": ("generation.enar_compiled", 5),
    "baselines": ("baselines.against_eager", 4),
    "alphas": ("generation.alphas", 4),
    "long-answers": ("generation.long_answers", 5),
    "flops": ("flops.per_token", 0),  # the same on every machine
    "counts": ("counts.offline", 0),  # likewise
    "host": ("host.fake_driver", 0),
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=["all", "report", *SUITES])
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder of results")
    parser.add_argument("--tiny", action="store_true", help="rehearse at toy sizes; needs --out")
    parser.add_argument(
        "--minutes", type=float, help="stop adding rows after this long (7 on a GPU)"
    )
    options = parser.parse_args()
    if options.tiny and options.out == RESULTS:
        parser.error("--tiny needs --out, so that toy figures do not replace real ones")
    names = [name for name in options.suites if name in SUITES]
    if "all" in options.suites:
        names = [
            name for name, (_, share) in SUITES.items() if share or not torch.cuda.is_available()
        ]

    session, failed = Session(options.out, options.tiny), []
    end = time.monotonic() + 60 * (options.minutes or (7 if session.is_gpu else math.inf))
    for index, name in enumerate(names):
        shares = [SUITES[later][1] or 1 for later in names[index:]]
        if time.monotonic() > end:
            print(f"no time is left for {name}")
            continue
        session.begin(name, (end - time.monotonic()) * shares[0] / sum(shares))
        module, function = SUITES[name][0].split(".")
        try:
            with torch.no_grad():
                getattr(importlib.import_module(f"bench.{module}"), function)(session)
        except OutOfTime:
            print(f"{name} has used its share of the time")
        except Exception:  # the other suites are still worth the GPU's time
            traceback.print_exc()
            failed.append(name)
    if "report" in options.suites:
        target = RESULTS.parent.parent / "docs" if options.out == RESULTS else options.out
        importlib.import_module("bench.report").write(options.out, target)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


sys.exit(main())
