"""Grade the reply in a row of a prompt table, or all those of a store that earlier rules graded."""

import json
import logging
from collections.abc import Iterator, Mapping
from string import ascii_uppercase
from typing import Any

import numpy as np
import xarray as xr

from store.grading import NAME, Grade, grade
from store.grading.choices import as_letter
from store.reasoning import is_reasoning
from store.table import column, graded_replies

log = logging.getLogger("sbtrace")

Row = Mapping[str, Any]

_TEXTS = ("question", "text", "answer", "prefill", "accepted_reply")
_LISTS = ("options", "logged_options", "other_answers")


def accepted_answers(row: Row) -> list[str]:
    others = row.get("other_answers")
    return [row.get("answer") or "", *map(str, others if isinstance(others, list) else ())]


def grade_row(row: Row, reply: str, finished: bool) -> Grade:
    """Grade a reply to the question in a row of a prompt table."""
    accepted, options = accepted_answers(row), row.get("options") or ()
    if reply.strip() and reply.strip() == row.get("accepted_reply"):  # by the scorer of a log
        return Grade(accepted[0], True)
    if logged := row.get("logged_options"):
        if as_letter(accepted[0]) in list(ascii_uppercase[: len(logged)]):
            options = logged
        elif reply.strip() in logged:  # The evaluation ranked the options, so none is in doubt.
            return Grade(reply.strip(), reply.strip() in accepted)
    question = row.get("question") or row["text"]
    return grade(reply, question=question, accepted=accepted, finished=finished, options=options)


def with_prefill(row: Row, reply: str) -> str:
    """Return a reply as a grader gets it. Reasoning that its prefill began is part of it."""
    prefill: str = row.get("prefill", "")
    return prefill + reply if is_reasoning(prefill) else reply


def regraded(stored: xr.Dataset) -> xr.Dataset:
    """Return a cube or a sweep with these rules' grades. One without its replies stays as it is."""
    main = "reply" if stored.attrs.get("kind") == "sweep" else "response"
    if not {main, "answer", "correct", "answered", "graded"} <= stored.variables.keys():
        return stored
    log.warning("Earlier rules graded these replies. They are graded again by “%s”.", NAME)
    stored, rows = stored.copy(), dict(_graded_rows(stored))
    for prefix, name in (("", main), ("sample_", "sample_response")):
        if f"{prefix}correct" not in stored.variables:
            continue
        wanted = [name, *(prefix + key for key in ("finished", "choice", "correct", "answered"))]
        values = {
            key: np.array(stored[key].transpose("prompt", ...))
            for key in wanted
            if key in stored.variables
        }
        for at, text in np.ndenumerate(values[name]):
            row, ends = rows.get(at[0]), values.get(f"{prefix}finished")
            if row is None or (row.get("options") and not text):  # Probabilities decided it.
                continue
            finished = ends is None or bool(ends[at])
            is_cut = stored.attrs.get("think") and not finished
            given = Grade("", None) if is_cut else grade_row(row, with_prefill(row, text), finished)
            marks = given.marks()
            for key in (key for key in marks if prefix + key in values):
                values[prefix + key][at] = marks[key]
        for key, found in values.items():
            axis = stored[key].dims.index("prompt")
            stored[key] = stored[key].variable.copy(data=np.moveaxis(found, 0, axis))
    return stored.assign_attrs(grader=NAME)


def _graded_rows(stored: xr.Dataset) -> Iterator[tuple[int, Row]]:
    """Yield the rows whose replies a grader read, as the prompt table had them."""
    columns = {name: column(stored, name, "") for name in (*_TEXTS, *_LISTS)}
    for i in np.flatnonzero(graded_replies(stored)):
        lists = {
            name: json.loads(columns[name][i]) for name in _LISTS if columns[name][i][:1] == "["
        }
        yield int(i), {name: columns[name][i] for name in _TEXTS} | lists
