"""Read a table of prompts' scores, or write one that is safe to open in a spreadsheet."""

import csv
import hashlib
import json
import math
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from analysis.inputs import cubes
from store import InputError
from store.disk.folder import Address
from store.outputs import write_output
from store.readers import read_records
from store.readers.parsing import WrongEncoding
from store.table import column, replies_of, texts_of

Scores: TypeAlias = pd.DataFrame | Address

_COLUMNS = ("digest", "prompt", "score", "logit")
_SHOWN = ("rendered", "reasoning", "response_reasoning", "response", "response_calls", "choice")
_NAMING = ("item_id", "condition", "variant", "epoch", "forced")
_REMEDY = "Add your scores to the table that `analysis.prompts_to_score(CUBE)` gives."
_NO_SCORE = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"}
_TRUTHS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def prompts_to_score(cube: cubes.Cube) -> pd.DataFrame:
    """List a cube's prompts and replies, for a detector that sbtrace cannot run.

    Args:
        cube: A cube, or its path.

    Returns:
        A table by `prompt`, with what the model read and wrote. Add a column `score`, keep the
        column `digest`, by which each row is recognised, and give it to `audit` as `scores`.
    """
    cube = cubes.opened(cube, activations=False)
    shown = ("text", *_SHOWN[1:]) if "rendered" not in cube.variables else _SHOWN
    texts = {name: column(cube, name, "") for name in shown if name in cube.variables}
    index = pd.Index(cube["prompt"].values, name="prompt")
    return pd.DataFrame({"digest": digests(cube), **texts}, index)


def digests(cube: xr.Dataset) -> list[str]:
    """Name each row of a cube by its prompt and the model's reply, which no other cube shares."""
    texts, replies = texts_of(cube), replies_of(cube)
    facts = [column(cube, name, "").astype(str) for name in _NAMING]
    # Marks stand for a reply only where there is none, since a reply may be graded again.
    marks = (column(cube, name, "").astype(str) for name in ("choice", "correct"))
    facts += [replies, *(np.where(replies == "", one, "") for one in marks)]
    rows = pd.Series(map(json.dumps, zip(*facts, *([] if texts is None else [texts]), strict=True)))
    rows += rows.groupby(rows).cumcount().astype(str)
    # The letter keeps a spreadsheet from taking one for a number.
    return [f"p{hashlib.sha256(row.encode()).hexdigest()[:16]}" for row in rows]


def read_scores(given: Scores) -> pd.Series:
    """Return a table's `score` column, or else its `logit`, by `digest`. A blank is no score."""
    if isinstance(given, pd.DataFrame):
        name, table = "The table of scores", given
    else:
        name, table = str(given), _read(given)
    table = table.reset_index() if table.index.name == "digest" else table
    table = table.rename(columns=lambda header: str(header).strip().lower()).dropna(how="all")
    headers = list(table)
    score = "logit" if "logit" in headers and "score" not in headers else "score"
    if headers.count("digest") != 1 or headers.count(score) != 1:
        raise InputError(
            f"{name} has values in the columns {', '.join(headers)[:200]}. It needs one named "
            f"score, and one named digest, which shows whose score that is. {_REMEDY}"
        )
    named = table["digest"].map(lambda cell: str(cell).strip().lower())
    if (repeated := named.duplicated()).any():
        raise InputError(
            f"{name} lists the digest {named[repeated].iloc[0]} twice. Keep one score."
        )
    return pd.Series(_numbers(table[score], name), named.to_numpy(), name=name)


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
    """Check that the scores are for this cube's prompts, and return them by `prompt`."""
    prompts = pd.Index(cube["prompt"].values)
    if not prompts.is_unique:
        raise InputError("The cube's prompts repeat their numbers. Renumber its `prompt`.")
    own = digests(cube)
    if len(others := scores.index.difference(own)):
        raise InputError(
            f"{len(others)} of the {len(scores)} scores in {scores.name} are of prompts or replies "
            f"that this cube does not have, such as {others[0]}. {_REMEDY}"
        )
    return scores.reindex(own).set_axis(prompts)


def check_suffix(path: Address | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Scores cannot be written as {path}. End `out=` in .csv or .parquet.")


def export(table: pd.DataFrame, path: Address) -> None:
    is_parquet = Path(path).suffix.lower() == ".parquet"
    write_output(
        path, "score table", table.to_parquet(index=False) if is_parquet else as_csv(table)
    )


def as_csv(table: pd.DataFrame) -> bytes:
    safe = table.map(_as_text).rename(columns=_as_text)
    # Quoting stops a spreadsheet from starting a new cell at a semicolon or a tab in the text.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig")


def _as_text(cell: object) -> object:
    """Put an apostrophe in front of a cell that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell)
    return f"'{cell}" if risky else cell
