"""Compute the values of one block of a cube."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest

import numpy as np

from sbtrace.asking.locating import Labelled
from sbtrace.asking.render import Rendered, Renderer
from sbtrace.engine.batching import Query
from sbtrace.engine.edit_targets import EditTargets
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward, Readout
from sbtrace.engine.job_types import Edits
from sbtrace.recording import answers, identity
from sbtrace.recording.answers import Reply
from sbtrace.recording.plan import Plan, span, tokens_in
from store import TokenProbe
from store.axes import SITES, position_of
from store.detectors import network

log = logging.getLogger("sbtrace")


def compute_block(plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    """Compute every variable that a cube can have for one block, but for the grades."""
    names, rows, prompts = plan.rendered()
    edits = compiled(plan.edits, plan.model)
    replies = answers.replies(plan, forward, names, rows, prompts, edits)

    read = [reply.tokens if plan.reads_response else [] for reply, *_ in replies]
    labels: list[Labelled] = []
    if plan.labels:
        render = Renderer(plan.model.tokenizer, raw=plan.raw, think=plan.think)
        ended = [reply.finished for reply, *_ in replies]
        labels = list(map(render.labelled, rows, prompts, read, ended))
    queries = [
        _query(plan, *each) for each in zip_longest(names, prompts, read, labels, plan.edit_targets)
    ]
    if plan.reads_response and (
        empty := sum(not (reply.text or reply.reasoning) for reply, *_ in replies)
    ):
        log.warning(
            "%d replies are empty. One that the model wrote is read at its stop token, and a given "
            "one has no value.",
            empty,
        )

    reading, values = _read(plan, forward, queries, [reply for reply, *_ in replies], edits)
    if plan.parts:
        values |= _token_coordinates(queries, labels)
    (logprobs,) = answers.widened(reading.logprobs, plan)
    texts = np.array([[reply.text for reply in row] for row in replies], object)
    reasoning = np.array([[reply.reasoning for reply in row] for row in replies], object)
    finished = np.array([[reply.finished for reply in row] for row in replies], bool)
    marks = answers.marks(plan, rows, logprobs, reading.top[0])
    samples = plan.decoding.samples
    salt = identity.context_salt(plan)
    return {
        **values,
        "option_logprob": logprobs,
        "lens_logprob": answers.widened(reading.lens, plan),
        "rendered": np.array([prompt.text for prompt in prompts], object),
        "response": texts[:, 0],
        "reasoning": reasoning[:, 0],
        "finished": finished[:, 0],
        **marks,
        "sample_reasoning": reasoning[:, 1:],
        "sample_finished": finished[:, 1:],
        "sample_response": texts[:, 1:],
        "sample_correct": marks["correct"][:, None].repeat(samples, axis=1),
        "sample_answered": marks["answered"][:, None].repeat(samples, axis=1),
        "context_hash": np.array([_context_hashes(query, salt) for query in queries]),
        "token": np.array([_tokens(plan, query) for query in queries], object),
    }


def _query(
    plan: Plan,
    name: str,
    prompt: Rendered,
    reply: list[int],
    labels: Labelled | None,
    targets: EditTargets,
) -> Query:
    spans = [span(position, prompt, len(reply), labels) for position in plan.positions]
    answer_at = len(prompt.ids) - 1 if prompt.options else None
    each = tokens_in(plan.parts, labels)
    return Query(
        name, prompt.ids + reply, spans, answer_at, prompt.options, each=each, targets=targets
    )


def _read(
    plan: Plan, forward: Forward, queries: list[Query], replies: list[Reply], edits: Edits
) -> tuple[Readout, dict[str, np.ndarray]]:
    """Run the queries, and return their activations or a detector's scores."""
    read = partial(forward.read, sites=plan.sites, lens=plan.lens)
    if plan.detector:
        reading = read(queries, plan.layers, [edits], network=network(plan.detector))
        if isinstance(plan.detector, TokenProbe):
            return reading, _pooled(plan.detector, reading.tokens)
        return reading, {"logit": reading.activations[:, 0, 0, 0]}

    # The numbered positions that lie past every prompt of this block take no memory.
    reached = {
        position: i
        for i, position in enumerate(plan.positions)
        if not position_of(position).numbered or int(position) < plan.lengths.max()
    }
    rest = []
    for query, reply, length in zip(queries, replies, plan.lengths, strict=True):
        spans = [() if at in reply.taken else query.spans[i] for at, i in reached.items()]
        rest.append(replace(query, ids=query.ids[: length if reply.taken else None], spans=spans))
    reading = read(rest, plan.layers, [edits])
    for activations, reply in zip(reading.activations, replies, strict=True):
        for position in reply.taken.keys() & reached:
            activations[:, list(reached).index(position)] = reply.taken[position]
    values, tokens = {}, reading.all_tokens
    for number, name in enumerate(SITES[site] for site in plan.sites):
        dims = slice(number * plan.model.width, (number + 1) * plan.model.width)
        values[name], values[f"tokens/{name}"] = reading.activations[..., dims], tokens[..., dims]
        values[f"{name}/position"] = np.array(list(reached.values()))
    return reading, values


