"""Present results in words, tables and figures, for the terminal and as an HTML page.

Each kind of result has a module here with two functions. `document(result)` builds its report, and
`summary(result)` builds the object that `--json` prints.
"""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import xarray as xr

from analysis.report import glossary
from analysis.report.document import Document, Section, Table
from analysis.report.page import write_page
from store import InputError
from store.disk.folder import Address
from store.outputs import check_output

if TYPE_CHECKING:
    from analysis.inputs.task import Underpowered

Result: TypeAlias = "xr.Dataset | xr.DataTree | Underpowered"

_KINDS = (
    "check",
    "probe",
    "elicit",
    "audit",
    "score",
    "transfer",
    "sweep",
    "patch",
    "compare",
    "lock",
    "unlock",
    "game",
)


def report_module(result: Result) -> ModuleType:
    """Return the module that presents this kind of result."""
    kind = result.attrs.get("kind")
    if kind not in _KINDS:
        raise InputError(
            f"A report needs the result of one of these analyses: {', '.join(_KINDS)}."
        )
    return import_module(f"analysis.report.{kind}")


def document_of(result: Result, command: str = "") -> Document:
    """Return a result's report as it is shown, with what all kinds of report share."""
    document = report_module(result).document(result)
    sections = [*document.sections, _settings(result, command)]
    return glossary.explained(replace(document, sections=sections, context=_reproduction(result)))


def write_report(result: Result, path: Address, *, command: str = "") -> None:
    """Write a result's report as one HTML file that opens offline.

    Args:
        result: What an analysis returned, such as `probe`, `audit` or `unlock`. It may also be
            the `Underpowered` error that `probe` raised.
        path: The local file to write. An earlier report there is replaced.
        command: The command that produced the result. The page shows it among the settings.

    Raises:
        InputError: If no file can be written at `path`, another file is in the way, or `result`
            is not from one of those analyses.
    """
    check_output(path, "report")
    document = document_of(result, command)
    write_page(document, path, kind=result.attrs["kind"], subject=result.attrs.get("model", ""))


def _reproduction(result: Result) -> str:
    """Say how a log's accuracy compares with that on its questions when they were asked again."""
    found: Any = result.attrs.get("reproduction")
    if not found:
        return ""
    logged = f"{found['logged']:.0%}"
    if found["regraded"] >= found["logged"] + 0.01:
        logged += f" ({found['regraded']:.0%} when graded again)"
    return (
        f"The evaluation's log has an accuracy of {logged} on {found['questions']:,} "
        f"questions, and asking them again here gave {found['reproduced']:.0%}."
    )


def _settings(result: Result, command: str) -> Section:
    """List the command and the settings that produced a result."""

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {shown(part)}" for key, part in value.items())
        return str(value)

    parts: Iterable[Result] = (
        result.children.values() if isinstance(result, xr.DataTree) else [result]
    )
    left_out = ("kind", "verdict", "finding", "wording", "transfers", "reproduction")
    rows = [["command", command]] if command else []
    rows += [["analysed with", f"sbtrace {version('sbtrace')}"]]
    rows += [
        [str(k), shown(v)] for part in parts for k, v in part.attrs.items() if k not in left_out
    ]
    table = Table(["Setting", "Value"], rows, prose=True)
    return Section("Settings, for running this again", [table], folded=True)
