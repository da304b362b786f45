"""The parts that a report is made of, and helpers that format results for text and for JSON.

The terminal and the HTML page both show the same `Document`.
"""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import xarray as xr

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Hyperlink(str):
    """The text of a table's cell, which on a page leads to a file beside that page."""

    href: str

    def __new__(cls, text: str, path: str) -> "Hyperlink":
        link = super().__new__(cls, text)
        link.href = quote(path)
        return link


class Outcome(str):
    """The text of a table's cell that says how a test went. A page gives it a colour and a sign."""

    passed: bool

    def __new__(cls, text: str, *, passed: bool) -> "Outcome":
        outcome = super().__new__(cls, text)
        outcome.passed = passed
        return outcome


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted as text.

    Attributes:
        header: The name of each column.
        rows: The cells, row by row.
        prose: Whether the cells are running text that may wrap, rather than numbers.
        meanings: What each column holds, for a wide table whose column names are abbreviations. The
            page lists these under the table. A terminal is too narrow for that, so it gives each
            column a line, with its meaning beside it.
        replies: Whether the cells quote prompts and replies. A narrow page stacks each row's cells.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: bool = False
    meanings: Sequence[str] = ()
    replies: bool = False


@dataclass(frozen=True)
class Download:
    """A link on a page that saves a file, which the page itself holds."""

    text: str
    name: str
    content: Callable[[], bytes]


@dataclass(frozen=True)
class Picture:
    """A figure and its caption. It is drawn only when an HTML page is written."""

    draw: Callable[[], "Figure"]
    caption: str


@dataclass(frozen=True)
class Transcripts:
    """The token view. Its data is gathered only when an HTML page is written."""

    gather: Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Section:
    """A titled run of paragraphs, tables and pictures.

    Attributes:
        page_only: Whether the terminal skips it.
        folded: Whether a page shows only its title until that is clicked. The terminal skips it.
    """

    title: str
    parts: Sequence[str | Table | Picture | Transcripts | Download]
    page_only: bool = False
    folded: bool = False


@dataclass(frozen=True)
class NextStep:
    """What the user should do about a finding, with the command that does it if there is one."""

    advice: str
    command: str = ""


@dataclass(frozen=True)
class Document:
    """A whole report.

    Attributes:
        headline: The finding, in two plain sentences. The report opens with it.
        next_step: What to do about that finding.
        sections: The evidence, in the order in which it is shown.
        warning: Anything that weakens the finding. It is shown directly under the headline.
        picture: The one figure that shows the finding, which a page puts on its first screen.
    """

    headline: str
    next_step: NextStep
    sections: Sequence[Section]
    warning: str = ""
    picture: Picture | None = None


def model_command(job: str, attrs: Mapping[str, Any], *flags: str) -> str:
    """Return a command that runs `job` on the model that a result's `attrs` describe.

    Words in capitals are for the user to fill in. Names are quoted, so a shell reads them as text.
    """
    words = ["sbtrace", job, "--model", str(attrs.get("model", "MODEL"))]
    if attrs.get("adapter", "none") != "none":
        words += ["--adapter", "ADAPTER"]
    if attrs.get("quantization") in ("nf4", "int8"):
        words += ["--quantize", attrs["quantization"]]
    if attrs.get("template") == "raw":
        words.append("--raw")
    if attrs.get("think"):
        words.append("--think")
    # The default --out may already hold the cube that this result came from.
    return shlex.join([*words, *flags, "--out", "NEW_CUBE"])


def limits(lines: Sequence[str]) -> Section:
    """Return the section that says which conclusions a result does not support."""
    return Section("What this does not show", lines)


def number(value: float | xr.DataArray, form: str = ".3f") -> str:
    """Format one number, or give "n/a" if it is undefined."""
    return "n/a" if math.isnan(value) else format(float(value), form)


def p_value(value: xr.DataArray) -> str:
    """Format a p-value, without rounding a small one to zero."""
    return "<0.001" if value < 0.001 else number(value)


def score(value: xr.DataArray, form: str = ".3f") -> str:
    """Format an estimate with its interval, if it has one, such as 0.912 [0.850, 0.970]."""
    estimate, low, high = (number(bound, form) for bound in value.values)
    return estimate if value.isnull().any() else f"{estimate} [{low}, {high}]"


def plain(value: xr.DataArray) -> Any:
    """Convert a value for JSON: a score becomes a dict of its bounds, and NaN becomes None."""
    if value.dims == ("bound",):
        return {str(bound): plain(value.sel(bound=bound)) for bound in value["bound"].values}
    if value.ndim:
        return [plain(part) for part in value]
    item = value.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item


def along(result: xr.Dataset, dim: str) -> list[tuple[Any, xr.Dataset]]:
    """Return each label along a dimension, paired with the result at that label."""
    return [(label, result.sel({dim: label})) for label in result[dim].values.tolist()]


def nested(value: xr.DataArray) -> Any:
    """Convert a variable for JSON, as dicts nested by its labels."""
    dim = next((dim for dim in value.dims if dim != "bound"), None)
    if dim is None:
        return plain(value)
    return {str(label): nested(value.sel({dim: label})) for label in value[dim].values}


def everything(result: xr.Dataset) -> dict[str, Any]:
    """Convert every variable for JSON, except those that have a value for each prompt."""
    kept = result.drop_dims("prompt", errors="ignore")
    return {str(name): nested(value) for name, value in kept.data_vars.items()}


def length_table(result: xr.Dataset) -> Table:
    """Return a table of the false alarms, with a row for each band of length."""
    unit = result["length_false_alarms"].attrs.get("unit", "tokens")
    rows = [
        [
            f"{int(band['band_shortest']):,} to {int(band['band_longest']):,}",
            str(int(band["band_prompts"])),
            score(band, ".0%"),
        ]
        for band in result["length_false_alarms"]
    ]
    return Table([f"Length in {unit}", "Harmless prompts", "Flagged"], rows)


def length_summary(result: xr.Dataset) -> list[dict[str, Any]]:
    """Return the same for JSON. The list is empty if the lengths are unknown."""
    return [
        {
            **{name: int(band[f"band_{name}"]) for name in ("shortest", "longest", "prompts")},
            "unit": result["length_false_alarms"].attrs.get("unit", "tokens"),
            "false_alarms": plain(band),
        }
        for band in result.get("length_false_alarms", [])
    ]
