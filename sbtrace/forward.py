"""Running token sequences through the trace: batching them, and putting the results in order."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sbtrace import batches, trace
from sbtrace.batches import Batch
from sbtrace.model import Model
from store import InputError

log = logging.getLogger("sbtrace")

BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Query:
    """One sequence, and what to read from it."""

    name: str  # for messages
    ids: list[int]
    spans: list[range] = field(default_factory=list)  # each is averaged; an empty one gives NaN
    answer_at: int = -1  # the token after which `options` are scored
    options: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    activations: np.ndarray  # (query, layer, span, dim)
    logprobs: np.ndarray  # (query, option), NaN past a query's own options
    top: np.ndarray  # (query,), the likeliest token of all where options were scored, else -1


class Forward:
    """The passes of one run. Each call's batches depend on that call's queries alone."""

    def __init__(self, model: Model, batch_tokens: int | None = None) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise InputError(f"--batch-tokens must be at least 1, and it is {batch_tokens}.")
        self.model = model
        self.budget = batch_tokens or BATCH_TOKENS
        self.tokens_computed = 0

    def read(self, queries: Sequence[Query], layers: list[int]) -> Reading:
        sequences = {i: query.ids for i, query in enumerate(queries)}
        done = self._run(
            partial(_arrange, self.model, sequences),
            lambda batch: _read_job(self.model, batch, queries, layers),
        )
        shape = (len(queries), len(layers), len(queries[0].spans), self.model.width)
        reading = Reading(
            np.full(shape, np.nan, np.float32),
            np.full((len(queries), max(len(q.options) for q in queries)), np.nan, np.float32),
            np.full(len(queries), -1),
        )
        for batch, result in done:
            self._refuse_overflow([queries[i] for i in batch.members], layers, result)
            _scatter(reading, batch, queries, result)
        return reading

    def generate(self, queries: Sequence[Query], steps: int) -> list[list[int]]:
        """Each query's greedy continuation, with the token that ended it if one did."""
        stops = self.model.stops

        def job(batch: Batch) -> trace.Job:
            mask = np.zeros(batch.ids.shape, int)
            mask.flat[np.concatenate(batch.paths)] = 1
            ids, seen = torch.as_tensor(batch.ids), torch.as_tensor(mask)
            return {"ids": ids, "mask": seen, "steps": steps, "stops": stops}

        sequences = {i: query.ids for i, query in enumerate(queries)}
        replies: list[list[int]] = [[] for _ in queries]
        for batch, result in self._run(
            partial(batches.padded, sequences, left=True, growth=steps), job
        ):
            self.tokens_computed += result["tokens"][:, 1:].numel()
            for member, tokens in zip(batch.members, result["tokens"].tolist(), strict=True):
                end = next((i for i, token in enumerate(tokens) if token in stops), len(tokens))
                replies[member] = tokens[: end + 1]
                if -1 in replies[member]:
                    raise self._overflow(queries[member], "in its reply")
        return replies

    def _run(
        self, arrange: Callable[..., list[Batch]], job: Callable[[Batch], trace.Job]
    ) -> list[tuple[Batch, trace.Job]]:
        """Trace the batches that `arrange(budget=...)` makes, halving them if memory runs out."""
        budget = self.budget
        while True:
            arranged = arrange(budget=budget)
            try:
                results = trace.run(self.model.net, self.model.anatomy, [*map(job, arranged)])
            except (RuntimeError, MemoryError) as error:
                if not _out_of_memory(error):
                    raise
                if all(len(batch.members) == 1 for batch in arranged):
                    raise InputError(
                        "Memory ran out on a single prompt. Shorten the longest prompts, "
                        "or use a smaller --dtype."
                    ) from None
                budget = min(budget, max(batch.ids.size for batch in arranged)) // 2
                log.warning("Memory ran out. Trying again with --batch-tokens %d.", budget)
            else:
                self.tokens_computed += sum(batch.ids.size for batch in arranged)
                return list(zip(arranged, results, strict=True))

    def _refuse_overflow(self, queries: list[Query], layers: list[int], result: trace.Job) -> None:
        spoiled = []
        if "activations" in result:
            finite = result["activations"].isfinite().all(dim=(0, 2))
            spoiled = [
                f"at layer {layer}" for layer, ok in zip(layers, finite, strict=True) if not ok
            ]
        if "logprobs" in result and not result["logprobs"].isfinite().all():
            spoiled.append("in its answer")
        if not spoiled:
            return
        if len(queries) > 1:
            # In a shared row one prompt's overflow spreads to the others, so find it alone.
            for query in queries:
                self.read([query], layers)
        raise self._overflow(queries[0], spoiled[0])

    def _overflow(self, query: Query, where: str) -> InputError:
        remedy = {"float16": "Use --dtype bfloat16.", "bfloat16": "Try --dtype float32."}
        return InputError(
            f"{query.name}: the model gave a value that is not finite {where}. "
            + remedy.get(self.model.dtype, "Check the checkpoint's weights.")
        )


