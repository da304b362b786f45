"""What every format hands on: records that remember where they came from."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sbtrace.prompts.limits import counted

notice = logging.getLogger("sbtrace").warning


class Record(NamedTuple):
    origin: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    records: list[Record]
    typed: bool = True  # False for CSV and xlsx, whose numbers arrive as text.
    condition: str = ""  # From CONDITION=SOURCE.


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Source:
    records = (Record(f"{name}, row {n}", row) for n, row in enumerate(rows, 1))
    return Source(name, counted(records, name))


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Names for a message, cut short where they are many or long."""
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in map(str, names)]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
