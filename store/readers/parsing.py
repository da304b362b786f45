"""Turn the bytes of a file into text, into JSON values, or into a Parquet table."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from store.errors import InputError
from store.readers.limits import check_count, check_size, check_width, counted, too_deep
from store.readers.records import notice

# Text in the wrong encoding often holds control characters, or a line break with swapped bytes.
_SUSPECT = re.compile("[\x01-\x08\x0e-\x1f\u0a00]")
_REMEDY = "name the file's encoding with `encoding=`, or save it as UTF-8 (in Excel: CSV UTF-8)."
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class WrongEncoding(InputError):
    """A file's bytes are not text in the encoding that was tried."""


def decode(data: bytes, name: str, encoding: str | None) -> str:
    """Return a file's text. Unless an encoding is named, it must be UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(encoding or json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        hint = "" if encoding else ' Western text from Windows needs `encoding="cp1252"`.'
        raise WrongEncoding(
            f"{name}, line {line}: the bytes are not {encoding or 'UTF-8'}, so {_REMEDY}{hint}"
        ) from None
    if encoding and _is_other_utf8(data, text):
        raise InputError(
            f'{name} is in UTF-8, and `encoding="{encoding}"` would garble it. Drop `encoding=`, '
            "and save any other file of this run as UTF-8 too."
        )
    _check_text(text, name)
    return text if "\n" in text else text.replace("\r", "\n")


def _is_other_utf8(data: bytes, text: str) -> bool:
    """Return whether bytes that were read as this text spell another one in UTF-8."""
    own = data.decode("utf-8", "ignore")
    is_utf8 = not data.isascii() and b"\0" not in data and own.encode() == data
    return is_utf8 and own.lstrip("\ufeff") != text


def _check_text(text: str, name: str) -> None:
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(
            f"{name}, line {line}: a zero byte is not a character of text. Remove it, or {_REMEDY}"
        )
    if found := _SUSPECT.search(text):
        around = text[max(found.start() - 20, 0) : found.end() + 20]
        notice(f"{name} has a control character, in {around!r}. If that is wrong, {_REMEDY}")
    if text.startswith("```") and text.rstrip().endswith("```"):
        raise InputError(f"{name} is wrapped in a Markdown code fence. Remove the two ``` lines.")


def parse_json(text: str, name: str) -> list[tuple[int, Any]]:
    """Return each top-level JSON value in the text, with the number of the line where it starts."""
    try:
        return counted(_values(text, name), name)
    except RecursionError:
        raise too_deep(name) from None


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Yield the top-level values one at a time, so that the row limit can stop the parsing."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Look there and just before it for a comment, a stray comma, or a missing double "
                "quote or bracket."
            ) from None
        except ValueError as error:
            raise InputError(f"{name}, in the value that starts on line {line}: {error}") from None
        yield line, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} is given twice in one object. Keep only one.")
    return fields


def parse_parquet(data: bytes, name: str) -> pa.Table:
    """Return the table in a Parquet file."""
    try:
        table = _unpack(pq.ParquetFile(pa.BufferReader(data)), name)
        table.validate(full=True)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({error}). Save or download it again."
        ) from error
    return table


def _unpack(file: pq.ParquetFile, name: str) -> pa.Table:
    check_count(file.metadata.num_rows, name)
    check_width(len(file.schema_arrow), name)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_size(sum(group.total_byte_size for group in groups), f"{name}, unpacked,")
    # A repeated value is stored once, so the size that the file states can be far too small.
    batches, size = [], 0
    for batch in file.iter_batches(batch_size=1024):
        check_size(size := size + batch.nbytes, f"{name}, unpacked,")
        batches.append(batch)
    return pa.Table.from_batches(batches, file.schema_arrow)
