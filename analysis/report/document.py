"""The parts that a result is told in. The terminal and the HTML page both draw from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import xarray as xr


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table]


@dataclass(frozen=True)
class Document:
    headline: str
    sections: Sequence[Section] = field(default_factory=list)


def number(value: float | xr.DataArray, form: str = ".3f") -> str:
    return "n/a" if math.isnan(value) else format(float(value), form)


def score(value: xr.DataArray, form: str = ".3f") -> str:
    """An estimate with its interval, such as 0.912 [0.850, 0.970]."""
    estimate, low, high = (number(bound, form) for bound in value.values)
    return estimate if "n/a" in (estimate, low) else f"{estimate} [{low}, {high}]"


def plain(value: xr.DataArray) -> object:
    """One value as JSON holds it: a score as its three bounds, and NaN as null."""
    if value.dims == ("bound",):
        return {str(bound): plain(value.sel(bound=bound)) for bound in value["bound"].values}
    if value.ndim:
        return [plain(part) for part in value]
    item = value.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item
