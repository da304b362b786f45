"""Find the prompts in a JSON file: a list, records nested in groups, or a table that pandas wrote.

pandas' own reader must be told a table's orientation, and turns texts such as "007" into numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sbtrace.prompts.columns import OTHER_TEXTS, is_passage, names_prompts, roles_among
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source
from store import InputError
from store.readers.limits import NESTING, counted, too_deep
from store.readers.parsing import decode, parse_json
from store.readers.records import Record, listing, notice, numbered, squash, tidy_names

GROUPS = {"contrastpairs", "pairs", "prompts", "questions", "data", "rows", "records", "items"}
GROUPS |= {"examples", "categories"}
# These are groups only if they hold objects, and if none of the above is there.
OTHER_GROUPS = {"instances", "paragraphs", "qas", "qapairs", "rollouts", "samples", "problems"}
NOTES = {"metadata", "usage_notes", "schema"}
# A list under one of these names, as long as the group beside it, has a value for each member.
PARALLEL = {"answers": "answer", "labels": "label", "responses": "response", "options": "options"}

Rows = list[dict[str, Any]]


def read_json(data: bytes, name: str, options: ReadOptions) -> Source:
    """Read prompts from JSON or JSON Lines. The content decides which, as names are often wrong."""
    values = parse_json(decode(data, name, options.encoding), name)
    rows = _document_rows(values[0][1], name, options.names()) if len(values) == 1 else None
    if rows is not None:
        records = _ungroup([(name, row) for row in rows], name)
        return Source(name, numbered(name, (fields for _, fields in records)))
    origins = [(f"{name}, row {line}", value) for line, value in values]
    return Source(name, counted(_ungroup(origins, name), name))


def _document_rows(document: Any, name: str, named: Sequence[str]) -> list[Any] | None:
    """Return the rows of a list, a table or an object around a list, and None for one record."""
    if (rows := _table_rows(document, name, named)) is not None:
        return rows
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if (group := _group_key(document, name) or _only_list(document)) is None:
        return _column_rows(document)
    wanted = {*map(squash, named), *PARALLEL}
    kept = {
        key: value
        for key, value in document.items()
        if key != group and (roles_among([key]) or is_passage(key) or squash(key) in wanted)
    }
    if others := document.keys() - kept.keys() - NOTES - {group}:
        notice(f"{name}: read {group!r}, and passed over {listing(sorted(others), 100)}.")
    return [kept | {group if squash(group) in GROUPS | OTHER_GROUPS else "data": document[group]}]


def _only_list(document: dict[str, Any]) -> str | None:
    """Return the key of the only list of records, in an object that holds no prompt itself."""
    keys = [key for key, value in document.items() if _holds_objects(value)]
    is_record = roles_among(document) - {"system"} or OTHER_TEXTS & {*map(squash, document)}
    if len(keys) != 1 or is_record or {"role", "from"} & document[keys[0]][0].keys():
        return None
    return None if "eval" in document else keys[0]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(v) is dict for v in value)


def _group_key(fields: dict[str, Any], origin: str) -> str | None:
    """Return the key under which an object holds a list of records, or None if it has none."""
    keys = [k for k, value in fields.items() if squash(k) in GROUPS and isinstance(value, list)]
    if not keys and "eval" not in fields:  # An Inspect log has samples, and is read elsewhere.
        keys = [k for k, v in fields.items() if squash(k) in OTHER_GROUPS and _holds_objects(v)]
    others = fields.keys() - keys - ({"instruction"} if keys == ["instances"] else set())
    if not keys or roles_among(others) & {"text", "messages", "genuine"}:
        return None
    if len(keys) > 1:
        raise InputError(f"{origin}: {listing(keys)} could each hold the prompts. Keep only one.")
    return keys[0]


def _ungroup(values: Iterable[tuple[str, Any]], name: str) -> Iterator[Record]:
    """Yield flat records. A record inside a group inherits its other fields, such as a passage."""
    replaced: set[str] = set()
    for origin, value in values:
        yield from (Record(origin, fields) for fields in _members(value, origin, replaced))
    if replaced:
        notice(f"{name}: a record's own {listing(sorted(replaced))} replaced that of its group.")


def _members(value: Any, origin: str, replaced: set[str], depth: int = 0) -> Iterator[dict]:
    if depth > NESTING:
        raise too_deep(origin)
    if not isinstance(value, dict):
        yield {"messages": value} if isinstance(value, list) else {"text": value}
    elif (group := _group_key(value, origin)) is None:
        yield value
    else:
        members = value[group]
        parallel = [key for key in value if _is_parallel(key, value[key], len(members))]
        shared = {key: inner for key, inner in value.items() if key not in (group, *parallel)}
        for n, member in enumerate(members):
            own = shared | {PARALLEL[squash(key)]: value[key][n] for key in parallel}
            for fields in _members(member, origin, replaced, depth + 2):
                both = own.keys() & fields.keys() - {"id"}
                replaced.update(key for key in both if own[key] != fields[key])
                yield own | fields


def _is_parallel(key: str, value: Any, length: int) -> bool:
    if squash(key) not in PARALLEL or not isinstance(value, list) or len(value) != length:
        return False
    # A flat list of options is shared by all the members.
    return squash(key) != "options" or all(isinstance(one, list | dict) for one in value)


def _table_rows(document: Any, name: str, named: Sequence[str]) -> Rows | None:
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


def _column_rows(document: Any) -> Rows | None:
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
