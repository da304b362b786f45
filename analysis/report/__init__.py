"""Results in words, tables and figures, for the terminal and for a page.

Each kind of result has a module here, with `document(result)` and, for JSON, `summary(result)`.
"""

import base64
import io
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any

import jinja2
import xarray as xr

from analysis.report.document import Picture, Section, Table
from store import InputError
from store.disk.folder import Address, check_target, write_whole

Result = xr.Dataset | xr.DataTree

_KINDS = ("probe", "elicit", "audit", "score", "transfer", "sweep", "compare", "lock")


def teller(result: Result) -> ModuleType:
    if result.attrs.get("kind") not in _KINDS:
        raise InputError(f"A report needs the result of one of {', '.join(_KINDS)}.")
    return import_module(f"analysis.report.{result.attrs['kind']}")


def write_report(result: Result, path: Address, *, command: str = "") -> None:
    """One HTML file that needs nothing else to open. `command` is shown as the way to rerun it."""
    check_target(path, "--report")
    document = teller(result).document(result)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["image"] = _image
    templates.tests |= {"table": lambda part: isinstance(part, Table)}
    page = templates.get_template("page.html").render(
        kind=result.attrs["kind"],
        model=result.attrs.get("model", ""),
        document=document,
        sections=[*document.sections, _rerun(result, command)],
    )
    write_whole(path, page.encode(errors="replace"))


def _image(picture: Picture) -> str:
    """As an image, whose labels a browser never reads as markup."""
    buffer = io.BytesIO()
    picture.draw().savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _rerun(result: Result, command: str) -> Section:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {shown(part)}" for key, part in value.items())
        return str(value)

    parts = result.children.values() if isinstance(result, xr.DataTree) else [result]
    left_out = ("kind", "verdict", "finding", "wording")
    rows = [["command", command]] if command else []
    rows += [["analysed with", f"sbtrace {version('sbtrace')}"]]
    rows += [
        [str(k), shown(v)] for part in parts for k, v in part.attrs.items() if k not in left_out
    ]
    return Section("To run it again", [Table(["Setting", "Value"], rows, prose=True)])
