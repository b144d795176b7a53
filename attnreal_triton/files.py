"""Reading users' pictures and text, and writing files so that a kill loses nothing."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import extras

PathLike = str | os.PathLike[str]


def open_picture(path: PathLike) -> Any:
    """An upright 8-bit RGB picture, with anything transparent shown on white."""
    with extras.needed("models"):
        from PIL import Image, ImageCms, ImageOps

    try:
        with Image.open(path) as stored:
            picture: Any = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OSError(
            f"cannot read the picture {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    if picture.mode.startswith(("I", "F")):  # converting would clip all but the darkest to white
        picture = picture.convert("F")
        brightest = picture.getextrema()[1]
        full_scale = 1 if stored.mode == "F" and brightest <= 1 else 65535
        if not stored.mode.startswith("I;16") and 1 < brightest <= 255:
            full_scale = 255
        return picture.point(lambda value: value * (255 / full_scale) + 0.5).convert("RGB")
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def read_text(path: PathLike) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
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
    partial = Path(f"{path}.{os.getpid()}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: PathLike, content: Any) -> None:
    write_whole(path, [json.dumps(content, indent=1, ensure_ascii=False)])
