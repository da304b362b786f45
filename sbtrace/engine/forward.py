"""Running token sequences through the trace: batching them, and putting the results in order."""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sbtrace.engine import packing, trace
from sbtrace.engine.edits import first_layer
from sbtrace.engine.packing import Batch
from sbtrace.loading.placement import out_of_memory
from sbtrace.model import Model
from store import InputError

log = logging.getLogger("sbtrace")

BATCH_TOKENS = 4096
# Tiled attention costs the same in any row. This gives rows of about 800 tokens, as longer ones
# outgrow a CPU's cache.
_TILED_EVEN_AT = 10_200

Edits = list[dict[str, Any]]  # as `sbtrace.engine.edits.compiled` makes them


@dataclass(frozen=True)
class Query:
    """One sequence, and what to read from it."""

    name: str  # for messages
    ids: list[int]
    spans: list[range] = field(default_factory=list)  # each is averaged; an empty one gives NaN
    answer_at: int | None = None  # the token after which the logits are read
    options: list[int] = field(default_factory=list)
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Reading:
    """NaN, or -1, stands where a query asked for nothing."""

    activations: np.ndarray  # (query, layer, span, dim), of the first run
    logprobs: np.ndarray  # (run, query, option)
    top: np.ndarray  # (run, query), the likeliest token of all
    divergence: np.ndarray  # (run, query), KL in nats of the first run's next token from this run's


