"""Compute attention over a prefix tree on a CPU, skipping what the mask hides.

A CPU's kernel scores every pair of tokens in a row, though each token sees only its own prompt.
Here a short run of tokens is scored against just the tokens that some of them see.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sbtrace"
_TILE = 96

_sdpa = AttentionInterface()["sdpa"]
_tiles = WeakTensorKeyDictionary()  # Every block of a pass gets the same mask.


def _attend(
    module: Any,
    query: torch.Tensor,  # (row, head, token, dim), as are `key` and `value`
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    mask = attention_mask
    biased = options.get("position_bias") is not None
    # Only a tree's mask is additive. Those that the model makes itself are boolean.
    if mask is None or not mask.is_floating_point() or biased or query.shape[2] <= _TILE:
        return _sdpa(module, query, key, value, mask, **options)
    if mask not in _tiles:
        parts = mask.split(_TILE, dim=2)
        seen = [
            (part > torch.finfo(mask.dtype).min).flatten(0, 2).any(dim=0).nonzero()[:, 0]
            for part in parts
        ]
        _tiles[mask] = [(at, part[..., at]) for at, part in zip(seen, parts, strict=True)]
    # transformers would first copy each key for every head that shares it.
    kernel = partial(F.scaled_dot_product_attention, scale=options.get("scaling"), enable_gqa=True)
    outputs = [
        kernel(part, key.index_select(2, at), value.index_select(2, at), small).transpose(1, 2)
        for part, (at, small) in zip(query.split(_TILE, dim=2), _tiles[mask], strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
