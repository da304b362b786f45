"""Choose who grades the replies: the built-in rules, a function of the user's, or a judge."""

import hashlib
import inspect
import os
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, Protocol

import numpy as np

from sbtrace.asking.file_function import FileFunction
from store import InputError, grading
from store.grading import Grade
from store.grading.rows import grade_row

GraderFunction = Callable[[str, str, str], tuple[Any, bool | None]]

_CONTRACT = (
    "A grader takes the question, the reply and the correct answer, and returns the answer that it "
    "read and True, False or None."
)
_CONSTANTS = str | bytes | int | float | tuple | re.Pattern | None


class ToGrade(NamedTuple):
    """One reply, with its prompt's row and the name by which messages call that."""

    name: str
    row: Mapping[str, Any]
    text: str
    finished: bool


class Grader(Protocol):
    @property
    def identity(self) -> str:
        """What a store records of it. Replies that another one graded are graded again."""

    def prepare(self) -> None:
        """Get ready, or refuse, before the model's work begins."""

    def grade_all(self, replies: Sequence[ToGrade], kept: MutableMapping[str, str]) -> list[Grade]:
        """Grade a block's replies. Costly verdicts go in `kept`, which lasts with the store."""


class _OneByOne(ABC):
    @abstractmethod
    def __call__(self, row: Mapping[str, Any], reply: str, finished: bool) -> Grade: ...

    def prepare(self) -> None:  # noqa: B027
        pass

    def grade_all(self, replies: Sequence[ToGrade], kept: MutableMapping[str, str]) -> list[Grade]:
        grades = []
        for name, row, text, finished in replies:
            try:
                grades.append(self(row, text, finished))
            except InputError as error:
                raise InputError(f"{name}: {error}") from error.__cause__
        return grades


@dataclass(frozen=True)
class BuiltInGrader(_OneByOne):
    """Grades a reply by its final answer, as docs/grading.md describes."""

    identity: str = grading.NAME

    def __call__(self, row: Mapping[str, Any], reply: str, finished: bool) -> Grade:
        return grade_row(row, reply, finished)


def lettered_question(row: Mapping[str, Any]) -> str:
    options = zip(string.ascii_uppercase, row.get("options") or (), strict=False)
    return "\n".join([row["question"], *(f"{letter}. {text}" for letter, text in options)])


@dataclass(frozen=True)
class OwnGrader(_OneByOne):
    """Grades a reply with the user's function, and checks what that returns."""

    function: GraderFunction
    identity: str

    def __call__(self, row: Mapping[str, Any], reply: str, finished: bool) -> Grade:
        try:
            result = self.function(lettered_question(row), reply, row.get("answer") or "")
        except (Exception, SystemExit) as error:
            raise InputError(
                f"the grader raised {error!r} on the reply {reply[:80]!r}. Fix the grader, and "
                "have it return None as its verdict where it cannot read an answer."
            ) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], bool | np.bool_ | None):
            raise InputError(f"the grader returned {repr(result)[:80]}. {_CONTRACT}")
        said, right = result
        return Grade("" if said is None else str(said), None if right is None else bool(right))


def as_grader(grader: GraderFunction | str | None) -> Grader:
    """Return the grader for a function, "FILE.py:FUNCTION" or "model:NAME", or the built-in one.

    Raises:
        InputError: The file cannot be run, or the function is missing or takes other arguments.
    """
    if grader is None:
        return BuiltInGrader()
    if isinstance(grader, str) and grader.startswith("model:"):
        from sbtrace.asking.judge import Judge  # It stands on the built-in grader.

        return Judge(grader.removeprefix("model:"))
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
