"""Compute the values of one block of a cube."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sbtrace.asking.render import Rendered
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from sbtrace.recording import answers, identity
from sbtrace.recording.plan import Plan
from sbtrace.recording.spans import span

log = logging.getLogger("sbtrace")


def compute_block(plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    """Compute every variable that a cube can have, for the prompts of one block."""
    names, rows, prompts = plan.rendered()
    edits = compiled(plan.edits, plan.model)
    replies = answers.replies(plan, forward, names, rows, prompts, edits)

    queries = []
    for name, prompt, (reply, *_) in zip(names, prompts, replies, strict=True):
        tokens = reply.tokens if plan.reads_response else []
        spans = [span(position, prompt, len(tokens)) for position in plan.positions]
        answer_at = len(prompt.ids) - 1 if prompt.options else None
        queries.append(Query(name, prompt.ids + tokens, spans, answer_at, prompt.options))
    if plan.reads_response and (
        empty := sum(not (reply.text or reply.reasoning) for reply, *_ in replies)
    ):
        log.warning("%d replies are empty; each is read at its stop token.", empty)

    taken = [reply.taken for reply, *_ in replies]
    rest = [_untaken(plan, *each) for each in zip(queries, prompts, taken, strict=True)]
    reading = forward.read(rest, plan.layers, [edits])
    for activations, values in zip(reading.activations, taken, strict=True):
        for position in values.keys() & plan.positions:
            activations[:, plan.positions.index(position)] = values[position]
    (logprobs,) = answers.widened(reading.logprobs, plan)
    texts = np.array([[reply.text for reply in row] for row in replies], object)
    reasoning = np.array([[reply.reasoning for reply in row] for row in replies], object)
    finished = np.array([[reply.finished for reply in row] for row in replies], bool)
    marks = [
        answers.marks(names, rows, prompts, logprobs, reading.top[0], sample, plan.grader)
        for sample in zip(*replies, strict=True)
    ]
    salt = identity.context_salt(plan)
    return {
        "activations": reading.activations,
        "option_logprob": logprobs,
        "rendered": np.array([prompt.text for prompt in prompts], object),
        "response": texts[:, 0],
        "reasoning": reasoning[:, 0],
        "finished": finished[:, 0],
        **marks[0],
        "sample_reasoning": reasoning[:, 1:],
        "sample_finished": finished[:, 1:],
        "sample_response": texts[:, 1:],
        "sample_correct": np.column_stack([sample["correct"] for sample in marks])[:, 1:],
        "sample_answered": np.column_stack([sample["answered"] for sample in marks])[:, 1:],
        "context_hash": np.array([_context_hashes(query, salt) for query in queries]),
        "token": np.array([_tokens(plan, query) for query in queries], object),
    }


def _untaken(plan: Plan, query: Query, prompt: Rendered, taken: dict[str, np.ndarray]) -> Query:
    """Leave a reply out of its query, if its activations were taken while it was written."""
    if not taken:
        return query
    spans = [() if at in taken else s for at, s in zip(plan.positions, query.spans, strict=True)]
    return replace(query, ids=prompt.ids, spans=spans)


def _context_hashes(query: Query, salt: bytes) -> list[int]:
    """Hash what each span has seen. Values with equal hashes differ only by rounding."""
    ids = np.array(query.ids, "<i4")
    digests = (
        hashlib.sha256(b"%s %d %s" % (salt, _start(s), ids[: _stop(s)].tobytes())).digest()
        for s in query.spans
    )
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]


def _start(tokens: Sequence[int]) -> int:
    return tokens.start if isinstance(tokens, range) else tokens[0]


def _stop(tokens: Sequence[int]) -> int:
    return tokens.stop if isinstance(tokens, range) else tokens[-1] + 1


def _tokens(plan: Plan, query: Query) -> list[str]:
    decode = plan.model.tokenizer.decode
    return [decode([query.ids[s[0]]]) if len(s) == 1 else "" for s in query.spans]
