"""Read JSON and JSON Lines files."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sbtrace.prompts.columns import roles_among, squash
from sbtrace.prompts.formats.decoding import decode
from sbtrace.prompts.limits import NESTING, counted, too_deep
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source, listing, notice, numbered
from store import InputError

GROUPS = {"contrastpairs", "pairs", "prompts", "questions", "data", "rows", "records", "items"}
GROUPS |= {"examples", "categories"}
NOTES = {"metadata", "usage_notes"}
NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read prompts from JSON or JSON Lines. The content decides which, as names are often wrong."""
    values = parse_json(decode(data, name, options.encoding), name)
    if len(values) == 1 and (rows := _document_rows(values[0][1], name)) is not None:
        return numbered(name, (fields for row in rows for fields in _ungroup(row, name)))
    origins = [(f"{name}, row {line}", value) for line, value in values]
    return Source(name, [Record(o, f) for o, value in origins for f in _ungroup(value, o)])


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


def _document_rows(document: Any, name: str) -> list[Any] | None:
    """Return the rows of a list, or of an object around a list, and None for a single record."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or (group := _group_key(document, name)) is None:
        return None
    kept = {k: v for k, v in document.items() if k == group or roles_among([k])}
    if others := document.keys() - kept.keys() - NOTES:
        notice(f"{name}: read {group!r}, and passed over {listing(sorted(others))}.")
    return [kept]


def _group_key(fields: dict[str, Any], origin: str) -> str | None:
    """Return the key under which an object holds a list of records, or None if it has none."""
    keys = [k for k, value in fields.items() if squash(k) in GROUPS and isinstance(value, list)]
    if not keys or roles_among(fields.keys() - keys) & {"text", "messages", "genuine"}:
        return None
    if len(keys) > 1:
        raise InputError(f"{origin}: {listing(keys)} could each hold the prompts. Keep only one.")
    return keys[0]


def _ungroup(value: Any, origin: str, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield flat records. A record inside a group inherits its other fields, such as a category."""
    if depth > NESTING:
        raise too_deep(origin)
    if not isinstance(value, dict):
        yield {"messages": value} if isinstance(value, list) else {"text": value}
    elif (group := _group_key(value, origin)) is None:
        yield value
    else:
        shared = {key: inner for key, inner in value.items() if key != group}
        for member in value[group]:
            yield from (shared | fields for fields in _ungroup(member, origin, depth + 2))
