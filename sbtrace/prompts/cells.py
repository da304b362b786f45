"""Convert the value of a single cell, and look inside cells that hold lists and objects."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sbtrace.prompts.records import Unclear
from store import InputError
from store.readers.limits import too_deep
from store.readers.records import Converted, is_blank, listing, plain, squash

TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
# This matches a quoted text or a closing brace, with any gap before the next member, or an array.
_NUMPY = re.compile(
    r"""(?P<end>(?P<quote>['"])(?:\\.|(?!(?P=quote)).)*+(?P=quote)?|\})(?P<gap>\s+(?=['"{]))?"""
    r"|array\(|,\s*dtype=\w+\)"
)

MISSING = object()


def is_prose(value: Any, words: int = 4) -> bool:
    """Return whether a value reads like a sentence, and not like a name or a category."""
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=words)) >= words or bool(re.search(r"\w[.?!]$|[。？！]", value))


def is_long(value: Any) -> bool:
    """Return whether a value has too many words to be a bare answer."""
    return isinstance(value, str) and len(value.split(maxsplit=16)) > 16


def as_text(value: Any, column: str, origin: str) -> str:
    """Return a cell's text exactly as it was written, or "" if the cell is blank."""
    if value is None:
        return ""
    if isinstance(value, Converted):
        raise InputError(
            f"{origin}: the spreadsheet holds {column} as a date, a formatted number or an error "
            f"({value}), so what was typed is lost. Format the cell as Text and type it again."
        )
    if isinstance(value, list | dict):
        message = f"{origin}: {column} must be text, but is {listing([value])}. Give text."
        raise Unclear(message, "options" if "option" in column else column)
    return "" if is_blank(value) else str(value)


def as_name(value: Any, column: str, origin: str) -> str:
    """Return a cell as an identifier, without padding and without the ".0" of a whole number."""
    whole = isinstance(value, float) and value.is_integer()
    return as_text(int(value) if whole else value, column, origin).strip()


def as_word(value: Any) -> str:
    """Normalise a label or a verdict, so that "TRUE" becomes "true" and "1.0" becomes "1"."""
    return re.sub(r"(?<=\d)[.,]0+$", "", str(value).strip().lower())


def digest(*content: Any) -> str:
    """Return a short hash of the content that is the same in every run."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def _literal(text: str) -> Any:
    """Parse Python text, which pandas writes with NumPy's spelling if a cell holds an array.

    NumPy leaves out the commas in an array, and Python would join its texts into one.
    """

    def respelled(found: re.Match[str]) -> str:
        if found["end"]:
            return found["end"] + ("," if found["gap"] else "")
        return "(" if found[0] == "array(" else ")"

    return ast.literal_eval(_NUMPY.sub(respelled, text))


def as_nested(value: Any, column: str, origin: str) -> list | dict:
    """Return a cell's list or object, parsing JSON text or the Python text that pandas writes."""
    if isinstance(value, str):
        for parse in (json.loads, _literal):
            try:
                value = parse(value.strip())
                break
            except (RecursionError, MemoryError):
                raise too_deep(origin) from None
            except (ValueError, SyntaxError, TypeError):
                continue
        value = plain(value, origin)
    if not isinstance(value, list | dict):
        raise Unclear(
            f"{origin}: {column} must be a list, but is {listing([value])}. "
            "Write it as a JSON list, in square brackets and with double quotes.",
            column,
        )
    return value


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
