"""Argument checks shared by the public functions. None of them waits for a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..layout import TokenLayout, as_python
from .call import Layer

is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
LARGEST = 1e30  # the kernels hold settings in float32, with room to multiply
_RANGES = {
    "alpha": (1.0, "between 0 and 1 (1 is plain attention)"),
    "threshold": (math.inf, "0 or more (the paper uses 1)"),
}


def number(name: str, value: object, top: float = math.inf, rule: str = "0 or more") -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) <= top:
        raise ValueError(f"{name} must be {rule}, not {value}")
    return float(value)


def softcap(value: object) -> float:
    """0 means no cap, and so does one that no score can come near."""
    cap = number("softcap", 0.0 if value is None else value)
    return 0.0 if cap == 0 or cap > LARGEST else max(cap, 1 / LARGEST)


def whole_number(name: str, value: object) -> int:
    found: Any = as_python(value)
    if not isinstance(found, int | torch.SymInt) or found < 0:
        raise ValueError(f"{name} must be a whole number from 0, not {value!r}")
    return found  # type: ignore[return-value]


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
    return TokenLayout(layout.to(like.device).snapshot())  # which no later edit can reach


def autocast(layer: Layer) -> Layer:
    """The tensors as torch's SDPA would take them under autocast."""
    device = layer[0].device.type
    if not (is_autocasting() and torch.is_autocast_enabled(device)):
        return layer
    dtype = torch.get_autocast_dtype(device)
    cast = (one if one is None or one.dtype == torch.float64 else one.to(dtype) for one in layer)
    return tuple(cast)  # type: ignore[return-value]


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


def indices(name: str, given: Any, shape: tuple[int | None, ...], like: Tensor) -> Tensor:
    """Lengths, offsets or page numbers, as contiguous int32 beside `like`. None is any size."""
    try:
        tensor = given if isinstance(given, Tensor) else torch.as_tensor(as_python(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, or lists of whole numbers: {error}") from error
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, or a list of whole numbers")
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(to is not None and size != to for size, to in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{wanted}]")
    if tensor.dtype == torch.int64:  # a value that is too large must not wrap round into range
        tensor = tensor.clamp(-(2**31), 2**31 - 1)
    return tensor.to(like.device, torch.int32).contiguous()


def is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def within(name: str, lengths: Tensor, most: float) -> None:
    if is_readable(lengths) and not all(0 <= length <= most for length in lengths.tolist()):
        raise ValueError(f"{name} must be between 0 and {most}, not {lengths.tolist()}")
