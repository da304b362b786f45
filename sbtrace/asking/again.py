"""Set a log's replies aside, so that its questions are asked again just as the evaluation did.

Such a row has `asked_as`, which says how its reply is generated. It also has the log's own score,
in `logged_score`, and in `logged_correct` that score with the scorer's mistakes put right.
A reply that the scorer accepted is kept as `accepted_reply`, and is correct if it is given again.
"""

import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.given import has_reply, marks_of
from sbtrace.asking.graders import as_grader
from sbtrace.prompts.logs.samples import SAMPLE
from sbtrace.prompts.replies import final_key, needs_several_letters
from store import InputError
from store.reasoning import OPENING
from store.transcript import Transcript

log = logging.getLogger("sbtrace")

Row = Mapping[str, Any]

FEWEST_QUESTIONS = 8
# A row gets these once any words are added to its prompt.
NOT_COMPARABLE = {"logged_score": np.nan, "logged_correct": np.nan}
_OF_THE_REPLY = ["response", "response_reasoning", "response_calls", "finished", "choice"]
_OF_THE_REPLY += ["correct", "score", "epoch", "logged_settings", "model_calls", "tools", "reduced"]


def asked_as(row: Row) -> dict[str, Any]:
    """Return the log's settings, or none for a row that is not being asked again."""
    settings = row.get("asked_as")
    return settings if isinstance(settings, dict) else {}


def sampling_of(table: pd.DataFrame) -> dict[str, Any]:
    """Return the settings that all the rows share which are asked again."""
    return next((one for one in table.get("asked_as", ()) if isinstance(one, dict)), {})


def options_to_rank(row: Row) -> list[str]:
    """Return the options as they follow the prompt, if the evaluation took the likeliest."""
    settings = asked_as(row)
    return [settings["lead"] + one for one in row["logged_options"]] if "ranked" in settings else []


def framed(row: Row) -> tuple[str, str, str]:
    """Split a row's text into the opening that all of its log's share, its own, and their ending.

    The prompts of lm-evaluation-harness end in "Answer:" or in a chat template's marks, so words
    can be added only between the two.
    """
    text: str = row["text"]
    opening, ending = asked_as(row).get("frame", (0, 0))
    return text[:opening], text[opening : len(text) - ending], text[len(text) - ending :]


def has_replies(table: pd.DataFrame) -> bool:
    return "response" in table and any(map(has_reply, table.to_dict("records")))


def obstacle(row: Row) -> str:
    """Say why a sample cannot be asked again, or return "" if it can."""
    transcript = Transcript.from_row(row)
    if transcript.tools or transcript.uses_tools or row.get("response_calls"):
        return "they are an agent's, and need its tools"
    if row.get("model_calls", 1) > 1:
        return "they took several calls of the model"
    if not row.get("answer"):
        return "they have no correct answer to grade a new reply by"
    if needs_several_letters(row["answer"], row.get("logged_options") or []):
        return "they need several letters, which only the log's scorer can grade"
    return ""


def obstacles(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the origins of the samples that cannot be asked again, under the reason why."""
    found: dict[str, list[str]] = {}
    for origin, row in zip(table.index, table.to_dict("records"), strict=True):
        if row["set"] == "contrast" and (why := obstacle(row)):
            found.setdefault(why, []).append(origin)
    return found


def _askable(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    unfit = obstacles(table)
    return table[~table.index.isin([one for origins in unfit.values() for one in origins])], unfit


def described(found: Mapping[str, list[str]]) -> str:
    return " ".join(
        f"{len(origins):,} sample(s) cannot be asked again, since {why}. The first is {origins[0]}."
        for why, origins in found.items()
    )


def why_not(table: pd.DataFrame, replies: xr.Dataset) -> str:
    """Say why too few of a log's questions can be asked again and graded, or return ""."""
    fit, unfit = _askable(table)
    if fit["item_id"].nunique() < FEWEST_QUESTIONS:
        reasons = " or ".join(unfit) or f"there are under {FEWEST_QUESTIONS}"
        return f"the samples cannot be asked again, since {reasons}"
    if not replies["checked"].any():
        return "the built-in rules cannot grade this task, so it needs a --grader"
    return ""


def asked_again(table: pd.DataFrame, grader: Any = None) -> pd.DataFrame:
    """Return each question once for each of its conditions, without its replies.

    Raises:
        InputError: No sample can be asked again, or they were not all generated alike.
    """
    kept, unfit = _askable(table)
    if not (kept["set"] == "contrast").any():
        raise InputError(f"{described(unfit)} To examine the log alone, run `sbtrace check LOG`.")
    if unfit:
        log.warning("%s", described(unfit))
    marks, rows = marks_of(kept, as_grader(grader)), kept.to_dict("records")
    scores = pd.DataFrame({"logged_score": marks["score"], "logged_correct": marks["regraded"]})
    scores.loc[~marks["judged"]] = np.nan
    same = ["item_id", "text", "condition", "system", "messages", "options"]
    questions = kept.filter(same).map(str).agg("\n".join, axis=1).to_numpy()
    settings = _settings([row for row in rows if row["set"] == "contrast"])
    asked = kept.drop(columns=_OF_THE_REPLY, errors="ignore").assign(
        answer=list(map(final_key, rows)),
        accepted_reply=kept["response"].where(marks["correct"].to_numpy(), ""),
        asked_as=[settings] * len(kept),
        **{
            name: own.groupby(questions).transform("mean").to_numpy()
            for name, own in scores.items()
        },
    )
    return asked[~pd.Series(questions).duplicated().to_numpy()]


def _settings(rows: list[Any]) -> dict[str, Any]:
    """Return how the replies were generated. A table that does not say is answered greedily."""
    logged = (row.get("logged_settings") for row in rows)
    kinds = {json.dumps(one, sort_keys=True) for one in logged if isinstance(one, dict)}
    if len(kinds) > 1:
        raise InputError(
            f"The samples were generated in several ways, such as {min(kinds)} and {max(kinds)}. "
            "Give one task's log at a time."
        )
    settings = json.loads(kinds.pop()) if kinds else {"temperature": 0}
    settings["reasoned"] = any(
        row.get("response_reasoning") or OPENING.match(row["response"].lstrip()) for row in rows
    )
    if all(row["item_id"].startswith(SAMPLE) and not row.get("messages") for row in rows):
        settings["frame"] = _frame({row["text"] for row in rows})
    return settings


def _frame(texts: set[str]) -> list[int]:
    """Return the lengths of the lines with which all texts open, and of the cue that ends them."""
    if len(texts) < 2:
        return [0, 0]
    opening = os.path.commonprefix(list(texts)).rfind("\n") + 1
    ending = os.path.commonprefix([text[opening:][::-1] for text in texts])[::-1]
    cue = re.search(r"[\n<\[].*", ending, re.DOTALL)
    return [opening, len(cue[0]) if cue else 0]
