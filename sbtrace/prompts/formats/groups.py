"""Flatten JSON whose records are nested in groups, such as questions under their passage."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sbtrace.prompts.columns import OTHER_TEXTS, is_passage, roles_among, squash
from sbtrace.prompts.formats.orientations import column_rows, table_rows
from sbtrace.prompts.limits import NESTING, too_deep
from sbtrace.prompts.records import Record, listing, notice
from store import InputError

GROUPS = {"contrastpairs", "pairs", "prompts", "questions", "data", "rows", "records", "items"}
GROUPS |= {"examples", "categories"}
# These are groups only if they hold objects, and if none of the above is there.
OTHER_GROUPS = {"instances", "paragraphs", "qas", "qapairs", "rollouts", "samples", "problems"}
NOTES = {"metadata", "usage_notes", "schema"}
# A list under one of these names, as long as the group beside it, has a value for each member.
PARALLEL = {"answers": "answer", "labels": "label", "responses": "response", "options": "options"}


def document_rows(document: Any, name: str, named: Sequence[str]) -> list[Any] | None:
    """Return the rows of a list, a table or an object around a list, and None for one record."""
    if (rows := table_rows(document, name, named)) is not None:
        return rows
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if (group := _group_key(document, name) or _only_list(document)) is None:
        return column_rows(document)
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


def ungroup(values: Iterable[tuple[str, Any]], name: str) -> Iterator[Record]:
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
