"""Bounds far above real use, so that the wrong file is refused before it fills the memory."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from store import InputError

BYTES = 2**31  # Of one file, on disk and also unpacked.
PROMPTS = 1_000_000
CELLS = 20_000_000  # Of one sheet, blank ones included.
NESTING = 100

T = TypeVar("T")


def check_size(size: int, name: str) -> None:
    if size > BYTES:
        raise InputError(
            f"{name} holds {size:,} bytes, and the limit is {BYTES:,}. "
            "Split it, or keep only the rows and columns that you need."
        )


def check_count(count: int, name: str) -> None:
    if count > PROMPTS:
        raise InputError(
            f"{name} has more than {PROMPTS:,} rows, which is the limit. Give a part of it."
        )


def counted(rows: Iterable[T], name: str) -> list[T]:
    """The rows, read no further than one past the limit."""
    kept = list(islice(rows, PROMPTS + 1))
    check_count(len(kept), name)
    return kept


def too_deep(origin: str) -> InputError:
    return InputError(
        f"{origin} is nested more than {NESTING} levels deep, which is the limit. "
        "Give a flat list of records."
    )
