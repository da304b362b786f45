"""Open a file, and refuse one that is far larger than any real input before it fills the memory."""

import io
import zipfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from store.errors import InputError

BYTES = 2**31  # This applies to each file, both on disk and unpacked.
ROWS = 1_000_000
CELLS = 20_000_000  # This applies to each sheet, and counts blank cells too.
NESTING = 100
COLUMNS = 1_000
CHARACTERS = 4_000_000  # This is about a million tokens, and applies to each text and prompt.

T = TypeVar("T")


def check_size(size: int, name: str) -> None:
    """Refuse a file that has more bytes than the limit."""
    if size > BYTES:
        raise InputError(
            f"{name} holds {size:,} bytes, and the limit is {BYTES:,}. "
            "Split it, or keep only the rows and columns that you need."
        )


def check_count(count: int, name: str) -> None:
    """Refuse a source that has more rows than the limit."""
    if count > ROWS:
        raise InputError(
            f"{name} has more than {ROWS:,} rows, which is the limit. Give a part of it."
        )


def check_width(count: int, name: str) -> None:
    """Refuse a record or a table that has more columns than the limit."""
    if count > COLUMNS:
        raise InputError(
            f"{name} has {count:,} columns, and the limit is {COLUMNS:,}. "
            "Keep only the columns that you need."
        )


def check_length(length: int, origin: str) -> None:
    """Refuse a text that has more characters than the limit, before a tokenizer gets it."""
    if length > CHARACTERS:
        raise InputError(
            f"{origin}: a text has {length:,} characters, and the limit is {CHARACTERS:,}. "
            "Shorten it, or check the file for missing line breaks."
        )


def counted(rows: Iterable[T], name: str) -> list[T]:
    """Collect the rows in a list, and refuse them as soon as they exceed the limit."""
    kept = list(islice(rows, ROWS + 1))
    check_count(len(kept), name)
    return kept


def too_deep(origin: str) -> InputError:
    """Build the error for a value that is nested too deeply."""
    return InputError(
        f"{origin} is nested more than {NESTING} levels deep, which is the limit. "
        "Give a flat list of records."
    )


def read_bytes(path: Path, name: str) -> bytes:
    """Return a file's content. Messages call the file `name`."""
    try:
        check_size(path.stat().st_size, name)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    return data


def open_zip(data: bytes, name: str, remedy: str) -> zipfile.ZipFile:
    """Open an archive, and refuse it if it would unpack to more than the size limit."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except Exception as error:  # zipfile meets damage with errors of many kinds.
        raise InputError(f"{name} cannot be opened as {remedy}") from error
    check_size(sum(member.file_size for member in archive.infolist()), f"{name}, unpacked,")
    return archive
