"""Compute attention for a few queries against the keys that they may see."""

import torch
import torch.nn.functional as F

from sbtrace.loading.attention import Scoring


def attend(
    query: torch.Tensor,  # (row, head, query, dim)
    key: torch.Tensor,  # (row, key head, key, dim), as is `value`
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: Scoring,
) -> torch.Tensor:
    """Return the (row, head, query, dim) output.

    `mask` comes from `additive`, and any window is part of it. With None, and no cap, attention is
    causal.
    """
    groups = query.shape[1] // key.shape[1]
    # On a GPU, grouped heads with a mask or in float32 would fall to the kernel that holds every
    # score in memory.
    if groups > 1 and (scoring.cap or query.device.type != "cpu"):
        key, value = (part.repeat_interleave(groups, dim=1) for part in (key, value))
    if not scoring.cap:
        grouped = key.shape[1] != query.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=grouped
        )
    assert mask is not None
    scores = torch.tanh(query @ key.mT * (scoring.scale / scoring.cap)) * scoring.cap
    return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def additive(sees: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn a boolean mask into one that is added to the scores."""
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf)
