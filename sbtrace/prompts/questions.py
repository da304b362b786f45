"""Read the options of multiple-choice questions, and turn each correct answer into a letter."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any, NamedTuple

from sbtrace.prompts.cells import as_name, as_nested, as_text, is_blank
from sbtrace.prompts.records import Record, listing, notice
from store import InputError


class Question(NamedTuple):
    """A question holds its options and its correct answer (`key`) as the file gives them."""

    origin: str
    key: str
    options: list[str]
    marks: list[str]  # These are the options' own labels, if the file gives any.


def read_questions(records: list[Record], source: str) -> None:
    """Make each record's `options` a list of texts, and its `answer` the correct letter."""
    asked = []
    for origin, fields in records:
        given = fields.pop("options", None)
        if not is_blank(given) and (nested := as_nested(given, "options", origin)):
            fields["options"], marks = _options(nested, origin)
            key = as_name(fields.get("answer"), "answer", origin)
            asked.append((fields, Question(origin, key, fields["options"], marks)))
    keyed = [(fields, question) for fields, question in asked if question.key]
    if not keyed:
        return
    for (fields, _), index in zip(keyed, _right_options([q for _, q in keyed]), strict=True):
        fields["answer"] = ascii_uppercase[index]
    _check_gaps(records, source)


def _options(given: Any, origin: str) -> tuple[list[str], list[str]]:
    """Return the texts of the options, and their labels if the file gives any."""
    marks: Any = []
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        given, marks = given["text"], given.get("label") or []
    elif isinstance(given, dict):
        if not all(re.fullmatch(r"[A-Za-z]|\d+", mark) for mark in given):
            raise InputError(f"{origin}: the options are named {listing(given)}. Give a list.")
        # Parquet gives every row every key, so a question with fewer options has empty ones.
        marks = [
            mark for mark in sorted(given, key=lambda m: (len(m), m)) if given[mark] is not None
        ]
        given = [given[mark] for mark in marks]
    elif all(isinstance(option, dict) and option.keys() == {"text", "label"} for option in given):
        given, marks = [o["text"] for o in given], [o["label"] for o in given]
    options = [as_text(option, "an option", origin) for option in given]
    if not 2 <= len(options) <= 26:
        raise InputError(
            f"{origin}: a question needs 2 to 26 options, but has {len(options)}. "
            "List each as a text of its own."
        )
    if "" in options:
        raise InputError(
            f"{origin}: option {ascii_uppercase[options.index('')]} is empty. Fill it in. (pandas "
            "reads 'None' and 'NA' as empty unless it is given keep_default_na=False.)"
        )
    if marks and (not isinstance(marks, list) or len(marks) != len(options)):
        raise InputError(f"{origin}: the options and their labels differ in number. Give one each.")
    return options, [as_name(mark, "an option's label", origin).upper() for mark in marks]


def _by_letter(question: Question) -> int | None:
    key = question.key.upper().strip("().")
    return _only(key, question.marks or list(ascii_uppercase[: len(question.options)]))


def _by_number(question: Question, first: int) -> int | None:
    key = re.sub(r"\.0+$", "", question.key)
    return _only(key, [str(first + n) for n in range(len(question.options))])


def _by_text(question: Question) -> int | None:
    return _only(question.key, [option.strip() for option in question.options])


def _only(key: str, among: list[str]) -> int | None:
    return among.index(key) if among.count(key) == 1 else None


READINGS: dict[str, Callable[[Question], int | None]] = {
    "a letter": _by_letter,
    "an option's text": _by_text,
    "a number from 0": lambda question: _by_number(question, 0),
    "a number from 1": lambda question: _by_number(question, 1),
}


def _right_options(questions: list[Question]) -> list[Any]:
    """Return the position of each question's correct option.

    An answer such as "1" could be a position or an option's text, and a single row seldom shows
    which. One way of reading the answers must therefore fit the whole file.
    """
    letters = [_by_letter(question) for question in questions]
    if None not in letters and all(q.marks or q.key.isupper() for q in questions):
        return letters
    found = {name: [read(question) for question in questions] for name, read in READINGS.items()}
    best = min(found, key=lambda name: found[name].count(None))
    if None in found[best]:
        origin, key, options, marks = questions[found[best].index(None)]
        allowed = ", ".join(marks or ascii_uppercase[: len(options)])
        raise InputError(
            f"{origin}: the answer {listing([key])}, read as {best}, does not name one of the "
            f"options. Give every answer as a letter, here one of {allowed}."
        )
    for name, indices in found.items():
        if None not in indices and indices != found[best]:
            q = next(q for q, a, b in zip(questions, indices, found[best], strict=True) if a != b)
            raise InputError(
                f"{q.origin}: the answer {listing([q.key])} could be {best} or {name}, and no "
                "other row settles it. Give the answers as capital letters: A, B, C, ..."
            )
    return found[best]


def _check_gaps(records: list[Record], source: str) -> None:
    """Refuse a missing answer, and log rows that have only options or only an answer.

    An answer of "" is accepted, because a prompt table marks a question without one that way.
    """
    odd = []
    for origin, fields in records:
        if "options" in fields and fields.get("answer") is None:
            raise InputError(
                f"{origin}: the answer is blank, but other questions have one. "
                "Give the correct letter, or move the questions without one to their own file."
            )
        if ("options" in fields) == is_blank(fields.get("answer")):
            odd.append(origin)
    if odd:
        notice(
            f"{source}: {len(odd)} row(s) have options without an answer, or an answer without "
            f"options (read as free text). The first is {odd[0]}."
        )
