"""Answering questions on a folder of photos, in a run that survives being killed.

Batches are fixed by the order of the items, each has its own seed, and each is written whole. So
the result is the same however often the run was resumed and however many processes shared it.
"""

from __future__ import annotations

import importlib.metadata
import itertools
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from tqdm import tqdm

from .. import __version__, files
from ..hf.answering import Recipe, answer
from ..hf.vlm import VLM
from ..methods import catalogue
from . import records
from .records import Record

FORMAT, VERSION = "attnreal-run", 2
PICTURE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
    ".heic",
}


class Item(NamedTuple):
    image: str  # relative to the folder of photos
    question: str
    question_id: Any = None
    label: Any = None


@dataclass(frozen=True)
class Settings:
    methods: Recipe = ()
    variants: Sequence[Recipe] = ()  # each item is answered under each, with `methods` added
    generation: dict[str, Any] = field(default_factory=lambda: {"max_new_tokens": 512})
    batch_size: int = 8
    seed: int = 0


def photos_in(folder: files.PathLike, prompt: str) -> list[Item]:
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"{folder} is not a folder of photos")
    names = sorted(
        path.relative_to(folder).as_posix()
        for path in Path(folder).rglob("*")
        if path.suffix.lower() in PICTURE_SUFFIXES and not path.name.startswith(".")
    )
    if not names:
        raise ValueError(f"{folder} holds no photos")
    return [Item(name, prompt) for name in names]


def questions_in(path: files.PathLike) -> list[Item]:
    """POPE's and AMBER's question files, or any with `image` and `text`, `question` or `query`."""
    items = []
    for number, row in enumerate(records.read(path), 1):
        question = row.get("question") or row.get("query") or records.field(row, "text")
        key = row.get("question_id", row.get("id", number))
        items.append(Item(records.field(row, "image"), question, key, row.get("label")))
    return items


def process_share() -> tuple[int, int, str | None]:
    """(rank, processes, GPU) under torchrun or accelerate launch."""
    rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local = os.environ.get("LOCAL_RANK")
    has_gpu = local is not None and torch.cuda.is_available()
    return rank, count, f"cuda:{int(local or 0) % torch.cuda.device_count()}" if has_gpu else None


def run(
    vlm: VLM,
    photos: files.PathLike,
    items: list[Item],
    out: files.PathLike,
    settings: Settings,
    is_alone: bool = False,
) -> bool:
    """Do this process's share. True if the run is finished and this process should report it."""
    if settings.batch_size < 1:
        raise ValueError(f"batch_size must be 1 or more, not {settings.batch_size}")
    out, (rank, processes, _) = Path(out), (0, 1, None) if is_alone else process_share()
    parts, answers = out / "parts", out / "answers.jsonl"
    if (
        out.is_dir()
        and not (out / "run.json").exists()
        and set(out.iterdir()) - {out / ".lock", *out.glob("run.json*")}
    ):
        raise FileExistsError(f"{out} holds other files; give a new or empty folder")
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".lock")
    starts = range(0, len(items), settings.batch_size)
    with lock:
        _open_run(out / "run.json", _identity(vlm, items, settings), _revisions(settings))
        if answers.exists():
            return rank == 0
        parts.mkdir(exist_ok=True)
        todo = [
            start for start in starts[rank::processes] if not (parts / f"{start}.jsonl").exists()
        ]

    mine = len(starts[rank::processes])
    for start in tqdm(todo, initial=mine - len(todo), total=mine, unit="batch", disable=rank > 0):
        torch.manual_seed(settings.seed + start)
        batch = _answer_batch(
            vlm, Path(photos), items[start : start + settings.batch_size], settings
        )
        files.write_whole(
            parts / f"{start}.jsonl", (json.dumps(one, ensure_ascii=False) for one in batch)
        )

    with lock:
        done = [parts / f"{start}.jsonl" for start in starts]
        if not all(part.exists() for part in done):
            return False
        files.write_whole(answers, (files.read_text(part).rstrip("\n") for part in done))
        shutil.rmtree(parts)
    return True


