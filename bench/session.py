"""The device, the time allowed, and the results file, which is rewritten after every row."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import re
import time
from pathlib import Path
from typing import Any

import torch

from attnreal_triton import files

RESULTS = Path(__file__).parent / "results"
PACKAGES = ("torch", "triton", "transformers", "flash-attn", "vllm")


class OutOfTime(Exception):
    """The suite has used its share; the rows so far are saved."""


class Session:
    def __init__(self, folder: Path, tiny: bool) -> None:
        self.tiny, self.is_gpu = tiny, torch.cuda.is_available()
        self.device = "cuda" if self.is_gpu else "cpu"
        self.dtypes = [torch.bfloat16] if self.is_gpu else [torch.float32, torch.bfloat16]
        if tiny:
            self.dtypes = self.dtypes[:1]
        hardware = torch.cuda.get_device_name() if self.is_gpu else _processor()
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}.json"
        self.results: dict[str, Any] = {"hardware": hardware, "device": self.device, "suites": {}}
        if self.path.exists():
            self.results = files.read_json(self.path)

    def begin(self, suite: str, seconds: float) -> None:
        installed = {
            one.name.replace("_", "-"): one.version for one in importlib.metadata.distributions()
        }
        versions = {name: installed[name] for name in PACKAGES if name in installed}
        self.rows: list[dict[str, Any]] = []
        self.results["suites"][suite] = {"versions": versions, "rows": self.rows}
        self.deadline = time.monotonic() + seconds
        print(f"== {suite}", flush=True)

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        files.write_json(self.path, self.results)
        print(json.dumps(row)[:600], flush=True)
        if time.monotonic() > self.deadline:
            raise OutOfTime


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    name = found[1] if found else platform.processor()
    # A virtual machine gives one name to processors of many generations.
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
