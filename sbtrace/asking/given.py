"""Read and mark the replies that logs or tables hold, without any model."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbtrace.asking.graders import BuiltInGrader, Grader, ToGrade, as_grader
from sbtrace.asking.thinking import has_verdict
from sbtrace.options import Asking, Reading
from sbtrace.prompts import join_readings, read_sources
from sbtrace.prompts.logs.harness import FILE_NAME
from sbtrace.prompts.replies import final_key, logged_choice, second_opinion
from sbtrace.prompts.rows import ParsedSource, Row
from store import InputError
from store.columns import coordinates
from store.grading.rows import with_prefill
from store.transcript import given_reply

log = logging.getLogger("sbtrace")

Fields = Mapping[Any, Any]

_FEWEST_ACCEPTED, _MOST_ACCEPTED = 5, 100  # replies on which the rules are tried
_ENOUGH_CONFIRMED = 0.5


def has_reply(row: Fields) -> bool:
    return given_reply(row) is not None or has_verdict(row)


def read_runs(options: Asking) -> tuple[pd.DataFrame, dict[str, int]]:
    """Read the prompts, with each run of an evaluation as a `condition`.

    Returns:
        The table, and how many samples each run has that ended without a reply. If no source holds
        replies, the table is that of the questions, and there are no runs.
    """
    sources = read_sources(options.prompts or (), **options.as_keywords(Reading))
    replied = [one for one in sources if any(has_reply(row.fields) for row in one.rows)]
    for source in sources if replied else ():
        if not any(source is one for one in replied):
            log.warning("%s holds no replies, and is passed over.", source.name)
    left_out: Counter[str] = Counter()
    for source, rows, name in _runs(replied):
        left_out[name] += len(source.left_out)
        for row in rows:
            row.fields["condition"] = name
    return join_readings(replied or sources, options.limit, options.seed), dict(left_out)


def _runs(sources: list[ParsedSource]) -> list[tuple[ParsedSource, list[Row], str]]:
    """Name each source's rows by their condition, or by their file where that will not do.

    Files that have the same condition and the same questions are those of different models.
    """
    parts: list[tuple[ParsedSource, list[Row], str]] = []
    asked: dict[str, set[str]] = {}
    shared = set()
    for source in sources:
        for condition in dict.fromkeys(row.fields["condition"] for row in source.rows):
            rows = [row for row in source.rows if row.fields["condition"] == condition]
            parts.append((source, rows, condition))
            items = {row.fields["item_id"] or row.content for row in rows}
            if items & asked.setdefault(condition, set()) and not source.condition:
                shared.add(condition)
            asked[condition] |= items
    files = Counter(FILE_NAME.sub("*", source.name) for source in sources)

    def name(source: ParsedSource, condition: str) -> str:
        if condition and condition not in shared:
            return condition
        run = FILE_NAME.sub("*", source.name)
        is_mixed = sum(one is source for one, _, _ in parts) > 1
        return (run if files[run] > 1 else source.name) + f" ({condition})" * is_mixed

    return [(source, rows, name(source, condition)) for source, rows, condition in parts]


def replies_cube(table: pd.DataFrame, left_out: Mapping[str, int], grader: Any) -> xr.Dataset:
    """Return the marked replies of `read_runs`, as a cube without activations."""
    if not left_out:
        raise InputError(
            "The prompts hold no replies. Give `model=` to have them answered, or name the column "
            'that holds them with `columns="response=COLUMN"`.'
        )
    table, reader = table[table["set"] == "contrast"], as_grader(grader)
    marks = marks_of(table, reader)
    if not marks["judged"].any():
        raise InputError(
            "Nothing says which replies are right. Name a column of correct answers with "
            '`columns="answer=COLUMN"`, or one of verdicts with `columns="correct=COLUMN"`.'
        )
    own = table.drop(columns=list(marks), errors="ignore")
    coords = coordinates(own, ["prompt", "origin", *marks])
    coords |= {name: xr.Variable("prompt", values.to_numpy()) for name, values in marks.items()}
    coords["origin"] = xr.Variable("prompt", table.index.to_numpy(object))
    attrs = {"decoding": "none", "grader": reader.identity, "own_conditions": list(left_out)}
    return xr.Dataset(coords=coords, attrs=attrs | {"left_out": dict(left_out)})


def marks_of(table: pd.DataFrame, grader: Grader | None = None) -> pd.DataFrame:
    """Mark each given reply. An evaluation's verdict stands, and the grader's is set beside it.

    Returns:
        `choice`, `correct`, `answered`, `finished`, `judged` and `graded`, as a cube has them. The
        evaluation's `score` may give partial credit. `regraded` is true also where the grader
        accepts a reply that got no credit, and `checked` says whether the grader could tell.
    """
    grader = grader or BuiltInGrader()
    grader.prepare()
    rows = table.to_dict("records")
    logged = np.array([has_verdict(row) for row in rows])
    correct = logged & [row.get("correct") is True for row in rows]
    keyed = np.array([bool(row.get("answer")) for row in rows])
    finished = np.array([row.get("finished") is not False for row in rows])
    runs = table["condition"].to_numpy() if "condition" in table else np.zeros(len(rows))
    # A reply that its scorer left without a verdict is not graded beside those that have one.
    is_scored = pd.Series(logged).groupby(runs).transform("any").to_numpy()
    is_whole = ["response" in row and (has_reply(row) or "finished" not in row) for row in rows]
    graded, checked = ~is_scored & keyed & is_whole, keyed.copy()
    for run in set(runs) if isinstance(grader, BuiltInGrader) else ():
        accepted = np.flatnonzero((runs == run) & correct & keyed & finished)
        checked[runs == run] &= _rules_fit([rows[i] for i in accepted])

    choice = np.array([logged_choice(row) if has_verdict(row) else "" for row in rows], object)
    answered, regraded = correct.copy(), correct.copy()
    read = graded | (logged & ~correct & checked & (not isinstance(grader, BuiltInGrader)))
    asked = [_to_grade(table.index[i], rows[i]) for i in np.flatnonzero(read)]
    for i, grade in zip(np.flatnonzero(read), grader.grade_all(asked, {}), strict=True):
        choice[i] = choice[i] or grade.said
        answered[i], regraded[i] = grade.correct is not None, bool(grade.correct)
    for i in np.flatnonzero(logged & ~correct & ~read):
        opinion = second_opinion(rows[i] if checked[i] else {**rows[i], "answer": ""})
        answered[i], regraded[i] = opinion is not None, bool(opinion and checked[i])

    correct |= graded & regraded
    score = correct.astype(float)
    if {"score", "logged_settings"} <= set(table):  # A table's own `score` may mean anything.
        score = np.where(logged, pd.to_numeric(table["score"], errors="coerce"), score)
    return pd.DataFrame(
        {
            "choice": pd.Series(choice, dtype=object),
            "correct": correct,
            "answered": answered | (score > 0),
            "finished": finished,
            "judged": logged | graded,
            "graded": graded,
            "score": score,
            "regraded": correct | (regraded & (score == 0)),
            "checked": checked,
        }
    ).astype({"regraded": float})


def _rules_fit(accepted: Sequence[Fields]) -> bool:
    """Tell whether the rules agree with a scorer on the replies that it accepted.

    They do not where it runs code or checks a format, and the correct answer means something else.
    """
    some = accepted[:: len(accepted) // _MOST_ACCEPTED + 1]
    confirmed = sum(second_opinion(row) is True for row in some)
    return len(some) < _FEWEST_ACCEPTED or confirmed >= _ENOUGH_CONFIRMED * len(some)


def _to_grade(origin: str, row: Fields) -> ToGrade:
    asked = {"question": row["text"], **row, "answer": final_key(row)}
    reply = with_prefill(row, row.get("response") or "")
    return ToGrade(origin, asked, reply, row.get("finished") is not False)
