"""Find the words of the tokens that a probe reads, for the baselines that see only the text."""

import json

import numpy as np
import xarray as xr

from store.table import column
from store.tokens import TokenActivations
from store.transcript import Turn, given_reply, stored_turns

_SCAN = 2**16  # tokens


def of_tokens(stored: TokenActivations) -> np.ndarray | None:
    """Return the text of each prompt's tokens, or None if it is not stored.

    A new line marks where tokens were skipped, so that the words on either side stay apart.
    """
    tokens = stored.tokens.variables
    if "text" not in tokens:
        return None
    prompts = np.arange(len(stored.counts))
    texts = []
    for group in np.split(prompts, np.flatnonzero(np.diff(stored.offsets[:-1] // _SCAN)) + 1):
        rows = stored.rows(group)
        pieces = tokens["text"][rows].values.astype(object)
        if "index" in tokens and len(rows):
            pieces[:-1][np.diff(tokens["index"][rows].values) != 1] += "\n"
        for own in np.split(pieces, np.cumsum(stored.counts[group])[:-1])[: len(group)]:
            texts.append(_joined(own))
    return np.array(texts, object)


def _joined(pieces: np.ndarray) -> str:
    """Join pieces of text. If they never hold a space, each is taken for a word of its own."""
    text = "".join(pieces).rstrip("\n")
    return text if " " in text else " ".join(pieces).rstrip("\n")


def of_part(cube: xr.Dataset, part: str) -> np.ndarray | None:
    """Return what the assistant wrote as this part, in all its turns, or None if unknown."""
    if {"transcript", "transcript_parts"} <= set(cube.variables):
        rows = zip(
            column(cube, "transcript", ""), column(cube, "transcript_parts", ""), strict=True
        )
        return np.array([_stretches(text, json.loads(s or "[]"), part) for text, s in rows], object)
    names = ("messages", "response", "reasoning", "response_reasoning", "response_calls")
    if not set(names) & set(cube.variables):
        return None
    texts = []
    for cells in zip(*(column(cube, name, "") for name in names), strict=True):
        row = dict(zip(names, cells, strict=True))
        row["response_reasoning"] = row["reasoning"] or row["response_reasoning"]
        turns = [turn for turn in stored_turns(row["messages"]) if turn.role == "assistant"]
        written = [_written(turn, part) for turn in turns]
        if last := given_reply(row):
            # A call that the model generated is not parsed, so it is still in the response.
            written.append(_written(last, part) or (last.content if part == "tool_call" else ""))
        texts.append("\n".join(filter(None, written)))
    return np.array(texts, object)


def _stretches(text: str, stretches: list[tuple[int, str, int]], part: str) -> str:
    ends = [*(start for start, *_ in stretches[1:]), len(text)]
    spans = zip(stretches, ends, strict=False)
    return "\n".join(text[start:end] for (start, name, _), end in spans if name == part)


def _written(turn: Turn, part: str) -> str:
    if part == "tool_call":
        return "\n".join(call.as_json() for call in turn.calls)
    return turn.reasoning if part == "reasoning" else turn.content
