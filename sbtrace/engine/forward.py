"""Run queries through a model in batches, and put the results back in the queries' order."""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch

from sbtrace.engine import checks, compiling, decoding, packing
from sbtrace.engine.backend import Backend, LocalBackend
from sbtrace.engine.batching import (
    Query,
    arrange_queries,
    batch_edits,
    generate_job,
    packed,
    read_job,
)
from sbtrace.engine.decoding import Generation
from sbtrace.engine.edits import ablates_writes, first_layer
from sbtrace.engine.job_types import Edits, Job, Network, Pass, ReadJob, ReadResult
from sbtrace.engine.memory import default_budget
from sbtrace.engine.packing import Batch
from sbtrace.loading.checkpoint import first_line
from sbtrace.loading.placement import out_of_memory
from store import InputError
from store.errors import NotFinite

log = logging.getLogger("sbtrace")

T = TypeVar("T")

_MOST_ANSWERS = 512  # in a pass, since each has logits for the whole vocabulary

# A detector's centre (dim,), and the weights and biases of its affine maps.
Maps = tuple[np.ndarray, Sequence[tuple[np.ndarray, np.ndarray]]]


@dataclass(frozen=True)
class Readout:
    """What was read from some queries. NaN, or -1, stands where a query asked for nothing."""

    activations: np.ndarray  # (query, layer, span, dim), of the first run
    logprobs: np.ndarray  # (run, query, option)
    top: np.ndarray  # (run, query), the likeliest token of all
    divergence: np.ndarray  # (run, query), KL in nats of the first run's next token from this run's
    all_tokens: np.ndarray  # (token, layer, dim), the `each` tokens of query after query
    tokens: list[np.ndarray]  # for each query, a view of its own
    lens: np.ndarray  # (query, layer, option), with no layers unless it was asked for


