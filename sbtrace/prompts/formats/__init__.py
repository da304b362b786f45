"""Choose how to read a file from its extension.

Each format has a function that takes a file's bytes, its name and the `ReadOptions`, and returns
its records.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from sbtrace.prompts.cells import as_text, is_blank, plain
from sbtrace.prompts.columns import no_columns, squash, tidy_names
from sbtrace.prompts.formats.archive import read_eval
from sbtrace.prompts.formats.documents import read_json, read_objects
from sbtrace.prompts.formats.excel import read_excel
from sbtrace.prompts.formats.parquet import read_parquet
from sbtrace.prompts.formats.text import read_delimited, read_lines
from sbtrace.prompts.limits import check_size
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source, listing
from store import InputError

Reader = TypeVar("Reader")

READERS: dict[str, Callable[[bytes, str, ReadOptions], Source]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_excel,
    ".txt": read_lines,
    ".eval": read_eval,
}
TABLE_READERS: dict[str, Callable[[bytes, str, ReadOptions, Sequence[str]], Source]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_objects,
    ".jsonl": read_objects,
    ".xlsx": read_excel,
}


def read_file(path: Path, name: str, options: ReadOptions) -> Source:
    """Read the records of a file of prompts. Messages refer to the file as `name`."""
    return _reader(READERS, path, name)(_read_bytes(path, name), name, options)


def read_records(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    encoding: str | None = None,
    *,
    may_be_empty: Sequence[str] = (),
) -> list[Record]:
    """Read a small table that does not hold prompts, such as a file of conditions.

    Args:
        path: A `.csv`, `.tsv`, `.json`, `.jsonl` or `.xlsx` file.
        columns: The names that the table may use. Its header must have at least one of them.
        encoding: The encoding of a text file, as in `read_prompts`.
        may_be_empty: The columns in which JSON's "" is a value. A table's blank cell never is.

    Returns:
        One record for each row, without its blank cells. The names in `columns` come back spelled
        as they are given there, and any other names come back in lower case.

    Raises:
        InputError: The file cannot be read or decoded, has no rows, or has none of `columns`.
    """
    path, options = Path(path), ReadOptions(encoding=encoding)
    read = _reader(TABLE_READERS, path, path.name)
    source = read(_read_bytes(path, path.name), path.name, options, columns)
    spellings = {squash(column): column for column in columns}
    records = []
    for origin, fields in source.records:
        names = tidy_names((spellings.get(squash(name), name) for name in fields), origin)
        cells = {
            spellings.get(squash(name), name): plain(value, origin)
            for name, value in zip(names, fields.values(), strict=True)
        }
        filled = {
            name: as_text(value, name, origin) if isinstance(value, str) else value
            for name, value in cells.items()
            if not is_blank(value) or (value == "" and name in may_be_empty)
        }
        if filled and not cells.keys() & set(columns):
            raise no_columns(origin, cells, columns)
        if filled:
            records.append(Record(origin, filled))
    if not records:
        raise InputError(f"{path.name} holds no rows. Add some, under {listing(columns)}.")
    return records


def _reader(readers: dict[str, Reader], path: Path, name: str) -> Reader:
    if (reader := readers.get(path.suffix.lower())) is None:
        raise InputError(f"{name}: unknown kind of file. Save it as one of {', '.join(readers)}.")
    return reader


def _read_bytes(path: Path, name: str) -> bytes:
    try:
        check_size(path.stat().st_size, name)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    return data
