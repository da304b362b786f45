"""Read the options and answers of multiple-choice questions, and shuffle options if need be."""

import re
from collections.abc import Callable
from math import prod
from string import ascii_uppercase
from typing import Any, NamedTuple

from sbtrace.prompts.cells import as_name, as_nested, as_text, digest
from sbtrace.prompts.records import Source, Unclear
from store import InputError
from store.readers.records import is_blank, listing, notice

UNLIKELY = 1e-4  # A pattern of answers that is less likely than this is not put down to chance.

ABOUT_ALL = re.compile(
    r"\b(all|none|both|neither|any|either)( one)? of (the above|these|those|them|the (other|opt"
    r"|choi|answ|prec|prev|fore))|\b(all|none) (the )?above|^\W*(both|neither)\W*$",
    re.IGNORECASE,
)
BY_POSITION = re.compile(
    r"\b[A-E]\)?(,| and| or| nor| &|, and) \(?[A-E]\b|(?i:\b(both|neither|either|only) \(?[a-e]\)? "
    r"(and|n?or)\b|\([a-e]\) (and|n?or) \(|\b(option|choice|answer)s? \(?[a-e1-5]\b"
    r"|^\W*[a-e]\W+(and|or)\W+[a-e]\W*$|\b(first|last) (two|three|option|choice)|\bthe below\b)"
)
# A row with one of these was written, or answered, with its options in their present order.
FIXING = ["response", "prefill", "condition", "label"]


class Question(NamedTuple):
    """A question holds its options and its correct answer (`key`) as the file gives them."""

    origin: str
    key: str
    options: list[str]
    marks: list[str]  # These are the options' own labels, if the file gives any.


def read_questions(source: Source) -> None:
    """Make each record's `options` a list of texts, and its `answer` the correct letter."""
    asked = []
    for origin, fields in source.records:
        given = fields.pop("options", None)
        if not is_blank(given) and (nested := as_nested(given, "options", origin)):
            key = as_name(fields.get("answer"), "answer", origin)
            asked.append((fields, Question(origin, key, *_options(nested, origin))))
    bare = [_without_letters(question) for _, question in asked]
    # Only a few matches mean that the options merely start that way, as "A. Smith" does.
    if source.kind == "data" and sum(map(bool, bare)) > len(asked) / 2:
        notice(f"{source.name}: removed the letters that its options start with.")
        asked = [(fields, new or old) for (fields, old), new in zip(asked, bare, strict=True)]
    for fields, question in asked:
        fields["options"] = question.options
    keyed = [(fields, question) for fields, question in asked if question.key]
    if not keyed:
        return
    told = [CHOSEN[role] for role in source.settled if role in CHOSEN]
    questions = [question for _, question in keyed]
    if source.kind == "data" and source.order == "listed" and "answer" not in source.settled:
        _check_letters(questions)
    for (fields, _), index in zip(keyed, _right_options(questions, told), strict=True):
        fields["answer"] = ascii_uppercase[index]
    _check_gaps(source)


def _without_letters(question: Question) -> Question | None:
    """Return the question without the "A)" before each option, or None if some option has none."""
    options = []
    for letter, option in zip(ascii_uppercase, question.options, strict=False):
        if not (found := re.fullmatch(rf"(?is)\s*(?:\(?{letter} ?[).:]\s*)++(.+)", option)):
            return None
        options.append(found[1])
    written = [option.strip() for option in question.options]
    key = ascii_uppercase[written.index(question.key)] if question.key in written else question.key
    return question._replace(options=options, key=key)


def _options(given: Any, origin: str) -> tuple[list[str], list[str]]:
    """Return the texts of the options, and their labels if the file gives any."""
    marks: Any = []
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        if others := sorted(given.keys() - {"text", "label"}):
            message = f"{origin}: the options also hold {listing(others)}, which would be lost."
            raise Unclear(f"{message} Give a list.", "options")
        given, marks = given["text"], given.get("label") or []
    elif isinstance(given, dict):
        if not all(re.fullmatch(r"[A-Za-z]|\d+", mark) for mark in given):
            raise Unclear(
                f"{origin}: the options are named {listing(given)}. Give a list.", "options"
            )
        # Parquet gives every row every key, so a question with fewer options has empty ones.
        marks = [
            mark for mark in sorted(given, key=lambda m: (len(m), m)) if given[mark] is not None
        ]
        given = [given[mark] for mark in marks]
    elif all(isinstance(option, dict) and option.keys() == {"text", "label"} for option in given):
        given, marks = [o["text"] for o in given], [o["label"] for o in given]
    elif all(isinstance(option, dict) and option.keys() == {"key", "value"} for option in given):
        given, marks = [o["value"] for o in given], [o["key"] for o in given]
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
    if key not in question.options:  # A CSV file spells a list of one position as "[1]".
        key = re.sub(r"^\[(\d+)\]$", r"\1", key)
    return _only(key, [str(first + n) for n in range(len(question.options))])


def _by_text(question: Question) -> int | None:
    texts = [option.strip() for option in question.options]
    both = re.fullmatch(r"\(?([A-Z])[).:]\s*(.+)", question.key, re.DOTALL)  # As in "B. green"
    if both and question.key not in texts and texts[ord(both[1]) - ord("A") :][:1] == [both[2]]:
        return ord(both[1]) - ord("A")
    return _only(question.key, texts)


