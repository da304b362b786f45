"""The slow, obvious way: plain transformers, one prompt at a time, with forward hooks."""

import functools
from contextlib import contextmanager

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sbtrace import Ablate, Add


@functools.cache
def load(source):
    module = AutoModelForCausalLM.from_pretrained(
        source, dtype="float32", attn_implementation="eager"
    )
    return module.requires_grad_(False), AutoTokenizer.from_pretrained(source)


def blocks(module):
    return getattr(module.base_model, "layers", None) or module.base_model.h


def run(module, ids):
    """Every block's output (layer, token, dim), and the log-probabilities (token, vocabulary)."""
    outputs = []

    def keep(_block, _inputs, output):
        outputs.append((output[0] if isinstance(output, tuple) else output)[0])

    hooks = [block.register_forward_hook(keep) for block in blocks(module)]
    logits = module(torch.tensor([ids])).logits[0]
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs).numpy(), logits.log_softmax(-1).numpy()


def greedy(module, ids, steps, stops):
    """Argmax, with no cache and no generation config."""
    reply = []
    while len(reply) < steps:
        token = int(run(module, ids + reply)[1][-1].argmax())
        if token in stops:
            break
        reply.append(token)
    return reply


def encode(tokenizer, text, raw=False, prefill=""):
    """A prompt's tokens, and which of them spell out `text`."""
    whole = text
    if not raw:
        messages = [{"role": "user", "content": text}]
        whole = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    encoded = tokenizer(whole + prefill, add_special_tokens=raw)
    start = whole.rindex(text)
    own = slice(encoded.char_to_token(start), encoded.char_to_token(start + len(text) - 1) + 1)
    return encoded["input_ids"], own


def error(found, expected):
    """The largest relative error of any one vector."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def sites(module, edit):
    """The modules whose outputs an edit changes, written out for each family."""
    layers = list(blocks(module))
    if not isinstance(edit, Ablate):
        return [layers[edit.layer]]
    if edit.outputs_only:
        return layers
    embedding, *writes = {
        "gemma2": ("embed_tokens", "post_attention_layernorm", "post_feedforward_layernorm"),
        "gpt2": ("drop", "attn", "mlp"),
        "bloom": ("word_embeddings_layernorm", "self_attention", "mlp"),
    }.get(module.config.model_type, ("embed_tokens", "self_attn", "mlp"))
    return [
        getattr(module.base_model, embedding),
        *(getattr(b, name) for b in layers for name in writes),
    ]


@contextmanager
def hooked(module, edits):
    def hook(edit):
        r = torch.tensor(edit.direction).float()
        unit = r / r.norm()

        def change(_module, _inputs, output):
            x = output[0] if isinstance(output, tuple) else output
            if isinstance(edit, Add):
                x = x + edit.strength * r
            else:
                x = x + (getattr(edit, "level", 0) - x @ unit)[..., None] * unit
            return (x, *output[1:]) if isinstance(output, tuple) else x

        return change

    hooks = [
        site.register_forward_hook(hook(edit)) for edit in edits for site in sites(module, edit)
    ]
    try:
        yield
    finally:
        for one in hooks:
            one.remove()
