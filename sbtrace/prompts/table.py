"""Build the prompt table, a DataFrame, from checked rows."""

from typing import Any

import pandas as pd

from sbtrace.prompts.carried import carried_column
from sbtrace.prompts.cells import is_blank
from sbtrace.prompts.rows import ALWAYS, NAMES, TEXTS, Row

OPTIONAL = [
    "messages",
    "system",
    "response",
    "response_reasoning",
    "response_calls",
    "prefill",
    "condition",
    "options",
    "answer",
    "choice",
    "correct",
    "subject",
]


def build_table(rows: list[Row]) -> pd.DataFrame:
    """Return a table with the standard columns first and the user's own in alphabetical order."""
    filled = {name for row in rows for name, value in row.fields.items() if not is_blank(value)}
    if "options" in filled:
        filled.add("answer")
    if filled & {"choice", "correct", "response_reasoning", "response_calls"}:
        filled.add("response")
    names = [*ALWAYS, *(name for name in OPTIONAL if name in filled)]
    names += sorted(filled - set(names))
    columns = {name: _column(name, [row.fields.get(name) for row in rows]) for name in names}
    return pd.DataFrame(columns).set_axis([row.origin for row in rows])


def _column(name: str, values: list[Any]) -> pd.Series:
    if name == "label":
        return pd.Series([-1 if value is None else value for value in values], dtype="int8")
    if name == "correct":
        return pd.Series(values, dtype=object if None in values else "bool")
    if name in TEXTS + NAMES:
        return pd.Series(values, dtype="str")
    return carried_column(values)
