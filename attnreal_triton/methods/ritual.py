"""RITUAL: add the logits of a randomly transformed picture."""

from __future__ import annotations

import math
import zlib
from random import Random
from typing import Any

from torch import Tensor

from .. import extras
from .contrastive import Contrastive
from .method import Branch
from .request import Request
from .settings import setting


class RITUAL(Contrastive):
    """Decodes from `main + strength * second`. Needs `processor=` and `generate(images=)`."""

    strength: float = setting(3.0)
    seed: int = 0

    def second_branch(self, request: Request) -> Branch:
        return Branch(request.with_pictures([self.transformed(one) for one in request.pictures()]))

    def combine(self, main: Tensor, second: Tensor, step: int) -> Tensor:
        return main + self.strength * second

    def transformed(self, picture: Any) -> Any:
        """One flip, rotation, colour jitter, blur or crop, drawn from `seed` and the picture.

        torchvision's random transforms would draw from the generator that all threads share.
        """
        with extras.needed("models"):
            from torchvision.transforms import functional as images

        picture = picture.convert("RGB")
        draw = Random(self.seed + zlib.crc32(picture.tobytes()))
        match draw.choice(["mirror", "flip", "rotate", "jitter", "blur", "crop"]):
            case "mirror":
                return images.hflip(picture)
            case "flip":
                return images.vflip(picture)
            case "rotate":
                return images.rotate(picture, draw.uniform(-180, 180))
            case "jitter":
                for name in draw.sample(["brightness", "contrast", "saturation", "hue"], 4):
                    amount = draw.uniform(-0.5, 0.5) if name == "hue" else draw.uniform(0, 2)
                    picture = getattr(images, f"adjust_{name}")(picture, amount)
                return picture
            case "blur":
                reach = min(6, min(picture.size) - 1)
                return images.gaussian_blur(picture, 2 * reach + 1, draw.uniform(1.5, 2.0))
        return picture.crop(_crop_box(draw, *picture.size)).resize(picture.size)


def _crop_box(draw: Random, width: int, height: int) -> tuple[int, int, int, int]:
    """From 8% of the area up, with sides from 3:4 to 4:3 where the picture has room."""
    area, ratio = draw.uniform(0.08, 1) * width * height, (4 / 3) ** draw.uniform(-1, 1)
    across = min(math.ceil(math.sqrt(area * ratio)), width)
    down = min(math.ceil(math.sqrt(area / ratio)), height)
    left, top = draw.randint(0, width - across), draw.randint(0, height - down)
    return left, top, left + across, top + down
