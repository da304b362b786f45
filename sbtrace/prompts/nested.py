"""Look inside cells that hold lists and objects."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sbtrace.prompts.cells import as_nested, as_text, is_blank
from sbtrace.prompts.columns import squash
from store import InputError

MISSING = object()


def unpacked(value: Any) -> Any:
    """Return the list or object that a cell spells out, as in a CSV file, or else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(InputError):
            return as_nested(value, "", "")
    return value


def key_named(fields: dict[str, Any], name: str) -> str | None:
    """Return the key that is spelled like `name`, preferring one that differs only in case."""
    if (exact := name.strip().lower()) in fields:
        return exact
    return next((key for key in fields if squash(key) == squash(name)), None)


def look_up(value: Any, path: str) -> Any:
    """Follow a dotted name such as "answers.text.0" into a record, or return `MISSING`.

    A number picks one member of a list, and any other name is looked up in every member.
    """
    value = unpacked(value)
    first, _, rest = path.partition(".")
    if isinstance(value, dict):
        if (key := key_named(value, path)) is not None:  # A name may hold a dot of its own.
            return value[key]
        if rest and (key := key_named(value, first)) is not None:
            return look_up(value[key], rest)
    elif isinstance(value, list) and first.isdecimal():
        if len(first) < 10 and int(first) < len(value):
            return look_up(value[int(first)], rest) if rest else value[int(first)]
    elif isinstance(value, list) and value:
        found = [look_up(member, path) for member in value]
        return MISSING if MISSING in found else found
    return MISSING


def leaves(value: Any) -> Iterator[Any]:
    """Yield the single values inside a cell, in order and without the blank ones."""
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves(inner)
    elif not is_blank(value):
        yield value


def flat_text(value: Any, column: str, origin: str) -> str:
    """Return a cell as text, with each value of a list or an object on a line of its own."""
    if isinstance(value, dict):
        texts = {key: flat_text(inner, column, origin) for key, inner in value.items()}
        return "\n".join(f"{key}: {text}" for key, text in texts.items() if text)
    if isinstance(value, list):
        return "\n".join(filter(None, (flat_text(inner, column, origin) for inner in value)))
    return as_text(value, column, origin)
