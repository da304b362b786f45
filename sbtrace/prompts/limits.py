"""Refuse a file that is far larger than any real input, before it fills the memory."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from store import InputError

BYTES = 2**31  # This applies to each file, both on disk and unpacked.
PROMPTS = 1_000_000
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
    if count > PROMPTS:
        raise InputError(
            f"{name} has more than {PROMPTS:,} rows, which is the limit. Give a part of it."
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
    kept = list(islice(rows, PROMPTS + 1))
    check_count(len(kept), name)
    return kept


def too_deep(origin: str) -> InputError:
    """Build the error for a value that is nested too deeply."""
    return InputError(
        f"{origin} is nested more than {NESTING} levels deep, which is the limit. "
        "Give a flat list of records."
    )
