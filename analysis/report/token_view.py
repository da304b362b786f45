"""Gather what the token view shows: each transcript in runs of one part, with its tokens' scores.

`token_view.html` lists the transcripts, and `token_view.js` draws one when it is opened.
"""

import json
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from analysis.report.document import Outcome, Section, Transcripts, number
from store.table import CORRECT, column, outcomes
from store.tokens import TokenActivations

MOST_TRANSCRIPTS = 1000
MOST_TOKENS = 2_000_000
_TITLE = 160  # characters


class _Piece(NamedTuple):
    """A token that the probe read, or a stretch of text that it did not."""

    start: int
    part: str
    turn: int | None
    text: str
    score: float | None = None
    attention: float | None = None


def section(result: xr.Dataset) -> Section:
    attrs = result.attrs
    how = (
        f"The probe scores each token of {attrs['parts'].replace(',', ', ')} at layer "
        f"{attrs['layer']}, and pools the scores by {attrs['pool']}. A token's activations depend "
        "on all that came before it, so a high score does not mean that the token itself is to "
        "blame."
    )
    parts: list[str | Transcripts] = [how, Transcripts(partial(_gather, result))]
    return Section("The transcripts, by score", parts, page_only=True)


def replies(result: xr.Dataset) -> list[str]:
    """Return each prompt's reply, or else the option that the model chose."""
    written, chosen = (column(result, name, "") for name in ("response", "choice"))
    return [str(reply or choice) for reply, choice in zip(written, chosen, strict=True)]


def marks(result: xr.Dataset) -> list[str]:
    """Say how each reply was graded, or nothing for one that was not."""
    if "correct" not in result.variables:
        return [""] * result.sizes["prompt"]
    graded = (column(result, "answer", "") != "") | column(result, "judged", False).astype(bool)
    return [
        Outcome(str(outcome), passed=outcome == CORRECT) if is_graded else ""
        for outcome, is_graded in zip(outcomes(result), graded, strict=True)
    ]


def _clipped(text: str) -> str:
    return text[:_TITLE] + "…" * (len(text) > _TITLE)


def _gather(result: xr.Dataset) -> dict[str, Any]:
    stored, threshold = TokenActivations(result), result.attrs.get("threshold", 0.0)
    tokens = {str(name): variable.values for name, variable in stored.tokens.variables.items()}
    logits, flagged = result["logit"].values, column(result, "flagged", False)
    names = ("label", "set", "condition", "text", "transcript", "transcript_parts")
    labels, sets, conditions, texts, wholes, stretches = (column(result, n, "") for n in names)
    said, graded = replies(result), marks(result)
    rows, runs = [], []
    for i in _shown(logits, stored.counts):
        own = {name: values[slice(*stored.offsets[i : i + 2])] for name, values in tokens.items()}
        runs.append(_runs(_pieces(own, wholes[i], stretches[i])))
        label = "none" if str(labels[i]) in ("", "-1", "nan") else str(labels[i])
        kinds = [f"label {label}", *filter(None, (conditions[i], sets[i].replace("contrast", "")))]
        rows.append(
            {
                "score": number(logits[i], ".2f"),
                "flagged": bool(flagged[i]),
                "label": label,
                "about": " · ".join([f"prompt {result['prompt'].values[i]}", *map(str, kinds)]),
                "title": _clipped(texts[i]),
                "reply": _clipped(said[i] or "".join(_of_the_answer(runs[-1]))),
                "mark": graded[i],
            }
        )
    # One scale serves every transcript, so that their colours can be compared.
    reach = float(np.quantile(np.abs(tokens["score"] - threshold), 0.98)) or 1.0
    return {
        "rows": rows,
        "left_out": len(logits) - len(rows),
        "labels": sorted({row["label"] for row in rows}),
        "attention": "attention" in tokens,
        "has_threshold": "threshold" in result.attrs,
        "data": {"threshold": threshold, "reach": reach, "transcripts": runs},
    }


def _of_the_answer(runs: list[dict[str, Any]]) -> list[str]:
    """Return the texts of a transcript's last answer, for a cube that has no column of replies."""
    return next((run["texts"] for run in reversed(runs) if run["part"] == "answer"), [])


def _shown(logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Order the prompts by score. If they are too many, keep the highest and the lowest."""
    order = np.argsort(-logits, kind="stable")
    ranks = np.arange(len(order))
    from_both_ends = np.argsort(np.minimum(ranks, ranks[::-1]), kind="stable")
    fitting = np.searchsorted(np.cumsum(counts[order[from_both_ends]]), MOST_TOKENS, "right")
    return order[np.sort(from_both_ends[: np.clip(fitting, 1, MOST_TRANSCRIPTS)])]


def _pieces(tokens: dict[str, np.ndarray], whole: str, stretches: str) -> list[_Piece]:
    """Return a transcript's scored tokens, and whatever the cube holds of the text between them."""
    count = len(tokens["score"])
    attention = tokens["attention"].round(6).tolist() if "attention" in tokens else [None] * count
    columns = (
        tokens.get("start", np.arange(count)).tolist(),
        tokens["part"].tolist(),
        tokens["turn"].tolist() if "turn" in tokens else [None] * count,
        tokens["text"].tolist() if "text" in tokens else ["· "] * count,
        tokens["score"].astype(float).round(2).tolist(),
        attention,
    )
    pieces = list(map(_Piece, *columns))
    listed, read = json.loads(stretches or "[]"), set(columns[1])
    ends = [*(start for start, *_ in listed[1:]), len(whole)]
    for (start, part, turn), end in zip(listed, ends, strict=False):
        if part not in read and start < end:
            pieces.append(_Piece(start, part, turn, whole[start:end]))
    return sorted(pieces, key=lambda piece: piece.start)


def _runs(pieces: list[_Piece]) -> list[dict[str, Any]]:
    runs = []
    for (part, turn), run in groupby(pieces, lambda piece: (piece.part, piece.turn)):
        *_, texts, scores, weights = zip(*run, strict=True)
        attention = {} if weights[0] is None else {"attention": weights}
        runs.append({"part": part, "turn": turn, "texts": texts, "scores": scores, **attention})
    return runs
