"""A rehearsal of the command for a GPU, so that its time never goes to a typo."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("transformers")
pytest.importorskip("matplotlib")


def test_every_suite_and_the_report_run_at_toy_sizes(tmp_path):
    command = [sys.executable, "-m", "bench", "all", "flops", "report", "--tiny", "--out", tmp_path]
    subprocess.check_call(command)
    [results] = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(results["suites"]) == 21 and all(
        suite["rows"] for suite in results["suites"].values()
    )
    assert results["hardware"] in (tmp_path / "performance.md").read_text()
    assert (tmp_path / "images/performance.png").stat().st_size > 5000