def _answer_batch(
    vlm: VLM, photos: Path, items: list[Item], settings: Settings
) -> Iterator[Record]:
    began = time.perf_counter()
    pictures, errors = {}, {}
    for index, item in enumerate(items):
        try:
            pictures[index] = files.open_picture(photos / item.image)
        except OSError as error:
            errors[index] = str(error)
            tqdm.write(f"skipped: {error}", file=sys.stderr)
    found = []
    if pictures:
        found = answer(
            vlm,
            [[picture] for picture in pictures.values()],
            [items[at].question for at in pictures],
            [(*variant, *settings.methods) for variant in settings.variants or [()]],
            **settings.generation,
        )
    seconds = round((time.perf_counter() - began) / len(items), 3)
    remaining = [iter(answers) for answers in found]
    for index, item in enumerate(items):
        base = {"image_id": records.image_id(item.image), **item._asdict()}
        base = {name: value for name, value in base.items() if value is not None}
        for variant in range(len(settings.variants) or 1):
            record = {**base, "variant": variant} if settings.variants else base
            if index in errors:
                yield {**record, "error": errors[index]}
            else:
                text, tokens, ended = next(remaining[variant])
                yield {
                    **record,
                    "caption": text,
                    "ended": ended,
                    "cut_off": ended == "limit",
                    "tokens": tokens,
                    "seconds": seconds,
                }


def _identity(vlm: VLM, items: list[Item], settings: Settings) -> dict[str, Any]:
    """All that the answers depend on."""
    identity = {
        "model": vlm.model.name_or_path,
        "revision": vlm.revision,
        "dtype": str(vlm.model.dtype).removeprefix("torch."),
        "tiles": getattr(vlm.processor.image_processor, "do_image_splitting", None),
        **vars(settings),
        "methods": catalogue.describe(settings.methods),
        "variants": [catalogue.describe(variant) for variant in settings.variants],
        "items": items,
    }
    return json.loads(json.dumps(identity))


def _revisions(settings: Settings) -> dict[str, int | str]:
    return catalogue.revisions([*settings.methods, *itertools.chain(*settings.variants)])


def _open_run(path: Path, identity: dict[str, Any], revisions: dict[str, int | str]) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    versions["attnreal-triton"] = __version__
    header = {"format": FORMAT, "version": VERSION, "versions": [], **identity}
    if path.exists():
        header = read_header(path)
        for name, value in identity.items():
            if header.get(name) != value:
                change = "" if name == "items" else f" ({header.get(name)} then, {value} now)"
                raise ValueError(
                    f"{path.parent} was started with other {name}{change}; "
                    "resume with the same settings, or give a new folder"
                )
        is_finished = path.with_name("answers.jsonl").exists()
        has_begun = any(path.parent.glob("parts/*.jsonl"))
        for name, revision in revisions.items():
            # A finished run of ours stays what it was. One of an edited file would mislead.
            is_stale = has_begun or (is_finished and name not in catalogue.METHODS)
            if is_stale and header["revisions"].get(name, 1) != revision:
                raise ValueError(
                    f"{path.parent} was started under a {name} that answered differently; "
                    "finish it with the code that started it, or give a new folder"
                )
        if is_finished:
            return
    versions_so_far = header["versions"] + [versions] * (versions not in header["versions"])
    current = {**header, "version": VERSION, "versions": versions_so_far, "revisions": revisions}
    if current != header:
        files.write_json(path, current)


def read_header(path: files.PathLike) -> dict[str, Any]:
    """A `run.json` in today's form. `version` still says which one it was written in."""
    header = files.read_versioned(path, FORMAT, VERSION)
    if header["version"] == 1:  # a variant was one method, and the guard had fewer settings
        header["variants"] = [[variant] for variant in header.get("variants", ())]
        header["methods"] = catalogue.describe(catalogue.rebuilt(header.get("methods", ())))
        header["revisions"] = {"guard": 0}
    header.setdefault("revisions", {})
    return header
