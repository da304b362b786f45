"""Try a model on a few short sequences, to learn which of the engine's assumptions hold for it.

Model families differ too much to be trusted by name. Where an optimisation would change a value,
the engine takes the reference path, and where there is none, it refuses the model or the edit. Each
check runs when it is first needed, and its result is kept in the backend's `Findings`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np
import torch

from sbtrace import _compat
from sbtrace.engine import compiling, packing
from sbtrace.engine.backend import Backend, LocalBackend, Route, TreeSupport
from sbtrace.engine.batching import Query, add_pattern, read_job
from sbtrace.engine.decoding import Decoder
from sbtrace.engine.edits import cannot_ablate
from sbtrace.engine.job_types import Edits, ReadJob, ReadResult
from sbtrace.engine.memory import BATCH_TOKENS
from sbtrace.engine.packing import Batch
from sbtrace.loading.checkpoint import first_line
from sbtrace.loading.placement import out_of_memory
from sbtrace.loading.spec import ModelSpec
from store import InputError
from store.axes import SITES

log = logging.getLogger("sbtrace")

T = TypeVar("T")

_SEQUENCES, _LENGTH = 3, 8


class _TraceError(Exception):
    """The model's own code failed on a trial job."""


def _finding(check: Callable[[Backend], T]) -> Callable[[Backend], T]:
    """Run a check only once for each backend. Its result is the field of `Findings` of its name."""

    @wraps(check)
    def found(backend: Backend) -> T:
        if getattr(backend.findings, check.__name__) is None:
            setattr(backend.findings, check.__name__, check(backend))
        return getattr(backend.findings, check.__name__)

    return found


# Optimisations, for which there is a reference path to fall back on.


@_finding
def tree_support(backend: Backend) -> TreeSupport:
    """Find out which prompts may go in a prefix tree. Every other check starts with this one.

    Where attention takes a pattern, there is no limit. A tree's dense mask replaces the model's
    own, sliding window included, so there only prompts that fit in the window go in a tree.

    Raises:
        InputError: The model cannot be traced at all, or it is not causal.
    """
    spec = backend.spec
    window = getattr(spec.config, "sliding_window", None) or 0
    limit = window if window > 0 else float("inf")
    queries = _draw_queries(backend, int(min(limit, _LENGTH)))
    expected = _read_in_rows(backend, queries)
    if spec.takes_patterns and _tree_is_exact(backend, queries, expected, patterns=True):
        return TreeSupport(float("inf"), patterns=True)
    if spec.plain_attention and _tree_is_exact(backend, queries, expected, patterns=False):
        return TreeSupport(limit, patterns=False)
    log.warning("%s cannot share prefixes between prompts. It runs in padded batches.", spec.source)
    return TreeSupport(0, patterns=False)


def tree_limit(backend: Backend) -> float:
    """Return the length of the longest prompt that may go in a prefix tree, or 0 if none may."""
    return tree_support(backend).limit