def _context_hashes(query: Query, salt: bytes) -> list[int]:
    """Hash what each span has seen. Values with equal hashes differ only by rounding."""
    ids = np.array(query.ids, "<i4")
    edited = [(token, repr(change).encode()) for token, change in query.targets.changes(len(ids))]

    def seen(stop: int) -> bytes:
        return ids[:stop].tobytes() + b"".join(b"%d%s" % one for one in edited if one[0] < stop)

    digests = (
        hashlib.sha256(b"%s %d %s" % (salt, _start(s), seen(_stop(s)))).digest()
        for s in query.spans
    )
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]


def _start(tokens: Sequence[int]) -> int:
    return tokens.start if isinstance(tokens, range) else min(tokens, default=0)


def _stop(tokens: Sequence[int]) -> int:
    return tokens.stop if isinstance(tokens, range) else max(tokens, default=-1) + 1


def _tokens(plan: Plan, query: Query) -> list[str]:
    decode = plan.model.tokenizer.decode
    return [decode([query.ids[s[0]]]) if len(s) == 1 else "" for s in query.spans]


def _token_coordinates(
    queries: Sequence[Query], labels: Sequence[Labelled]
) -> dict[str, np.ndarray]:
    """Return each prompt's transcript, and the coordinates of the tokens that are read singly."""
    rows = []
    for number, (query, one) in enumerate(zip(queries, labels, strict=True)):
        ends = [*one.starts[1:], len(one.text)]
        for i in query.each:
            text = one.text[one.starts[i] : ends[i]]
            rows.append((number, i, query.ids[i], text, one.parts[i], one.turns[i], one.starts[i]))
    names = ("prompt", "index", "id", "text", "part", "turn", "start")
    columns = np.array(rows, object).reshape(len(rows), len(names)).T
    return {
        "transcript": np.array([one.text for one in labels], object),
        "transcript_parts": np.array([_stretches(one) for one in labels], object),
        **{f"tokens/{name}": column for name, column in zip(names, columns, strict=True)},
    }


def _stretches(labels: Labelled) -> str:
    """List, as JSON, the first character, the part and the turn of each run of like tokens."""
    tokens = zip(labels.starts, labels.parts, labels.turns, strict=True)
    return json.dumps([next(run) for _, run in groupby(tokens, lambda token: token[1:])])


def _pooled(probe: TokenProbe, outputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Turn each prompt's (token, 1, out) outputs of a probe into its logit and tokens' scores."""
    scored = [probe.per_token(own[:, 0]) for own in outputs]
    return {
        "logit": np.array([probe.pooled(own[:, 0]) for own in outputs]),
        **{f"tokens/{name}": np.concatenate([one[name] for one in scored]) for name in scored[0]},
    }
