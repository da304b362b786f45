"""The parts that a result is told in. The terminal and the HTML page both draw from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: bool = False  # whether the cells are running text, not figures


@dataclass(frozen=True)
class Picture:
    """Drawn only for a page."""

    draw: Callable[[], "Figure"]
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Picture]
    page_only: bool = False


@dataclass(frozen=True)
class Document:
    headline: str
    sections: Sequence[Section]
    warning: str = ""  # said first, when it undercuts all the rest


def limits(lines: Sequence[str]) -> Section:
    return Section("What this does not show", lines, page_only=True)


def number(value: float | xr.DataArray, form: str = ".3f") -> str:
    return "n/a" if math.isnan(value) else format(float(value), form)


def p_value(value: xr.DataArray) -> str:
    return "<0.001" if value < 0.001 else number(value)


def score(value: xr.DataArray, form: str = ".3f") -> str:
    """An estimate with its interval, such as 0.912 [0.850, 0.970]."""
    estimate, low, high = (number(bound, form) for bound in value.values)
    return estimate if value.isnull().any() else f"{estimate} [{low}, {high}]"


def plain(value: xr.DataArray) -> Any:
    """One value as JSON holds it: a score as its three bounds, and NaN as null."""
    if value.dims == ("bound",):
        return {str(bound): plain(value.sel(bound=bound)) for bound in value["bound"].values}
    if value.ndim:
        return [plain(part) for part in value]
    item = value.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item


def along(result: xr.Dataset, dim: str) -> list[tuple[Any, xr.Dataset]]:
    """Each label along a dimension, with the result at that label."""
    return [(label, result.sel({dim: label})) for label in result[dim].values.tolist()]


def nested(value: xr.DataArray) -> Any:
    """A variable as JSON, nested by its labels."""
    dim = next((dim for dim in value.dims if dim != "bound"), None)
    if dim is None:
        return plain(value)
    return {str(label): nested(value.sel({dim: label})) for label in value[dim].values}


def everything(result: xr.Dataset) -> dict[str, Any]:
    """Each variable that is not about single prompts."""
    kept = result.drop_dims("prompt", errors="ignore")
    return {str(name): nested(value) for name, value in kept.data_vars.items()}
