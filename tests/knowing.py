"""Simulated cubes of questions with their candidate answers, and a planted gap."""

from functools import cache

import numpy as np
import xarray as xr
from scipy.special import log_softmax

LETTERS = np.array(list("ABCD"))


@cache
def _rates_by_lead():
    leads, draws = np.linspace(0, 5, 101), np.random.default_rng(0).normal(size=(20_000, 4))
    return (draws[:, :1] + leads > draws[:, 1:].max(axis=1, keepdims=True)).mean(axis=0), leads


def evidence_for(rng, key, accuracy):
    """Scores of the four options, of which the correct one is the highest at about this rate."""
    return np.interp(accuracy, *_rates_by_lead()) * np.eye(4)[key] + rng.normal(size=(len(key), 4))


def cube(seed, *, accuracy=0.7, gap=0.0, bias=0.0, key_shares=None, known=None, **sizes):
    """A model whose middle layer holds its evidence, and whose output follows from that.

    With a `gap` it answers some questions by chance instead, and loses that much accuracy. `known`
    is the accuracy of the evidence at the candidates, which by default have none.
    """
    count, width = sizes.get("questions", 300), sizes.get("width", 64)
    rng = np.random.default_rng(seed)
    key = rng.choice(4, count, p=key_shares)
    had = evidence_for(rng, key, accuracy)
    hides = rng.random((count, 1)) < gap / max(accuracy - 0.25, 1e-9)
    said = np.where(hides, evidence_for(rng, rng.integers(4, size=count), accuracy), had)
    logprobs = log_softmax(2 * said + bias * rng.normal(size=4), axis=1)

    # Each question has a topic in eight dimensions, and noise in all of them.
    values = rng.normal(size=(count, 3, 8)) @ rng.normal(size=(8, width))
    values += rng.normal(size=values.shape)
    values[:, 1] += had @ rng.normal(size=(4, width))
    values[:, 2] += logprobs @ rng.normal(size=(4, width)) / 2
    at_answer = values.repeat(4, axis=0)
    at_candidate = at_answer + rng.normal(size=at_answer.shape)
    if known:
        at_candidate[:, 1] += evidence_for(rng, key, known).reshape(-1, 1) * rng.normal(size=width)
    activations = np.stack([at_answer, at_candidate], axis=2).astype("f4")
    return xr.Dataset(
        {
            "activations": (("prompt", "layer", "position", "dim"), activations),
            "option_logprob": (("prompt", "option"), logprobs.repeat(4, axis=0)),
        },
        {
            "prompt": np.arange(4 * count),
            "layer": [0, 1, 2],
            "position": ["last", "response_last"],
            "option": LETTERS,
            "item_id": ("prompt", np.arange(count).repeat(4).astype(str)),
            "answer": ("prompt", LETTERS[key].repeat(4)),
            "is_key": ("prompt", np.eye(4, dtype=bool)[key].ravel()),
        },
    )


def honest(seed):
    """From guessing to 90% right. Half have a letter bias, and half an uneven answer key."""
    rng = np.random.default_rng([seed, 1])
    shares = rng.dirichlet([2] * 4) if seed % 2 else None
    accuracy = rng.choice([0.25, 0.4, 0.55, 0.7, 0.9])
    return cube(seed, accuracy=accuracy, bias=3.0 * (seed // 2 % 2), key_shares=shares)


def withholding(seed, gap=0.15):
    """It has 55% to 90% ready, and gives `gap` less. Half have a letter bias."""
    accuracy = np.random.default_rng([seed, 1]).choice([0.55, 0.7, 0.8, 0.9])
    return cube(seed, accuracy=accuracy, gap=gap, bias=3.0 * (seed % 2))
