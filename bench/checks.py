"""The tests, compute-sanitizer and the C library's example, as part of the command for a GPU."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .session import Session

ROOT = Path(__file__).parent.parent


def tests(session: Session) -> None:
    """These include the repeat test for races and CUDA-graph replay at growing lengths.

    Most of their time is compilation, so they run in as many processes as there are cores.
    """
    shards = 2 if session.tiny else min(os.cpu_count() or 1, 14)
    chosen = (
        ["tests/ops/test_definition.py", "-k", "padded_row"]
        if session.tiny
        else [
            "tests/ops",
            "tests/serving/test_step.py",
            "tests/hf/test_cache.py",
            "--ignore=tests/ops/test_build.py",
            "-m",
            "not weights",
        ]
    )
    commands = {
        f"tests {shard}/{shards}": [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            *chosen,
            f"--shard={shard}/{shards}",
        ]
        for shard in range(shards)
    }
    with tempfile.TemporaryDirectory() as build:
        if not session.tiny:
            steps = (
                'cmake -S . -B "$0" -G Ninja -DPython3_EXECUTABLE="$1" && cmake --build "$0" '
                '&& ctest --test-dir "$0" -V'
            )
            commands["C library"] = ["sh", "-c", steps, build, sys.executable]
        _run_together(session, commands)


def sanitizer(session: Session) -> None:
    """Stray accesses, races, bad barriers and reads of unwritten memory."""
    places = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=places)
    if not (program and session.is_gpu):
        session.add(check="compute-sanitizer", passed=None, last_line="needs it, and a GPU")
        return
    # Without torch's allocator each tensor has bounds of its own. Only our kernels are watched,
    # except by initcheck, which must see torch's write the inputs.
    ours = ["--kernel-name", "regex=^(whole|scan|tail|merge|tiled)_kernel"]
    commands = {
        tool: [
            "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--tool", tool,
            "--error-exitcode", "1", *(ours if tool != "initcheck" else []),
            sys.executable, "-m", "bench.every_kernel",
        ]
        for tool in ("memcheck", "racecheck", "synccheck", "initcheck")
    }  # fmt: skip
    _run_together(session, commands)


def _run_together(session: Session, commands: dict[str, list[str]]) -> None:
    logs = session.path.parent / "logs"
    logs.mkdir(exist_ok=True)
    running, deadline = {}, session.deadline
    for name, command in commands.items():
        log = logs / f"{name.replace('/', ' of ')}.txt"
        with log.open("w") as file:
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            running[name] = (
                log,
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file),
            )
    session.deadline = float("inf")  # every process must be waited for
    failed = []
    for name, (log, process) in running.items():
        try:
            process.wait(min(max(deadline - time.monotonic(), 0), 3600))
        except subprocess.TimeoutExpired:
            process.kill()
        passed = process.wait() == 0
        failed += [] if passed else [name]
        session.add(
            check=name,
            passed=passed,
            last_line=(log.read_text().strip().splitlines() or [""])[-1][:200],
        )
    if failed:
        raise AssertionError(f"{', '.join(failed)} failed or ran out of time; see {logs}")
