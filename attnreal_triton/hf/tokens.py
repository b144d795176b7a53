"""Which tokens of a prompt are visual."""

from typing import Any

import torch
from torch import Tensor

from ..methods.method import UnsupportedError


def visual_token_ids(config: Any) -> list[int]:
    names = ("image_token_id", "video_token_id")
    return [token for name in names if (token := getattr(config, name, None)) is not None]


def is_visual(config: Any, input_ids: Tensor) -> Tensor:
    tokens = visual_token_ids(config)
    if not tokens:
        raise UnsupportedError(
            f"a {config.model_type} model has no image token, so the image cannot be found: "
            "pass layout=TokenLayout(...) to generate or forward"
        )
    return torch.isin(input_ids, torch.tensor(tokens, device=input_ids.device))
