"""Read what the logs of all evaluation tools have in common: prompts, item ids and scores."""

import json
from collections.abc import Iterable
from contextlib import suppress
from math import isnan
from typing import Any

from sbtrace.prompts.cells import TRUTHS, digest
from sbtrace.prompts.records import Source
from store import InputError
from store.readers.records import Record, is_blank, listing, notice

SAMPLE = "sample-"
# Inspect grades a reply as correct, incorrect, no answer or partly correct.
GRADES = {"C": 1.0, "I": 0.0, "N": 0.0, "P": 0.5}


def sample_item(*content: Any) -> str:
    """Return an id for a question that does not depend on its number or its system prompt."""
    return SAMPLE + digest(json.dumps(content, sort_keys=True))


def prompt_fields(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a logged prompt's fields. A final assistant turn is the start of the reply."""
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        return {"messages": messages[:-1], "prefill": messages[-1]["content"]}
    return {"messages": messages}


def pick_scorer(names: Iterable[str], wanted: str, source: str) -> str | None:
    """Return the name of the score that the user chose after `#`, or None to read no scores.

    `wanted` may be a whole name, or one part of a name such as "strict/exact_match".
    """
    names = list(dict.fromkeys(names))
    if wanted == "none" or not (names or wanted):
        return None
    fits = [wanted] if wanted in names else [n for n in names if wanted in ("", *n.split("/"))]
    if len(fits) != 1:
        raise InputError(
            f"{source} has the scores {listing(names, 20) or 'of no scorer'}. Name the one that "
            f"says right or wrong after the path, as in '{source}#{[*fits, *names, 'none'][0]}'."
        )
    return fits[0]


def add_verdicts(records: list[Record], source: str) -> None:
    """Convert each `score` to a number, and set `correct` to True for 1 and False for 0."""
    for origin, fields in records:
        fields["score"] = _number(fields["score"], origin)
        fields["correct"] = {1: True, 0: False}.get(fields["score"])
    gaps = [origin for origin, fields in records if fields["correct"] is None]
    if len(gaps) == len(records):
        notice(
            f"{source} does not say which replies are correct. Unless another source has such "
            "verdicts, its replies are graded against the correct answers."
        )
    elif gaps:
        notice(
            f"{source}: {len(gaps)} sample(s) have a partial score or none, or one that an "
            f"operator overrode, and so no verdict. The first is {gaps[0]}."
        )


def log_source(name: str, records: list[Record]) -> Source:
    """Return the records of a log as a source, without those that have nothing to read."""
    rows, empty = [], []
    for origin, fields in records:
        calls = fields.get("response_calls")
        if fields["correct"] is None and (calls or is_blank(fields["response"])):
            if not calls and all(one["role"] != "tool" for one in fields.get("messages", ())):
                empty.append(origin)  # It would be mistaken for a question that was never asked.
                continue
            # An agent's run is worth reading, but it has no text to grade against the answer.
            fields["answer"] = None
        # Fields that the log lacks are dropped, to avoid a notice about empty columns.
        rows.append(Record(origin, {k: v for k, v in fields.items() if v is not None}))
    if empty:
        notice(f"Left out {len(empty)} empty reply(s) with no verdict. The first is {empty[0]}.")
    return Source(name, rows, kind="log")


def _number(score: Any, origin: str) -> float | None:
    if score is None:
        return None
    with suppress(TypeError, ValueError):
        number = float(GRADES.get(score, TRUTHS.get(str(score).lower(), score)))
        if isnan(number) or 0 <= number <= 1:
            return None if isnan(number) else number
    raise InputError(
        f"{origin}: the score {listing([score])} does not say right or wrong. Name another scorer "
        "after the path (FILE#NAME), or read the log without verdicts (FILE#none)."
    )
