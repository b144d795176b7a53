"""A run's folder: what it says of itself, and which of its answers may be kept."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import files
from ..methods import catalogue
from ..terminal import tell
from .records import Record

FORMAT, VERSION = "attnreal-run", 3


def read_header(path: files.PathLike) -> dict[str, Any]:
    """A `run.json` in today's form. `version` still says which one it was written in."""
    header = files.read_versioned(path, FORMAT, VERSION)
    if header["version"] == 1:  # a variant was one method, and the guard had fewer settings
        header["variants"] = [[variant] for variant in header.get("variants", ())]
        header["methods"] = catalogue.describe(catalogue.rebuilt(header.get("methods", ())))
        header["revisions"] = {"guard": 0}
    header.setdefault("revisions", {})
    return header


@dataclass
class Storage:
    out: Path
    identity: dict[str, Any]  # all that the answers depend on, but for the next two and the photos
    revisions: dict[str, int | str]
    weights: dict[str, str]  # a fingerprint of each local folder of weights
    remarks: dict[str, Any]  # kept in the header, and free to change

    @property
    def answers(self) -> Path:
        return self.out / "answers.jsonl"

    @property
    def starts(self) -> range:
        return range(0, len(self.identity["items"]), self.identity["batch_size"])

    def part(self, start: int) -> Path:
        return self.out / "parts" / f"{start}.jsonl"

    def has(self, start: int) -> bool:
        return self.part(start).exists() or self.answers.exists()

    def open(
        self, versions: dict[str, str], is_stale: Callable[[Record], bool], tells: bool
    ) -> None:
        """Raises if the stored answers came from other settings; drops batches that are stale."""
        path = self.out / "run.json"
        header = read_header(path) if path.exists() else None
        if header is not None and not self.has_an_answer():
            header = None if self._difference(header) else header  # it blocks nothing
        if header is None:
            self._keep({})
            header = {
                "format": FORMAT,
                "versions": [],
                "revisions": self.revisions,
                **self.identity,
            }
        elif difference := self._difference(header):
            raise ValueError(
                f"{self.out} was started with other {difference}; resume with the same, or give a "
                "new folder"
            )
        stored = self._batches()
        kept = {at: own for at, own in stored.items() if not any(map(is_stale, _rows(own)))}
        reused = [row for own in kept.values() for row in _rows(own) if "error" not in row]
        is_finished = self.answers.exists() and len(kept) == len(stored)
        doubts = self._check_revisions(header, is_finished) if reused else []
        if tells and stored:
            _tell_reuse(reused, len(stored) - len(kept), doubts)
        if is_finished:
            return
        if len(kept) < len(stored):
            self._keep(kept)
        self.part(0).parent.mkdir(exist_ok=True)
        so_far = header["versions"] + [versions] * (versions not in header["versions"])
        own = {"version": VERSION, "versions": so_far, "revisions": self.revisions}
        files.write_json(path, {**header, **own, "weights": self.weights, **self.remarks})

    def assemble(self) -> bool:
        """Whether this call did it."""
        if self.answers.exists():
            return False
        parts = map(self.part, self.starts)
        files.write_whole(self.answers, (files.read_text(part).rstrip("\n") for part in parts))
        shutil.rmtree(self.out / "parts")
        return True

    def _difference(self, header: dict[str, Any]) -> str | None:
        for name, value in self.identity.items():
            if name == "items" and not _are_same_items(header.get(name, []), value):
                return "photos or questions"
            if name != "items" and header.get(name) != value:
                return f"{name} ({header.get(name)} then, {value} now)"
        changed = [
            name for name, own in header.get("weights", {}).items() if self.weights.get(name) != own
        ]
        return f"weights in {changed[0]}" if changed else None

    def _check_revisions(self, header: dict[str, Any], is_finished: bool) -> list[str]:
        doubts = []
        for name, revision in self.revisions.items():
            if revision == "":
                doubts.append(f"{name} has no file, so a change to it could not be checked")
            if header["revisions"].get(name, 1) == revision:
                continue
            # A finished run of ours stays what it was. One of an edited file would mislead.
            if not (is_finished and name in catalogue.METHODS):
                raise ValueError(
                    f"{self.out} was started under a {name} that answered differently; finish it "
                    "with the code that started it, or give a new folder"
                )
            doubts.append(f"they are those of an earlier {name}, which answered differently")
        return doubts

    def has_an_answer(self) -> bool:
        paths = [*self.out.glob("answers.jsonl"), *self.out.glob("parts/*.jsonl")]
        return any("error" not in row for path in paths for row in _rows(_lines(path)))

    def _batches(self) -> dict[int, list[str]]:
        """The stored lines of each batch, by its first item."""
        if not self.answers.exists():
            return {at: _lines(self.part(at)) for at in self.starts if self.part(at).exists()}
        lines, each = _lines(self.answers), len(self.identity["variants"]) or 1
        if len(lines) != each * len(self.identity["items"]):
            raise ValueError(f"{self.answers} has been edited; score it, or give a new folder")
        return {at: lines[at * each : (at + self.starts.step) * each] for at in self.starts}

    def _keep(self, batches: dict[int, list[str]]) -> None:
        """In an order that loses nothing if the process is killed."""
        self.part(0).parent.mkdir(exist_ok=True)
        if self.answers.exists():
            for start, lines in batches.items():
                files.write_whole(self.part(start), lines)
        for part in set(self.out.glob("parts/*.jsonl")) - set(map(self.part, batches)):
            part.unlink()
        self.answers.unlink(missing_ok=True)


def _are_same_items(stored: list[list[Any]], items: list[list[Any]]) -> bool:
    """Earlier versions stored a label only if its field was named so."""
    return len(stored) == len(items) and all(
        old in (new, [*new[:-1], None]) for old, new in zip(stored, items, strict=True)
    )


def _tell_reuse(reused: list[Record], redone: int, doubts: list[str]) -> None:
    if unchecked := sum("photo" not in row for row in reused):
        doubts = [
            f"{unchecked:,} are from an earlier release, so a change to their photos or to local "
            "weights could not be checked",
            *doubts,
        ]
    again = [f"{redone:,} batches are done again, for a changed or mended photo"] * bool(redone)
    tell("; ".join([f"Reusing {len(reused):,} answers", *doubts, *again]))


def _lines(path: Path) -> list[str]:
    return list(filter(str.strip, files.read_text(path).split("\n")))


def _rows(lines: list[str]) -> list[Record]:
    return list(map(json.loads, lines))
