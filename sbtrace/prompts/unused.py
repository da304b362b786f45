"""Name the unused columns that could be part of a question, so that none is lost in silence."""

import re
from typing import Any

from sbtrace.prompts.cells import is_prose
from sbtrace.prompts.columns import (
    KNOWN,
    OTHER_ANSWERS,
    ROLES,
    WRONG,
    is_descriptive,
    is_passage,
    squash,
)
from sbtrace.prompts.layouts.options import holds_lists
from sbtrace.prompts.limits import COLUMNS
from sbtrace.prompts.nested import leaves, unpacked
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Source, listing, notice

ANSWER_LIKE = re.compile(r"ans|gold|target|correct|truth|solution|result|ideal|expect|key|label")
REPLY_LIKE = re.compile(r"output|response|reply|completion|generation")
THOUGHT_LIKE = re.compile(r"reasoning|thinking|thought|scratchpad|^cot$")
# Putting such a column into the prompt would give the answer away.
TELLING = re.compile(
    r"answer|solution|rationale|explan|reason|equation|formula|output|response|target|gold|^a$"
    r"|truth|correct|ideal|expected|^exp$"
)
# These were made while reading, and have had a notice of their own.
EXPLAINED = {"given_correct", "given_choice", "other_answers"}


def unused_columns(source: Source) -> list[str]:
    """Return the columns that are kept in the table, but play no role."""
    used = {*KNOWN, *source.roles, *({"tools"} & {*source.roles.values()})}
    return [name for name in source.names() if name not in used]


def report_unused(source: Source) -> None:
    """Log one notice that names every unused column that could be a passage, options or answer."""
    names = [name for name in unused_columns(source) if name not in EXPLAINED]
    if source.kind == "table":  # It had its notice when it was read, unless a column was added.
        names = list(filter(is_passage, names))
    if not (names := [name for name in names if _could_matter(source, name)]):
        return
    roles = {name: _likely_role(source, name) for name in names}
    names.sort(key=lambda name: (not is_passage(name), roles[name] == "passage"))
    first = next((name for name in names if name.isprintable()), "COLUMN")
    role = roles.get(first, "passage")
    joined = list(source.roles.values()).count("text") > 1
    if role == "passage" and (joined or TELLING.search(first) or WRONG.fullmatch(squash(first))):
        first = "COLUMN"
    example = ReadOptions(columns={role: [first.removeprefix("given_")]})
    notice(
        f"{source.name}: kept the column(s) {listing(names, COLUMNS)} without using them. If one "
        f"holds a passage, options or the answer, give it that role, as in {example.flags()}, or "
        "put it in the prompt with --template."
    )


def report_spelled_out(source: Source) -> None:
    """Log a notice if a column of text spells out objects, as a CSV file of nested data does."""
    for role in ("text", "response", "answer"):
        if all(map(_spells_objects, source.cells(role))):
            notice(
                f"{source.name}: each {role} spells out a list or an object, and is used as it is "
                f"written. To use one part, give a dotted name, as in --columns {role}=COLUMN.KEY, "
                "or save the data as JSON Lines."
            )


def _spells_objects(cell: Any) -> bool:
    inner = unpacked(cell) if isinstance(cell, str) else None
    return isinstance(inner, list | dict) and bool(_texts(inner))


def _could_matter(source: Source, name: str) -> bool:
    texts = [(text, fields) for _, fields in source.records for text in _texts(fields.get(name))]
    if is_descriptive(name):
        return any(is_prose(text, words=7) for text, _ in texts)
    if not texts:  # Single numbers matter only if they could be the answer.
        known = source.records[0].fields
        if holds_lists(source, name) or ("answer" in known and _is_rival(name)):
            return True
        return "answer" not in known and ("options" in known or bool(ANSWER_LIKE.search(name)))
    # A short text, such as an answer, may stand in the prompt by chance.
    return squash(name) in ROLES or not all(
        is_prose(text) and text.strip() in str(fields.get("text")) for text, fields in texts
    )


def _is_rival(name: str) -> bool:
    """Return whether a name says that its column holds the correct answer, and not a model's."""
    return squash(name) in OTHER_ANSWERS and bool(re.search("final|gold|truth|expected", name))


def _texts(cell: Any) -> list[str]:
    """Return the texts inside a cell. In a mapping of scores, they are its keys."""
    texts = [leaf for leaf in leaves(cell) if isinstance(leaf, str)]
    return texts or (list(cell) if isinstance(cell, dict) else [])


def _likely_role(source: Source, name: str) -> str:
    known = source.records[0].fields
    if WRONG.fullmatch(squash(name)):
        return "wrong" if "answer" in known and "options" not in known else "passage"
    if _is_rival(name):
        return "answer"
    if REPLY_LIKE.search(name) and "response" not in known:
        return "response"
    if THOUGHT_LIKE.search(name) and "response" in known and "response_reasoning" not in known:
        return "response_reasoning"
    if holds_lists(source, name) and "options" not in known and not is_passage(name):
        return "options"
    short = not any(is_prose(leaf) for leaf in leaves(source.cells(name)))
    if "answer" not in known and (ANSWER_LIKE.search(name) or short):
        return "answer"
    return "system" if "messages" in known else "passage"
