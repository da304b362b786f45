"""Gather the results of read jobs, in the order of their queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sbtrace.engine.batching import Query
from sbtrace.engine.job_types import ReadResult
from sbtrace.engine.packing import Batch


@dataclass(frozen=True)
class Reading:
    """What was read from some queries. NaN, or -1, stands where a query asked for nothing."""

    activations: np.ndarray  # (query, layer, span, dim), of the first run
    logprobs: np.ndarray  # (run, query, option)
    top: np.ndarray  # (run, query), the likeliest token of all
    divergence: np.ndarray  # (run, query), KL in nats of the first run's next token from this run's
    tokens: list[np.ndarray]  # for each query, its `each` tokens' (token, layer, dim)
    lens: np.ndarray  # (query, layer, option), with no layers unless it was asked for


def not_finite(result: ReadResult, layers: list[int]) -> str:
    """Say where a result first holds a value that is not finite, or return "" if it has none."""
    read = [
        values for values in (result.get("activations"), result.get("each")) if values is not None
    ]
    for number, layer in enumerate(layers):
        if not all(values[:, number].isfinite().all() for values in read):
            return f"at layer {layer}"
    return "in its answer" if "logprobs" in result and result["divergence"].isnan().any() else ""


def scatter(
    reading: Reading, batch: Batch, queries: Sequence[Query], runs: list[int], result: ReadResult
) -> None:
    """Put a batch's results in the places of the queries that `read_job` took them for."""
    places = [(i, s) for i in batch.members for s, span in enumerate(queries[i].spans) if len(span)]
    if "activations" in result and places:
        rows, spans = zip(*places, strict=True)
        reading.activations[rows, :, spans] = result["activations"].numpy()
    if "each" in result:
        counts = [len(queries[i].each) for i in batch.members]
        for i, values in zip(batch.members, result["each"].split(counts), strict=True):
            reading.tokens[i] = values.float().numpy()
    for answer, i in enumerate(i for i in batch.members if queries[i].answer_at is not None):
        count = len(queries[i].options)
        reading.logprobs[runs, i, :count] = result["logprobs"][:, answer, :count].numpy()
        reading.top[runs, i] = result["top"][:, answer].numpy()
        reading.divergence[runs, i] = result["divergence"][:, answer].numpy()
        if "lens" in result:
            reading.lens[i, :, :count] = result["lens"][answer, :, :count].numpy()
