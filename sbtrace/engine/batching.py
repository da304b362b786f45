"""Turn queries into the batches and jobs that suit one model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from sbtrace.engine import packing
from sbtrace.engine.backend import Backend
from sbtrace.engine.job_types import Edits, GenerateJob, Pass, ReadJob
from sbtrace.engine.packing import Batch
from sbtrace.loading.placement import out_of_memory
from store import InputError

log = logging.getLogger("sbtrace")

BATCH_TOKENS = 4096
# Tiled attention costs the same in any row. This gives rows of about 800 tokens, as longer ones
# outgrow a CPU's cache.
_TILED_EVEN_AT = 10_200


@dataclass(frozen=True)
class Query:
    """One sequence of tokens, and what to read from it."""

    name: str  # for messages
    ids: list[int]
    spans: list[range] = field(default_factory=list)  # each is averaged; an empty one gives NaN
    answer_at: int | None = None  # the token after which the logits are read
    options: list[int] = field(default_factory=list)
    temperature: float = 0.0
    seed: int = 0


def arrange(
    backend: Backend, queries: Sequence[Query], budget: int, growth: int = 0, share: bool = True
) -> list[Batch]:
    """Pack queries into prefix trees where those are known to be exact, and pad the rest.

    `budget` is the most tokens in a batch, and `growth` how many tokens each query may gain.
    """
    spec = backend.spec
    if backend.tree_limit is None:
        backend.tree_limit = tree_limit(backend)
    limit = backend.tree_limit if share else 0
    short = {i: query.ids for i, query in enumerate(queries) if len(query.ids) + growth <= limit}
    long = {i: query.ids for i, query in enumerate(queries) if i not in short}
    # A cache forgets what lies a window back in the row, whichever prompt it belongs to.
    row = int(min(budget, limit)) if growth else budget
    # A CPU's attention kernel is several times slower than its matrix products: shorter rows.
    usual = (1.5 if spec.options.device == "cpu" else 6) * spec.width
    even_at = _TILED_EVEN_AT if spec.tiled else usual
    return [
        *packing.trees(short, budget=row, even_at=even_at, growth=growth),
        *packing.padded(long, budget=budget, growth=growth),
    ]


def tree_limit(backend: Backend) -> float:
    """Return the length of the longest prompt that may go in a prefix tree, or 0 if none may.

    A tree's mask replaces the model's own, sliding window included. So only prompts that fit in
    the window go in a tree, and the model masks longer ones itself.
    """
    spec = backend.spec
    window = getattr(spec.config, "sliding_window", None) or 0
    limit = window if window > 0 else float("inf")
    if spec.plain_attention and _tree_is_exact(backend, int(min(limit, 8))):
        return limit
    log.warning("%s cannot share prefixes between prompts. It runs in padded batches.", spec.source)
    return 0


def _tree_is_exact(backend: Backend, length: int) -> bool:
    """Check that three branching sequences give the same values in a tree as in separate rows."""
    spec = backend.spec
    words = np.random.default_rng(0).integers(len(spec.tokenizer) // 2, size=(3, length))
    words[:, :2] = words[0, :2]
    queries = [Query("", ids, [range(length - 1, length)]) for ids in words.tolist()]
    sequences = {i: query.ids for i, query in enumerate(queries)}
    layers = list(range(min(spec.depth, 4)))

    def values(batch: Batch) -> torch.Tensor:
        (result,) = backend.run([read_job(backend, batch, queries, layers, [])], {})
        return result["activations"].detach()[np.argsort(batch.members)]

    expected = values(packing.padded(sequences, budget=BATCH_TOKENS)[0])
    try:
        found = values(packing.trees(sequences, budget=BATCH_TOKENS, even_at=np.inf)[0])
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if out_of_memory(error) or isinstance(error, InputError):
            raise
        return False
    exact = backend.dtype == "float32" and spec.options.quantize != "int8"
    error_size = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    return bool(error_size < (1e-4 if exact else 0.05))


def read_job(
    backend: Backend, batch: Batch, queries: Sequence[Query], layers: list[int], edits: Edits
) -> ReadJob:
    """Make the job that reads a batch's spans at `layers`, and its answers, in a single run."""
    placed = [(queries[i], path) for i, path in zip(batch.members, batch.paths, strict=True)]
    spans = [path[s.start : s.stop] for query, path in placed for s in query.spans if s]
    asked = [(query, path) for query, path in placed if query.answer_at is not None]
    most = max(len(query.options) for query in queries)
    first = _pass(backend, batch, [path[query.answer_at] for query, path in asked], edits)
    first["layers"] = layers
    first["tokens"] = _longs(np.concatenate(spans) if spans else [])
    first["offsets"] = _longs(np.cumsum([0, *map(len, spans)])[:-1])
    options = _longs(np.array([np.resize(query.options, most) for query, _ in asked]))
    return {"kind": "read", "first": first, "options": options, "groups": []}


def generate_job(
    backend: Backend, batch: Batch, queries: Sequence[Query], steps: int, edits: Edits
) -> GenerateJob:
    """Make the job that continues each query of a batch by up to `steps` tokens."""
    mask = np.zeros(batch.ids.shape, int)
    mask.flat[np.concatenate(batch.paths)] = 1
    first = _pass(backend, batch, [path[-1] for path in batch.paths], edits)
    first["mask"] = _longs(mask)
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
