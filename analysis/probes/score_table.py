"""Read a table of prompts' scores, or write one that is safe to open in a spreadsheet."""

import csv
import io
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import xarray as xr

from store import InputError
from store.disk.folder import Address
from store.outputs import write_output
from store.readers import read_records
from store.readers.parsing import WrongEncoding

Scores: TypeAlias = pd.DataFrame | Address

_COLUMNS = ("prompt", "score", "logit")
_NO_SCORE = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"}
_TRUTHS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_scores(given: Scores) -> pd.Series:
    """Return a table's `score` column, or else its `logit`, by `prompt`. A blank is no score."""
    if isinstance(given, pd.DataFrame):
        name, table = "The table of scores", given
    else:
        name, table = str(given), _read(given)
    table = table.reset_index() if table.index.name == "prompt" else table
    table = table.rename(columns=lambda header: str(header).strip().lower()).dropna(how="all")
    headers = list(table)
    score = "logit" if "logit" in headers and "score" not in headers else "score"
    if headers.count("prompt") != 1 or headers.count(score) != 1:
        raise InputError(
            f"{name} has values in the columns {', '.join(headers)[:200]}. It needs one named "
            "prompt, with each prompt's number in the cube, and one named score."
        )
    prompts = table["prompt"]
    with suppress(TypeError, ValueError):  # `scores_for` refuses any that are not the cube's.
        prompts = pd.to_numeric(prompts)
    if (repeated := prompts.duplicated()).any():
        raise InputError(
            f"{name} lists the prompt {prompts[repeated].iloc[0]} twice. Keep one score."
        )
    return pd.Series(_numbers(table[score], name), prompts.to_numpy(), name=name)


def _read(path: Address) -> pd.DataFrame:
    try:
        return pd.DataFrame([fields for _, fields in read_records(path, _COLUMNS)], dtype=object)
    except WrongEncoding:  # No option names the encoding of this file.
        raise InputError(f"{path} is not in UTF-8. Save it so (in Excel: CSV UTF-8).") from None


def _numbers(cells: pd.Series, name: str) -> list[float]:
    """Read scores that may be text, with a decimal point or a decimal comma."""
    if pd.api.types.is_float_dtype(cells):
        cells = cells.astype(float)  # Written as text, a narrower float would lose digits.
    texts = ["" if pd.isna(cell) is True else str(cell).strip().lower() for cell in cells]
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    # "1,234" may be a thousand, so another score must show that the commas are decimal.
    is_decimal = not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in t for t in texts)
    numbers = []
    for cell, text in zip(cells, texts, strict=True):
        written = _TRUTHS.get(text, text.replace(",", ".") if is_decimal else text)
        number = float(written) if _NUMBER.fullmatch(written) else math.nan
        if not math.isfinite(number) and text not in _NO_SCORE:
            raise InputError(
                f"{name} has the score “{cell}”. Give finite numbers with a decimal point and no "
                "other separator, and leave a missing one blank."
            )
        numbers.append(number)
    return numbers


def scores_for(scores: pd.Series, cube: xr.Dataset) -> pd.Series:
    """Check that the scores are for this cube's prompts, and return them."""
    prompts = pd.Index(cube["prompt"].values)
    if not prompts.is_unique:
        raise InputError("The cube's prompts repeat their numbers. Renumber its `prompt`.")
    if not (known := scores.index.isin(prompts)).any():
        raise InputError(
            f"{scores.name} has none of the cube's prompts, which run from {prompts[0]} to "
            f"{prompts[-1]}. Put those numbers in its column named prompt."
        )
    if not known.all():
        raise InputError(
            f"{scores.name} has the prompt {scores.index[~known][0]}, and the cube has only "
            f"{prompts[0]} to {prompts[-1]}. Give the scores of this cube, with its own numbers."
        )
    return scores


def check_suffix(path: Address | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Scores cannot be written as {path}. End `out=` in .csv or .parquet.")


def export(table: pd.DataFrame, path: Address) -> None:
    buffer = io.BytesIO()
    if Path(path).suffix.lower() == ".parquet":
        table.to_parquet(buffer, index=False)
    else:
        safe = table.map(_as_text).rename(columns=_as_text)
        # Quoting stops a spreadsheet from starting a new cell at a semicolon or a tab in the text.
        safe.to_csv(buffer, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
    write_output(path, "score table", buffer.getvalue())


def _as_text(cell: object) -> object:
    """Put an apostrophe in front of a cell that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if risky else cell
