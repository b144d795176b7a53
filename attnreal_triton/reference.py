"""The definition of AttnReal in eager PyTorch. Every other backend is tested against it.

Equation numbers are those of Tu et al., "Attention Reallocation: Towards Zero-cost and
Controllable Hallucination Mitigation of MLLMs". Tensors broadcast to [batch, heads, queries, keys].
"""

import torch
from torch import Tensor

from .layout import Role

# Every backend raises the threshold by this factor, so that rounding cannot make a tie a sink.
TIE_MARGIN = 1 + 2**-17
# A float mask at or below this excludes its key, as the usual -1e4, -1e9 and -inf mean to.
MASK_FLOOR = -8192.0


def reallocate(
    weights: Tensor, roles: Tensor, visible: Tensor, alpha: Tensor | float, sinks: Tensor
) -> Tensor:
    """Move weight from the sinks to the visual keys."""
    visual = visible & (roles == Role.VISUAL)
    n_visual = visual.sum(-1, keepdim=True)
    recycled = (1 - alpha) * weights * (sinks & (n_visual > 0))  # (5): a sink keeps alpha * p
    delta = recycled.sum(-1, keepdim=True)
    return weights - recycled + visual * delta / n_visual.clamp(min=1)  # (6)


def find_sinks(
    weights: Tensor, roles: Tensor, visible: Tensor, threshold: Tensor | float
) -> Tensor:
    """The output keys that get more than `threshold` times the mean weight."""
    n = visible.sum(-1, keepdim=True).to(weights.dtype)
    return visible & (roles == Role.OUTPUT) & (weights > threshold * TIE_MARGIN / n)  # (4)


def softmax(scores: Tensor, visible: Tensor, sink_logits: Tensor | None = None) -> Tensor:
    """Softmax over the visible keys; zeros where there are none.

    `sink_logits`, one per head, join the normaliser and carry no value (GPT-OSS).
    """
    keys = scores.shape[-1]
    scores = scores.masked_fill(~visible, -torch.inf)
    scores = scores.masked_fill(~visible.any(-1, keepdim=True), 0)
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :keys] * visible


def adjust_scores(
    scores: Tensor, roles: Tensor, bias: Tensor | None, softcap: float, visual_boost: float
) -> Tensor:
    """What may stand between `scale * q.k` and the softmax."""
    if softcap:  # Gemma 2
        scores = softcap * torch.tanh(scores / softcap)
    if visual_boost:  # PAI
        scores = torch.where(roles == Role.VISUAL, scores + visual_boost * scores.abs(), scores)
    return scores if bias is None else scores + bias
