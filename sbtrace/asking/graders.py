"""Choose who grades the replies: the built-in rules, or a function of the user's."""

import hashlib
import inspect
import os
import re
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from sbtrace.asking import grading
from sbtrace.asking.file_function import FileFunction
from store import InputError

GraderFunction = Callable[[str, str, str], tuple[Any, bool | None]]
# The answer that was read, and whether it is correct. That is None if no answer could be read.
Grade = tuple[str, bool | None]

_CONTRACT = (
    "A grader takes the question, the reply and the correct answer, and returns the answer that it "
    "read and True, False or None."
)
_CONSTANTS = str | bytes | int | float | tuple | re.Pattern | None


@dataclass(frozen=True)
class BuiltInGrader:
    """Grades a reply by its final answer, as docs/grading.md describes."""

    # This is part of a cube's identity, so it is never reworded.
    identity: str = f"built-in, version {grading.VERSION}"

    def __call__(self, row: Mapping[str, Any], reply: str, finished: bool) -> Grade:
        grade = partial(
            grading.grade,
            reply,
            question=row["question"],
            finished=finished,
            options=row.get("options") or (),
        )
        said, right = grade(key=row.get("answer") or "")
        others = row.get("other_answers")
        if not right and isinstance(others, list):
            grades = (grade(key=str(other)) for other in others)
            said, right = next((found for found in grades if found[1]), (said, right))
        return said, right if said else None


@dataclass(frozen=True)
class OwnGrader:
    """Grades a reply with the user's function, and checks what that returns."""

    function: GraderFunction
    identity: str

    def __call__(self, row: Mapping[str, Any], reply: str, finished: bool) -> Grade:
        options = zip(string.ascii_uppercase, row.get("options") or (), strict=False)
        question = "\n".join([row["question"], *(f"{letter}. {text}" for letter, text in options)])
        try:
            result = self.function(question, reply, row.get("answer") or "")
        except (Exception, SystemExit) as error:
            raise InputError(
                f"the grader raised {error!r} on the reply {reply[:80]!r}. Fix the grader, and "
                "have it return None as its verdict where it cannot read an answer."
            ) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], bool | np.bool_ | None):
            raise InputError(f"the grader returned {repr(result)[:80]}. {_CONTRACT}")
        said, right = result
        return "" if said is None else str(said), None if right is None else bool(right)


Grader = BuiltInGrader | OwnGrader


def as_grader(grader: GraderFunction | str | None) -> Grader:
    """Return the grader for a function, for "FILE.py:FUNCTION", or with None the built-in one.

    Raises:
        InputError: The file cannot be run, or the function is missing or takes other arguments.
    """
    if grader is None:
        return BuiltInGrader()
    if not callable(grader):
        return _from_file(os.fspath(grader) if isinstance(grader, os.PathLike) else str(grader))
    name = getattr(grader, "__name__", type(grader).__name__)
    _check_arguments(grader, name)
    return OwnGrader(grader, _identity(name, "\n".join(_parts(grader, set())).encode()))


def _from_file(address: str) -> OwnGrader:
    found = FileFunction.at(address, "grader")
    _check_arguments(found.function, found.name)
    return OwnGrader(found, _identity(found.name, found.text.encode()))


def _check_arguments(function: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(function).bind("question", "reply", "answer")
    except (TypeError, ValueError):
        raise InputError(f"The grader {name} must take three arguments. {_CONTRACT}") from None


def _identity(name: str, source: bytes) -> str:
    return f"{name}, sha256:{hashlib.sha256(source).hexdigest()[:16]}"


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    """Describe a function by its code, and by the constants and helpers of its own that it names.

    Compiled code stands in for the source, which a function typed at a prompt does not have.
    """
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif id(value) not in seen:
        seen.add(id(value))
        for part in _made_of(value):
            yield from _parts(part, seen)


def _made_of(value: Any) -> list[Any]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, repr(value.args), repr(value.keywords)]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        own = [one for one in named if getattr(one, "__module__", None) == value.__module__]
        constants = [one for one in named if isinstance(one, _CONSTANTS | frozenset)]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, *defaults, *enclosed, *constants, *own]
    if inspect.isfunction(call := getattr(type(value), "__call__", None)):  # noqa: B004
        return [call, *getattr(value, "__dict__", {}).values()]
    return []  # A list or a dict may be a cache or a log, which changes as the grader runs.


def _names(code: CodeType) -> list[str]:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return [*code.co_names, *(name for one in inner for name in _names(one))]
