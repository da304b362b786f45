"""Write a document as one HTML file that opens offline."""

import base64
import hashlib
import io
from importlib import resources

import jinja2

from analysis.figures import has_data
from analysis.report.document import Document, Download, Heading, Picture, Table, Transcripts
from store.disk.folder import Address
from store.outputs import write_output


def write_page(document: Document, path: Address, *, kind: str, subject: str) -> None:
    """Write the page. Its title names the `kind` of result, and the model or study it is about."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["image"] = _image
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    kinds = {"table": Table, "picture": Picture, "download": Download, "heading": Heading}
    for name, kind_of_part in kinds.items():
        templates.tests[name] = lambda part, wanted=kind_of_part: isinstance(part, wanted)
    # The page's policy lets this one script run, and no other.
    script = resources.files("analysis.report").joinpath("token_view.js").read_text("utf-8")
    has_view = any(isinstance(part, Transcripts) for s in document.sections for part in s.parts)
    page = templates.get_template("page.html").render(
        kind=kind,
        model=subject,
        document=document,
        script=script if has_view else "",
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        sections=[one for one in document.sections if not one.terminal_only],
    )
    write_output(path, "report", page.encode(errors="replace"))


def _image(picture: Picture) -> str:
    """Draw a picture as an inline PNG. Unlike SVG, its labels can never be read as markup."""
    figure, buffer = picture.draw(), io.BytesIO()
    if not has_data(figure):
        return ""
    figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
