"""Fused attention that makes vision-language models hallucinate less."""

from typing import TYPE_CHECKING, Any

from . import extras
from .layout import Role, TokenLayout
from .methods.agla import AGLA
from .methods.anchored import Anchored
from .methods.attnreal import AttnReal
from .methods.catalogue import save_settings
from .methods.contrastive import Contrastive
from .methods.degf import DeGF
from .methods.dola import DoLa
from .methods.enar import Attend, EnAR, Envision, Prior
from .methods.loop_guard import LoopGuard
from .methods.m3id import M3ID
from .methods.method import Branch, Method, NextToken, Rule, UnsupportedError
from .methods.opera import OPERA
from .methods.pai import PAI
from .methods.request import Request
from .methods.ritual import RITUAL
from .methods.settings import Settings, setting
from .methods.vcd import VCD
from .ops.attention import scaled_dot_product_attention
from .ops.engines import attention_varlen, attention_with_kvcache
from .serving.options import vllm_options

if TYPE_CHECKING:
    from .hf.anatomy import layout_for as layout_for
    from .hf.application import apply as apply
    from .hf.application import sweep as sweep
    from .hf.cache import PromptCache as PromptCache

__all__ = [
    "AGLA",
    "M3ID",
    "OPERA",
    "PAI",
    "RITUAL",
    "VCD",
    "Anchored",
    "Attend",
    "AttnReal",
    "Branch",
    "Contrastive",
    "DeGF",
    "DoLa",
    "EnAR",
    "Envision",
    "LoopGuard",
    "Method",
    "NextToken",
    "Prior",
    "Request",
    "Role",
    "Rule",
    "Settings",
    "TokenLayout",
    "UnsupportedError",
    "attention_varlen",
    "attention_with_kvcache",
    "save_settings",
    "scaled_dot_product_attention",
    "setting",
    "vllm_options",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """These need transformers, which is imported only when one of them is first used."""
    if name not in ("apply", "sweep", "layout_for", "PromptCache"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extras.needed("models"):
        from .hf import anatomy, application, cache

    return getattr({"layout_for": anatomy, "PromptCache": cache}.get(name, application), name)


def _request(model: Any, inputs: Any, images: Any, processor: Any) -> Request:
    with extras.needed("models"):
        from .hf import anatomy, request

    return request.Request(anatomy.unwrap(model), processor, dict(inputs), images)


Request.open = staticmethod(_request)
