"""Choose types for the user's extra columns, so that every file format gives the same ones."""

import re
from decimal import Decimal
from typing import Any

import pandas as pd

from sbtrace.prompts.cells import is_blank

NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
TRUTH = {"true": True, "false": False}


def parse_column(cells: list[str | None]) -> list[Any]:
    """Convert a column of text to numbers or booleans, if every cell converts without loss."""
    texts = [(cell or "").strip() for cell in cells]
    distinct = set(texts) - {""}
    if all(text.lower() in TRUTH for text in distinct):
        return [TRUTH.get(text.lower()) for text in texts]
    numbers = {text: _number(text) for text in distinct}
    # Versions such as 1.1 and 1.10 would become the same number, so they stay text.
    if len(set(numbers.values()) - {None}) == len(distinct):
        return [numbers.get(text) for text in texts]
    return texts


def _number(text: str) -> float | None:
    if not NUMBER.fullmatch(text):
        return None
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    return number if Decimal(repr(number)) == Decimal(text) else None


def carried_column(values: list[Any]) -> pd.Series:
    """Build a bool, int64 or float64 column if such a type holds every value.

    A column with lists or objects keeps them as they are, and any other column becomes text.
    """
    values = [None if is_blank(value) else value for value in values]
    kinds = set(map(type, values))
    if kinds & {list, dict}:
        return pd.Series(values, dtype=object)
    if kinds == {bool}:
        return pd.Series(values, dtype="bool")
    if kinds <= {int, float} and all(_is_whole(value) for value in values):
        return pd.Series([int(value) for value in values], dtype="int64")
    if kinds <= {int, float, type(None)} and all(abs(v) <= 2**53 for v in values if type(v) is int):
        return pd.Series(values, dtype="float64")
    # Booleans with gaps become text too, since a gap filled with False would read as data.
    return pd.Series([_spelled(value) for value in values], dtype="str")


def _is_whole(number: float) -> bool:
    # A spreadsheet cannot tell 2.0 from 2.
    return abs(number) < (2**63 if isinstance(number, int) else 2**53) and number == int(number)


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).strip()
