"""Printing results."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.report.document import Document


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def print_document(document: "Document") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    # Prompts and names are the user's text, so nothing in them is read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    console.print(document.headline, style="bold", soft_wrap=True)
    for section in document.sections:
        console.print(f"\n{section.title}", style="bold underline")
        for part in section.parts:
            if isinstance(part, str):
                console.print(_printable(part), soft_wrap=True)
                continue
            columns = (Column(name, overflow="fold") for name in part.header)
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for row in part.rows:
                table.add_row(*map(_printable, row))
            console.print(table)


def _printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)
