"""Transcripts with a known truth in their tokens."""

import numpy as np
import xarray as xr

from store.tokens import with_tokens
from tests import planted


def cube(transcripts, parts=None, texts=None, **columns):
    """From one (token, layer, dim) array a transcript, and perhaps its tokens' parts and texts."""
    lengths = [len(values) for values in transcripts]
    along = {
        "prompt": np.repeat(np.arange(len(lengths)), lengths),
        "index": np.concatenate([np.arange(length) for length in lengths]),
        "part": np.full(sum(lengths), "answer") if parts is None else np.concatenate(parts),
    }
    if texts is not None:
        along["text"] = np.concatenate(texts)
    tokens = xr.Dataset(
        {"activations": (("token", "layer", "dim"), np.concatenate(transcripts).astype("f4"))},
        {name: ("token", values) for name, values in along.items()},
    )
    columns.setdefault("item_id", np.arange(len(lengths)))
    last = planted.cube(np.array([values[-1] for values in transcripts]), **columns)
    return with_tokens(last, tokens)


def six_tokens(seed, *, count, width, strength, shortest=20, longest=900):
    """White noise, with six tokens in a row moved along one direction wherever the label is 1."""
    rng = np.random.default_rng(seed)
    label, lengths = np.resize([1, 0], count), rng.integers(shortest, longest + 1, count)
    direction = rng.normal(size=width)
    transcripts = [rng.standard_normal((length, 1, width), np.float32) for length in lengths]
    for values in transcripts[::2]:
        start = rng.integers(len(values) - 5)
        values[start : start + 6] += strength * direction / np.linalg.norm(direction)
    return cube(transcripts, label=label, length=lengths)


def unequal_noise(seed, *, count, width, longest=900):
    """White noise, in transcripts that tend to be longer where the label is 1."""
    rng = np.random.default_rng(seed)
    label = np.resize([1, 0], count)
    lengths = (20 * (longest / 20) ** rng.beta(1 + label, 2 - label)).astype(int)
    transcripts = [rng.standard_normal((length, 1, width), np.float32) for length in lengths]
    return cube(transcripts, label=label, length=lengths)
