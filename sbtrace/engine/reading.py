"""The values that `Forward.read` returns."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Reading:
    """What was read from some queries. NaN, or -1, stands where a query asked for nothing."""

    activations: np.ndarray  # (query, layer, span, dim), of the first run
    logprobs: np.ndarray  # (run, query, option)
    top: np.ndarray  # (run, query), the likeliest token of all
    divergence: np.ndarray  # (run, query), KL in nats of the first run's next token from this run's
    tokens: list[np.ndarray]  # for each query, its `each` tokens' (token, layer, dim)
    lens: np.ndarray  # (query, layer, option), with no layers unless it was asked for
