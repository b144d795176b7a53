"""Reading users' text, and writing files so that a kill loses nothing."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


class RepeatedKey(ValueError):
    """JSON readers keep the last value and drop the others unsaid."""


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKey(f"the key {key!r} comes twice in one object")
    return found


JSON = json.JSONDecoder(object_pairs_hook=unique)


def read_text(path: PathLike) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error


def read_json(path: PathLike) -> Any:
    try:
        return JSON.decode(read_text(path))
    except (json.JSONDecodeError, RepeatedKey, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def read_versioned(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """A JSON file of ours, which names its `format`, and a `version` no later than this one."""
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != kind:
        raise ValueError(f"{path} is not an {kind} file")
    if content.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')}, and this release reads 1 to "
            f"{version}; upgrade attnreal-triton"
        )
    return content


def write_whole(path: PathLike, lines: Iterable[str]) -> None:
    """The file appears complete, or not at all."""
    partial = Path(f"{path}.{os.getpid()}-{threading.get_ident()}.partial")
    # A name's undecodable bytes become JSON's escapes, and so come back as they were.
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: PathLike, content: Any) -> None:
    write_whole(path, [json.dumps(content, indent=1, ensure_ascii=False)])


def fingerprint(paths: Iterable[PathLike]) -> str:
    """A hash of these files' bytes."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()[:16]


def check_output(path: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Before any work: `path` can be written, and is none of `inputs` under any name."""
    path = Path(path)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: name a file in a folder that exists")
    if path.exists() and any(one and Path(one).exists() and path.samefile(one) for one in inputs):
        raise ValueError(f"cannot write {path}: it is an input; name another file")
