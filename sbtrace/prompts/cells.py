"""Check and convert the value of a single cell."""

import ast
import datetime
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sbtrace.prompts.limits import NESTING, check_length, too_deep
from sbtrace.prompts.records import Unclear, listing
from store import InputError

TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# This matches a quoted text or a closing brace, with any gap before the next member, or an array.
_NUMPY = re.compile(
    r"""(?P<end>(?P<quote>['"])(?:\\.|(?!(?P=quote)).)*+(?P=quote)?|\})(?P<gap>\s+(?=['"{]))?"""
    r"|array\(|,\s*dtype=\w+\)"
)


class Converted(str):
    """This marks a cell that a spreadsheet stored as a date, a formatted number or an error.

    Its stored value is not what the user typed, so it must not be used as a prompt.
    """


def is_blank(value: Any) -> bool:
    """Return whether a value is None or holds only whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def is_prose(value: Any, words: int = 4) -> bool:
    """Return whether a value reads like a sentence, and not like a name or a category."""
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=words)) >= words or bool(re.search(r"\w[.?!]$|[。？！]", value))


def is_long(value: Any) -> bool:
    """Return whether a value has too many words to be a bare answer."""
    return isinstance(value, str) and len(value.split(maxsplit=16)) > 16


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


def _plain_text(text: str, origin: str) -> str:
    check_length(len(text), origin)
    if broken := _NOT_TEXT.search(text):
        raise InputError(f"{origin}: {broken[0]!r} is not a character of text. Remove it.")
    return re.sub("(?<!\r)\r+\n", "\n", text) if "\r" in text else text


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
