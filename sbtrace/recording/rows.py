"""Tell from a row of the prompt table who writes its reply, and who grades it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from sbtrace.asking.thinking import has_verdict

Row = dict[str, Any]


def rows_of(table: pd.DataFrame) -> Iterator[tuple[str, Row]]:
    """Yield each row, with a name that lets the user find it."""
    for origin, values in zip(table.index, table.itertuples(index=False, name=None), strict=True):
        row = dict(zip(table.columns, values, strict=True))
        start = row["text"][:40] + ("…" if len(row["text"]) > 40 else "")
        yield f"{origin} ({start!r})", row


def answers_in_text(row: Row, think: bool) -> bool:
    """Whether the row is a question whose answer is read from a reply, not from probabilities."""
    return think if row.get("options") else bool(row.get("answer"))


def lacks_verdict(row: Row) -> bool:
    """Whether an evaluation marked other replies, and not this one."""
    return bool(row.get("response")) and "correct" in row and not has_verdict(row)


def is_graded(row: Row, think: bool) -> bool:
    """Whether the grader reads this row's reply, since no verdict or probability decides it."""
    if has_verdict(row) or lacks_verdict(row):
        return False
    has_reply = row.get("response") or is_forced(row)
    return answers_in_text(row, think) or bool(row.get("options") and has_reply)


def is_forced(row: Row) -> bool:
    """Whether the row's reply is that of the row before it."""
    return bool(row.get("forced_from"))


def is_drawn(row: Row, variants: int) -> bool:
    """Whether the row's reply is sampled, since its variants have no options to differ in."""
    is_question = row["set"] == "contrast" and row.get("answer")
    return bool(variants > 1 and is_question and not row.get("options"))
