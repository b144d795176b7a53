"""Reading rows from JSON, JSON Lines or CSV. Each benchmark says what their fields mean."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from .. import files

Record = dict[str, Any]

# Only for finding a table's header, and for telling one row from a map of id to answer.
_USUAL_NAMES = {
    "id", "image_id", "question_id", "image", "file_name", "filename", "question", "query",
    "prompt", "text", "label", "answer", "ans", "caption", "response", "prediction", "output",
}  # fmt: skip
_LISTS = ("sentences", "annotations", "captions", "results", "data", "questions", "answers")
_NO_ERROR = {"", "none", "null", "nan", "n/a", "false", "0", "0.0", "no", "[]", "{}"}
_LINES_ABOVE_HEADER = 20


def read(path: files.PathLike) -> list[Record]:
    """Rows with lower-case field names. A run's folder stands for its answers."""
    path = Path(path)
    if path.is_dir():
        if not (path / "answers.jsonl").exists():
            raise ValueError(f"{path} holds no finished run; run its command again to finish it")
        path /= "answers.jsonl"
    text = files.read_text(path).lstrip()
    rows = _json_rows(text, path) if text.startswith(("{", "[")) else _csv_rows(text, path)
    if not rows:
        raise ValueError(f"{path} holds no records")
    named = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{path}: record {number} is not an object with named fields")
        try:
            named.append(files.unique([(field_name(name), value) for name, value in row.items()]))
        except files.RepeatedKey as error:
            raise ValueError(f"{path}, record {number}: {error}") from error
    return named


def has_failed(row: Record) -> bool:
    """Spreadsheets fill an unused `error` column with False, 0 or None."""
    return str(row.get("error")).strip().lower() not in _NO_ERROR


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def plain_id(value: Any) -> str:
    """139, "0139" and "139.0" are one id."""
    text = str(value).strip()
    match = re.fullmatch(r"0*([0-9]+)(?:\.0+)?", text)
    return match[1] if match else text


def base_name(value: Any) -> str:
    return re.split(r"[/\\]", str(value).strip())[-1]


def image_id(value: Any) -> str:
    """139, "139.0" and "COCO_val2014_000000000139.jpg" are one image."""
    pattern = r"(?:COCO_\w+_|AMBER_)?([0-9]+)(?:\.0+|\.[A-Za-z]+)?"
    match = re.fullmatch(pattern, base_name(value))
    return plain_id(match[1]) if match else str(value).strip()


def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _json_rows(text: str, path: Path) -> list[Any]:
    values, at, gap = [], 0, re.compile(r"\s*")
    while at < len(text):
        try:
            value, end = files.JSON.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}") from error
        except files.RepeatedKey as error:
            line = text.count("\n", 0, at) + 1
            raise ValueError(f"{path}, in the value from line {line}: {error}") from error
        values.append(value)
        at = gap.match(text, end).end()  # type: ignore[union-attr]
    if len(values) > 1:
        return values
    [whole] = values
    if isinstance(whole, list):
        return whole
    lists = [
        name
        for name, value in whole.items()
        if name in _LISTS and isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) > 1:
        raise ValueError(f"{path} has rows under both {' and '.join(lists)}; keep one list")
    if lists:
        return whole[lists[0]]
    if _USUAL_NAMES & set(map(field_name, whole)):
        return [whole]
    return [
        {"id": key, **(value if isinstance(value, dict) else {"response": value})}
        for key, value in whole.items()
    ]


def _csv_rows(text: str, path: Path) -> list[Any]:
    """The header, which may stand under a title, also tells the delimiter."""
    lines = text.split("\n", _LINES_ABOVE_HEADER)
    headers = [
        (index, delimiter, [field_name(name.strip().strip('"')) for name in line.split(delimiter)])
        for index, line in enumerate(lines[:_LINES_ABOVE_HEADER])
        for delimiter in ",;\t|"
    ]
    for fewest in (2, 1):  # a title may hold one of the names
        for index, delimiter, header in headers:
            if len(header) > 1 and len(set(header) & _USUAL_NAMES) >= fewest:
                body = io.StringIO("\n".join(lines[index:]))
                reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
                return _named(reader, path, index)
    raise ValueError(f"{path} is neither JSON nor a table with a header such as image_id,caption")


def _named(reader: Any, path: Path, lines_before: int) -> list[Any]:
    rows = []
    try:
        header = list(map(field_name, next(reader)))
        names = [name for name in header if name]
        if len(set(names)) < len(names):
            raise csv.Error("the header names a column twice")
        # A column with no name is pandas' index if it comes first, and else must be empty.
        width = max(at for at, name in enumerate(header, 1) if name)
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                raise csv.Error("more cells than the header; put quotes around the text")
            if any(cell.strip() for cell in row):
                rows.append({name: cell for name, cell in zip(header, row, strict=False) if name})
    except csv.Error as error:
        raise ValueError(f"{path}, line {lines_before + reader.line_num}: {error}") from error
    return rows
