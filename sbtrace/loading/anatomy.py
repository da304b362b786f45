"""Find a model's parts from its module tree. What differs between model families is listed here."""

from typing import Any, TypedDict

import torch

from store import InputError

# The modules of a block whose outputs are added to the stream, each list in the order in which they
# run. These names are only a first guess: `sbtrace.engine.checks` tries them on the model itself.
#
# Some families normalise each branch before adding it, so the norms are what writes. The first row
# whose first two names are both in the block counts.
_NORMS_AFTER_BRANCHES = [
    ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
    ("post_operator_norm", "post_ffn_norm"),
    ("post_norm1", "post_norm2"),
]
# In the other families, every one of these that a block has writes to the stream.
_BRANCHES = [
    *("mamba", "mixer", "conv", "linear_attn", "temporal_block"),
    *("self_attn", "attn", "attention", "self_attention", "multi_head_attention"),
    *("mlp", "feed_forward", "ffn", "fc2", "mlp_block", "block_sparse_moe", "shared_mlp"),
]
# The norm through which a block's MLP reads the stream. The first that is not a write counts.
_NORMS_BETWEEN = ["pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"]


class Anatomy(TypedDict):
    """The dotted paths of a model's parts. It is a plain dict, since it is sent to NDIF."""

    blocks: str  # the list of transformer blocks
    decoder: str  # the module that holds that list
    head: str  # the output head
    writes: list[list[str]]  # for each block, what adds to the stream; empty if that is unknown
    between: list[str]  # for each block, what reads the stream between two writes, or ""


def find_anatomy(skeleton: Any, source: str) -> Anatomy:
    """Locate the parts of a model. `source` names it in an error."""
    depth = getattr(skeleton.config.get_text_config(), "num_hidden_layers", None)
    paths = {module: path for path, module in skeleton.named_modules()}
    stacks = [m for m in paths if isinstance(m, torch.nn.ModuleList) and len(m) == depth]
    head = skeleton.get_output_embeddings()
    if not stacks or head not in paths:
        raise InputError(
            f"{source} has no single stack of blocks under an output head. "
            "Choose a decoder-only language model."
        )
    # A vision tower may be just as deep. The language model's blocks lie beside its embeddings.
    embeddings = paths.get(skeleton.get_input_embeddings(), "")
    beside = [s for s in stacks if embeddings.startswith(paths[s].rpartition(".")[0] + ".")]
    blocks = (beside or stacks)[0]
    return {
        "writes": [_writes(block) for block in blocks],
        "between": [_between(block) for block in blocks],
        "blocks": paths[blocks],
        "decoder": paths[blocks].rpartition(".")[0],
        "head": paths[head],
    }


def _writes(block: Any) -> list[str]:
    parts = dict(block.named_children())
    names = next((row for row in _NORMS_AFTER_BRANCHES if parts.keys() >= set(row[:2])), _BRANCHES)
    return [name for name in names if name in parts]


def _between(block: Any) -> str:
    readers = dict(block.named_children()).keys() - set(_writes(block))
    return next((name for name in _NORMS_BETWEEN if name in readers), "")
