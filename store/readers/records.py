"""Define the records that every file is read into, and tidy their names and values."""

import datetime
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from store.errors import InputError
from store.readers.limits import NESTING, check_count, check_length, check_width, counted, too_deep

_muted = ContextVar("muted", default=False)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Record(NamedTuple):
    """A record holds the fields of one row, and an origin such as "a.csv, row 2" for messages."""

    origin: str
    fields: dict[str, Any]


def notice(message: str) -> None:
    """Tell the user about something that was assumed or left out."""
    if not _muted.get():
        logging.getLogger("sbtrace").warning(message, stacklevel=2)


@contextmanager
def muted() -> Iterator[None]:
    """Drop the notices of a reading that is only a trial."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> list[Record]:
    """Return the rows as records, numbered from 1."""
    return counted((Record(f"{name}, row {n}", row) for n, row in enumerate(rows, 1)), name)


def frame_records(frame: pd.DataFrame, name: str) -> list[Record]:
    """Return a record for each row of a DataFrame. A named index counts as a column."""
    check_count(len(frame), name)
    if levels := [level for level in frame.index.names if level and level not in frame.columns]:
        frame = frame.reset_index(levels)
    names = tidy_names(frame.columns, name)
    return [
        Record(f"row {number} of {name}", dict(zip(names, values, strict=True)))
        for number, values in enumerate(frame.itertuples(index=False, name=None), 1)
    ]


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Quote names for a message, and shorten the list if they are many or long."""
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in map(str, names)]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def squash(name: Any) -> str:
    """Reduce a name for comparison, by dropping case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).lower()


def tidy_names(names: Iterable[Any], origin: str) -> list[str]:
    """Return the names in lower case and without padding, and refuse any duplicates."""
    tidy = [" ".join(str(name).lower().split()) or "unnamed" for name in names]
    check_width(len(tidy), origin)
    if repeated := [name for name, count in Counter(tidy).items() if count > 1]:
        raise InputError(
            f"{origin}: more than one column is named {listing(repeated)}. Rename or remove one."
        )
    return tidy


class Converted(str):
    """This marks a cell that a spreadsheet stored as a date, a formatted number or an error.

    Its stored value is not what the user typed, so it must not be used as a prompt.
    """


def is_blank(value: Any) -> bool:
    """Return whether a value is None or holds only whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def plain(value: Any, origin: str, depth: int = 0) -> Any:
    """Convert a value to JSON's types. Missing values become None, and CRLF becomes LF."""
    if depth > NESTING:
        raise too_deep(origin)
    if isinstance(value, str):
        return _plain_text(value, origin)
    if isinstance(value, Mapping):
        return {
            plain(str(k), origin): plain(inner, origin, depth + 1) for k, inner in value.items()
        }
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(inner, origin, depth + 1) for inner in value]
    if value is None or pd.isna(value) is True:
        return None
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, bytes | set):
        kind = type(value).__name__
        raise InputError(f"{origin}: a value is of type {kind}. Give text or a list, or remove it.")
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return value if isinstance(value, int | float) else str(value)


class NotText(InputError):
    """A text holds a zero byte or half of a surrogate pair, which a store cannot hold."""


def mended(value: Any) -> Any:
    """Return a value of JSON's types with U+FFFD in place of all that is not a character."""
    if isinstance(value, dict):
        return {mended(key): mended(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [mended(inner) for inner in value]
    return _NOT_TEXT.sub("\ufffd", value) if isinstance(value, str) else value


def _plain_text(text: str, origin: str) -> str:
    check_length(len(text), origin)
    if broken := _NOT_TEXT.search(text):
        raise NotText(f"{origin}: {broken[0]!r} is not a character of text. Remove it.")
    return re.sub("(?<!\r)\r+\n", "\n", text) if "\r" in text else text