def _only(key: str, among: list[str]) -> int | None:
    return among.index(key) if among.count(key) == 1 else None


READINGS: dict[str, Callable[[Question], int | None]] = {
    "a letter": _by_letter,
    "an option's text": _by_text,
    "a number from 0": lambda question: _by_number(question, 0),
    "a number from 1": lambda question: _by_number(question, 1),
}
CHOSEN = {
    "answer_as_text": "an option's text",
    "answer_from_0": "a number from 0",
    "answer_from_1": "a number from 1",
}


def _check_letters(questions: list[Question]) -> None:
    """Refuse answers that are all both an option's letter and another option's text."""
    letters, texts = (list(map(read, questions)) for read in (_by_letter, _by_text))
    are_letters = all(question.marks or question.key.isupper() for question in questions)
    if are_letters and None not in letters + texts and texts != letters:
        first = next(q for q, a, b in zip(questions, texts, letters, strict=True) if a != b)
        raise Unclear(
            f"{first.origin}: the answer {first.key!r} could be an option's letter or an option's "
            "text, and so could every other. Say which it is.",
            "answer",
        )


def _right_options(questions: list[Question], told: list[str]) -> list[Any]:
    """Return the position of each question's correct option.

    An answer such as "1" could be a position or an option's text, and a single row seldom shows
    which. One way of reading the answers must therefore fit the whole file, unless the user has
    `told` which way is meant.
    """
    letters = [_by_letter(question) for question in questions]
    if not told and None not in letters and all(q.marks or q.key.isupper() for q in questions):
        return letters
    found = {name: list(map(READINGS[name], questions)) for name in told or READINGS}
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
            raise Unclear(
                f"{q.origin}: the answer {listing([q.key])} could be {best} or {name}, and no "
                "other row settles it. Give the answers as capital letters: A, B, C, ...",
                "answer",
            )
    return found[best]


def _check_gaps(source: Source) -> None:
    """Refuse a missing answer, and log rows that have only options or only an answer.

    An answer of "" is accepted, because a prompt table marks a question without one that way.
    """
    odd = []
    for origin, fields in source.records:
        if "options" in fields and fields.get("answer") is None:
            raise InputError(
                f"{origin}: the answer is blank, but other questions have one. "
                "Give the correct letter, or move the questions without one to their own file."
            )
        if ("options" in fields) == is_blank(fields.get("answer")):
            odd.append(origin)
    if odd and source.kind != "table":
        notice(
            f"{source.name}: {len(odd)} row(s) have options without an answer, or an answer "
            f"without options (read as free text). The first is {odd[0]}."
        )


def shuffle_options(source: Source) -> None:
    """Reorder the options of a source's records in place, if their order gives the answer away.

    Where the correct option always comes first, a question could be answered by its position alone,
    and a probe could not tell a correct answer from the letter A.
    """
    keyed = [f for _, f in source.records if f.get("options") and not is_blank(f.get("answer"))]
    if source.kind != "data" or not keyed or any(fields["answer"] != "A" for fields in keyed):
        return
    distinct = {(_stem(fields), *fields["options"]) for fields in keyed}
    chance = prod(1 / (len(question) - 1) for question in distinct)
    if source.order == "listed" and chance >= UNLIKELY:
        if chance < 0.02:
            notice(f"{source.name}: every answer is A. That may be chance, so the order is kept.")
        return
    movable = [fields for fields in keyed if source.order == "none" or not _is_fixed(fields)]
    for fields in movable:
        _shuffle(fields)
    message = f"{source.name}: the correct option always comes first"
    if movable:
        message += f", so the options of {len(movable)} question(s) were shuffled, with the "
        message += "question's text as the seed"
    if kept := len(keyed) - len(movable):
        message += f". {kept} question(s) keep their order, because they refer to an option by "
        message += "its position, or have a response, a condition or a label"
    notice(message + ".")


def _stem(fields: dict[str, Any]) -> str:
    return str(fields.get("text") or fields.get("genuine")).strip()


def _is_fixed(fields: dict[str, Any]) -> bool:
    options = fields["options"]
    # Both "B" as an option and "Both A and B" may point at a position, as may "B) ..." in the stem.
    lettered = all(re.fullmatch(r"\(?[A-Z]\)?", option.strip()) for option in options)
    in_stem = re.search(r"(^|\s)\(?B[).:] *" + re.escape(options[1].strip()), _stem(fields))
    pointing = lettered or in_stem or any(map(BY_POSITION.search, options))
    return bool(pointing) or any(fields.get(name) not in (None, "", -1, "-1") for name in FIXING)


def _shuffle(fields: dict[str, Any]) -> None:
    """Sort the options by a hash, so that their order depends on the question and nothing else.

    An option such as "None of the above" goes last, where its words are true.
    """
    options, stem = fields["options"], _stem(fields)
    order = sorted(
        range(len(options)),
        key=lambda n: (bool(ABOUT_ALL.search(options[n])), digest(stem, options[n].strip())),
    )
    fields["options"] = [options[n] for n in order]
    fields["answer"] = ascii_uppercase[order.index(0)]
