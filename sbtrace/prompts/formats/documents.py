"""Read JSON and JSON Lines files."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sbtrace.prompts.columns import squash
from sbtrace.prompts.formats.decoding import decode
from sbtrace.prompts.formats.groups import document_rows, ungroup
from sbtrace.prompts.limits import counted, too_deep
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source, listing, numbered
from store import InputError

NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read prompts from JSON or JSON Lines. The content decides which, as names are often wrong."""
    values = parse_json(decode(data, name, options.encoding), name)
    rows = document_rows(values[0][1], name, options.names()) if len(values) == 1 else None
    if rows is not None:
        return numbered(name, (fields for _, fields in ungroup([(name, r) for r in rows], name)))
    origins = [(f"{name}, row {line}", value) for line, value in values]
    return Source(name, counted(ungroup(origins, name), name))


def read_objects(data: bytes, name: str, options: ReadOptions, wanted: Sequence[str]) -> Source:
    """Read the objects of a table that does not hold prompts, such as a file of conditions.

    The objects may be in a list, one on each line, or each under its own name. A list or a set of
    named objects may also be wrapped in an object whose only key is "conditions".
    """
    values = parse_json(decode(data, name, options.encoding), name)
    rows = [(f"{name}, row {line}", value) for line, value in values]
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, dict) and [*map(squash, document)] == ["conditions"]:
        (document,) = document.values()
    if isinstance(document, list):
        rows = [(f"{name}, row {n}", value) for n, value in enumerate(document, 1)]
    elif isinstance(document, dict) and any(isinstance(v, dict | list) for v in document.values()):
        rows = [(f"{name}, {key!r}", _named(key, value, name)) for key, value in document.items()]
    for origin, value in rows:
        if not isinstance(value, dict):
            raise InputError(
                f"{origin}: found {listing([value])}. Give an object with keys among "
                f"{listing(wanted, len(wanted))}."
            )
    return Source(name, [Record(*row) for row in rows])


def _named(key: str, value: Any, name: str) -> Any:
    if isinstance(value, dict) and value.setdefault("name", key) != key:
        raise InputError(f"{name}: {key!r} is also named {value['name']!r}. Keep only one name.")
    return value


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
    while found := NOT_SPACE.search(text, end):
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
