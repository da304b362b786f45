"""Hold the records of one source while its columns are given their roles."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from store import InputError
from store.readers.records import Record, is_blank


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
        left_out: The origins of a log's samples that have no record, such as those that failed.
    """

    name: str
    records: list[Record]
    typed: bool = True
    condition: str = ""
    kind: Literal["data", "table", "built-in", "log"] = "data"
    roles: Mapping[str, str] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()
    order: Literal["listed", "scored", "none"] = "listed"
    left_out: tuple[str, ...] = ()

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
    """This refusal concerns one role, so an option such as `columns` can settle it."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role
        self.column = role  # This becomes the user's own name for the column, where that is known.


def has(source: Source, *roles: str) -> bool:
    """Return whether a source with standard names has a column for any of these roles."""
    return any(role in source.records[0].fields for role in roles)


def lacks(source: Source, role: str) -> bool:
    """Return whether a role has no column, and the user has not said that it has none."""
    return not has(source, role) and role not in source.settled


def filled_cells(source: Source, name: str) -> list:
    """Return the cells of a column that are not blank."""
    return [cell for cell in source.cells(name) if not is_blank(cell)]