class Forward:
    """Reads and generates on one backend, and counts the tokens that it computes.

    The batches of a call depend only on that call's queries, so a resumed run repeats them.

    Args:
        backend: The model.
        batch_tokens: The most tokens in one pass. By default it suits the device.
        notes: Where a remote job's id is kept.
        compile: Whether to use compiled kernels and CUDA graphs, if they pass their checks.
        waiting: Entered while the backend runs a list of jobs.
    """

    def __init__(
        self,
        backend: Backend,
        batch_tokens: int | None = None,
        notes: MutableMapping[str, str] | None = None,
        *,
        compile: bool = False,
        waiting: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.backend, self.spec = backend, backend.spec
        self.budget = batch_tokens or default_budget(self.spec)
        self.notes = {} if notes is None else notes
        self.compile, self.waiting = compile, waiting
        self.tokens_computed = 0

    def read(
        self,
        queries: Sequence[Query],
        layers: list[int],
        runs: Sequence[Edits] = ([],),
        *,
        network: Maps | None = None,
        sites: Sequence[str] = ("residual",),
        lens: bool = False,
    ) -> Readout:
        """Read activations under the first of `runs`, and answers under all of them.

        If there are several runs, the first must edit nothing, since the others start from it.
        The `sites` lie side by side along `dim`. A `network` is applied on the model's device, and
        `dim` then counts its outputs. With `lens`, the options are also scored at each of `layers`.
        """
        self._check_tokens(queries)
        order = [0, *sorted(range(1, len(runs)), key=lambda run: first_layer(runs[run]))]
        self._check_sites(queries, runs, sites)
        starts = [layer for layer in map(first_layer, runs[1:]) if layer >= 0]
        reuse = checks.can_start_from(self.backend, starts)
        wanted = self._grouped(queries, len(layers) if lens else 0)

        def job(batch: Batch, budget: int) -> ReadJob:
            # Only a tree's one mask, or a pattern, serves any number of copies of the batch.
            copied = batch.ends is not None or self.backend.findings.patterns
            size = max(1, budget // batch.ids.size) if copied else 1
            if self.spec.int8:  # It would round each run by the others.
                size = 1
            groups = []
            for layer, members in groupby((runs[run] for run in order[1:]), first_layer):
                alike = [batch_edits(edits, batch, queries) for edits in members]
                start = layer if reuse else -1
                groups += [(start, alike[i : i + size]) for i in range(0, len(alike), size)]
            made = read_job(self.backend, batch, queries, layers, runs[0])
            made["first"] |= {"sites": list(sites), "lens": lens}
            if network:
                made["first"]["network"] = _as_tensors(network)
            return {**made, "first": self._kernels()(made["first"]), "groups": groups}

        def jobs(budget: int) -> list[tuple[Batch, Job]]:
            batches = arrange_queries(self.backend, wanted, budget, checks.tree_limit(self.backend))
            return [(batch, job(batch, budget)) for batch in batches]

        most = max(len(query.options) for query in queries)
        width = len(network[1][-1][1]) if network else self.spec.width * len(sites)
        shape = (len(queries), len(layers), len(queries[0].spans), width)
        ends = np.cumsum([len(query.each) for query in queries])
        tokens = np.empty((ends[-1], len(layers), width), np.float32)
        readout = Readout(
            np.full(shape, np.nan, np.float32),
            np.full((len(runs), len(queries), most), np.nan, np.float32),
            np.full((len(runs), len(queries)), -1),
            np.full((len(runs), len(queries)), np.nan, np.float32),
            tokens,
            np.split(tokens, ends[:-1]),
            np.full((len(queries), len(layers) * lens, most), np.nan, np.float32),
        )
        for batch, result in self._run(jobs) if wanted else ():
            self.tokens_computed += batch.ids.size * len(runs)
            if where := _not_finite(result, layers):
                # In a shared row one prompt's overflow spreads to the others, so find it alone.
                for member in batch.members if len(batch.members) > 1 else []:
                    self.read([queries[member]], layers, runs, network=network, sites=sites)
                raise self._overflow(queries[batch.members[0]], where)
            _scatter(readout, batch, queries, order, result)
        return readout

    def _grouped(self, queries: Sequence[Query], lens_layers: int) -> dict[int, Query]:
        """Number the queries that read anything, and keep apart those that cannot share a pass."""
        wanted = {i: query for i, query in enumerate(queries) if query.reads_anything}
        if self.spec.int8:  # It picks its outlier features from all the tokens of a pass.
            together = 1
        elif lens_layers:
            together = max(1, _MOST_ANSWERS // lens_layers)
        else:
            return wanted
        return {i: replace(query, group=i // together) for i, query in wanted.items()}

    def likelihoods(
        self, queries: Sequence[Query], continuations: Sequence[list[int]], edits: Edits
    ) -> np.ndarray:
        """Return the log-probability of each query's continuation. Shared tokens are run once."""
        steps = [
            replace(one, ids=one.ids + more[:n], answer_at=len(one.ids) + n - 1, options=[token])
            for one, more in zip(queries, continuations, strict=True)
            for n, token in enumerate(more)
        ]
        logprobs = [
            self.read(steps[start : start + _MOST_ANSWERS], [], [edits]).logprobs[0, :, 0]
            for start in range(0, len(steps), _MOST_ANSWERS)
        ]
        owners = np.repeat(range(len(queries)), list(map(len, continuations)))
        return np.bincount(owners, np.concatenate(logprobs))

    def generate(
        self, queries: Sequence[Query], steps: int, edits: Edits, layers: list[int]
    ) -> list[Generation]:
        """Continue each query, and take activations at `layers` on the way, if that is possible.

        A reply's tokens include the stop token that ended it, if one did.
        """
        if self.spec.int8 and len(queries) > 1:  # See `_grouped`.
            return [self.generate([query], steps, edits, layers)[0] for query in queries]
        self._check_tokens(queries)
        self._check_sites(queries, [edits], ())
        if checks.has_slots(self.backend):
            replies = self._in_slots(queries, steps, edits, layers)
        else:
            replies = self._by_transformers(queries, steps, edits)
        broken = [query for query, reply in zip(queries, replies, strict=True) if _broken(reply)]
        if broken:
            # In a shared row one prompt's overflow spreads to the others, so find it alone.
            for query in broken if len(queries) > 1 else []:
                self.generate([query], steps, edits, layers)
            raise self._overflow(broken[0], "in its reply")
        return replies

    def _in_slots(
        self, queries: Sequence[Query], steps: int, edits: Edits, layers: list[int]
    ) -> list[Generation]:
        backend = self.backend
        replies: dict[int, Generation] = {}
        assert isinstance(backend, LocalBackend)
        has_function = any("function" in edit for edit in edits)  # A graph would call it once.

        def decode(some: list[Query], budget: int) -> list[Generation]:
            graphs = self.compile and not has_function and checks.replays(backend)
            decoder = decoding.Decoder(
                backend, some, steps=steps, edits=edits, layers=layers, budget=budget, graphs=graphs
            )
            written = decoder.run(self._kernels())
            self.tokens_computed += decoder.computed
            return written

        def smaller(some: list[Query], budget: int) -> int:
            alone = decoding.slots_for(self.spec, some, steps, budget) == 1
            return 0 if alone else budget // 2

        for group in decoding.groups(queries, steps):
            some = [queries[i] for i in group]
            written = self._retry_on_oom("replies", partial(decode, some), partial(smaller, some))
            replies.update(zip(group, written, strict=True))
        return [replies[i] for i in range(len(queries))]

    def _by_transformers(
        self, queries: Sequence[Query], steps: int, edits: Edits
    ) -> list[Generation]:
        backend, stops = self.backend, self.spec.stops
        # In a sandbox, a block whose input is edited fills only its own copy of the cache, and a
        # model that makes its own kind of cache would lose it.
        at_inputs = backend.findings.by_inputs and _reaches_branches(queries, [edits], ())
        usual = checks.tree_limit(backend) and not (ablates_writes(edits) or at_inputs)
        cached, padding = bool(usual or not self.spec.options.remote), checks.pads_left(backend)
        if not padding and any(query.targets.patches for query in queries):
            raise InputError(
                f"{self.spec.source} cannot write a reply beside a prompt of another length, so it "
                "cannot be patched while it writes. Use multiple-choice questions, without "
                "`think=True`."
            )
        growth = steps // 4 if cached else steps  # A cached token takes little memory.

        def jobs(budget: int) -> list[tuple[Batch, Job]]:
            alike: dict[int, dict[int, Query]] = {}
            for i, query in enumerate(queries):
                alike.setdefault(0 if padding else len(query.ids), {})[i] = query
            pack = partial(packing.padded, growth=growth, left=True)
            return [
                (batch, generate_job(backend, batch, queries, steps, edits, cached))
                for some in alike.values()
                for batch in packed(some, pack, budget)
            ]

        replies = [Generation() for _ in queries]
        for batch, result in self._run(jobs, growth):
            self.tokens_computed += result["computed"]
            written = result["tokens"][batch.rows].tolist()
            for member, tokens in zip(batch.members, written, strict=True):
                ends = (i for i, token in enumerate(tokens) if token in stops or token < 0)
                replies[member].tokens = tokens[: next(ends, len(tokens)) + 1]
        return replies

    def _run(
        self, make: Callable[[int], list[tuple[Batch, Job]]], growth: int = 0
    ) -> list[tuple[Batch, Any]]:
        """Trace the jobs that `make` gives for a budget, and return each batch with its result."""

        def run(budget: int) -> list[tuple[Batch, Any]]:
            batches, jobs = zip(*make(budget), strict=True)
            with self.waiting():
                return list(zip(batches, self.backend.run(jobs, self.notes), strict=True))

        def smaller(budget: int) -> int:
            sizes = [_size(batch, job, growth) for batch, job in make(budget)]
            prompts, tokens = map(max, zip(*sizes, strict=True))
            return min(budget, tokens) // 2 if prompts > 1 else 0

        return self._retry_on_oom("batches", run, smaller)

    def _retry_on_oom(
        self, work: str, attempt: Callable[[int], T], smaller: Callable[[int], int]
    ) -> T:
        """Attempt some work again with a smaller budget if memory runs out, or without compiling.

        `smaller` gives the next budget, or 0 if a single prompt was too much. Later `work` of the
        same name starts from the one that fitted.
        """
        lowered, usual = self.backend.lowered_budgets, (work, self.budget)
        budget, findings = lowered.get(usual, self.budget), self.backend.findings
        while True:
            try:
                result = attempt(budget)
                lowered[usual] = budget
                return result
            except Exception as error:
                if not out_of_memory(error):
                    compiled = self.compile and (findings.compiles or findings.replays)
                    if isinstance(error, InputError) or not compiled:
                        raise
                    log.warning(
                        "The compiled model failed (%s). Going on without.", first_line(error)
                    )
                    findings.compiles = findings.replays = False
                    continue
            if not (budget := smaller(budget)):
                raise InputError(
                    "Memory ran out on a single prompt. Shorten the longest prompts, lower "
                    "`max_new_tokens=`, or use a smaller `dtype=` or `quantize=`."
                )
            log.warning("Memory ran out. Going on in batches of %d tokens.", budget)

    def _kernels(self) -> Callable[[Pass], Pass]:
        """Return what gives a pass its compiled kernels, if it is to have any."""
        if self.compile and checks.compiles(self.backend):
            return partial(compiling.compiled, self.backend)
        return lambda job: job

    def _check_sites(
        self, queries: Sequence[Query], runs: Sequence[Edits], sites: Sequence[str]
    ) -> None:
        if _reaches_branches(queries, runs, sites):
            checks.branch_route(self.backend)
        if any(map(ablates_writes, runs)):
            checks.ablation_route(self.backend)

    def _check_tokens(self, queries: Sequence[Query]) -> None:
        known = self.spec.vocabulary
        for query in queries:
            if (token := max(query.ids + query.options)) >= known:
                raise InputError(
                    f"{query.name}: it has token {token}, and {self.spec.source} has embeddings "
                    f"for only {known}. Take that token out, or use the model's own tokenizer."
                )

    def _overflow(self, query: Query, where: str) -> InputError:
        remedy = "Check the checkpoint's weights, and any edits."
        if self.spec.int8:
            remedy = 'int8 layers compute in float16, whatever `dtype=` says. Use `quantize="nf4"`.'
        elif self.backend.dtype == "bfloat16":
            remedy = 'Try `dtype="float32"`.'
        elif self.backend.dtype == "float16":
            remedy = 'Use `dtype="bfloat16"`, or float32 on a GPU that lacks it.'
        return NotFinite(
            f"{query.name}: the model gave a value that is not finite {where}. {remedy}"
        )


def _not_finite(result: ReadResult, layers: list[int]) -> str:
    """Say where a result first holds a value that is not finite, or return "" if it has none."""
    found = result.get("activations"), result.get("each")
    read = [values for values in found if values is not None and values.numel()]
    for number, layer in enumerate(layers):
        # The extremes show a NaN too, and need no copy of the values.
        if not all(torch.stack(values[:, number].aminmax()).isfinite().all() for values in read):
            return f"at layer {layer}"
    return "in its answer" if "logprobs" in result and result["divergence"].isnan().any() else ""


def _scatter(
    readout: Readout, batch: Batch, queries: Sequence[Query], runs: list[int], result: ReadResult
) -> None:
    """Put a batch's results in the places of the queries that `read_job` took them for."""
    places = [(i, s) for i in batch.members for s, span in enumerate(queries[i].spans) if len(span)]
    if "activations" in result and places:
        rows, spans = zip(*places, strict=True)
        readout.activations[rows, :, spans] = result["activations"].numpy()
    if "each" in result:
        counts = [len(queries[i].each) for i in batch.members]
        for i, values in zip(batch.members, result["each"].split(counts), strict=True):
            torch.from_numpy(readout.tokens[i]).copy_(values)
    for answer, i in enumerate(i for i in batch.members if queries[i].answer_at is not None):
        count = len(queries[i].options)
        readout.logprobs[runs, i, :count] = result["logprobs"][:, answer, :count].numpy()
        readout.top[runs, i] = result["top"][:, answer].numpy()
        readout.divergence[runs, i] = result["divergence"][:, answer].numpy()
        if "lens" in result:
            readout.lens[i, :, :count] = result["lens"][answer, :, :count].numpy()


def _reaches_branches(
    queries: Sequence[Query], runs: Sequence[Edits], sites: Sequence[str]
) -> bool:
    """Tell whether attention's or an MLP's output is to be patched, edited or read."""
    patched = (patch.site for query in queries for patch in query.targets.patches)
    edited = (edit["site"] for edits in runs for edit in edits)
    return bool({*patched, *edited, *sites} & {"attention", "mlp"})


def _broken(reply: Generation) -> bool:
    return -1 in reply.tokens or (reply.mean is not None and not np.isfinite(reply.mean).all())


def _as_tensors(network: Maps) -> Network:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.copy())  # torch refuses a reversed view.

    centre, maps = network
    return {
        "centre": tensor(centre),
        "maps": [(tensor(weight), tensor(bias)) for weight, bias in maps],
    }


def _size(batch: Batch, job: Job, growth: int) -> tuple[int, int]:
    """Count the prompts and the tokens in a job's largest pass, with one copy for each run."""
    groups = job["groups"] if job["kind"] == "read" else []
    copies = max((len(runs) for _, runs in groups), default=1)
    return len(batch.members) * copies, (batch.ids.size + growth * len(batch.members)) * copies
