"""Let a pass hand a model's attention a `Pattern`, in place of a mask of every pair of tokens.

The model passes the pattern on as it would a mask, and says which layers have a sliding window.
Given anything else, attention is computed just as the model itself would.
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

# The implementation to load a model with, in place of each of transformers' own.
NAMES = {"sdpa": "sbtrace", "eager": "sbtrace_capped"}


@dataclass(frozen=True)
class Scoring:
    """How one layer scores a query against the keys."""

    scale: float
    window: int | None  # a token sees only this many, itself included
    cap: float | None  # scores are squashed into (-cap, cap), as in Gemma-2


class Pattern(ABC):
    """Says which tokens each token of a pass sees, and computes attention accordingly."""

    # Models look at a mask's shape, and would convert one of fewer dimensions.
    ndim, shape = 4, (0, 0, 0, 0)

    @abstractmethod
    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,  # (row, head, token, dim)
        key: torch.Tensor,  # (row, key head, token, dim), as is `value`
        value: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Return the (row, token, head, dim) output of one layer's attention."""


@dataclass(frozen=True)
class _Masked:
    """What the model gets back when it asks for the mask of one kind of layer."""

    pattern: Pattern
    window: int | None


def _mask(own: str, *, attention_mask: Any = None, **options: Any) -> Any:
    if not isinstance(attention_mask, Pattern):
        return AttentionMaskInterface()[own](attention_mask=attention_mask, **options)
    if options.get("use_vmap"):
        raise NotImplementedError("The model adds a rule of its own to the causal mask.")
    return _Masked(attention_mask, options.get("local_size"))


@torch.compiler.disable
def _attend(
    own: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, Any]:
    if not isinstance(attention_mask, _Masked):
        # Each family keeps its eager attention beside its classes.
        family = sys.modules[type(module).__module__]
        kernel = family.eager_attention_forward if own == "eager" else AttentionInterface()[own]
        return kernel(module, query, key, value, attention_mask, **options)
    if any(torch.is_tensor(one) and one.is_floating_point() for one in options.values()):
        raise NotImplementedError("The model adds a bias or a sink to its attention scores.")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, attention_mask.window, options.get("softcap"))
    return attention_mask.pattern.attend(module, query, key, value, scoring), None


for _own, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
