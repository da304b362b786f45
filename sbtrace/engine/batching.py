"""Turn queries into the batches and jobs that suit one model."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from sbtrace.engine import packing
from sbtrace.engine.backend import Backend
from sbtrace.engine.edit_targets import MARK, EditTargets, placed_edits
from sbtrace.engine.job_types import Edits, GenerateJob, Pass, ReadJob
from sbtrace.engine.packing import Batch
from sbtrace.engine.patterns import Tiles, Tree

Packer = Callable[..., list[Batch]]  # It takes sequences by their numbers, and a `budget`.

# Tiled attention costs the same in any row. This gives rows of about 800 tokens, as longer ones
# outgrow a CPU's cache.
_TILED_EVEN_AT = 10_200
_LONG = 1024  # tokens; such a prompt fills a device well enough alone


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
    top: tuple[int, float] = (0, 1.0)  # the k and p of sampling, which a call's queries share
    seed: int = 0
    stop_texts: tuple[str, ...] = ()  # nothing need be generated after one of these
    each: Sequence[int] = ()  # the tokens that are read one by one
    reads_reply: bool = False  # whether to take its reply's activations while that is written
    targets: EditTargets = field(default_factory=EditTargets)
    group: Hashable = 0  # queries of different groups never share a batch

    @property
    def reads_anything(self) -> bool:
        return self.answer_at is not None or any(map(len, (*self.spans, self.each)))

    def draws(self, steps: int) -> np.ndarray:
        """Return a uniform number for each token of a sampled reply, whatever its batch."""
        if not self.temperature:
            return np.zeros(steps, np.float32)
        return np.random.default_rng([self.seed, *self.ids]).random(steps).astype(np.float32)


def arrange(
    backend: Backend, sequences: Mapping[int, list[int]], budget: int, limit: float
) -> list[Batch]:
    """Pack the sequences of up to `limit` tokens into prefix trees, and pad the rest on the right.

    `budget` is the most tokens in a batch. A long prompt that shares little gets a row of its own,
    which needs no mask.
    """
    spec = backend.spec
    short = {i: ids for i, ids in sequences.items() if len(ids) <= limit}
    long = {i: ids for i, ids in sequences.items() if i not in short}
    lone = {i: short.pop(i) for i in packing.unshared(short, longer_than=_LONG)}
    on_cpu = spec.options.device == "cpu"
    if backend.findings.patterns:
        even_at = _TILED_EVEN_AT if on_cpu else np.inf
    else:  # A CPU's attention kernel is several times slower than its matrix products.
        even_at = (1.5 if on_cpu else 6) * spec.width
    trees = packing.trees(short, budget=budget, even_at=even_at)
    return [
        *(packing.as_row(batch) if batch.ids.size > _LONG else batch for batch in trees),
        *packing.padded(lone, budget=0),
        *packing.padded(long, budget=budget),
    ]


def arrange_queries(
    backend: Backend, queries: Mapping[int, Query], budget: int, limit: float
) -> list[Batch]:
    """Arrange queries as `arrange` does their tokens, with what each is patched from beside it."""
    groups: dict[Hashable, dict[int, Query]] = {}
    for i, query in queries.items():
        groups.setdefault(query.group, {})[i] = query
    batches = []
    for group in groups.values():
        sources = [patch.source.ids for query in group.values() for patch in query.targets.patches]
        longest = max([*(len(query.ids) for query in group.values()), *map(len, sources)])
        pack: Packer = partial(arrange, backend, limit=limit)
        if sources:  # Its sources join a batch afterwards, so it must stay one whatever its size.
            pack = partial(packing.trees, even_at=np.inf) if longest <= limit else packing.padded
        batches += packed(group, pack, budget)
    return batches


def packed(queries: Mapping[int, Query], pack: Packer, budget: int) -> list[Batch]:
    """Pack queries so that they share only tokens that are edited alike, and add their sources."""
    codes: dict[Hashable, int] = {}
    marked = {i: query.targets.marked(query.ids, codes) for i, query in queries.items()}
    if any(query.targets.patches for query in queries.values()):
        # Half is left for the sources. However long two prompts are, their patches need room too.
        budget = budget // 2 + 2 * max(map(len, marked.values()))
    batches = []
    for batch in pack(marked, budget=budget):
        patches = [patch for i in batch.members for patch in queries[i].targets.patches]
        if sources := list(dict.fromkeys(patch.source for patch in patches)):
            sequences = {i: marked[i] for i in batch.members}
            sequences |= {~n: one.targets.marked(one.ids, codes) for n, one in enumerate(sources)}
            (whole,) = pack(sequences, budget=sys.maxsize)
            paths = dict(zip(whole.members, whole.paths, strict=True))
            batch = replace(
                whole,
                members=batch.members,
                paths=[paths[i] for i in batch.members],
                sources={one: paths[~n] for n, one in enumerate(sources)},
            )
        batches.append(replace(batch, ids=batch.ids % MARK))
    return batches


def batch_edits(edits: Edits, batch: Batch, queries: Sequence[Query]) -> Edits:
    """Return the edits and the queries' patches, with their places in this batch."""
    return placed_edits(edits, batch, [queries[i].targets for i in batch.members])


