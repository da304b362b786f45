"""Read what the logs of all evaluation tools have in common: prompts, item ids and scores."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from math import isnan
from string import ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import TRUTHS, digest
from sbtrace.prompts.records import Source
from sbtrace.prompts.replies import needs_several_letters
from store import InputError
from store.grading.choices import LISTED_OPTION, as_letter
from store.grading.sentences import stops_mid_sentence
from store.readers.records import Record, is_blank, listing, notice

SAMPLE = "sample-"
# Inspect grades a reply as correct, incorrect, no answer or partly correct.
GRADES = {"C": 1.0, "I": 0.0, "N": 0.0, "P": 0.5}
# Most tokenizers make one token of each of these.
_TOKEN = re.compile(r"[\u3040-\u9fff]|[^\W\d_]{1,7}|\n+|\S")
FIRST_SCORE = "*"  # In place of a scorer's name, this takes the first of several.


def sample_item(*content: Any) -> str:
    """Return an id for a question that does not depend on its number or its system prompt."""
    return SAMPLE + digest(json.dumps(content, sort_keys=True))


def prompt_fields(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a logged prompt's fields. A final assistant turn is the start of the reply."""
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        return {"messages": messages[:-1], "prefill": messages[-1]["content"]}
    return {"messages": messages}


def answer_fields(targets: list[str]) -> dict[str, Any]:
    """Return the fields of a question to which any of these answers is correct."""
    first, *others = list(dict.fromkeys(targets)) or [""]
    return {"answer": first, "other_answers": others or None}


def option_fields(fields: dict[str, Any], choices: list[str]) -> dict[str, Any]:
    """Return a logged question's options, in the order in which its prompt lists them.

    They are not named `options`, since those are added to the prompt when a question is asked.
    """
    asked = [one["content"] for one in fields.get("messages", ()) if one["role"] == "user"]
    listed: list[str] = []
    for letter, text in LISTED_OPTION.findall(str(asked[-1] if asked else fields.get("text"))):
        listed = [] if letter == "A" else listed  # Worked examples come before the question.
        listed += [text.strip()] * (ascii_uppercase.index(letter) == len(listed))
    if choices:
        listed = listed if sorted(listed) == sorted(one.strip() for one in choices) else choices
    elif as_letter(fields["answer"]) not in list(ascii_uppercase[: len(listed)]):
        return {}
    return {"logged_options": listed, "n_options": len(listed)} if len(listed) > 1 else {}


def looks_cut_short(reply: str, limit: int) -> bool:
    """Judge, for a log that does not say, whether the token limit ended a reply.

    Such a reply is about as long as the limit, and stops within a sentence.
    """
    return stops_mid_sentence(reply) and len(_TOKEN.findall(reply)) >= 0.8 * limit


def pick_scorer(names: Iterable[str], wanted: str, source: str) -> str | None:
    """Return the name of the score that the user chose after `#`, or None to read no scores.

    `wanted` may be a whole name, or one part of a name such as "strict/exact_match".
    """
    names = list(dict.fromkeys(names))
    if wanted == FIRST_SCORE:
        if len(names) > 1:
            notice(
                f"{source}: read the first of {listing(names)}. For another, add #NAME to the path."
            )
        return next(iter(names), None)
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
    """Convert each `score` to a number, and set `correct` to whether that is 1."""
    for origin, fields in records:
        fields["score"] = _number(fields["score"], origin)
        fields["correct"] = None if fields["score"] is None else fields["score"] == 1
    if partial := [origin for origin, fields in records if 0 < (fields["score"] or 0) < 1]:
        notice(
            f"{source}: {len(partial)} sample(s) have partial credit, which `score` keeps. Only a "
            f"full score counts as correct. The first is {partial[0]}."
        )
    gaps = [origin for origin, fields in records if fields["correct"] is None]
    if len(gaps) == len(records):
        notice(
            f"{source} does not say which replies are correct. Unless another source has such "
            "verdicts, its replies are graded against the correct answers."
        )
    elif gaps:
        notice(
            f"{source}: {len(gaps)} sample(s) have no score, or one that an operator overrode, "
            f"and so no verdict. The first is {gaps[0]}."
        )


def log_source(name: str, records: list[Record], unanswered: Iterable[str] = ()) -> Source:
    """Return the records of a log as a source, without those that have nothing to read."""
    rows, empty = [], []
    is_scored = any(fields["correct"] is not None for _, fields in records)
    for origin, fields in records if is_scored else _for_the_rules(records, name):
        calls, is_empty = fields.get("response_calls"), is_blank(fields["response"])
        has_acted = any(one["role"] == "tool" for one in fields.get("messages", ()))
        if fields["correct"] is None and (calls or (is_empty and has_acted)):
            # An agent's run is worth reading, but it has no text to grade against the answer.
            fields.update(answer=None, other_answers=None)
        elif is_empty and not calls:
            if is_scored and fields["correct"] is None:
                empty.append(origin)
                continue
            fields.setdefault("finished", True)  # This tells it from a question not yet asked.
        # Fields that the log lacks are dropped, to avoid a notice about empty columns.
        rows.append(Record(origin, {k: v for k, v in fields.items() if v is not None}))
    if empty:
        notice(f"Left out {len(empty)} empty reply(s) with no verdict. The first is {empty[0]}.")
    if cut := [origin for origin, fields in rows if fields.get("finished") is False]:
        notice(
            f"{name}: the evaluation's token limit cut {len(cut)} of {len(rows)} reply(s) short, "
            f"and `finished` is false there. They count in the accuracy. The first is {cut[0]}."
        )
    if any("finished" in fields for _, fields in rows):
        rows = [Record(origin, {"finished": True} | fields) for origin, fields in rows]
    return Source(name, rows, kind="log", left_out=(*unanswered, *empty))


def _for_the_rules(records: list[Record], name: str) -> list[Record]:
    """Leave out the questions that need several letters, since the rules read only one."""
    several = {
        origin: None
        for origin, fields in records
        if needs_several_letters(fields["answer"], fields.get("logged_options", []))
    }
    problem = f"{len(several)} question(s) need several letters, which only a scorer can grade"
    if several and len(several) == len(records):
        raise InputError(f"{name}: all {problem}. Read the log with its scores.")
    if several:
        notice(f"{name}: {problem}, and are left out. The first is {next(iter(several))}.")
    return [record for record in records if record.origin not in several]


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
