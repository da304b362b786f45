"""Print the result of an analysis, as a report or as JSON."""

import json
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from jobs import cli

if TYPE_CHECKING:
    from rich.table import Table as TerminalTable

    from analysis.report.document import Document, Table

# A study sets this to receive a command's JSON `result`, `headline` and `warning` unprinted.
collected: ContextVar[dict[str, Any] | None] = ContextVar("collected", default=None)


def deliver(result: Any, *, as_json: bool, report: str | None, overwrite: bool = False) -> None:
    """Print a result, and also write it as an HTML page if `report` names a file."""
    from analysis.report import report_module, write_report

    if (collection := collected.get()) is not None:
        document = report_module(result).document(result)
        collection.update(headline=document.headline, warning=document.warning)
    if as_json:
        print_json(report_module(result).summary(result))
    else:
        _print_document(report_module(result).document(result))
    if report:
        write_report(result, report, command=cli.command_line.get())
        print(f"Report: {report}", file=sys.stderr)


def print_json(content: dict[str, Any]) -> None:
    text = json.dumps(content, allow_nan=False)
    if (collection := collected.get()) is None:
        print(text)
    else:
        collection["result"] = text


def _print_document(document: "Document") -> None:
    from rich.console import Console

    from analysis.report.document import Table

    # Prompts and names are the user's text, so nothing in them may be read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120

    def paragraph(text: str, style: str = "") -> None:
        # In a file or a pipe each paragraph stays on one line, so that it can be searched.
        console.print(printable(text), style=style, soft_wrap=not console.is_terminal)

    paragraph(document.headline, "bold")
    if document.warning:
        paragraph(f"\nWarning: {document.warning}", "bold")
    paragraph(f"\nWhat to do next: {document.next_step.advice}")
    if document.next_step.command:
        # A line break would stop the command from being pasted into a shell.
        console.print(f"    {printable(document.next_step.command)}", soft_wrap=True)
    for section in (section for section in document.sections if not section.page_only):
        paragraph(f"\n\n{section.title}", "bold underline")
        for part in section.parts:
            if isinstance(part, str):
                paragraph(f"\n{part}")
            elif isinstance(part, Table):
                console.print("", _terminal_table(part))


def _terminal_table(table: "Table") -> "TerminalTable":
    """Lay out a table. One that explains its columns is turned so that each column is a line."""
    from rich import box
    from rich.table import Column
    from rich.table import Table as TerminalTable

    header, rows = table.header, table.rows
    if table.meanings:
        header = ["Column", "What it holds", *["Value"] * len(rows)]
        rows = list(zip(table.header, table.meanings, *rows, strict=True))
    laid_out = TerminalTable(
        *(Column(printable(name), overflow="fold") for name in header),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        # Rows of several lines would run together without a gap.
        show_lines=any("\n" in cell for row in rows for cell in row),
    )
    for row in rows:
        laid_out.add_row(*map(printable, row))
    return laid_out


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey, with spaces."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
