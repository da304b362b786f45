"""Define the records that every file format is read into, and helpers for messages."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from sbtrace.prompts.limits import counted
from store import InputError

_muted = ContextVar("muted", default=False)


class Record(NamedTuple):
    """A record holds the fields of one row, and an origin such as "a.csv, row 2" for messages."""

    origin: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A source holds the records of one file, data set or DataFrame.

    Attributes:
        name: What messages call the source.
        records: The rows.
        typed: False for CSV and xlsx, whose numbers arrive as text.
        condition: The name that the user gave by writing CONDITION=SOURCE.
        kind: Only "data" has a layout that must be worked out. A "table" is a prompt table that
            is being read again, and a "built-in" set or a "log" has the standard columns already.
        roles: The role that each of the user's columns has been given so far.
        settled: The roles that the user assigned, for which no column is looked for.
        order: How the options were stored. "listed" is a list with a separate answer, "scored"
            marks the correct option among them, and "none" keeps it apart from the wrong ones.
    """

    name: str
    records: list[Record]
    typed: bool = True
    condition: str = ""
    kind: Literal["data", "table", "built-in", "log"] = "data"
    roles: Mapping[str, str] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()
    order: Literal["listed", "scored", "none"] = "listed"

    def names(self) -> list[str]:
        """Return the names of all columns, in the order in which they first appear."""
        return list(dict.fromkeys(name for record in self.records for name in record.fields))

    def cells(self, name: str) -> list[Any]:
        """Return one column's value in each record, or None where the record lacks it."""
        return [fields.get(name) for _, fields in self.records]

    def column_for(self, role: str) -> str:
        """Return the user's own name for the column that has a role."""
        return next((name for name, given in self.roles.items() if given == role), role)

    def recast(self, role: str, values: Iterable[Any], used: Sequence[str] = ()) -> "Source":
        """Return a copy in which a column of `values`, named `role`, replaces the `used` ones."""
        records = [
            Record(origin, {k: v for k, v in fields.items() if k not in used} | {role: value})
            for (origin, fields), value in zip(self.records, values, strict=True)
        ]
        roles = {name: role if given in used else given for name, given in self.roles.items()}
        known = {*self.roles, *self.roles.values()}
        roles |= {name: role for name in used if name not in known}
        return replace(self, records=records, roles=roles)


class Unclear(InputError):
    """This refusal concerns one role, so a flag such as `--columns` can settle it."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role
        self.column = role  # This becomes the user's own name for the column, where that is known.


def notice(message: str) -> None:
    """Tell the user about something that was assumed or left out."""
    if not _muted.get():
        logging.getLogger("sbtrace").warning(message)


@contextmanager
def muted() -> Iterator[None]:
    """Drop the notices of a reading that is only a trial."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Source:
    """Build a source whose records are numbered from 1."""
    records = (Record(f"{name}, row {n}", row) for n, row in enumerate(rows, 1))
    return Source(name, counted(records, name))


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Quote names for a message, and shorten the list if they are many or long."""
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in map(str, names)]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
