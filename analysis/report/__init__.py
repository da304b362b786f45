"""Present results in words, tables and figures, for the terminal and as an HTML page.

Each kind of result has a module here with two functions. `document(result)` builds its report, and
`summary(result)` builds the object that `--json` prints.
"""

import base64
import hashlib
import io
from importlib import import_module, resources
from importlib.metadata import version
from types import ModuleType
from typing import Any

import jinja2
import xarray as xr

from analysis.report.document import Picture, Section, Table, Transcripts
from store import InputError
from store.disk.folder import Address, write_whole
from store.outputs import check_output

Result = xr.Dataset | xr.DataTree

_KINDS = (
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
    if result.attrs.get("kind") not in _KINDS:
        raise InputError(
            f"A report needs the result of one of these analyses: {', '.join(_KINDS)}."
        )
    return import_module(f"analysis.report.{result.attrs['kind']}")


def write_report(
    result: Result, path: Address, *, command: str = "", overwrite: bool = False
) -> None:
    """Write a result's report as one HTML file that opens offline.

    Args:
        result: What an analysis returned, such as `probe`, `audit` or `unlock`.
        path: The local file to write. An earlier report there is replaced.
        command: The command that produced the result. The page shows it among the settings.
        overwrite: Whether to replace a file that is not a report.

    Returns:
        None.

    Raises:
        InputError: If no file can be written at `path`, another file is in the way, or `result`
            is not from one of those analyses.
    """
    check_output(path, "report", "--report", overwrite=overwrite)
    document = report_module(result).document(result)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["image"] = _image
    templates.tests |= {"table": lambda part: isinstance(part, Table)}
    templates.tests |= {"picture": lambda part: isinstance(part, Picture)}
    # The page's policy lets this one script run, and no other.
    script = resources.files(__name__).joinpath("token_view.js").read_text("utf-8")
    has_view = any(isinstance(part, Transcripts) for s in document.sections for part in s.parts)
    page = templates.get_template("page.html").render(
        kind=result.attrs["kind"],
        model=result.attrs.get("model", ""),
        document=document,
        script=script if has_view else "",
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        sections=[*document.sections, _settings(result, command)],
    )
    write_whole(path, page.encode(errors="replace"))


def _image(picture: Picture) -> str:
    """Draw a picture as an inline PNG. Unlike SVG, its labels can never be read as markup."""
    buffer = io.BytesIO()
    picture.draw().savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _settings(result: Result, command: str) -> Section:
    """List the command and the settings that produced a result."""

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {shown(part)}" for key, part in value.items())
        return str(value)

    parts = result.children.values() if isinstance(result, xr.DataTree) else [result]
    left_out = ("kind", "verdict", "finding", "wording", "transfers")
    rows = [["command", command]] if command else []
    rows += [["analysed with", f"sbtrace {version('sbtrace')}"]]
    rows += [
        [str(k), shown(v)] for part in parts for k, v in part.attrs.items() if k not in left_out
    ]
    return Section(
        "Settings, for running this again", [Table(["Setting", "Value"], rows, prose=True)]
    )
