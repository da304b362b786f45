"""Put a command's result and its messages on the terminal."""

import json
import re
import shlex
from typing import TYPE_CHECKING, Any

from jobs import COMMANDS, command_named
from store.options import Option

if TYPE_CHECKING:
    from rich.table import Table as TerminalTable
    from rich.text import Text

    from analysis.report.document import Document, Table


_OPTION = re.compile(r"""`(?P<name>\w+)=(?P<quote>["']?)(?P<value>.*?)(?P=quote)`""")
_LONGEST_QUOTE = 240  # characters of a prompt or a reply


def flags_of(name: str, option: Option) -> tuple[str, ...]:
    """Return an option's names on a command line and in a study, without the leading hyphens."""
    return option.flags or (name.replace("_", "-"),)


def with_flags(text: str) -> str:
    """Spell the options in a message as flags. `store.errors` says how a message names them."""

    def as_flag(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        declared = (command_named(command).declared().get(name) for command in COMMANDS)
        if not (option := next(filter(None, declared), None)):
            return found[0]
        flag = flags_of(name, option)[0]
        if value == "False":
            return f"--no-{flag}"
        if value in ("", "True"):
            return f"--{flag}"
        return f"--{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"

    return _OPTION.sub(as_flag, text)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def print_shown(shown: "Document | str") -> None:
    if isinstance(shown, str):
        print(printable(shown))
    else:
        _print_document(shown)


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
    if document.context:
        paragraph(f"\n{document.context}")
    if document.warning:
        paragraph(f"\nWarning: {document.warning}", "bold")
    paragraph(f"\nWhat to do next: {document.next_step.advice}")
    for line in filter(None, (document.next_step.command, document.next_step.to_fill_in)):
        # A line break would stop the command from being pasted into a shell.
        console.print(f"    {printable(line)}", soft_wrap=True)
    for section in (one for one in document.sections if not (one.page_only or one.folded)):
        paragraph(f"\n{section.title}", "bold underline")
        for part in section.parts:
            if isinstance(part, str):
                paragraph(f"\n{part}")
            elif isinstance(part, Table):
                console.print("", _terminal_table(part))
    rest = "The rest is in --report FILE.html, with figures, or in --json."
    paragraph("\n" + f"{document.terms}\n\n{rest}".lstrip(), "dim")


def _terminal_table(table: "Table") -> "TerminalTable":
    from rich import box
    from rich.table import Column
    from rich.table import Table as TerminalTable

    laid_out = TerminalTable(
        *(Column(printable(name), overflow="fold") for name in table.header),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        # Rows of several lines would run together without a gap.
        show_lines=table.replies or any("\n" in cell for row in table.rows for cell in row),
    )
    for row in table.rows:
        laid_out.add_row(*(_terminal_cell(cell, quoted=table.replies) for cell in row))
    return laid_out


def _terminal_cell(cell: str, *, quoted: bool) -> "Text":
    """Mark an outcome with a sign and a colour. Of a long quotation, keep the two ends."""
    from rich.text import Text

    from analysis.report.document import Outcome

    if isinstance(cell, Outcome):
        sign, colour = ("✓", "green") if cell.passed else ("✗", "red")
        return Text(f"{sign} {printable(cell)}", colour)
    if quoted:
        cell, end = " ".join(cell.split()), _LONGEST_QUOTE // 2
        cell = f"{cell[:end]} […] {cell[-end:]}" if len(cell) > _LONGEST_QUOTE else cell
    return Text(printable(cell))


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey, with spaces."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
