"""Read a table of prompts' scores, or write one that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import xarray as xr

from store import InputError
from store.disk.folder import Address
from store.outputs import write_output

Scores: TypeAlias = pd.DataFrame | Address

_READERS: dict[str, Callable[[Path], pd.DataFrame]] = {
    **dict.fromkeys(
        (".csv", ".tsv"), partial(pd.read_csv, sep=None, engine="python", encoding="utf-8-sig")
    ),
    ".jsonl": partial(pd.read_json, lines=True, encoding="utf-8-sig", precise_float=True),
    ".json": partial(pd.read_json, encoding="utf-8-sig", precise_float=True),
    ".parquet": pd.read_parquet,
    ".xlsx": pd.read_excel,
}


def read_scores(given: Scores) -> pd.Series:
    """Return a table's `score` column, or else its `logit`, by `prompt`. A blank is no score."""
    name = "The table of scores" if isinstance(given, pd.DataFrame) else str(given)
    table = given if isinstance(given, pd.DataFrame) else _read(Path(given).expanduser())
    table = table.reset_index() if table.index.name == "prompt" else table
    table = table.rename(columns=lambda header: str(header).strip().lower()).dropna(how="all")
    headers = list(table)
    score = "logit" if "logit" in headers and "score" not in headers else "score"
    if headers.count("prompt") != 1 or headers.count(score) != 1:
        raise InputError(
            f"{name} has the columns {', '.join(headers)[:200]}. It needs one named prompt, with "
            "each prompt's number in the cube, and one named score."
        )
    values = pd.to_numeric(table[score], errors="coerce").astype(float)
    if (odd := table[score].notna() & ~np.isfinite(values)).any():
        raise InputError(
            f"{name} has the score “{table[score][odd].iloc[0]}”. Give finite numbers with a "
            "decimal point, and leave a missing one blank."
        )
    if (repeated := table["prompt"].duplicated()).any():
        raise InputError(
            f"{name} lists the prompt {table['prompt'][repeated].iloc[0]} twice. Keep one score."
        )
    return pd.Series(values.to_numpy(), table["prompt"].to_numpy(), name=name)


def _read(path: Path) -> pd.DataFrame:
    if path.suffix.lower() not in _READERS:
        raise InputError(f"Scores cannot be read from {path}. Save them as {', '.join(_READERS)}.")
    try:
        return _READERS[path.suffix.lower()](path)
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8. Save it in that encoding.") from None
    except (OSError, ValueError, csv.Error, BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Give a table with the columns prompt and score."
        ) from None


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
        raise InputError(f"Scores cannot be written as {path}. End --out in .csv or .parquet.")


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
