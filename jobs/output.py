"""Printing results."""

import json
import sys
from typing import TYPE_CHECKING, Any

from jobs import cli

if TYPE_CHECKING:
    from analysis.report.document import Document


def deliver(result: Any, *, as_json: bool, report: str | None) -> None:
    """Print an analysis's result, and write its page if one was asked for."""
    from analysis.report import teller, write_report

    if as_json:
        print_json(teller(result).summary(result))
    else:
        _print_document(teller(result).document(result))
    if report:
        write_report(result, report, command=cli.command_line.get())
        print(f"Report: {report}", file=sys.stderr)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def _print_document(document: "Document") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from analysis.report.document import Picture

    # Prompts and names are the user's text, so nothing in them is read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    for line in filter(None, (document.warning, document.headline)):
        console.print(_printable(line), style="bold", soft_wrap=True)
    for section in (section for section in document.sections if not section.page_only):
        console.print(f"\n{_printable(section.title)}", style="bold underline")
        for part in section.parts:
            if isinstance(part, Picture):
                continue
            if isinstance(part, str):
                console.print(_printable(part), soft_wrap=True)
                continue
            columns = (Column(_printable(name), overflow="fold") for name in part.header)
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for row in part.rows:
                table.add_row(*map(_printable, row))
            console.print(table)


def _printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
