"""Estimate the memory that a training pass keeps for its backward pass."""

import torch

from sbtrace.loading.spec import ModelSpec
from sbtrace.tuning.lora import first_trained


def kept_bytes(model: ModelSpec, tokens: int, *, checkpointed: bool) -> int:
    """Return the bytes that a row of `tokens` tokens keeps, a little high.

    With gradient checkpointing, each block keeps only its input, and one at a time is run again.
    """
    config, size = model.config, getattr(torch, str(model.options.dtype)).itemsize
    inner = getattr(config, "intermediate_size", None) or 4 * model.width
    # The MLP keeps four inner values. Up to four norms keep two each in float32, and attention
    # keeps its input and output, its queries, and copies of the keys and values for each tile.
    block = tokens * (4 * size * inner + (32 + 8 * size) * model.width)
    block += tokens**2 * size * model.width // 96
    if model.attention == "eager":  # It keeps the scores before and after the softmax.
        block += tokens**2 * getattr(config, "num_attention_heads", 1) * (4 + 2 * size)
    trained = model.depth - first_trained(model)
    return 2 * block + trained * tokens * size * model.width if checkpointed else trained * block
