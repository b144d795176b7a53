"""Answering questions on a folder of photos, in a run that survives being killed.

Batches are fixed by the order of the items, each has its own seed, and each is written whole. So
the result is the same however often the run was resumed and however many processes shared it.
"""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import json
import os
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from .. import __version__, files
from ..hf import answering
from ..hf.answering import Recipe, answer
from ..hf.vlm import VLM
from ..methods import catalogue
from ..pictures import open_picture
from ..terminal import tell
from . import questions, records, workers
from .benchmark import Benchmark, Question, Reading, Sources
from .records import Record
from .storage import Storage
from .storage import read_header as read_header
from .workers import Worker

LARGEST_SEED = 2**62
_MODEL_FILES = (".safetensors", ".json", ".jinja", ".txt", ".model")


class Item(NamedTuple):
    image: str | None  # relative to the folder of photos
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
    names: Sequence[str] = ()  # of the variants

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {self.batch_size}")
        if not 0 < self.generation.get("top_p", 1) <= 1:
            raise ValueError(
                f"top_p must be above 0 and at most 1, not {self.generation['top_p']:g}"
            )
        if abs(self.seed) > LARGEST_SEED:
            raise ValueError(f"seed must be at most {LARGEST_SEED} either way")

    @property
    def recipes(self) -> list[Recipe]:
        return [(*variant, *self.methods) for variant in self.variants or [()]]


def generation(max_new_tokens: int, beams: int = 1, top_p: float | None = None) -> dict[str, Any]:
    sampling = {} if top_p is None else {"do_sample": True, "top_p": top_p, "top_k": 0}
    return {"max_new_tokens": max_new_tokens, "num_beams": beams, **sampling}


def items_for(
    benchmark: Benchmark | None,
    sources: Sources,
    folder: files.PathLike,
    prompt: str | None = None,
    suffix: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    only: Collection[str] = (),
) -> list[Item]:
    """What is to be asked, once it is known that the answers can be scored.

    `only` has the keys of the questions that others answered, if these are to be paired with them.
    """
    if benchmark is None:
        asked = questions.asked_of(folder, prompt, questions.unlabelled(sources))
    else:
        asked = benchmark.questions(folder, prompt)
    if only and benchmark is not None:
        if limit:
            raise ValueError("--limit cannot go with others' answers, which settle what is asked")
        rows = [_row(_item(one, None)) for one in asked]
        keys = [one.key for one in benchmark.matched(rows, Reading(), "caption")]
        if lacking := set(only) - set(keys):
            raise ValueError(
                f"{folder} lacks {len(lacking):,} of the photos that the others describe"
            )
        asked = [one for one, key in zip(asked, keys, strict=True) if key in only]
    chosen = random.Random(seed).sample(range(len(asked)), min(limit or len(asked), len(asked)))
    asked = [asked[at] for at in sorted(chosen)]
    (questions.check_images if benchmark is None else benchmark.check)(asked)
    return [_item(one, suffix) for one in asked]


def _item(question: Question, suffix: str | None) -> Item:
    text = f"{question.text} {suffix}" if suffix else str(question.text)
    return Item(question.image, text, question.id, question.label)


def _row(item: Item) -> Record:
    """What an answer's row says of its question."""
    row = {"image_id": item.image and records.image_id(item.image), **item._asdict()}
    return {name: value for name, value in row.items() if value is not None}


def run(
    load: Callable[[], VLM],
    photos: files.PathLike,
    items: list[Item],
    out: files.PathLike,
    settings: Settings,
    is_alone: bool = False,
) -> bool:
    """Work until the run is complete, or others have the rest. True in the process that reports."""
    out, worker = Path(out), Worker() if is_alone else Worker.of_environment()
    _check_places(Path(photos), items, out)
    out.mkdir(parents=True, exist_ok=True)
    with worker.joined(out):
        vlm = load()
        answering.check(vlm, settings.recipes)
        batches = _Batches(vlm, Path(photos), items, settings)
        storage = _storage(vlm, Path(photos), items, out, settings)
        with workers.exclusive(out):
            storage.open(_versions(), batches.is_stale, tells=worker.rank == 0)

        # Each begins with its own share, and goes on with what nobody has begun.
        own = storage.starts[worker.rank :: worker.workers]
        order = [*own, *(start for start in reversed(storage.starts) if start not in own)]
        todo = [start for start in order if not storage.has(start)]
        for start in tqdm(todo, unit="batch", disable=worker.rank > 0 or not todo):
            batches.store(storage, start, waits=False)
        if not worker.judges(out):
            return False
        for start in todo:
            batches.store(storage, start, waits=True)
        with workers.exclusive(out):
            reports = storage.assemble() or worker.rank == 0
    if reports and not storage.has_an_answer():
        raise ValueError(f"no photo could be read; {storage.answers} has the reasons")
    return reports


def _check_places(photos: Path, items: list[Item], out: Path) -> None:
    others = [one for one in out.glob("[!.]*") if not one.name.startswith(("run.json", "parts"))]
    if others and not (out / "run.json").exists():
        raise FileExistsError(f"{out} holds other files; give a new or empty folder")
    names = list(dict.fromkeys(item.image for item in items if item.image is not None))
    missing = [name for name in names if not os.path.isfile(photos / name)]
    if missing:
        message = f"{photos} lacks {len(missing):,} of {len(names):,} photos, such as {missing[0]}"
        if len(missing) == len(names):
            raise FileNotFoundError(message)
        tell(message)


