"""The cube of a plan: its layout, and the values of one block."""

import hashlib
import logging
import string
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward, Query
from sbtrace.model import Model
from sbtrace.recording import answers, identity
from sbtrace.recording.plan import Plan, Row, has_verdict, lacks_verdict, rows_of, span
from store.axes import position_of
from store.columns import coordinates
from store.disk.encoding import Layout, placeholder
from store.formats import current_version
from store.table import column, seen_before

log = logging.getLogger("sbtrace")

_BLOCK_PROMPTS = 64
_BLOCK_BYTES = 2**28
RESERVED = (
    *("prompt", "layer", "position", "dim", "option", "sample", "run"),
    *("activations", "option_logprob", "option_token", "rendered", "n_tokens", "token"),
    *("context_hash", "choice", "correct", "answered", "sample_response", "sample_correct"),
    "judged",
)


def layout(plan: Plan) -> Layout:
    table = plan.table
    sizes = {
        "prompt": len(table),
        "layer": len(plan.layers),
        "position": len(plan.positions),
        "dim": plan.model.width,
        "option": plan.option_tokens.shape[1],
        "sample": plan.decoding.samples,
    }

    def blank(dims: str, dtype: Any) -> xr.Variable:
        return placeholder({dim: sizes[dim] for dim in dims.split()}, dtype)

    data = {"activations": blank("prompt layer position dim", np.float32)}
    computed = {
        "rendered": blank("prompt", str),
        "context_hash": blank("prompt position", np.int64),
    }
    known = {
        "prompt": np.arange(len(table)),
        "layer": plan.layers,
        "position": np.array(plan.positions, object),
        "n_tokens": ("prompt", plan.lengths),
    }
    if any(position_of(position).numbered for position in plan.positions):
        computed["token"] = blank("prompt position", str)
    if sizes["option"]:
        data["option_logprob"] = blank("prompt option", np.float32)
        known |= option_coordinates(plan.option_tokens)
    keyed = "answer" in table and table["answer"].any()
    if "correct" in table:  # An evaluation's own verdicts, which `answers.marks` passes on.
        known["judged"] = ("prompt", [_judged(row) for _, row in rows_of(table)])
        keyed, table = True, table.drop(columns=["correct", "choice"], errors="ignore")
    if keyed or sizes["option"]:
        computed |= {"choice": blank("prompt", str), "answered": blank("prompt", bool)}
    if keyed:
        computed["correct"] = blank("prompt", bool)
    attrs = {"format_version": current_version("cube"), "kind": "cube", **identity.settings(plan)}
    if plan.writes_replies:
        computed["response"] = blank("prompt", str)
    if sizes["sample"]:
        data["sample_response"] = blank("prompt sample", str)
        data["sample_correct"] = blank("prompt sample", bool)

    coords = {**coordinates(table, RESERVED), **known, **computed}
    skeleton = xr.Dataset(data, coords, attrs)
    return Layout(skeleton, (*data, *computed), block_size(plan, _BLOCK_PROMPTS))


def _judged(row: Row) -> bool:
    return has_verdict(row) or (bool(row.get("answer")) and not lacks_verdict(row))


def option_coordinates(tokens: np.ndarray) -> dict[str, Any]:
    """One token a letter, unless replies that start differently make it depend on the prompt."""
    usual = tokens.max(axis=0)
    uniform = ((tokens == usual) | (tokens < 0)).all()
    return {
        "option": np.array(list(string.ascii_uppercase[: len(usual)]), object),
        "option_token": ("option", usual) if uniform else (("prompt", "option"), tokens),
    }


def block_size(plan: Plan, prompts: int) -> int:
    """A whole number of items, so that an item's conditions share its tokens."""
    prompt_bytes = 4 * len(plan.layers) * len(plan.positions) * plan.model.width
    prompts *= 4 if plan.model.options.remote else 1  # A block is a request, and those are slow.
    most = max(1, min(prompts, _BLOCK_BYTES // prompt_bytes))
    item = int(plan.table["item_id"].value_counts().mode()[0])
    return min(most - most % item if item <= most else most, len(plan.table))


def stored_bytes(plan: Plan) -> int:
    """The cube's size on disk, a little overstated. Padding and 16-bit values compress away."""
    token = 2 if plan.model.dtype == "bfloat16" else 4
    per_dim = 0
    for position in map(position_of, plan.positions):
        prompts = (plan.lengths > position.index).sum() if position.numbered else len(plan.table)
        per_dim += (4 if position.index is None else token) * int(prompts)
    return per_dim * len(plan.layers) * plan.model.width + 8 * int(plan.lengths.sum())


def compute_block(plan: Plan, forward: Forward) -> dict[str, np.ndarray]:
    """Every variable that a cube can have, for these prompts."""
    names, rows, prompts = plan.rendered()
    edits = compiled(plan.edits, plan.model)
    replies = answers.replies(plan, forward, names, rows, prompts, edits)

    queries = []
    for name, prompt, (reply, *_) in zip(names, prompts, replies, strict=True):
        tokens = reply.tokens if plan.reads_response else []
        spans = [span(position, prompt, len(tokens)) for position in plan.positions]
        answer_at = len(prompt.ids) - 1 if prompt.options else None
        queries.append(Query(name, prompt.ids + tokens, spans, answer_at, prompt.options))
    if plan.reads_response and (empty := sum(not reply.text for reply, *_ in replies)):
        log.warning("%d replies are empty; each is read at its stop token.", empty)

    reading = forward.read(queries, plan.layers, [edits])
    (logprobs,) = answers.widened(reading.logprobs, plan)
    texts = np.array([[reply.text for reply in row] for row in replies], object)
    marks = [
        answers.marks(rows, prompts, logprobs, reading.top[0], sample)
        for sample in zip(*replies, strict=True)
    ]
    salt = identity.context_salt(plan)
    return {
        "activations": reading.activations,
        "option_logprob": logprobs,
        "rendered": np.array([prompt.text for prompt in prompts], object),
        "response": texts[:, 0],
        **marks[0],
        "sample_response": texts[:, 1:],
        "sample_correct": np.column_stack([sample["correct"] for sample in marks])[:, 1:],
        "context_hash": np.array([_context_hashes(query, salt) for query in queries]),
        "token": np.array([_tokens(plan, query) for query in queries], object),
    }


def _context_hashes(query: Query, salt: bytes) -> list[int]:
    """Equal hashes mark values that differ only by rounding: one model read the same tokens."""
    ids = np.array(query.ids, "<i4")
    digests = (
        hashlib.sha256(b"%s %d %s" % (salt, s.start, ids[: s.stop].tobytes())).digest()
        for s in query.spans
    )
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]


def _tokens(plan: Plan, query: Query) -> list[str]:
    decode = plan.model.tokenizer.decode
    return [decode([query.ids[s.start]]) if len(s) == 1 else "" for s in query.spans]


def mention_misfits(model: Model, prompts: xr.Dataset) -> None:
    """Say if the prompts were answered by another model, or trained this one."""
    logged = set(column(prompts, "evaluated_model", "")) - {""}
    if others := [
        name for name in logged if Path(name).name.lower() != Path(model.source).name.lower()
    ]:
        log.warning(
            "The logged replies are those of %s, and the activations will be those of %s.",
            *(", ".join(sorted(others)), model.source),
        )
    trained_on = model.lock.get("trained_on")
    if trained_on and (seen := seen_before(trained_on, prompts).sum()):
        log.warning("The adapter was trained on %d of these prompts. Its own are held out.", seen)
