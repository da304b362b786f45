"""Write each prompt's score to a table that is safe to open in a spreadsheet."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from store import InputError
from store.disk.folder import Address, write_whole


def check_suffix(path: Address | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Scores cannot be written as {path}. End --out in .csv or .parquet.")


def export(table: pd.DataFrame, path: Address) -> None:
    buffer = io.BytesIO()
    if Path(path).suffix.lower() == ".parquet":
        table.to_parquet(buffer, index=False)
    else:
        safe = table.map(_as_text).rename(columns=_as_text)
        # Quoting stops a spreadsheet from starting a new cell at a semicolon or a tab in the text.
        safe.to_csv(buffer, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
    write_whole(path, buffer.getvalue())


def _as_text(cell: object) -> object:
    """Put an apostrophe in front of a cell that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if risky else cell
