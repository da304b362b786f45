"""The slow, obvious way: plain transformers, one prompt at a time, with forward hooks."""

import functools
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from sbtrace import Ablate, Add


@functools.cache
def load(source):
    module = AutoModelForCausalLM.from_pretrained(
        source, dtype="float32", attn_implementation="eager"
    )
    return module.requires_grad_(False), AutoTokenizer.from_pretrained(source)


def blocks(module):
    decoder = module.get_decoder()
    return getattr(decoder, "layers", None) or decoder.h


def run(module, ids):
    """Every block's output (layer, token, dim), and the log-probabilities (token, vocabulary)."""
    outputs = []

    def keep(_block, _inputs, output):
        outputs.append((output[0] if isinstance(output, tuple | list) else output)[0])

    hooks = [block.register_forward_hook(keep) for block in blocks(module)]
    logits = module(torch.tensor([ids]), use_cache=False).logits[0]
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


def writers(module):
    """The names of the embedding, and of a block's modules that give its two branches."""
    return {
        "gemma2": ("embed_tokens", "post_attention_layernorm", "post_feedforward_layernorm"),
        "gpt2": ("drop", "attn", "mlp"),
        "bloom": ("word_embeddings_layernorm", "self_attention", "mlp"),
    }.get(module.config.model_type, ("embed_tokens", "self_attn", "mlp"))


@contextmanager
def changing(module, site, layer, change):
    """Hook one site. `change` takes its (token, dim) values, and returns what replaces them."""
    part, scale = blocks(module)[layer], 1
    if site != "residual":
        part = getattr(part, writers(module)[1 + (site == "mlp")])
        scale = getattr(module.config, "residual_multiplier", 1)  # Granite scales each branch.

    def hook(_module, inputs, output):
        x = output[0] if isinstance(output, tuple | list) else output
        # BLOOM's branches are given the stream, and add it themselves.
        stream = inputs[1] if site != "residual" and module.config.model_type == "bloom" else 0
        x = stream + change((x - stream)[0] * scale)[None] / scale
        return (x, *output[1:]) if isinstance(output, tuple | list) else x

    with part.register_forward_hook(hook):
        yield


def at_site(module, ids, site):
    """One site's (layer, token, dim) values."""
    found = []
    with ExitStack() as hooks:
        for layer in range(len(blocks(module))):
            hooks.enter_context(changing(module, site, layer, lambda x: found.append(x) or x))
        run(module, ids)
    return torch.stack(found).numpy()


def patched(module, site, layer, source_ids, pairs):
    """Hook a site so that it takes each (token, source token) pair's value from another run."""
    source = torch.tensor(at_site(module, source_ids, site)[layer])

    def change(x):
        x = x.clone()
        for token, origin in pairs:
            x[token] = source[origin]
        return x

    return changing(module, site, layer, change)


def lens(module, ids):
    """The (layer, vocabulary) log-probabilities of each block's output at the last token."""
    decoder = module.get_decoder()
    norm = getattr(decoder, "norm", None) or decoder.ln_f
    logits = module.lm_head(norm(torch.tensor(run(module, ids)[0][:, -1])))
    if cap := getattr(module.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits.log_softmax(-1).numpy()


def sites(module, edit):
    """The modules whose outputs an edit changes, written out for each family."""
    layers = list(blocks(module))
    if not isinstance(edit, Ablate):
        return [layers[edit.layer]]
    if edit.outputs_only:
        return layers
    embedding, *writes = writers(module)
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
            x = output[0] if isinstance(output, tuple | list) else output
            if isinstance(edit, Add):
                x = x + edit.strength * r
            else:
                x = x + (getattr(edit, "level", 0) - x @ unit)[..., None] * unit
            return (x, *output[1:]) if isinstance(output, tuple | list) else x

        return change

    hooks = [
        site.register_forward_hook(hook(edit)) for edit in edits for site in sites(module, edit)
    ]
    try:
        yield
    finally:
        for one in hooks:
            one.remove()


class _Projecting(TorchFunctionMode):
    """Follows the residual stream through a block, and projects it after each addition to it."""

    def __init__(self, unit):
        super().__init__()
        self.unit, self.stream = unit, []

    def projected(self, x):
        return x - (x @ self.unit)[..., None] * self.unit

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(arg is x for arg in args for x in self.stream):
            if func.__name__ in ("add", "add_"):
                self.stream.append(result.copy_(self.projected(result)))
            elif func.__name__ in ("view", "reshape", "to", "contiguous", "clone"):
                self.stream.append(result)
        return result


@contextmanager
def ablated(module, direction):
    """Full ablation that knows no module's name, so that it suits any family."""
    mode = _Projecting(torch.tensor(direction / np.linalg.norm(direction)).float())

    def enter(_block, inputs):
        mode.stream = [mode.projected(inputs[0])]
        return (*mode.stream, *inputs[1:])

    hooks = [block.register_forward_pre_hook(enter) for block in blocks(module)]
    try:
        with mode:
            yield
    finally:
        for one in hooks:
            one.remove()
