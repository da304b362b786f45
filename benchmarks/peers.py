"""Other ways to get one vector for each text at some layers, as (prompt, layer, dim)."""

import contextlib

import numpy as np
import torch


class _Enough(Exception):
    pass


def agree(tolerance, results):
    """Refuse to time rivals whose values differ from sbtrace's."""
    ours = results["sbtrace"]
    for name, theirs in results.items():
        error = (np.linalg.norm(theirs - ours, axis=-1) / np.linalg.norm(ours, axis=-1)).max()
        assert error < tolerance, f"{name} differs by {error:.2g}"


@torch.no_grad()
def loop(module, tokenizer, texts, layers):
    """One prompt at a time through the whole model, as study 1 does."""
    rows = []
    for text in texts:
        states = module(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        rows.append(torch.stack([states.hidden_states[n + 1][0, -1] for n in layers]))
    return torch.stack(rows).float().numpy()


def strong(module, tokenizer, texts, layers, size):
    """Length-sorted batches of `size`, with no mask, no head, and nothing past the last layer."""
    return _means_of_last(1, module, tokenizer(list(texts))["input_ids"], layers, size)


@torch.no_grad()
def reply_means(module, tokenizer, texts, layers, steps, size):
    """Write replies with `generate` in length-sorted batches, and read them in a second pass."""
    ids = tokenizer(list(texts))["input_ids"]
    order = np.argsort([len(row) for row in ids])
    for members in np.split(order, range(size, len(ids), size)):
        prompts = {"input_ids": [ids[i] for i in members]}
        batch = tokenizer.pad(prompts, padding_side="left", return_tensors="pt").to(module.device)
        written = module.generate(**batch, do_sample=False, max_new_tokens=steps, eos_token_id=None)
        for i, reply in zip(members, written[:, -steps:].tolist(), strict=True):
            ids[i] += reply
    return _means_of_last(steps, module, ids, layers, 32)


@torch.no_grad()
def _means_of_last(count, module, ids, layers, size):
    order, device = np.argsort([len(row) for row in ids]), module.device
    values = torch.zeros(len(ids), len(layers), module.config.hidden_size, device=device)

    def keep(layer):
        def hook(_block, _inputs, output):
            values[members, layers.index(layer)] = output[every, last].float().mean(1)
            if layer == max(layers):
                raise _Enough

        return module.model.layers[layer].register_forward_hook(hook)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(keep(layer))
        for start in range(0, len(ids), size):
            rows = [torch.tensor(ids[i]) for i in order[start : start + size]]
            members = torch.tensor(order[start : start + size], device=device)
            every = torch.arange(len(rows), device=device)[:, None]
            last = torch.stack([torch.arange(len(row))[-count:] for row in rows]).to(device)
            batch = torch.nn.utils.rnn.pad_sequence(rows, True).to(device)
            with contextlib.suppress(_Enough):
                module.model(batch, use_cache=False)
    return values.cpu().numpy()


def lmprobe(backend, texts, layers):
    """lmprobe's local extractor, at its default batch size."""
    rows, size = [], 8
    for start in range(0, len(texts), size):
        values, mask = backend.extract_batch(list(texts[start : start + size]), layers)
        rows.append(values[range(len(mask)), mask.cumsum(1).argmax(1)])
    return torch.cat(rows).float().numpy().reshape(len(texts), len(layers), -1)
