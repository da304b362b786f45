"""Other ways to get each text's last token at some layers, as (prompt, layer, dim)."""

import contextlib

import numpy as np
import torch


class _Enough(Exception):
    pass


@torch.no_grad()
def loop(module, tokenizer, texts, layers):
    """One prompt at a time through the whole model, as study 1 does."""
    rows = []
    for text in texts:
        states = module(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        rows.append(torch.stack([states.hidden_states[n + 1][0, -1] for n in layers]))
    return torch.stack(rows).float().numpy()


@torch.no_grad()
def strong(module, tokenizer, texts, layers, size):
    """Length-sorted batches of `size`, with no mask, no head, and nothing past the last layer."""
    ids = tokenizer(list(texts))["input_ids"]
    order = np.argsort([len(row) for row in ids])
    values = torch.zeros(len(ids), len(layers), module.config.hidden_size)

    def keep(layer):
        def hook(_block, _inputs, output):
            last = [len(ids[i]) - 1 for i in members]
            values[members, layers.index(layer)] = output[range(len(members)), last].float()
            if layer == max(layers):
                raise _Enough

        return module.model.layers[layer].register_forward_hook(hook)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(keep(layer))
        for start in range(0, len(ids), size):
            members = order[start : start + size]
            rows = [torch.tensor(ids[i]) for i in members]
            with contextlib.suppress(_Enough):
                module.model(torch.nn.utils.rnn.pad_sequence(rows, True), use_cache=False)
    return values.numpy()


def lmprobe(backend, texts, layers):
    """lmprobe's local extractor, at its default batch size."""
    rows, size = [], 8
    for start in range(0, len(texts), size):
        values, mask = backend.extract_batch(list(texts[start : start + size]), layers)
        rows.append(values[range(len(mask)), mask.cumsum(1).argmax(1)])
    return torch.cat(rows).float().numpy().reshape(len(texts), len(layers), -1)
