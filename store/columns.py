"""Turn the columns of a prompt table into coordinates that Zarr can hold."""

import json
import logging
import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd
import xarray as xr

log = logging.getLogger("sbtrace")

# Names that the store itself uses, that Zarr forbids, or that xarray reads as instructions.
_TAKEN = {"ledger", "coordinates"}


def coordinates(table: pd.DataFrame, reserved: Collection[str]) -> dict[str, xr.Variable]:
    """Return every column along `prompt`, renaming any whose name is reserved or unsafe."""
    forbidden = {*_TAKEN, *reserved}
    # Names that differ only in case would share a folder on Windows and macOS.
    taken = {name.lower() for name in forbidden}
    names: dict[str, str] = {}
    # The columns whose names need no change get first choice.
    for column in sorted(table, key=lambda name: _plain(name).lower() != name):
        name = _plain(column)
        while name.lower() in taken:
            name += "_"
        if name != column:
            log.warning("The column %r is stored as %r.", column, name)
        taken.add(name.lower())
        names[column] = name
    return {names[column]: xr.Variable("prompt", _values(table[column])) for column in table}


def _plain(column: object) -> str:
    """Replace the characters at which a path, or xarray's list of coordinates, would split."""
    return re.sub(r"^_+(?=_)", "", re.sub(r"[^\w-]", "_", str(column)))[:60] or "column"


def _values(column: pd.Series) -> np.ndarray:
    column = column.infer_objects()
    if column.dtype.kind in "biuf" and not column.hasnans:
        return column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype))
    # A float marks a missing number as NaN, but only holds whole numbers up to 2**53.
    if column.dtype.kind == "f" or (column.dtype.kind in "iu" and column.abs().max() < 2**53):
        return column.to_numpy("float64", na_value=np.nan)
    return as_objects(map(_text, column))


def as_objects(texts: Iterable[str]) -> np.ndarray:
    """Make an object array in which equal texts, such as a repeated question, share memory."""
    first: dict[str, str] = {}
    return np.array([first.setdefault(text, text) for text in texts], dtype=object)


def _text(value: object) -> str:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=_jsonable)
    return "" if pd.isna(value) else str(value)


def _jsonable(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