class Forward:
    """The passes of one command. Each call's batches depend on that call's queries alone."""

    def __init__(
        self,
        model: Model,
        batch_tokens: int | None = None,
        notes: MutableMapping[str, str] | None = None,
    ) -> None:
        self.model = model
        self.budget = batch_tokens or BATCH_TOKENS
        self.notes = {} if notes is None else notes  # where a remote job's id is kept
        self.tokens_computed = 0

    def read(
        self, queries: Sequence[Query], layers: list[int], runs: Sequence[Edits] = ([],)
    ) -> Reading:
        """Read under each of `runs`. If there are several, the first must edit nothing."""
        order = [0, *sorted(range(1, len(runs)), key=lambda run: first_layer(runs[run]))]

        def job(batch: Batch, budget: int) -> trace.Job:
            # Only a tree's one mask serves any number of copies of the batch.
            size = max(1, budget // batch.ids.size) if batch.ends is not None else 1
            if self.model.options.quantize == "int8":  # It would round each run by the others.
                size = 1
            groups = []
            for layer, members in groupby((runs[run] for run in order[1:]), first_layer):
                alike = list(members)
                groups += [(layer, alike[i : i + size]) for i in range(0, len(alike), size)]
            reading = _read_job(self.model, batch, queries, layers)
            return {**reading, "runs": [runs[0]], "groups": groups}

        most = max(len(query.options) for query in queries)
        shape = (len(queries), len(layers), len(queries[0].spans), self.model.width)
        reading = Reading(
            np.full(shape, np.nan, np.float32),
            np.full((len(runs), len(queries), most), np.nan, np.float32),
            np.full((len(runs), len(queries)), -1),
            np.full((len(runs), len(queries)), np.nan, np.float32),
        )
        for batch, result in self._run(queries, job):
            self.tokens_computed += batch.ids.size * len(runs)
            if where := _not_finite(result, layers):
                # In a shared row one prompt's overflow spreads to the others, so find it alone.
                for member in batch.members if len(batch.members) > 1 else []:
                    self.read([queries[member]], layers, runs)
                raise self._overflow(queries[batch.members[0]], where)
            _scatter(reading, batch, queries, order, result)
        return reading

    def generate(self, queries: Sequence[Query], steps: int, edits: Edits) -> list[list[int]]:
        """Each query's continuation, with the token that ended it if one did."""
        stops = self.model.stops
        replies: list[list[int]] = [[] for _ in queries]
        # On a server, a block whose input is edited gets a copy of the cache, and fills only that.
        lost = self.model.options.remote and any("writes" in edit["sites"] for edit in edits)
        cache: trace.Job = {"cached": {}} if self.model.plain_attention and not lost else {}

        def job(batch: Batch, _budget: int) -> trace.Job:
            return {**_generate_job(self.model, batch, queries, steps), "runs": [edits], **cache}

        for batch, result in self._run(queries, job, growth=steps, share=not lost):
            self.tokens_computed += result["computed"]
            for member, tokens in zip(batch.members, result["tokens"].tolist(), strict=True):
                end = next((i for i, token in enumerate(tokens) if token in stops), len(tokens))
                replies[member] = tokens[: end + 1]
                if -1 in replies[member]:
                    for other in batch.members if len(batch.members) > 1 else []:
                        self.generate([queries[other]], steps, edits)
                    raise self._overflow(queries[member], "in its reply")
        return replies

    def _run(
        self,
        queries: Sequence[Query],
        job: Callable[[Batch, int], trace.Job],
        growth: int = 0,
        share: bool = True,
    ) -> list[tuple[Batch, trace.Job]]:
        """Batch the queries and trace each batch's job, halving the batches if memory runs out."""
        budget = self.budget
        while True:
            arranged = _arrange(self.model, queries, budget, growth, share)
            jobs = [job(batch, budget) for batch in arranged]
            try:
                return list(zip(arranged, self.model.run(jobs, self.notes), strict=True))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            sizes = [_size(*pair, growth) for pair in zip(arranged, jobs, strict=True)]
            prompts, tokens = map(max, zip(*sizes, strict=True))
            if prompts == 1:
                raise InputError(
                    "Memory ran out on a single prompt. Shorten the longest prompts, "
                    "or use a smaller --dtype or --quantize."
                )
            budget = min(budget, tokens) // 2
            log.warning("Memory ran out. Trying this block again, in batches of %d tokens.", budget)

    def _overflow(self, query: Query, where: str) -> InputError:
        remedy = {"float16": "Use --dtype bfloat16.", "bfloat16": "Try --dtype float32."}
        return InputError(
            f"{query.name}: the model gave a value that is not finite {where}. "
            + remedy.get(self.model.dtype, "Check the checkpoint's weights, and any edits.")
        )


def training_jobs(model: Model, queries: Sequence[Query]) -> list[tuple[list[int], trace.Job]]:
    """Jobs for `trace.forward`, each with the queries whose answers it gives, in order."""
    arranged = _arrange(model, queries, BATCH_TOKENS // 4, 0)
    return [(batch.members, _read_job(model, batch, queries, [])) for batch in arranged]


def _size(batch: Batch, job: trace.Job, growth: int) -> tuple[int, int]:
    """How many prompts a job's largest pass holds, with their copies, and how many tokens."""
    copies = max((len(runs) for _, runs in job.get("groups", [])), default=1)
    return len(batch.members) * copies, (batch.ids.size + growth * len(batch.members)) * copies


def _not_finite(result: trace.Job, layers: list[int]) -> str:
    """Where a result first holds a value that is not finite, or ""."""
    if "activations" in result:
        for layer, finite in zip(
            layers, result["activations"].isfinite().all(dim=(0, 2)), strict=True
        ):
            if not finite:
                return f"at layer {layer}"
    return "in its answer" if "logprobs" in result and result["divergence"].isnan().any() else ""


def _arrange(
    model: Model, queries: Sequence[Query], budget: int, growth: int, share: bool = True
) -> list[Batch]:
    """Prefix trees where they are known to be exact, and padded rows for the rest."""
    if model not in _tree_limits:
        _tree_limits[model] = _tree_limit(model)
    limit = _tree_limits[model] if share else 0
    short = {i: query.ids for i, query in enumerate(queries) if len(query.ids) + growth <= limit}
    long = {i: query.ids for i, query in enumerate(queries) if i not in short}
    # A cache forgets what lies a window back in the row, whichever prompt it belongs to.
    row = int(min(budget, limit)) if growth else budget
    # A CPU's attention kernel is several times slower than its matrix products: shorter rows.
    usual = (1.5 if model.options.device == "cpu" else 6) * model.width
    even_at = _TILED_EVEN_AT if model.tiled else usual
    return [
        *packing.trees(short, budget=row, even_at=even_at, growth=growth),
        *packing.padded(long, budget=budget, growth=growth),
    ]


_tree_limits: WeakKeyDictionary[Model, float] = WeakKeyDictionary()


def _tree_limit(model: Model) -> float:
    """The longest prompt that may go in a prefix tree: 0 if this model cannot take one.

    A tree's mask replaces the model's own, sliding window included. So only prompts that fit in
    the window go in a tree, and the model masks longer ones itself.
    """
    window = getattr(model.config, "sliding_window", None) or 0
    limit = window if window > 0 else float("inf")
    if model.plain_attention and _tree_is_exact(model, int(min(limit, 8))):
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
        (result,) = model.run([_read_job(model, batch, queries, layers)], {})
        return result["activations"].detach()[np.argsort(batch.members)]

    expected = values(packing.padded(sequences, budget=BATCH_TOKENS)[0])
    try:
        found = values(packing.trees(sequences, budget=BATCH_TOKENS, even_at=np.inf)[0])
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if out_of_memory(error) or isinstance(error, InputError):
            raise
        return False
    exact = model.dtype == "float32" and model.options.quantize != "int8"
    error_size = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    return bool(error_size < (1e-4 if exact else 0.05))


def _job(model: Model, batch: Batch, **arrays: Any) -> trace.Job:
    arrays["ids"] = batch.ids
    if batch.ends is not None:
        arrays |= {"positions": batch.positions, "ends": batch.ends}
    job = {name: torch.as_tensor(array, dtype=torch.long) for name, array in arrays.items()}
    return {**job, "dtype": model.dtype, "layers": [], "runs": [[]], "groups": []}


def _read_job(model: Model, batch: Batch, queries: Sequence[Query], layers: list[int]) -> trace.Job:
    placed = [(queries[i], path) for i, path in zip(batch.members, batch.paths, strict=True)]
    spans = [path[s.start : s.stop] for query, path in placed for s in query.spans if s]
    asked = [(query, path) for query, path in placed if query.answer_at is not None]
    most = max(len(query.options) for query in queries)
    job = _job(
        model,
        batch,
        tokens=np.concatenate(spans) if spans else [],
        offsets=np.cumsum([0, *map(len, spans)])[:-1],
        answers=[path[query.answer_at] for query, path in asked],
        options=np.array([np.resize(query.options, most) for query, _ in asked]),
    )
    return {**job, "layers": layers}


def _generate_job(model: Model, batch: Batch, queries: Sequence[Query], steps: int) -> trace.Job:
    mask = np.zeros(batch.ids.shape, int)
    mask.flat[np.concatenate(batch.paths)] = 1
    job = _job(
        model,
        batch,
        mask=mask,
        positions=np.maximum(mask.cumsum(axis=1) - 1, 0),
        answers=[path[-1] for path in batch.paths],
        stops=model.stops,
    )
    members = [queries[i] for i in batch.members]
    draws = [np.random.default_rng([query.seed, *query.ids]).random(steps) for query in members]
    temperatures = torch.tensor([query.temperature for query in members])
    return {**job, "draws": torch.tensor(np.array(draws)).float(), "temperatures": temperatures}


def _scatter(
    reading: Reading, batch: Batch, queries: Sequence[Query], runs: list[int], result: trace.Job
) -> None:
    """Put a batch's results where `_read_job` took their queries from."""
    places = [(i, s) for i in batch.members for s, span in enumerate(queries[i].spans) if span]
    if "activations" in result and places:
        rows, spans = zip(*places, strict=True)
        reading.activations[rows, :, spans] = result["activations"].numpy()
    for answer, i in enumerate(i for i in batch.members if queries[i].answer_at is not None):
        count = len(queries[i].options)
        reading.logprobs[runs, i, :count] = result["logprobs"][:, answer, :count].numpy()
        reading.top[runs, i] = result["top"][:, answer].numpy()
        reading.divergence[runs, i] = result["divergence"][:, answer].numpy()
