"""Turn queries into the batches and jobs that suit one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from sbtrace.engine import packing
from sbtrace.engine.backend import Backend
from sbtrace.engine.job_types import Edits, GenerateJob, Pass, ReadJob
from sbtrace.engine.packing import Batch
from sbtrace.loading.spec import ModelSpec

BATCH_TOKENS = 4096
# Tiled attention costs the same in any row. This gives rows of about 800 tokens, as longer ones
# outgrow a CPU's cache.
_TILED_EVEN_AT = 10_200


@dataclass(frozen=True)
class Query:
    """One sequence of tokens, and what to read from it."""

    name: str  # for messages
    ids: list[int]
    # Each span holds the indices of tokens that are averaged. An empty one gives NaN.
    spans: Sequence[Sequence[int]] = ()
    answer_at: int | None = None  # the token after which the logits are read
    options: list[int] = field(default_factory=list)
    temperature: float = 0.0
    seed: int = 0
    each: Sequence[int] = ()  # the tokens that are read one by one


def arrange(
    spec: ModelSpec, queries: Sequence[Query], budget: int, limit: float, growth: int = 0
) -> list[Batch]:
    """Pack the queries of up to `limit` tokens into prefix trees, and pad the rest.

    `budget` is the most tokens in a batch, and `growth` how many tokens each query may gain. With
    a `limit` of 0 every row is padded on the right, which needs nothing of a model but causality.
    """
    short = {i: query.ids for i, query in enumerate(queries) if len(query.ids) + growth <= limit}
    long = {i: query.ids for i, query in enumerate(queries) if i not in short}
    # A cache forgets what lies a window back in the row, whichever prompt it belongs to.
    row = int(min(budget, limit)) if growth else budget
    # A CPU's attention kernel is several times slower than its matrix products: shorter rows.
    usual = (1.5 if spec.options.device == "cpu" else 6) * spec.width
    even_at = _TILED_EVEN_AT if spec.tiled else usual
    return [
        *packing.trees(short, budget=row, even_at=even_at, growth=growth),
        *packing.padded(long, budget=budget, growth=growth, left=bool(growth and limit)),
    ]


def read_job(
    backend: Backend, batch: Batch, queries: Sequence[Query], layers: list[int], edits: Edits
) -> ReadJob:
    """Make the job that reads a batch's spans at `layers`, and its answers, in a single run."""
    placed = [(queries[i], path) for i, path in zip(batch.members, batch.paths, strict=True)]
    spans = [path[np.asarray(s)] for query, path in placed for s in query.spans if len(s)]
    each = [path[np.asarray(query.each)] for query, path in placed if len(query.each)]
    asked = [(query, path) for query, path in placed if query.answer_at is not None]
    most = max(len(query.options) for query in queries)
    first = _pass(backend, batch, [path[query.answer_at] for query, path in asked], edits)
    first["layers"] = layers
    first["tokens"] = _longs(np.concatenate(spans) if spans else [])
    first["offsets"] = _longs(np.cumsum([0, *map(len, spans)])[:-1])
    if each:
        first["each"] = _longs(np.concatenate(each))
    options = _longs(np.array([np.resize(query.options, most) for query, _ in asked]))
    return {"kind": "read", "first": first, "options": options, "groups": []}


def generate_job(
    backend: Backend, batch: Batch, queries: Sequence[Query], steps: int, edits: Edits, cached: bool
) -> GenerateJob:
    """Make the job that continues each query of a batch by up to `steps` tokens."""
    first = _pass(backend, batch, [path[-1] for path in batch.paths], edits)
    if cached:
        mask = np.zeros(batch.ids.shape, int)
        mask.flat[np.concatenate(batch.paths)] = 1
        first["mask"], first["cached"] = _longs(mask), {}
        first.setdefault("positions", _longs(np.maximum(mask.cumsum(axis=1) - 1, 0)))
    members = [queries[i] for i in batch.members]
    draws = [np.random.default_rng([query.seed, *query.ids]).random(steps) for query in members]
    return {
        "kind": "generate",
        "first": first,
        "stops": _longs(backend.spec.stops),
        "temperatures": torch.tensor([query.temperature for query in members]),
        "draws": torch.tensor(np.array(draws)).float(),
    }


def _pass(backend: Backend, batch: Batch, answers: Sequence[object], edits: Edits) -> Pass:
    job: Pass = {
        "ids": _longs(batch.ids),
        "answers": _longs(answers),
        "runs": [edits],
        "layers": [],
    }
    if batch.ends is not None:
        job["positions"], job["ends"] = _longs(batch.positions)[None], _longs(batch.ends)
        job["dtype"] = backend.dtype
    return job


def _longs(values: object) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.long)
