"""`compare` against separate runs, and `score` on a large file: `python -m bench.commands`."""

from __future__ import annotations

import argparse
import functools
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from attnreal_triton import files
from attnreal_triton.pictures import open_picture

from . import timing
from .session import RESULTS, Session

PHOTO = Path(__file__).parents[1] / "examples/coffee.jpg"
ALPHAS = ("1", "0.95", "0.9", "0.85", "0.8", "0.75")
CLASSES = ("cup", "spoon", "bowl", "person", "chair", "dog")
CAPTIONS, WORDS = 10_000, 100


def attnreal(*commands: list[Any]) -> None:
    for command in commands:
        arguments = [sys.executable, "-m", "attnreal_triton", *map(str, command)]
        subprocess.run(arguments, check=True, capture_output=True)


def labels(folder: Path) -> list[Any]:
    files.write_whole(folder / "synonyms.txt", (f"{name}, {name}let" for name in CLASSES))
    files.write_json(folder / "truth.json", dict.fromkeys(range(CAPTIONS), CLASSES[:2]))
    return ["--truth", folder / "truth.json", "--synonyms", folder / "synonyms.txt"]


def compare(session: Session, folder: Path, count: int) -> None:
    photos, picture = folder / f"photos-{count}", open_picture(PHOTO)
    photos.mkdir()
    for at in range(count):
        picture.crop((4 * at, 3 * at, 4 * at + 300, 3 * at + 220)).save(photos / f"{at}.jpg")
    common = [*labels(folder), "--no-tiles", "--max-new-tokens", 64]
    together = ["compare", "chair", "--photos", photos, "--out", folder / f"all-{count}", *common]
    apart = [
        ["eval", photos, "--out", folder / f"{alpha}-{count}", "--alpha", alpha, *common]
        for alpha in ALPHAS
    ]
    contenders: dict[str, Any] = {
        "six evals": functools.partial(attnreal, *apart),
        "ours": functools.partial(attnreal, [*together, "--alpha", ",".join(ALPHAS)]),
    }
    times = timing.whole_runs(contenders, rounds=1)
    session.add(mode=f"{count} photos", model="SmolVLM-256M", times=times)


def score(session: Session, folder: Path) -> None:
    """The words are those of the manual, so that the lemmatiser gets many kinds."""
    words, draw = files.read_text(PHOTO.parents[1] / "docs/methods.md").split(), random.Random(0)
    words += CLASSES * (len(words) // 100)
    captions = {at: " ".join(draw.choices(words, k=WORDS)) for at in range(CAPTIONS)}
    files.write_json(folder / "captions.json", captions)
    command = ["score", "chair", folder / "captions.json", *labels(folder)]
    times = timing.whole_runs({"ours": functools.partial(attnreal, command)}, rounds=3)
    session.add(mode=f"{CAPTIONS:,} captions", times=times)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.commands", description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS)
    session = Session(parser.parse_args().out, tiny=False)
    session.begin("commands", math.inf)
    with tempfile.TemporaryDirectory() as folder:
        score(session, Path(folder))
        for count in (4, 32):
            compare(session, Path(folder), count)


if __name__ == "__main__":
    main()
