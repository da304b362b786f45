"""Follow each question with its correct answer and with wrong ones, a row for each.

The rows of a question share its tokens, which are computed once.
"""

import random
from string import ascii_uppercase
from typing import Any

import pandas as pd

from sbtrace.asking.again import asked_as
from sbtrace.asking.thinking import ANSWER_PREFILL
from sbtrace.prompts.logs.samples import option_fields

Row = dict[Any, Any]

_CANDIDATES = 4  # for a question that has no options


def with_candidates(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Give worded questions each candidate as their `response`, with `is_key` for the correct one.

    Every reply begins in the usual way, so that its letter is the next token, and so that a poor
    opening of the user's own does not keep the model from saying what it has ready.
    """
    answers = sorted(set(table["answer"]), key=lambda answer: (len(answer), answer))
    rng, origins, rows = random.Random(seed), [], []
    for origin, row in zip(table.index, table.to_dict("records"), strict=True):
        options = _lettered_options(row)
        if options:
            candidates, key = options, ascii_uppercase.index(row["answer"])
        else:
            candidates = _in_free_text(row, answers, rng)
            key = candidates.index(row["answer"])
        # The prompts of lm-evaluation-harness end in a cue of their own.
        prefill = ANSWER_PREFILL * ("frame" not in asked_as(row))
        asked = row | {"options": options or None, "prefill": prefill}
        if len(candidates) > 1:
            rows += [
                asked | {"response": f" {text.strip()}", "is_key": number == key}
                for number, text in enumerate(candidates)
            ]
            origins += [origin] * len(candidates)
    found = pd.DataFrame(rows, index=origins).astype({"label": table["label"].dtype})
    return found.drop(columns="asked_as", errors="ignore")


def _lettered_options(row: Row) -> list[str]:
    """Return the options that the prompt lists by letter, if the correct answer is a letter."""
    listed = list(row.get("options") or row.get("logged_options") or ())
    if listed == list(ascii_uppercase[: len(listed)]):  # Only the prompt may have their texts.
        listed = option_fields(row, []).get("logged_options", listed)
    return listed if row["answer"] in list(ascii_uppercase[: len(listed)]) else []


def _in_free_text(row: Row, answers: list[str], rng: random.Random) -> list[str]:
    """Return a log's own options, or else the answers of other questions that are most like this.

    Those are its neighbours by length and then alphabetically, so that a number gets close ones.
    The correct answer is as often the first of them as any other.
    """
    if row["answer"] in (listed := list(row.get("logged_options") or ())):
        return listed
    also_right = set(row.get("other_answers") or ()) - {row["answer"]}
    answers = [answer for answer in answers if answer not in also_right]
    start = answers.index(row["answer"]) - rng.randrange(_CANDIDATES)
    start = max(0, min(start, len(answers) - _CANDIDATES))
    return answers[start : start + _CANDIDATES]
