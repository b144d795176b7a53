"""Fused attention that makes vision-language models hallucinate less."""

from typing import TYPE_CHECKING, Any

from .extras import load
from .hf.method import UnsupportedError
from .layout import Role, TokenLayout
from .methods.anchored import Anchored
from .methods.attnreal import AttnReal
from .methods.enar import Attend, EnAR, Envision
from .methods.loop_guard import LoopGuard
from .methods.m3id import M3ID
from .methods.pai import PAI
from .methods.ritual import RITUAL
from .methods.vcd import VCD
from .ops.attention import scaled_dot_product_attention
from .ops.engines import attention_varlen, attention_with_kvcache

if TYPE_CHECKING:
    from .hf.anatomy import layout_for as layout_for
    from .hf.cache import PromptCache as PromptCache
    from .methods.application import apply as apply
    from .methods.application import sweep as sweep

__all__ = [
    "M3ID",
    "PAI",
    "RITUAL",
    "VCD",
    "Anchored",
    "Attend",
    "AttnReal",
    "EnAR",
    "Envision",
    "LoopGuard",
    "Role",
    "TokenLayout",
    "UnsupportedError",
    "attention_varlen",
    "attention_with_kvcache",
    "scaled_dot_product_attention",
]
__version__ = "0.1.0"

# These need transformers, which is imported only when one of them is first used.
_ON_DEMAND = {
    "apply": "methods.application",
    "sweep": "methods.application",
    "layout_for": "hf.anatomy",
    "PromptCache": "hf.cache",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(load(f"{__name__}.{_ON_DEMAND[name]}", "models"), name)
