"""The short runs with which `checks.py` tries a model, and how far two of them may differ."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from sbtrace.engine import packing
from sbtrace.engine.backend import Backend
from sbtrace.engine.batching import BATCH_TOKENS, Query, read_job
from sbtrace.engine.job_types import Edits, ReadJob, ReadResult
from sbtrace.loading.checkpoint import first_line
from sbtrace.loading.placement import out_of_memory
from store import InputError

_SEQUENCES, LENGTH = 3, 8


class TraceError(Exception):
    """The model's own code failed on a trial job."""


def draw_queries(backend: Backend, length: int = LENGTH) -> list[Query]:
    """Draw sequences that start alike. Every token is read, and some answers after the last."""
    spec = backend.spec
    known = min(len(spec.tokenizer) // 2, spec.vocabulary)
    words = np.random.default_rng(0).integers(known, size=(_SEQUENCES, length))
    words[:, :2] = words[0, :2]
    spans = [range(i, i + 1) for i in range(length)]
    return [Query("", ids, spans, length - 1, ids) for ids in words.tolist()]


def padded_job(
    backend: Backend, queries: list[Query], layers: list[int], edits: Edits | None = None
) -> ReadJob:
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.padded(sequences, budget=BATCH_TOKENS)
    return read_job(backend, batch, queries, layers, edits or [])


def attempt(backend: Backend, jobs: list[ReadJob]) -> list[ReadResult]:
    with trying():
        return backend.run(jobs, {})


@contextmanager
def trying() -> Iterator[None]:
    """Turn a failure of the model's own code into a TraceError."""
    try:
        yield
    except Exception as error:  # A model's code can fail in any way.
        if out_of_memory(error) or isinstance(error, InputError):
            raise
        raise TraceError(first_line(error)) from error


def first_layers(backend: Backend) -> list[int]:
    return list(range(min(backend.spec.depth, 4)))


def is_exact(backend: Backend) -> bool:
    return backend.dtype == "float32" and not backend.spec.int8


def most_rounding(backend: Backend) -> float:
    """Return the largest relative error that another shape of batch may cause by rounding.

    A float32 stream can hide coarser products: a GPU's TF32, a server's autocast, or quantized
    layers that compute in 16 bits.
    """
    if not is_exact(backend):
        return 0.2
    plain = backend.spec.options.device == "cpu" and backend.spec.quantization == "none"
    return 3e-3 if plain else 0.05


def relative_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def agree(backend: Backend, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Tell whether a short cut gave each vector as the longer way did."""
    return bool(relative_errors(found, expected).max() < (1e-4 if is_exact(backend) else 0.05))


def last_tokens(backend: Backend, job: ReadJob, members: list[int]) -> torch.Tensor:
    """Run a batch of equally long queries, and return the last token's (query, layer, dim)."""
    (result,) = attempt(backend, [job])
    return result["activations"].unflatten(0, (len(members), -1))[np.argsort(members), -1]


def tree_job(backend: Backend, queries: list[Query]) -> tuple[ReadJob, list[int]]:
    """Return the job that reads the queries in one tree, and their order in it."""
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.trees(sequences, budget=BATCH_TOKENS, even_at=np.inf)
    return read_job(backend, batch, queries, first_layers(backend), []), batch.members
