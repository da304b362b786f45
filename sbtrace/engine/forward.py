"""Run queries through a model in batches, and put the results back in the queries' order."""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from sbtrace.engine import checks
from sbtrace.engine.backend import Backend
from sbtrace.engine.batching import BATCH_TOKENS, Query, arrange, generate_job, read_job
from sbtrace.engine.edits import ablates_writes, first_layer
from sbtrace.engine.job_types import Edits, GenerateJob, Job, Network, ReadJob, ReadResult
from sbtrace.engine.packing import Batch
from sbtrace.loading.placement import out_of_memory
from store import InputError

log = logging.getLogger("sbtrace")

# A detector's centre (dim,), and the weights and biases of its affine maps.
Maps = tuple[np.ndarray, Sequence[tuple[np.ndarray, np.ndarray]]]


@dataclass(frozen=True)
class Reading:
    """What was read from some queries. NaN, or -1, stands where a query asked for nothing."""

    activations: np.ndarray  # (query, layer, span, dim), of the first run
    logprobs: np.ndarray  # (run, query, option)
    top: np.ndarray  # (run, query), the likeliest token of all
    divergence: np.ndarray  # (run, query), KL in nats of the first run's next token from this run's
    tokens: list[np.ndarray]  # for each query, its `each` tokens' (token, layer, dim)


class Forward:
    """Reads and generates on one backend, and counts the tokens that it computes.

    The batches of a call depend only on that call's queries, so a resumed run repeats them.
    """

    def __init__(
        self,
        backend: Backend,
        batch_tokens: int | None = None,
        notes: MutableMapping[str, str] | None = None,
    ) -> None:
        self.backend, self.spec = backend, backend.spec
        self.budget = batch_tokens or BATCH_TOKENS
        self.notes = {} if notes is None else notes  # where a remote job's id is kept
        self.tokens_computed = 0

    def read(
        self,
        queries: Sequence[Query],
        layers: list[int],
        runs: Sequence[Edits] = ([],),
        *,
        network: Maps | None = None,
    ) -> Reading:
        """Read activations under the first of `runs`, and answers under all of them.

        If there are several runs, the first must edit nothing, since the others start from it.
        A `network` is applied on the model's device, and `dim` then counts its outputs.
        """
        order = [0, *sorted(range(1, len(runs)), key=lambda run: first_layer(runs[run]))]
        if any(map(ablates_writes, runs)):
            checks.check_ablation(self.backend)
        starts = [layer for layer in map(first_layer, runs[1:]) if layer >= 0]
        reuse = checks.can_start_from(self.backend, starts)

        def job(batch: Batch, budget: int) -> ReadJob:
            # Only a tree's one mask serves any number of copies of the batch.
            size = max(1, budget // batch.ids.size) if batch.ends is not None else 1
            if self.spec.int8:  # It would round each run by the others.
                size = 1
            groups = []
            for layer, members in groupby((runs[run] for run in order[1:]), first_layer):
                alike, start = list(members), layer if reuse else -1
                groups += [(start, alike[i : i + size]) for i in range(0, len(alike), size)]
            made = read_job(self.backend, batch, queries, layers, runs[0])
            if network:
                made["first"]["network"] = _as_tensors(network)
            return {**made, "groups": groups}

        most = max(len(query.options) for query in queries)
        width = len(network[1][-1][1]) if network else self.spec.width
        shape = (len(queries), len(layers), len(queries[0].spans), width)
        reading = Reading(
            np.full(shape, np.nan, np.float32),
            np.full((len(runs), len(queries), most), np.nan, np.float32),
            np.full((len(runs), len(queries)), -1),
            np.full((len(runs), len(queries)), np.nan, np.float32),
            [np.zeros((0, len(layers), width), np.float32) for _ in queries],
        )
        for batch, result in self._run(queries, job, checks.tree_limit(self.backend)):
            self.tokens_computed += batch.ids.size * len(runs)
            if where := _not_finite(result, layers):
                # In a shared row one prompt's overflow spreads to the others, so find it alone.
                for member in batch.members if len(batch.members) > 1 else []:
                    self.read([queries[member]], layers, runs, network=network)
                raise self._overflow(queries[batch.members[0]], where)
            _scatter(reading, batch, queries, order, result)
        return reading

    def generate(self, queries: Sequence[Query], steps: int, edits: Edits) -> list[list[int]]:
        """Return each query's continuation, with the stop token that ended it if one did."""
        stops = self.spec.stops
        replies: list[list[int]] = [[] for _ in queries]
        limit = checks.tree_limit(self.backend)
        if ablates_writes(edits):
            checks.check_ablation(self.backend)
            # On a server, a block whose input is edited fills only its own copy of the cache.
            limit = 0 if self.spec.options.remote else limit

        def job(batch: Batch, _budget: int) -> GenerateJob:
            # A model that reads a tree rightly heeds the mask and positions that a cache needs.
            return generate_job(self.backend, batch, queries, steps, edits, cached=limit > 0)

        for batch, result in self._run(queries, job, limit, growth=steps):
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
        job: Callable[[Batch, int], Job],
        limit: float,
        growth: int = 0,
    ) -> list[tuple[Batch, Any]]:
        """Batch the queries and trace each batch's job, halving the batches if memory runs out."""
        budget, known = self.budget, self.spec.vocabulary
        for query in queries:
            if (token := max(query.ids + query.options)) >= known:
                raise InputError(
                    f"{query.name}: it has token {token}, and {self.spec.source} has embeddings "
                    f"for only {known}. Take that token out, or use the model's own tokenizer."
                )
        while True:
            arranged = arrange(self.spec, queries, budget, limit, growth)
            jobs = [job(batch, budget) for batch in arranged]
            try:
                return list(zip(arranged, self.backend.run(jobs, self.notes), strict=True))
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
            + remedy.get(self.backend.dtype, "Check the checkpoint's weights, and any edits.")
        )


def _as_tensors(network: Maps) -> Network:
    centre, maps = network
    return {
        "centre": torch.tensor(centre),
        "maps": [(torch.tensor(weight), torch.tensor(bias)) for weight, bias in maps],
    }


def _size(batch: Batch, job: Job, growth: int) -> tuple[int, int]:
    """Count the prompts and the tokens in a job's largest pass, with one copy for each run."""
    groups = job["groups"] if job["kind"] == "read" else []
    copies = max((len(runs) for _, runs in groups), default=1)
    return len(batch.members) * copies, (batch.ids.size + growth * len(batch.members)) * copies


def _not_finite(result: ReadResult, layers: list[int]) -> str:
    """Say where a result first holds a value that is not finite, or return "" if it has none."""
    read = [
        values for values in (result.get("activations"), result.get("each")) if values is not None
    ]
    for number, layer in enumerate(layers):
        if not all(values[:, number].isfinite().all() for values in read):
            return f"at layer {layer}"
    return "in its answer" if "logprobs" in result and result["divergence"].isnan().any() else ""


def _scatter(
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