def _read_in_rows(backend: Backend, queries: list[Query]) -> torch.Tensor:
    """Read the queries in separate rows, and refuse a model that is not one causal stream."""
    spec, half = backend.spec, -(-len(queries[0].ids) // 2)
    start = Query("", queries[0].ids[:half], queries[0].spans[:half])
    jobs = [_padded_job(backend, some, _first_layers(backend)) for some in (queries, [start])]
    advice = "Choose a decoder-only language model of another family."
    calls: Counter[Any] = Counter()
    with ExitStack() as hooks:  # They count nothing when the model is on a server.
        for block in _compat.module_of(backend.net.get(spec.anatomy["blocks"])):
            hooks.enter_context(block.register_forward_pre_hook(lambda b, _: calls.update([b])))
        try:
            together, alone = (result["activations"] for result in _run(backend, jobs))
        except _TraceError as error:
            raise InputError(
                f"{spec.source} cannot be traced as one residual stream ({error}). {advice}"
            ) from error
    if together.shape[-1] != spec.width or any(n > len(jobs) for n in calls.values()):
        raise InputError(
            f"{spec.source} does not pass one residual stream once through each block. {advice}"
        )
    # The median, since rounding can send a single token to another expert.
    if _relative_errors(alone, together[:half]).median() > _most_rounding(backend):
        raise InputError(
            f"In {spec.source}, a token's activations depend on later tokens or on other prompts. "
            + ("Choose a causal model, and a LoRA adapter." if spec.adapter else advice)
        )
    return together


def _tree_is_exact(
    backend: Backend, queries: list[Query], expected: torch.Tensor, *, patterns: bool
) -> bool:
    """Check that branching sequences give the same last values in a tree as in separate rows."""
    job, batch = _tree_job(backend, queries)
    if patterns:
        add_pattern(job["first"], batch)
    try:
        found = _last_tokens(backend, job, batch)
    except _TraceError:
        return False
    return _agree(backend, found, expected.unflatten(0, (len(queries), -1))[:, -1])


def can_start_from(backend: Backend, layers: Sequence[int]) -> bool:
    """Tell whether a pass may skip the blocks up to each of these layers, given that one's output.

    It may not where blocks hand on more than the stream, as Gemma 4's hand on keys and values.
    Only the layers that are asked for are tried, together in one job.
    """
    tree_support(backend)
    known = backend.findings.can_start_from
    if untried := sorted(set(layers) - known.keys()):
        known |= dict.fromkeys(untried, _starts_are_exact(backend, untried))
        if not known[untried[0]]:
            log.warning("%s cannot reuse the layers below an edit.", backend.spec.source)
    return all(known[layer] for layer in layers)


def _starts_are_exact(backend: Backend, layers: list[int]) -> bool:
    job = _padded_job(backend, _draw_queries(backend)[:1], [])
    job["groups"] = [(layer, [[]]) for layer in layers]
    try:
        logprobs = _run(backend, [job])[0]["logprobs"]
    except _TraceError:
        return False
    return torch.allclose(logprobs[1:], logprobs[:1], rtol=0, atol=1e-4)


@_finding
def has_slots(backend: Backend) -> bool:
    """Tell whether `decoding` can generate this model's replies. Otherwise transformers does."""
    if not (tree_support(backend).patterns and isinstance(backend, LocalBackend)):
        return False
    return _slots_are_exact(backend, graphs=False)


@_finding
def replays(backend: Backend) -> bool:
    """Tell whether the steps of a reply can be replayed as a CUDA graph."""
    options = backend.spec.options
    on_one_gpu = options.device.startswith("cuda") and not options.sharded
    if not (on_one_gpu and has_slots(backend) and isinstance(backend, LocalBackend)):
        return False
    return _slots_are_exact(backend, graphs=True)


def _slots_are_exact(backend: LocalBackend, *, graphs: bool) -> bool:
    """Check that a reply's activations, as it is generated, are those of reading it afterwards."""
    queries = [
        Query("", query.ids[: len(query.ids) - 2 * i], reads_reply=True)
        for i, query in enumerate(_draw_queries(backend))
    ]
    layers = _first_layers(backend)
    steps = 3 if graphs else 2  # The third is the first to give a graph new tokens.
    decoder = Decoder(
        backend, queries, steps=steps, edits=[], layers=layers, budget=BATCH_TOKENS, graphs=graphs
    )
    try:
        with _as_trial():
            replies = decoder.run()
    except _TraceError as error:
        if graphs:
            log.info("Replies are written without a CUDA graph (%s).", error)
        return False
    if any(min(reply.tokens) < 0 for reply in replies):
        return False
    # transformers' cache forgets what lies a window back, even where no mask says so.
    if getattr(backend.spec.config, "sliding_window", None) and not decoder.slots.windowed:
        return False
    whole = []
    for query, reply in zip(queries, replies, strict=True):
        first, second = reply.tokens[0], reply.tokens[1:]
        ids = [*query.ids, first, *(token for token in second if token not in backend.spec.stops)]
        whole.append(Query("", ids, [[len(ids) - 1]]))
    jobs = [_padded_job(backend, [query], layers) for query in whole]
    expected = torch.cat([result["activations"] for result in _run(backend, jobs)])
    return _agree(backend, torch.tensor(np.array([r.last for r in replies])), expected)


@_finding
def pads_left(backend: Backend) -> bool:
    """Tell whether prompts of unequal length may be continued together, padded on the left."""
    if tree_limit(backend):  # Passing the prefix-tree check shows that it respects the mask.
        return True
    long, short, *_ = _draw_queries(backend)
    half, layers = len(short.ids) // 2, _first_layers(backend)
    queries = [replace(long, spans=()), Query("", short.ids[:half], short.spans[:half])]
    (batch,) = packing.padded({0: long.ids, 1: queries[1].ids}, budget=BATCH_TOKENS, left=True)
    padded = read_job(backend, batch, queries, layers, [])
    mask = torch.as_tensor(batch.mask)
    padded["first"] |= {"mask": mask, "positions": (mask.cumsum(1) - 1).clamp(min=0)}
    alone = _padded_job(backend, queries[1:], layers)
    try:
        found, expected = (result["activations"] for result in _run(backend, [padded, alone]))
    except _TraceError:
        return False
    return _agree(backend, found, expected)


@_finding
def compiles(backend: Backend) -> bool:
    """Compile the blocks and attention, and tell whether they give what the plain ones do."""
    if trouble := _trouble_compiling(backend):
        log.warning("%s runs without being compiled (%s).", backend.spec.source, trouble)
    return not trouble


def _trouble_compiling(backend: Backend) -> str:
    if not tree_support(backend).patterns:
        return "its attention is of another kind"
    log.info("Compiling %s. This can take a minute.", backend.spec.source)
    job, batch = _tree_job(backend, _draw_queries(backend, compiling.BLOCK))
    try:
        expected = _last_tokens(backend, job, batch)
        job["first"] = compiling.compiled(backend, job["first"])
        found = _last_tokens(backend, job, batch)
    except (_TraceError, RuntimeError, MemoryError) as error:  # The last two: memory ran out.
        return first_line(error)
    return "" if _agree(backend, found, expected) else "values changed"


# Attention's and the MLP's writes to the stream. A run that cannot reach them is refused.


@_finding
def branch_route(backend: Backend) -> Route:
    """Find how to reach the attention and MLP sites, which must add up to each block's change."""
    tree_support(backend)
    spec = backend.spec
    if any(len(writes) != 2 for writes in spec.anatomy["writes"]):
        raise _no_branches(spec, "its blocks do not each have one of both")
    route, sites = _by_either_route(
        backend,
        partial(_read_sites, backend),
        lambda error: _no_branches(spec, f"they cannot be traced ({error})"),
    )
    stream, attention, mlp = sites
    before = stream.roll(1, dims=1)  # What the first block was given is not read.
    size = torch.stack([before, stream, attention, mlp]).norm(dim=-1).amax(0)
    missing = (stream - before - attention - mlp).norm(dim=-1) / size
    if (missing[:, 1:].median(0).values > (1e-2 if _is_exact(backend) else 3e-2)).any():
        if not _are_changes_of_the_stream(backend, before, attention, mlp):
            raise _no_branches(spec, "they do not add up to what a block changes")
        backend.findings.ablation_route = None  # It has to be tried again, by the inputs.
        return "inputs"
    return route


def _are_changes_of_the_stream(
    backend: Backend, before: torch.Tensor, attention: torch.Tensor, mlp: torch.Tensor
) -> bool:
    """Tell whether the stream changes by each module's output, scaled or less the stream itself.

    Granite scales a branch after its module, and BLOOM's modules add the stream themselves.
    """
    if not all(backend.spec.anatomy["between"]):
        return False
    _, first, second = _read_sites(backend, "inputs")

    def parallel(one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool((torch.cosine_similarity(one, other, -1)[:, 1:].median(0).values > 0.99).all())

    scaled = parallel(attention, first) and parallel(mlp, second)
    return scaled or (parallel(attention - before, first) and parallel(mlp - attention, second))


def _read_sites(backend: Backend, route: Route) -> tuple[torch.Tensor, ...]:
    """Return each site's (token, layer, dim) values in a short sequence."""
    job = _padded_job(backend, _draw_queries(backend)[:1], list(range(backend.spec.depth)))
    job["first"] |= {"sites": list(SITES), "by_inputs": route == "inputs"}
    return _run(backend, [job])[0]["activations"].chunk(len(SITES), dim=-1)


def _no_branches(model: ModelSpec, reason: str) -> InputError:
    return InputError(
        f"What attention and the MLP add to the stream cannot be reached in {model.source}: "
        f"{reason}. Use the site residual."
    )


@_finding
def ablation_route(backend: Backend) -> Route:
    """Find how to ablate a direction so that nothing is left along it, at any layer or token."""
    tree_support(backend)
    spec = backend.spec
    route, stream = _by_either_route(
        backend,
        partial(_read_ablated, backend, spec.depth),
        lambda error: cannot_ablate(spec, f"its branches cannot be edited ({error})"),
    )
    # Each layer adds rounding errors in proportion to the stream's size there, and they stay.
    size = stream.square().mean(-1).sqrt().cummax(dim=1).values
    left = ((stream * _trial_direction(spec.width)).sum(-1) / size).square().mean(0).sqrt()
    # Under a server's autocast, the branches write 16-bit values even into a float32 stream.
    dtype = "bfloat16" if spec.options.remote and _is_exact(backend) else backend.dtype
    rounding = max(2 * torch.finfo(getattr(torch, dtype)).eps, 1e-4)
    leaks = (left > rounding * torch.arange(1, spec.depth + 1).sqrt()).nonzero()
    if len(leaks):
        raise cannot_ablate(spec, f"the direction is back in the stream at layer {int(leaks[0])}")
    return route


def _read_ablated(backend: Backend, depth: int, route: Route) -> torch.Tensor:
    """Return the (token, layer, dim) stream of a short sequence, in the first `depth` blocks."""
    layers, unit = list(range(depth)), _trial_direction(backend.spec.width)
    edits: Edits = [{"site": "writes", "layers": layers, "vector": unit, "level": 0.0}]
    job = _padded_job(backend, _draw_queries(backend)[:1], layers, edits)
    job["first"] |= {"answers": torch.zeros(0, dtype=torch.long), "by_inputs": route == "inputs"}
    return _run(backend, [job])[0]["activations"]


def _trial_direction(width: int) -> torch.Tensor:
    """No entry is large, so that rounding one huge activation cannot pass for a leak."""
    rng = np.random.default_rng(0)
    entries = rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width)
    return torch.tensor(entries / np.linalg.norm(entries)).float()


def _by_either_route(
    backend: Backend, trial: Callable[[Route], T], refusal: Callable[[Exception], InputError]
) -> tuple[Route, T]:
    """Run a trial of the branches by the route in use, or else by the inputs, or else refuse."""
    route: Route = "inputs" if backend.findings.by_inputs else "outputs"
    try:
        return route, trial(route)
    except (_TraceError, InputError) as error:  # A server's failures are InputErrors.
        if route == "outputs" and _needs_inputs(backend, error):
            return "inputs", trial("inputs")
        if isinstance(error, InputError):
            raise
        raise refusal(error) from error


def _needs_inputs(backend: Backend, error: Exception) -> bool:
    """Tell whether a trace of the branches failed in a way that going by their inputs avoids.

    A sandbox puts each write that it hands back on the first GPU, whichever it came from, and torch
    then objects. The two routes are compared on the first block, which is on that GPU.
    """
    writes, between = backend.spec.anatomy["writes"], backend.spec.anatomy["between"]
    alike = all(one == writes[0] for one in writes) and len(set(between)) == 1
    if not ("same device" in str(error) and alike and len(writes[0]) == 2 and between[0]):
        return False
    found, expected = _read_ablated(backend, 1, "inputs"), _read_ablated(backend, 1, "outputs")
    return bool(_relative_errors(found, expected).max() < 0.02)


# The trial jobs, and how far the results of two may differ.


def _draw_queries(backend: Backend, length: int = _LENGTH) -> list[Query]:
    """Draw sequences that start alike. Every token is read, and some answers after the last."""
    spec = backend.spec
    known = min(len(spec.tokenizer) // 2, spec.vocabulary)
    words = np.random.default_rng(0).integers(known, size=(_SEQUENCES, length))
    words[:, :2] = words[0, :2]
    spans = [range(i, i + 1) for i in range(length)]
    return [Query("", ids, spans, length - 1, ids) for ids in words.tolist()]


def _padded_job(
    backend: Backend, queries: list[Query], layers: list[int], edits: Edits | None = None
) -> ReadJob:
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.padded(sequences, budget=BATCH_TOKENS)
    return read_job(backend, batch, queries, layers, edits or [])


def _tree_job(backend: Backend, queries: list[Query]) -> tuple[ReadJob, Batch]:
    """Return the job that reads the queries in one tree, and that tree."""
    sequences = {i: query.ids for i, query in enumerate(queries)}
    (batch,) = packing.trees(sequences, budget=BATCH_TOKENS, even_at=np.inf)
    return read_job(backend, batch, queries, _first_layers(backend), []), batch


def _last_tokens(backend: Backend, job: ReadJob, batch: Batch) -> torch.Tensor:
    """Run a batch of equally long queries, and return the last token's (query, layer, dim)."""
    (result,) = _run(backend, [job])
    by_member = result["activations"].unflatten(0, (len(batch.members), -1))
    return by_member[np.argsort(batch.members), -1]


def _run(backend: Backend, jobs: list[ReadJob]) -> list[ReadResult]:
    with _as_trial():
        return backend.run(jobs, {})


@contextmanager
def _as_trial() -> Iterator[None]:
    """Turn a failure of the model's own code into a _TraceError."""
    try:
        yield
    except Exception as error:  # A model's code can fail in any way.
        if out_of_memory(error) or isinstance(error, InputError):
            raise
        raise _TraceError(first_line(error)) from error


def _first_layers(backend: Backend) -> list[int]:
    return list(range(min(backend.spec.depth, 4)))


def _is_exact(backend: Backend) -> bool:
    return backend.dtype == "float32" and not backend.spec.int8


def _most_rounding(backend: Backend) -> float:
    """Return the largest relative error that another shape of batch may cause by rounding.

    A float32 stream can hide coarser products: a GPU's TF32, a server's autocast, or quantized
    layers that compute in 16 bits.
    """
    if not _is_exact(backend):
        return 0.2
    plain = backend.spec.options.device == "cpu" and backend.spec.quantization == "none"
    return 3e-3 if plain else 0.05


def _relative_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def _agree(backend: Backend, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Tell whether an optimisation gave each vector as the reference path did."""
    return bool(_relative_errors(found, expected).max() < (1e-4 if _is_exact(backend) else 0.05))
