import struct
import zlib

import numpy
import pytest

from attnreal_triton.pictures import open_picture

from ..hf.families import Image

GREY = numpy.kron([[0, 60], [130, 255]], numpy.ones((8, 16))).astype("uint8")
UPRIGHT = Image.fromarray(GREY)


def deep(bits, dtype):
    return Image.fromarray((GREY / 255 * (2**bits - 1)).round().astype(dtype))


def exif(*entries):
    """Of (tag, type, count, value)."""
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def png(width, height, bits, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def srgb():
    from PIL import ImageCms

    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


TURNED, SIDEWAYS = (274, 3, 1, 6), UPRIGHT.rotate(90, expand=True)
SAVED = {
    "grey.png": (UPRIGHT, {}),
    "rotated.jpg": (SIDEWAYS, {"exif": exif(TURNED)}),
    "rotated.tif": (SIDEWAYS, {"tiffinfo": {274: 6}}),
    "mistyped.jpg": (SIDEWAYS, {"exif": exif(TURNED, (282, 2, 4, 0x636261), (271, 11, 1, 1))}),
    "cmyk.jpg": (UPRIGHT.convert("CMYK"), {}),
    "wrong profile.jpg": (UPRIGHT.convert("CMYK"), {"icc_profile": srgb()}),
    "broken profile.jpg": (UPRIGHT.convert("CMYK"), {"icc_profile": b"nonsense" * 40}),
    "16.png": (deep(16, "uint16"), {}),
    "12 in 16.png": (deep(12, "uint16"), {}),
    "big-endian.tif": (deep(16, ">u2"), {}),
    "12 in 32.tif": (deep(12, "int32"), {}),
    "31.tif": (deep(31, "int32"), {}),
    "float.tif": (Image.fromarray((GREY / 255).astype("float32")), {}),
    "float to 255.tif": (Image.fromarray((GREY * 0.999).astype("float32")), {}),
    "12 as float.tif": (deep(12, "float32"), {}),
    "alpha.png": (Image.merge("LA", [Image.new("L", (32, 16)), Image.fromarray(255 - GREY)]), {}),
    "keyed.png": (
        Image.fromarray(numpy.where(GREY == 255, 7, GREY)).convert("P"),
        {"transparency": 7},
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_pictures_come_out_right(name, tmp_path):
    picture, options = SAVED[name]
    picture.save(tmp_path / name, **options, **{"quality": 100} if name.endswith("jpg") else {})
    found = numpy.array(open_picture(tmp_path / name)).astype(int)
    assert found.shape == (16, 32, 3) and abs(found - GREY[..., None]).max() <= 2


@pytest.mark.parametrize("values", [GREY / 80, GREY - 100.5, GREY * numpy.nan])
def test_values_with_no_known_white_are_refused(values, tmp_path):
    Image.fromarray(values.astype("float32")).save(tmp_path / "odd.tif")
    with pytest.raises(OSError, match="its values run from"):
        open_picture(tmp_path / "odd.tif")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(13_100, 13_100, 8, b""), "over 170,000,000 pixels"),
        (png(90_000, 90_000, 8, b""), "over 170,000,000 pixels"),
        (png(1, 1, 16, b"\0" + b"\x0f\xff" * 3), "at most 14 of their 16 bits"),
        (png(9, 9, 8, b"\0")[:-20], "cannot read the picture"),
    ],
    ids=["large", "huge", "12-bit colour", "cut short"],
)
def test_the_cause_is_named(content, message, tmp_path):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(OSError, match=message):
        open_picture(tmp_path / "a.png")
