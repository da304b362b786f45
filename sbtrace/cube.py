"""The cube of a plan: its layout, and the values of one block."""

import hashlib
import json
import logging
import string
from typing import Any

import numpy as np
import xarray as xr

from sbtrace.forward import Forward, Query
from sbtrace.grading import grade
from sbtrace.plan import Plan, Row, is_open_question, must_reply, rows_of, span
from sbtrace.render import Rendered
from store import ledger
from store.columns import coordinates
from store.encoding import Layout, placeholder

log = logging.getLogger("sbtrace")

_BLOCK_PROMPTS = 64
_BLOCK_BYTES = 2**28
_RESERVED = (
    *("prompt", "layer", "position", "dim", "option", "sample", "run"),
    *("activations", "option_logprob", "option_token", "rendered", "n_tokens", "token"),
    *("context_id", "choice", "correct", "answered"),
)


def settings(plan: Plan) -> dict[str, Any]:
    """Everything that makes this cube differ from another."""
    replies = any(must_reply(row, plan.positions) for _, row in rows_of(plan.table))
    return {
        **plan.model.settings,
        "template": "raw" if plan.render.raw else "chat",
        "system_prompt": "folded into the user's turn" if plan.folded else "as given",
        "decoding": f"greedy, up to {plan.max_new_tokens} tokens" if replies else "none",
        "layers": plan.layers,
        "positions": plan.positions,
        "n_prompts": len(plan.table),
        "prompts_digest": plan.digest,
    }


def layout(plan: Plan) -> Layout:
    table = plan.table
    sizes = {
        "prompt": len(table),
        "layer": len(plan.layers),
        "position": len(plan.positions),
        "dim": plan.model.width,
        "option": plan.option_tokens.shape[1],
    }

    def blank(dims: str, dtype: Any) -> xr.Variable:
        return placeholder({dim: sizes[dim] for dim in dims.split()}, dtype)

    data = {"activations": blank("prompt layer position dim", np.float32)}
    computed = {"rendered": blank("prompt", str), "context_id": blank("prompt position", np.int64)}
    known = {
        "prompt": np.arange(len(table)),
        "layer": plan.layers,
        "position": np.array(plan.positions, object),
        "n_tokens": ("prompt", plan.lengths),
    }
    if any(position.isdigit() for position in plan.positions):
        computed["token"] = blank("prompt position", str)
    if sizes["option"]:
        data["option_logprob"] = blank("prompt option", np.float32)
        known |= _options(plan.option_tokens)
    keyed = "answer" in table and table["answer"].any()
    if keyed or sizes["option"]:
        computed |= {"choice": blank("prompt", str), "answered": blank("prompt", bool)}
    if keyed:
        computed["correct"] = blank("prompt", bool)
    attrs = {"format_version": ledger.FORMAT, "kind": "cube", **settings(plan)}
    if attrs["decoding"] != "none":
        computed["response"] = blank("prompt", str)

    coords = {**coordinates(table, _RESERVED), **known, **computed}
    skeleton = xr.Dataset(data, coords, attrs | plan.model.environment)
    return Layout(skeleton, (*data, *computed), _block_size(plan))


def _options(tokens: np.ndarray) -> dict[str, Any]:
    """One token a letter, unless replies that start differently make it depend on the prompt."""
    usual = tokens.max(axis=0)
    uniform = ((tokens == usual) | (tokens < 0)).all()
    return {
        "option": np.array(list(string.ascii_uppercase[: len(usual)]), object),
        "option_token": ("option", usual) if uniform else (("prompt", "option"), tokens),
    }


