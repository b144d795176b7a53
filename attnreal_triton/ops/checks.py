"""Argument checks shared by the public functions. None of them waits for a GPU."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from ..layout import TokenLayout

BACKENDS = ("auto", "triton", "torch", "reference")
_RANGES = {
    "alpha": (1.0, "between 0 and 1 (1 is plain attention)"),
    "threshold": (math.inf, "0 or more (the paper uses 1)"),
}


def backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(BACKENDS)}")


def number(name: str, value: object, top: float = math.inf, rule: str = "0 or more") -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) <= top:
        raise ValueError(f"{name} must be {rule}, not {value}")
    return float(value)


def setting(name: str, value: object) -> float:
    """One value of alpha or threshold."""
    return number(name, value, *_RANGES[name])


def per_sequence(name: str, value: float | Tensor, batch: int, like: Tensor) -> float | Tensor:
    """Alpha or threshold, as a float or a contiguous float32 `[batch]` tensor beside `like`."""
    if not isinstance(value, Tensor):
        return number(name, value, *_RANGES[name])
    if value.ndim > 1 or value.numel() not in (1, batch):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; give a float, or one value for each of the "
            f"{batch} sequences"
        )
    if is_readable(value):
        for item in value.reshape(-1).tolist():
            setting(name, item)
    if value.shape != (batch,):
        value = value.expand(batch)
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return value.to(like.device, dtype).contiguous()


def inert(alpha: float | Tensor, threshold: float | Tensor, visual_boost: float) -> None:
    """With no layout, nothing may be asked for that needs one."""
    if not isinstance(threshold, Tensor):
        setting("threshold", threshold)
    if isinstance(alpha, Tensor):
        is_on = not alpha.is_cpu or bool((alpha != 1).any())
    else:
        is_on = setting("alpha", alpha) != 1
    if is_on or visual_boost:
        name = "alpha other than 1" if is_on else "visual_boost"
        raise ValueError(f"{name} needs a layout: pass layout=TokenLayout(...) to mark the image")


def layout_for(layout: TokenLayout, batch: int, like: Tensor, prompts: int = 1) -> TokenLayout:
    if not isinstance(layout, TokenLayout):
        raise TypeError(f"layout must be a TokenLayout, not {type(layout).__name__}")
    if layout.batch not in (1, batch, prompts):
        raise ValueError(
            f"layout has {layout.batch} rows but the batch has {batch}; "
            "give it one row, or one for each sequence"
        )
    return layout.to(like.device)


def alike(query: Tensor, key: Tensor, value: Tensor) -> None:
    dtype, device = query.dtype, query.device
    if key.dtype != dtype or value.dtype != dtype or not dtype.is_floating_point:
        raise TypeError(
            "query, key and value must share one floating-point dtype, "
            f"not {dtype}, {key.dtype} and {value.dtype}"
        )
    if key.device != device or value.device != device:
        raise ValueError(
            f"query, key and value must be on one device, not {device}, {key.device} "
            f"and {value.device}"
        )


def indices(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Lengths, offsets or page numbers, as contiguous int32 beside `like`."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")
    return tensor.to(like.device, torch.int32).contiguous()


def is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def within(name: str, lengths: Tensor, most: float) -> None:
    if is_readable(lengths) and not all(0 <= length <= most for length in lengths.tolist()):
        raise ValueError(f"{name} must be between 0 and {most}, not {lengths.tolist()}")
