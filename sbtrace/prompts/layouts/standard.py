"""Give the columns that have a role their standard names."""

from dataclasses import replace

from sbtrace.prompts.cells import is_blank
from sbtrace.prompts.columns import assign_roles
from sbtrace.prompts.records import Record, Source, listing, notice

MAY_BE_EMPTY = ["answer", "response", "choice"]


def standard_names(source: Source) -> Source:
    """Rename the columns that have a role, drop empty ones, and give each record all the rest."""
    names = source.names()
    filled = [n for n in names if any(not is_blank(f.get(n)) for _, f in source.records)]
    empty = [name for name in names if name not in [*filled, *MAY_BE_EMPTY]]
    if empty and source.kind != "table":
        notice(f"{source.name}: passed over the empty column(s) {listing(empty)}.")
    renames = assign_roles(filled, source.name)
    records = [
        Record(origin, {renames.get(name, name): fields.get(name) for name in filled})
        for origin, fields in source.records
    ]
    found = {name: role for name, role in renames.items() if role not in source.roles.values()}
    return replace(source, records=records, roles={**source.roles, **found})


def has(source: Source, *roles: str) -> bool:
    """Return whether a source with standard names has a column for any of these roles."""
    return any(role in source.records[0].fields for role in roles)


def lacks(source: Source, role: str) -> bool:
    """Return whether a role has no column, and the user has not said that it has none."""
    return not has(source, role) and role not in source.settled


def filled_cells(source: Source, name: str) -> list:
    """Return the cells of a column that are not blank."""
    return [cell for cell in source.cells(name) if not is_blank(cell)]
