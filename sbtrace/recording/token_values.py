"""Describe the tokens of one block, and pool a detector's outputs for them."""

import json
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from sbtrace.asking.labelling import Labelled
from sbtrace.engine.batching import Query
from store import TokenProbe

Values = dict[str, np.ndarray]


def described(queries: Sequence[Query], labels: Sequence[Labelled]) -> Values:
    """Return each prompt's transcript, and the coordinates of the tokens that are read singly."""
    rows = []
    for number, (query, one) in enumerate(zip(queries, labels, strict=True)):
        ends = [*one.starts[1:], len(one.text)]
        for i in query.each:
            text = one.text[one.starts[i] : ends[i]]
            rows.append((number, i, query.ids[i], text, one.parts[i], one.turns[i], one.starts[i]))
    names = ("prompt", "index", "id", "text", "part", "turn", "start")
    columns = np.array(rows, object).reshape(len(rows), len(names)).T
    return {
        "transcript": np.array([one.text for one in labels], object),
        "transcript_parts": np.array([_stretches(one) for one in labels], object),
        **{f"tokens/{name}": column for name, column in zip(names, columns, strict=True)},
    }


def _stretches(labels: Labelled) -> str:
    """List, as JSON, the first character, the part and the turn of each run of like tokens."""
    tokens = zip(labels.starts, labels.parts, labels.turns, strict=True)
    return json.dumps([next(run) for _, run in groupby(tokens, lambda token: token[1:])])


def pooled(probe: TokenProbe, outputs: Sequence[np.ndarray]) -> Values:
    """Turn each prompt's (token, 1, out) outputs of a probe into its logit and tokens' scores."""
    scored = [probe.per_token(own[:, 0]) for own in outputs]
    return {
        "logit": np.array([probe.pooled(own[:, 0]) for own in outputs]),
        **{f"tokens/{name}": np.concatenate([one[name] for one in scored]) for name in scored[0]},
    }
