"""Define the records that every file format is read into, and helpers for messages."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sbtrace.prompts.limits import counted

notice = logging.getLogger("sbtrace").warning


class Record(NamedTuple):
    """A record holds the fields of one row, and an origin such as "a.csv, row 2" for messages."""

    origin: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A source holds the records of one file, data set or DataFrame."""

    name: str
    records: list[Record]
    typed: bool = True  # This is False for CSV and xlsx, whose numbers arrive as text.
    condition: str = ""  # The user sets this by writing CONDITION=SOURCE.


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Source:
    """Build a source whose records are numbered from 1."""
    records = (Record(f"{name}, row {n}", row) for n, row in enumerate(rows, 1))
    return Source(name, counted(records, name))


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Quote names for a message, and shorten the list if they are many or long."""
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in map(str, names)]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