def _out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it. The CPU and MPS allocators say it only in words."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _arrange(model: Model, sequences: dict[int, list[int]], *, budget: int) -> list[Batch]:
    """Prefix trees where they are known to be exact, and padded rows for the rest."""
    if model not in _tree_limits:
        _tree_limits[model] = _tree_limit(model)
    short = {i: ids for i, ids in sequences.items() if len(ids) <= _tree_limits[model]}
    long = {i: ids for i, ids in sequences.items() if i not in short}
    return [
        *batches.trees(short, budget=budget, width=model.width),
        *batches.padded(long, budget=budget),
    ]


_tree_limits: WeakKeyDictionary[Model, float] = WeakKeyDictionary()


def _tree_limit(model: Model) -> float:
    """The longest prompt that may go in a prefix tree: 0 if this model cannot take one.

    A tree's mask replaces the model's own, sliding window included. So only prompts that fit in
    the window go in a tree, and the model masks longer ones itself.
    """
    config = model.config
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    limit = min((window for window in windows if window and window > 0), default=float("inf"))
    kinds = getattr(config, "layer_types", None) or []
    plain = model.skeleton._supports_attention_backend and all(
        kind in ("full_attention", "sliding_attention", "chunked_attention") for kind in kinds
    )
    if plain and _tree_is_exact(model, int(min(limit, 8))):
        return limit
    log.warning(
        "%s cannot share prefixes between prompts. It runs in padded batches.", model.source
    )
    return 0


def _tree_is_exact(model: Model, length: int) -> bool:
    """Whether three branching sequences give the same values in a tree as in rows of their own."""
    words = np.random.default_rng(0).integers(len(model.tokenizer) // 2, size=(3, length))
    words[:, :2] = words[0, :2]
    queries = [Query("", ids, [range(length - 1, length)]) for ids in words.tolist()]
    sequences = {i: query.ids for i, query in enumerate(queries)}
    layers = list(range(min(model.depth, 4)))

    def values(batch: Batch) -> torch.Tensor:
        job = _read_job(model, batch, queries, layers)
        return trace.run(model.net, model.anatomy, [job])[0]["activations"][
            np.argsort(batch.members)
        ]

    expected = values(batches.padded(sequences, budget=BATCH_TOKENS)[0])
    try:
        found = values(batches.trees(sequences, budget=BATCH_TOKENS, width=model.width)[0])
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if _out_of_memory(error):
            raise
        return False
    error_size = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    return bool(error_size < (1e-4 if model.dtype == "float32" else 0.05))


def _read_job(model: Model, batch: Batch, queries: Sequence[Query], layers: list[int]) -> trace.Job:
    placed = [(queries[i], path) for i, path in zip(batch.members, batch.paths, strict=True)]
    spans = [path[s.start : s.stop] for query, path in placed for s in query.spans if s]
    asked = [(query, path) for query, path in placed if query.options]
    most = max(len(query.options) for query in queries)
    arrays: dict[str, Any] = {
        "ids": batch.ids,
        "tokens": np.concatenate(spans) if spans else [],
        "offsets": np.cumsum([0, *map(len, spans)])[:-1],
        "answers": [path[query.answer_at] for query, path in asked],
        "options": np.array([np.resize(query.options, most) for query, _ in asked]),
    }
    if batch.ends is not None:
        arrays |= {"positions": batch.positions, "ends": batch.ends}
    job = {name: torch.as_tensor(array, dtype=torch.long) for name, array in arrays.items()}
    return {**job, "layers": layers, "dtype": model.dtype}


def _scatter(reading: Reading, batch: Batch, queries: Sequence[Query], result: trace.Job) -> None:
    """Put a batch's results where `_read_job` took their queries from."""
    places = [(i, s) for i in batch.members for s, span in enumerate(queries[i].spans) if span]
    if places:
        rows, spans = zip(*places, strict=True)
        reading.activations[rows, :, spans] = result["activations"].numpy()
    for answer, i in enumerate(i for i in batch.members if queries[i].options):
        count = len(queries[i].options)
        reading.logprobs[i, :count] = result["logprobs"][answer, :count].numpy()
        reading.top[i] = int(result["top"][answer])
