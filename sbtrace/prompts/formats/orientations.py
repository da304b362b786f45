"""Read JSON that holds a table in one of pandas' orientations, and not as a list of records."""

from collections.abc import Iterable, Sequence
from typing import Any

from sbtrace.prompts.columns import (
    OTHER_TEXTS,
    is_passage,
    names_prompts,
    roles_among,
    squash,
    tidy_names,
)
from store import InputError

Rows = list[dict[str, Any]]


def table_rows(document: Any, name: str, named: Sequence[str]) -> Rows | None:
    """Return the records of a table, or None if the document is not laid out as one.

    `named` holds the columns that the user asked for, which tell rows from columns.
    """
    if isinstance(document, list):
        return _values(document)
    if not isinstance(document, dict) or not document:
        return None
    if {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}:
        return _split(document, name)
    if _are_numbers(document) and all(isinstance(cell, str) for cell in document.values()):
        return [{"text": cell} for cell in document.values()]  # It is a Series.
    if all(isinstance(inner, dict) and inner for inner in document.values()):
        return _mappings(document, named)
    return None


def _values(rows: list[Any]) -> Rows | None:
    """Number the columns of rows that have no names. A list of objects is a conversation."""
    if not rows or not all(isinstance(row, list) and row for row in rows):
        return None
    if any(isinstance(row[0], dict) for row in rows):
        return None
    return [{str(n): cell for n, cell in enumerate(row)} for row in rows]


def _split(document: dict[str, Any], name: str) -> Rows | None:
    columns, data = document["columns"], document["data"]
    if not all(isinstance(part, list) for part in document.values()):
        return None
    if not all(isinstance(row, list) for row in data):
        return None
    names, index = tidy_names(columns, name), document.get("index", range(len(data)))
    if len(index) != len(data) or any(len(row) != len(names) for row in data):
        raise InputError(f"{name}: 'data' does not fit 'columns' and 'index'. Save it again.")
    return _indexed(index, [dict(zip(names, row, strict=True)) for row in data])


def _mappings(document: dict[str, dict[str, Any]], named: Sequence[str]) -> Rows | None:
    """Read an object of objects, whose outer keys are either the columns or the rows."""

    def are_columns(keys: Iterable[str]) -> bool:
        wanted = {*map(squash, named), *OTHER_TEXTS}
        return names_prompts(keys) or any(squash(key) in wanted for key in keys)

    inner = list(dict.fromkeys(key for value in document.values() for key in value))
    aligned = all(len(value) == len(inner) for value in document.values())
    by_column = _are_numbers(inner) or (are_columns(document) and len(document) > 1)
    # Where the prompts are the index, only the other columns have names.
    by_column |= bool(roles_among(document) & {"answer", "label"}) and not are_columns(inner)
    if aligned and by_column and not (_are_numbers(document) and are_columns(inner)):
        rows = [{column: cells[key] for column, cells in document.items()} for key in inner]
        return _indexed(inner, rows)
    if are_columns(document) and not _are_numbers(document):
        return None  # It is a single record, whose fields all happen to be objects.
    has_rows = _are_numbers(document) or (aligned and len(document) > 1)
    if has_rows or are_columns(inner) or any(map(is_passage, inner)):
        return _indexed(list(document), list(document.values()))
    return None


def column_rows(document: Any) -> Rows | None:
    """Return the records of an object that holds each column as a list, or else None."""
    if not isinstance(document, dict) or not all(type(v) is list for v in document.values()):
        return None
    lengths = set(map(len, document.values()))
    # A single record may hold just a conversation, or a conversation and a list as long as it.
    turns = any(
        isinstance(cells[0], dict) and {"role", "from"} & cells[0].keys()
        for cells in document.values()
        if cells
    )
    if len(lengths) != 1 or turns:
        return None
    return [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]


def _are_numbers(keys: Iterable[Any]) -> bool:
    return all(str(key).isdecimal() for key in keys)


def _indexed(index: Sequence[Any], rows: Rows) -> Rows:
    """Keep the index as a column, unless it only numbers the rows."""
    if _are_numbers(index):
        return rows
    column = "row_index" if any("index" in row for row in rows) else "index"
    return [row | {column: key} for key, row in zip(index, rows, strict=True)]