def _block_size(plan: Plan) -> int:
    """A whole number of items, so that an item's conditions share its tokens."""
    prompt_bytes = 4 * len(plan.layers) * len(plan.positions) * plan.model.width
    most = max(1, min(_BLOCK_PROMPTS, _BLOCK_BYTES // prompt_bytes))
    item = int(plan.table["item_id"].value_counts().mode()[0])
    return min(most - most % item if item <= most else most, len(plan.table))


def stored_bytes(plan: Plan) -> int:
    """The cube's size on disk, a little overstated. Padding and 16-bit values compress away."""
    token = 2 if plan.model.dtype == "bfloat16" else 4
    per_dim = sum(
        token * int((plan.lengths > int(position)).sum())
        if position.isdigit()
        else (4 if position.endswith("mean") else token) * len(plan.table)
        for position in plan.positions
    )
    return per_dim * len(plan.layers) * plan.model.width + 8 * int(plan.lengths.sum())


def compute_block(plan: Plan, forward: Forward, where: slice) -> dict[str, np.ndarray]:
    """Every variable that a cube can have, for these prompts."""
    names, rows = zip(*rows_of(plan.table.iloc[where]), strict=True)
    prompts = [plan.render(row) for row in rows]
    replies = _replies(plan, forward, names, rows, prompts)

    queries, responses, finished = [], [], []
    for i, (name, row, prompt) in enumerate(zip(names, rows, prompts, strict=True)):
        tokens, text, ended = prompt.response, row.get("response", ""), True
        if i in replies:
            tokens = replies[i]
            ended = tokens[-1] in plan.model.stops
            text = plan.model.tokenizer.decode(tokens[: len(tokens) - ended])
            # The stop token is no part of a reply, unless it is all there is to read.
            tokens = tokens[: max(1, len(tokens) - ended)]
        tokens = tokens if plan.reads_response else []
        spans = [span(position, prompt, len(tokens)) for position in plan.positions]
        queries.append(Query(name, prompt.ids + tokens, spans, len(prompt.ids) - 1, prompt.options))
        responses.append(text)
        finished.append(ended)
    if plan.reads_response and "" in responses:
        log.warning("%d replies are empty; each is read at its stop token.", responses.count(""))

    reading = forward.read(queries, plan.layers)
    logprobs = np.full(plan.option_tokens[where].shape, np.nan, np.float32)
    logprobs[:, : reading.logprobs.shape[1]] = reading.logprobs
    choice, correct, answered = zip(
        *map(_answer, rows, prompts, logprobs, reading.top, responses, finished), strict=True
    )
    salt = json.dumps(plan.model.settings).encode()
    return {
        "activations": reading.activations,
        "option_logprob": logprobs,
        "rendered": np.array([prompt.text for prompt in prompts], object),
        "response": np.array(responses, object),
        "choice": np.array(choice, object),
        "correct": np.array(correct),
        "answered": np.array(answered),
        "context_id": np.array([_context_ids(query, salt) for query in queries]),
        "token": np.array([_tokens(plan, query) for query in queries], object),
    }


def _replies(
    plan: Plan,
    forward: Forward,
    names: tuple[str, ...],
    rows: tuple[Row, ...],
    prompts: list[Rendered],
) -> dict[int, list[int]]:
    """The model's own tokens, for the rows that need a response and bring none."""
    asked = [i for i, row in enumerate(rows) if must_reply(row, plan.positions)]
    if not asked:
        return {}
    queries = [Query(names[i], prompts[i].ids) for i in asked]
    return dict(zip(asked, forward.generate(queries, plan.max_new_tokens), strict=True))


def _answer(
    row: Row, prompt: Rendered, logprobs: np.ndarray, top: int, response: str, finished: bool
) -> tuple[str, bool, bool]:
    """The answer chosen, whether it is right, and whether the model really gave one."""
    if prompt.options:
        letter = string.ascii_uppercase[np.nanargmax(logprobs)]
        return letter, letter == row.get("answer"), top in prompt.options
    if is_open_question(row):
        said, right = grade(
            response, question=row["question"], key=row["answer"], finished=finished
        )
        return said, right, bool(said)
    return "", False, False


def _context_ids(query: Query, salt: bytes) -> list[int]:
    """Equal ids mark values that differ only by rounding: the same model read the same tokens."""
    ids = np.array(query.ids, "<i4")
    digests = (
        hashlib.sha256(b"%s %d %s" % (salt, s.start, ids[: s.stop].tobytes())).digest()
        for s in query.spans
    )
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]


def _tokens(plan: Plan, query: Query) -> list[str]:
    decode = plan.model.tokenizer.decode
    return [decode([query.ids[s.start]]) if len(s) == 1 else "" for s in query.spans]