@dataclass
class _Batches:
    vlm: VLM
    photos: Path
    items: list[Item]
    settings: Settings

    def __post_init__(self) -> None:
        # Neighbouring rows mostly share a photo.
        self.fingerprint = functools.lru_cache(64)(
            lambda image: image and files.fingerprint([self.photos / image])
        )

    def is_stale(self, row: Record) -> bool:
        """Whether a stored row's photo has changed, or can now be read."""
        if "error" in row:
            try:
                self._pictures(Item(row.get("image"), row["question"]), tries_processor=True)
            except OSError:
                return False
            return True
        try:
            return row.get("photo") not in (None, self.fingerprint(row.get("image")))
        except OSError as error:
            raise OSError(
                f"{row['image']} has an answer in this run, but cannot be read now "
                f"({error.strerror}); put it back, or give a new folder"
            ) from error

    def store(self, storage: Storage, start: int, waits: bool) -> None:
        if storage.has(start):
            return
        lock = storage.out / f".batch-{start}"
        with workers.claimed(lock, waits) as is_ours:
            if is_ours and not storage.has(start):
                rows = self._rows(self.items[start : start + self.settings.batch_size], start)
                lines = [json.dumps(row, ensure_ascii=False) for row in rows]
                files.write_whole(storage.part(start), lines)
        if is_ours:  # the batch is stored, so whoever takes the lock next has nothing to do
            with suppress(OSError):
                lock.unlink()

    def _pictures(self, item: Item, tries_processor: bool) -> list[Any]:
        pictures = [] if item.image is None else [open_picture(self.photos / item.image)]
        try:
            if tries_processor:
                self.vlm.inputs([pictures], [item.question])
        except Exception as error:  # each processor has its own limits, and its own errors
            raise OSError(f"the model's processor refuses {item.image}: {error}") from error
        return pictures

    def _answers(self, items: list[Item], start: int, is_wary: bool = False) -> list[Any]:
        """For each item its answers under each recipe, or the reason that it has none."""
        found: list[Any] = []
        for item in items:
            try:
                found.append(self._pictures(item, is_wary))
            except OSError as error:
                found.append(str(error))
        usable = [at for at, one in enumerate(found) if isinstance(one, list)]
        if not usable:
            return found
        torch.manual_seed(self.settings.seed + start)
        try:
            answers = answer(
                self.vlm, [found[at] for at in usable], [items[at].question for at in usable],
                self.settings.recipes, **self.settings.generation,
            )  # fmt: skip
        except answering.InputError:
            if is_wary:
                raise
            return self._answers(items, start, is_wary=True)
        for at, *own in zip(usable, *answers, strict=True):
            found[at] = own
        return found

    def _rows(self, items: list[Item], start: int) -> Iterator[Record]:
        for item, found in zip(items, self._answers(items, start), strict=True):
            base = _row(item)
            if isinstance(found, str):
                tell(f"skipped: {found}")
            for variant in range(len(self.settings.recipes)):
                row = {**base, "variant": variant} if self.settings.variants else base
                if isinstance(found, str):
                    yield {**row, "error": found}
                    continue
                text, tokens, ended, seconds = found[variant]
                yield {
                    **row, "caption": text, "ended": ended, "cut_off": ended == "limit",
                    "tokens": tokens, "seconds": round(seconds, 3),
                    "photo": self.fingerprint(item.image),
                }  # fmt: skip


def _storage(vlm: VLM, photos: Path, items: list[Item], out: Path, settings: Settings) -> Storage:
    identity = {
        "model": vlm.model.name_or_path,
        "revision": vlm.revision,
        "dtype": str(vlm.model.dtype).removeprefix("torch."),
        "tiles": getattr(vlm.processor.image_processor, "do_image_splitting", None),
        "methods": catalogue.describe(settings.methods),
        "variants": [catalogue.describe(variant) for variant in settings.variants],
        "generation": settings.generation,
        "batch_size": settings.batch_size,
        "seed": settings.seed,
        "items": items,
    }
    methods = list(itertools.chain(*settings.recipes))
    named = [
        value for one in catalogue.describe(methods) for key, value in one.items() if key != "name"
    ]
    folders = [one for one in (vlm.model.name_or_path, *named) if isinstance(one, str) and one]
    weights = {one: _weights(Path(one)) for one in dict.fromkeys(folders) if os.path.isdir(one)}
    remarks = {"photos": str(photos.resolve()), "names": list(settings.names)}
    revisions = catalogue.revisions(methods)
    return Storage(out, json.loads(json.dumps(identity)), revisions, weights, remarks)


def _weights(folder: Path) -> str:
    """A diffusion model keeps its parts in folders; a language model, at most its checkpoints."""
    paths = folder.glob("*" if (folder / "config.json").exists() else "*/*")
    return files.fingerprint(sorted(one for one in paths if one.suffix in _MODEL_FILES))


def _versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return {**versions, "attnreal-triton": __version__}
