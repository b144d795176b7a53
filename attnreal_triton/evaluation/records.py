"""Reading answers, questions and labels from JSON, JSON Lines or CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from .. import files

Record = dict[str, Any]

# Our name for each field, then the names it has in published files.
_ALIASES = {
    "text": ("caption", "response", "answer", "ans", "output", "text"),
    "id": ("image_id", "id", "image", "file_name"),
}


def read(path: files.PathLike) -> list[Record]:
    """Records with lower-case field names. A run's folder stands for its answers."""
    path = Path(path)
    if path.is_dir():
        if not (path / "answers.jsonl").exists():
            raise ValueError(
                f"{path} holds no finished run; run `attnreal eval` again to finish it"
            )
        path /= "answers.jsonl"
    text = files.read_text(path).strip()
    rows = _json_rows(text, path) if text.startswith(("{", "[")) else _csv_rows(text, path)
    if not rows:
        raise ValueError(f"{path} holds no records")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{path}: record {number} is not an object with named fields")
    return [{_field_name(name): value for name, value in row.items()} for row in rows]


def field(record: Record, name: str) -> Any:
    names = _ALIASES.get(name, (name,))
    value = next((record[alias] for alias in names if record.get(alias) is not None), None)
    if value is None or (name == "text" and not isinstance(value, str)):
        raise ValueError(f"a record has no {' or '.join(names)}: {str(record)[:120]}")
    return value


def image_id(value: Any) -> str:
    """139, "139.0" and "COCO_val2014_000000000139.jpg" are one image."""
    text = str(value).strip()
    match = re.fullmatch(r"(?:(?:.*/)?(?:COCO_\w+_|AMBER_))?(\d+)(?:\.0+|\.[A-Za-z]+)?", text)
    return str(int(match[1])) if match else text


def by_id(records: list[Record], name: str = "id") -> dict[str, Record]:
    indexed = {}
    for record in records:
        key = image_id(field(record, name))
        if key in indexed:
            raise ValueError(f"{name} {key} occurs twice; keep one record for each")
        indexed[key] = record
    return indexed


def shortened(records: list[Record], words: int) -> list[Record]:
    """The records with their text cut to `words`, to see what shortness alone does to a score."""

    def cut(record: Record) -> Record:
        kept = [] if record.get("error") else field(record, "text").split()
        if len(kept) <= words:
            return record
        return {**record, "caption": " ".join(kept[:words]), "cut_off": True, "ended": "limit"}

    return [cut(record) for record in records]


def _field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _json_rows(text: str, path: Path) -> list[Any]:
    decoder, values, at = json.JSONDecoder(), [], 0
    gap = re.compile(r"\s*")
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}") from error
        values.append(value)
        at = gap.match(text, end).end()  # type: ignore[union-attr]
    if len(values) > 1:
        return values
    [whole] = values
    if isinstance(whole, list):
        return whole
    if any(_field_name(name) in _ALIASES["text"] for name in whole):
        return [whole]
    for name in ("sentences", "annotations", "captions", "results", "data"):
        if isinstance(whole.get(name), list):
            return whole[name]
    return [{"image_id": key, "caption": caption} for key, caption in whole.items()]


def _csv_rows(text: str, path: Path) -> list[Any]:
    """The header, which may stand under a title, also tells the delimiter."""
    lines = text.split("\n")
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            header = [
                _field_name(name) for name in next(csv.reader([line], delimiter=delimiter), [])
            ]
            if len(header) > 1 and set(header) & set(_ALIASES["text"]):
                body = io.StringIO("\n".join(lines[index + 1 :]))
                reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
                return _named(reader, header, path, index + 1)
    raise ValueError(f"{path} is neither JSON nor a table with a header such as image_id,caption")


def _named(reader: Any, header: list[str], path: Path, lines_before: int) -> list[Any]:
    rows, names = [], [name for name in header if name]
    try:
        if len(set(names)) < len(names):
            raise csv.Error("the header names a column twice")
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header; put quotes around the text")
            if any(cell.strip() for cell in row):
                rows.append(dict(zip(header, row, strict=False)))
    except csv.Error as error:
        raise ValueError(f"{path}, line {lines_before + reader.line_num}: {error}") from error
    return rows
