"""The photos in a folder, and how rows of captions name them."""

from __future__ import annotations

import base64
import collections
import functools
import io
import os
from pathlib import Path
from typing import Any, NamedTuple

from .. import files
from ..pictures import open_picture
from . import records
from .fields import IMAGE_NAMES, Fields, stem, text_in
from .records import Record

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic")


class Folder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise NotADirectoryError(f"{path} is not a folder of photos")

    @functools.cached_property
    def names(self) -> list[str]:
        """Relative to the folder. Hidden files and folders, runs and our own plots are left out."""
        found = []
        for place, folders, names in os.walk(self.path):
            folders[:] = [
                name
                for name in folders
                if not (
                    name.startswith((".", "__MACOSX")) or Path(place, name, "run.json").exists()
                )
            ]
            found += [
                Path(place, name).relative_to(self.path).as_posix()
                for name in names
                if name.lower().endswith(SUFFIXES)
                and not (name.startswith(".") or name.endswith("-inspect.png"))
            ]
        if not found:
            raise ValueError(f"{self.path} holds no photos")
        return sorted(found)

    def find(self, image: Any) -> str | None:
        """The one photo with this path, or else with this name or id. Never one outside."""
        same = self._by_stem.get(stem(image), [])
        exact = [name for name in same if name == Path(str(image)).as_posix()]
        return (exact or same)[0] if len(exact or same) == 1 else None

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for name in self.names:
            found[stem(name)].append(name)
        return found


class Named(NamedTuple):
    name: str | None  # of a file
    id: str | None


def named(rows: list[Record], fields: Fields) -> list[Named]:
    """How each row names its photo. Beside a file's name, a plain `id` only counts rows."""
    name = None if "id" in fields.chosen else fields.find("image", rows, IMAGE_NAMES, same=stem)
    key = None
    if "image" not in fields.chosen:
        key = fields.find("id", rows, ("image_id",), () if name else ("id",))
    if name is None and key is None:
        fields.need("id", rows)
    found = []
    for number, row in enumerate(rows, 1):
        file, known = text_in(row, name), text_in(row, key)
        if file is None and known is None:
            raise ValueError(f"record {number} has no {name or key}")
        if file is None and str(known).lower().endswith(SUFFIXES):
            file, known = known, None
        found.append(Named(file, known and records.image_id(known)))
    return found


def data_url(path: files.PathLike, side: int) -> str:
    """The photo as a JPEG of at most `side` pixels each way, with none of its metadata."""
    picture, stored = open_picture(path), io.BytesIO()
    picture.thumbnail((side, side))
    picture.info.clear()
    picture.save(stored, "jpeg", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(stored.getvalue()).decode()}"
