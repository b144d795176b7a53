"""Suites that compile kernels offline, which a process that interprets them cannot."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

from .session import Session


def rows_of(module: str, session: Session) -> list[dict[str, Any]]:
    """Run `module` as a script that prints a line of JSON for each row."""
    command = [sys.executable, "-m", module, *["--tiny"] * session.tiny]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]
