"""Run a model on one fixed input, to tell whether an adapter or a hook changes it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel

from sbtrace import _compat


@torch.no_grad()
def outputs_of(module: Any) -> list[torch.Tensor]:
    """Return what a model makes of a fixed input, to tell whether something has changed it.

    That is its logits on a few tokens, and a summary of every token's embedding, since an adapter
    may change only a few of those.
    """
    embeddings = module.get_input_embeddings()
    weight = next(embeddings.parameters())
    size = module.config.get_text_config().vocab_size
    every = torch.arange(size, device="cpu" if weight.is_meta else weight.device)
    ids = every[torch.linspace(0, size // 2, 16).long()]
    logits = module(input_ids=ids[None], use_cache=False, return_dict=True).logits
    sums = [embeddings(part[None])[0].float().sum(-1) for part in every.split(16_384)]
    return [logits.float().cpu(), torch.cat(sums).cpu()]


def alike(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Tell whether two results of `outputs_of` differ by no more than float32's rounding."""
    return all(
        a.shape == b.shape and bool((a - b).abs().max() <= 1e-5 * a.abs().max())
        for a, b in zip(first, second, strict=True)
    )


@contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Let the user's own modules run in evaluation mode, on attributes that are then thrown away.

    A patched forward is bound to its module, so it cannot run on a copy. And a pass leaves marks:
    on a CPU it repacks 4-bit weights into a form that cannot be trained through.
    """
    doubles = dict(zip(module.modules(), _compat.sharing_copy(module).modules(), strict=True))
    found = {part: vars(part) for part in doubles}
    try:
        for part, double in doubles.items():
            part.__dict__ = {
                name: copy.copy(value) if isinstance(value, dict) or name == "state" else value
                for name, value in found[part].items()
            }
            part.training = False
            for name, parameter in double.named_parameters(recurse=False):
                part.register_parameter(name, parameter)
        _compat.avoid_packed_cpu_format(module, training=False)
        # A trainer's mixed precision is a patched forward too. It is no part of the model.
        extract_model_from_parallel(module, keep_fp32_wrapper=False)
        yield
    finally:
        for part, attributes in found.items():
            part.__dict__ = attributes
