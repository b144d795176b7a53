"""Opening users' pictures as a viewer would show them."""

from __future__ import annotations

import io
import warnings
from contextlib import suppress
from typing import Any

from . import extras
from .files import PathLike

MOST_PIXELS = 170_000_000
_ORIENTATION, _SAMPLE_FORMAT = 274, 339  # tags of EXIF and TIFF
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip
_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 31, 32)  # bits that cameras and programs fill


def open_picture(path: PathLike) -> Any:
    """An upright 8-bit RGB picture, with anything transparent shown on white. Raises OSError."""
    with extras.needed("models"):
        from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of sizes below our limit, and of odd tags
            with Image.open(path) as stored:
                if stored.width * stored.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                return _upright(_in_rgb(stored), stored)
    except Image.DecompressionBombError as error:
        raise OSError(
            f"cannot read the picture {path}: it has over {MOST_PIXELS:,} pixels"
        ) from error
    except Exception as error:  # on a damaged file, decoders raise errors of every kind
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot read the picture {path}: {reason}") from error


def _upright(picture: Any, stored: Any) -> Any:
    """Pillow's own helper also writes the tags back, and fails on any of a wrong type."""
    from PIL import Image

    turn = None
    with suppress(Exception):
        turn = _TURNS.get(stored.getexif().get(_ORIENTATION))
    return picture if turn is None else picture.transpose(Image.Transpose[turn])


def _in_rgb(stored: Any) -> Any:
    from PIL import Image, ImageCms

    if stored.mode.startswith(("I", "F")):
        return Image.fromarray(_in_eight_bits(stored)).convert("RGB")
    if stored.mode == "CMYK" and (profile := stored.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers also pass over a profile that does not fit
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(stored, io.BytesIO(profile), screen, outputMode="RGB")
    is_deep = any(";16" in str(tile[3]) for tile in getattr(stored, "tile", ()))
    picture = stored
    if stored.has_transparency_data:
        white = Image.new("RGBA", stored.size, "white")
        picture = Image.alpha_composite(white, stored.convert("RGBA"))
    picture = picture.convert("RGB")
    if is_deep and max(high for _, high in picture.getextrema()) < 64:  # Pillow keeps the top byte
        raise ValueError("its colours fill at most 14 of their 16 bits; save it at full range")
    return picture


def _in_eight_bits(stored: Any) -> Any:
    """Files do not say how many of their bits are used, so the fewest that hold it are taken."""
    import numpy

    values = numpy.asarray(stored)
    if stored.mode == "I" and getattr(stored, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view("uint32")  # Pillow reads them as signed
    low, high = float(values.min()), float(values.max())
    is_whole = values.dtype.kind != "f" or bool((values % 1 == 0).all())
    if values.dtype.kind == "f" and low >= -0.1 and high <= 1.1:  # resampling overshoots a little
        white = 1.0
    elif is_whole and low >= 0 and high < 2**32:
        is_widened = values.itemsize == 2 and not (values % 257).any()  # from 8 bits to all 16
        white = 65535 if is_widened else next(2**bits - 1 for bits in _DEPTHS if high < 2**bits)
    elif low >= 0 and 16 <= high <= 255:
        white = 255.0
    else:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, and nothing says which are black and "
            "white; save it with 8 bits, or as floats from 0 to 1"
        )
    return (values.astype("float32") * (255 / white)).round().clip(0, 255).astype("uint8")
