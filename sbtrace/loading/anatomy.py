"""Find a model's parts from its module tree. What differs between model families is listed here."""

from typing import Any, TypedDict

import torch

from store import InputError

# The two modules of a block whose outputs are added to the stream. The first pair that fits counts.
_WRITES = [
    # Gemma normalises each branch before adding it, so ablate after that norm.
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    *((name, "mlp") for name in ("self_attn", "attn", "attention", "self_attention")),
]


class Anatomy(TypedDict):
    """The dotted paths of a model's parts. It is a plain dict, since it is sent to NDIF."""

    blocks: str  # the list of transformer blocks
    decoder: str  # the module that holds that list
    head: str  # the output head
    writes: tuple[str, ...]  # within a block, what adds to the stream; empty if that is unknown


def find_anatomy(skeleton: Any, depth: int, source: str) -> Anatomy:
    """Locate the parts of a model that has `depth` blocks. `source` names it in an error."""
    modules = dict(skeleton.named_modules())
    stacks = [
        path
        for path, module in modules.items()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    ]
    head = skeleton.get_output_embeddings()
    if not stacks or head is None:
        raise InputError(
            f"{source} has no stack of {depth} blocks under an output head. "
            "Choose a decoder-only language model."
        )
    parts = dict(modules[stacks[0]][0].named_children())
    writes: tuple[str, ...] = next((w for w in _WRITES if parts.keys() >= set(w)), ())
    norms = [name for name, part in parts.items() if "Norm" in type(part).__name__]
    return {
        # A norm beyond the usual two may come after a branch, and put the direction back.
        "writes": writes if len(set(norms) - set(writes)) <= 2 else (),
        "blocks": stacks[0],
        "decoder": stacks[0].rpartition(".")[0],
        "head": next(path for path, module in modules.items() if module is head),
    }