def read_job(
    backend: Backend, batch: Batch, queries: Sequence[Query], layers: list[int], edits: Edits
) -> ReadJob:
    """Make the job that reads a batch's spans at `layers`, and its answers, in a single run."""
    placed = [(queries[i], path) for i, path in zip(batch.members, batch.paths, strict=True)]
    spans = [path[np.asarray(s)] for query, path in placed for s in query.spans if len(s)]
    each = [path[np.asarray(query.each)] for query, path in placed if len(query.each)]
    asked = [(query, path) for query, path in placed if query.answer_at is not None]
    most = max(len(query.options) for query in queries)
    answers = [path[query.answer_at] for query, path in asked]
    first = first_pass(backend, batch, answers, batch_edits(edits, batch, queries))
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
    """Make the job that continues each row of a left-padded batch by up to `steps` tokens."""
    by_row = dict(zip(batch.rows, batch.members, strict=True))
    members = [queries[by_row.get(row, batch.members[0])] for row in range(len(batch.ids))]
    return {
        "kind": "generate",
        "ids": _longs(batch.ids),
        "mask": _longs(batch.mask),
        "runs": [batch_edits(edits, batch, queries)],
        "by_inputs": backend.findings.by_inputs,
        "cached": cached,
        "sandboxed": backend.spec.options.remote,
        "stops": _longs(backend.spec.stops),
        "temperatures": torch.tensor([query.temperature for query in members]),
        "top": members[0].top,
        "draws": torch.tensor(np.stack([query.draws(steps) for query in members])),
    }


def first_pass(backend: Backend, batch: Batch, answers: Sequence[object], edits: Edits) -> Pass:
    """Make the pass over a batch that gives the logits after each token in `answers`."""
    job: Pass = {
        "ids": _longs(batch.ids),
        "answers": _longs(answers),
        "runs": [edits],
        "layers": [],
    }
    if batch.positions is not None and batch.ends is not None:
        job["positions"], job["ends"] = _longs(batch.positions)[None], _longs(batch.ends)
        job["dtype"] = backend.dtype
    if backend.findings.patterns:
        add_pattern(job, batch)
    if backend.findings.by_inputs:
        job["by_inputs"] = True
    return job


def add_pattern(job: Pass, batch: Batch) -> None:
    """Give the pass over a batch a pattern, which stands in for its mask."""
    tree = Tree.plain(batch.ids.shape[1])
    if batch.positions is not None and batch.ends is not None:
        tree = Tree(batch.positions, batch.ends)
    # Some models would otherwise count the positions from their mask.
    job["pattern"], job["positions"] = Tiles(tree), _longs(tree.positions)[None]


def _longs(values: object) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.long)
