"""Read the tables that people save, as CSV, Excel, JSON or Parquet, into records.

Prompts, conditions and scores all come through this package, so each of them may have title rows,
another separator and so on.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from store.errors import InputError
from store.readers.excel import read_excel
from store.readers.grid import GridReader, missing_columns, read_delimited
from store.readers.limits import read_bytes
from store.readers.parsing import decode, parse_json, parse_parquet
from store.readers.records import (
    Record,
    frame_records,
    is_blank,
    listing,
    numbered,
    plain,
    squash,
    tidy_names,
)

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def read_records(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    encoding: str | None = None,
    *,
    may_be_empty: Sequence[str] = (),
) -> list[Record]:
    """Read a table whose columns are known, such as a file of conditions or of scores.

    Args:
        path: A file that ends in one of `SUFFIXES`.
        columns: The names that the table may use. Its header must have at least one of them.
        encoding: The encoding of a text file that is not UTF-8.
        may_be_empty: The columns in which JSON's "" is a value. A table's blank cell never is.

    Returns:
        One record for each row, without its blank cells. The names in `columns` come back spelled
        as they are given there, and any other names come back in lower case.

    Raises:
        InputError: The file cannot be read or decoded, has no rows, or has none of `columns`.
    """
    path = Path(path).expanduser()
    spellings = {squash(column): column for column in columns}
    records = []
    for origin, fields in _read(path, columns, encoding):
        names = tidy_names((spellings.get(squash(name), name) for name in fields), origin)
        cells = {
            spellings.get(squash(name), name): plain(value, origin)
            for name, value in zip(names, fields.values(), strict=True)
        }
        filled = {
            name: value
            for name, value in cells.items()
            if not is_blank(value) or (value == "" and name in may_be_empty)
        }
        if filled and not cells.keys() & set(columns):
            raise missing_columns(origin, cells, columns)
        if filled:
            records.append(Record(origin, filled))
    if not records:
        raise InputError(
            f"{path.name} cannot be read, since it holds no rows. Add some, under "
            f"{listing(columns)}."
        )
    return records


def _read(path: Path, columns: Sequence[str], encoding: str | None) -> list[Record]:
    name, suffix = path.name, path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    data = read_bytes(path, name)
    if suffix == ".xlsx":
        return read_excel(data, name, GridReader(columns))
    if suffix == ".parquet":
        return frame_records(parse_parquet(data, name).to_pandas(), name)
    if suffix in (".csv", ".tsv"):
        return read_delimited(decode(data, name, encoding), name, GridReader(columns))
    return _read_objects(decode(data, name, encoding), name, columns)


def _read_objects(text: str, name: str, columns: Sequence[str]) -> list[Record]:
    """Read JSON objects that are in a list, one on each line, or each under its own name.

    An object whose only key is "conditions" may be wrapped around them. An object of whole columns,
    which pandas writes by default, is read too.
    """
    values = parse_json(text, name)
    records = [Record(f"{name}, row {line}", value) for line, value in values]
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, dict) and [*map(squash, document)] == ["conditions"]:
        (document,) = document.values()
    if isinstance(document, list):
        records = numbered(name, document)
    elif isinstance(document, dict) and _holds_columns(document, columns):
        records = frame_records(pd.DataFrame(document, dtype=object), name)
    elif isinstance(document, dict) and any(isinstance(v, dict | list) for v in document.values()):
        records = [Record(f"{name}, {key!r}", _named(key, v, name)) for key, v in document.items()]
    for origin, value in records:
        if not isinstance(value, dict):
            raise InputError(
                f"{origin}: found {listing([value])}. Give an object with keys among "
                f"{listing(columns, len(columns))}."
            )
    return records


def _holds_columns(document: dict[str, Any], columns: Sequence[str]) -> bool:
    """Return whether an object's own keys name the columns, and the keys inside it do not."""
    wanted, cells = {*map(squash, columns)}, list(document.values())
    if len(wanted & {*map(squash, document)}) < 2:
        return False
    if all(isinstance(one, list) for one in cells):
        return len({*map(len, cells)}) == 1
    return all(
        isinstance(one, dict) and one and wanted.isdisjoint(map(squash, one)) for one in cells
    )


def _named(key: str, value: Any, name: str) -> Any:
    if isinstance(value, dict) and value.setdefault("name", key) != key:
        raise InputError(f"{name}: {key!r} is also named {value['name']!r}. Keep only one name.")
    return value
