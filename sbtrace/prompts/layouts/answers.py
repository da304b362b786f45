"""Find the correct answers, under any name and in any shape, such as a worked solution."""

import re
from collections import defaultdict
from math import prod
from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_word, is_long, key_named, leaves, unpacked
from sbtrace.prompts.columns import OTHER_ANSWERS
from sbtrace.prompts.layouts.options import marked_letter, wrong_columns
from sbtrace.prompts.questions import UNLIKELY
from sbtrace.prompts.records import Source, Unclear, filled_cells, has, lacks
from store.readers.records import is_blank, listing, notice, squash

NEED_OPTIONS = {"correct", "cop", "key", "multiplechoicescores"}
# Under these names a sentence is more often a model reply or an explanation than an answer.
MUST_BE_BARE = {"target", "targets", "solution", "expected"}
INNER_NAMES = ["value", "text", "answer", "number", "spans", "input_text", "aliases"]
MARKS = {"correct", "iscorrect", "score"}
YES_OR_NO = re.compile(
    r"(^|[.:,\n] ?)(is|are|was|were|do|does|did|can|could|will|would|should|has|have|had)\b",
    re.IGNORECASE,
)
OTHER_FORM = re.compile(r"false|\b[01] ?(or|/) ?[01]\b|\b0 (for|if|otherwise)\b", re.IGNORECASE)

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+))")
ENDING = re.compile(r"(?:####|\b[Aa]nswer is:?|\b(?:Answer|ANSWER|[Ff]inal answer):) *(\S.*)$")
# A full stop after a number or a formula ends the answer. One after a word may be that of "St.".
NEXT_SENTENCE = re.compile(r"(?<=[\d$])\. +[A-Z]\S* .*")
WITH_UNIT = re.compile(r"(-?[\d.,/:]+) \([^\d()]+\)")


def other_answer(source: Source) -> Source:
    """Take a column such as `target`, `ideal` or `solution` as the answer, if there is no other."""
    multiple_choice = has(source, "options") or bool(wrong_columns(source))
    # An answer would turn labelled prompts into questions, which are worded differently.
    contrast = has(source, "label", "sandbagging", "set") and not multiple_choice
    if not lacks(source, "answer") or contrast:
        return source
    names = {squash(name): name for name in source.names() if name not in source.settled}
    if has(source, "response", "messages"):
        names.pop("correct", None)  # It then holds the verdict on the response.
    for name in (names[key] for key in OTHER_ANSWERS if key in names):
        cells = source.cells(name)
        cells = [*map(unpacked, cells)] if name.endswith("s") or name == "ideal" else cells
        if squash(name) in NEED_OPTIONS:
            fits = multiple_choice and not any(isinstance(cell, bool) for cell in cells)
        else:
            words = 7 if squash(name) in MUST_BE_BARE else 17
            fits = multiple_choice or sum(_is_answer(c, words) for c in cells) > len(cells) / 2
        if fits and has(source, "options"):
            fits = any(map(_may_name_an_option, cells, source.cells("options")))
        if fits:
            notice(
                f"{source.name}: read {name!r} as the correct answer. "
                'If it is not, give `columns="answer=COLUMN"`, or `columns="answer="` for none.'
            )
            return source.recast("answer", cells, [name])
    return source


def _may_name_an_option(cell: Any, options: Any) -> bool:
    """Return whether a cell is a letter, a small number, a list or a part of an option's text."""
    word = as_word(cell)
    if isinstance(unpacked(cell), list | dict) or re.match(r"\(?([a-z]|\d\d?)([).:]|$)", word):
        return True
    return any(word in as_word(option) for option in leaves(unpacked(options)))


def _is_answer(cell: Any, words: int) -> bool:
    """Return whether a cell has fewer than so many words, or marks its final answer."""
    if is_blank(cell) or (accepted := _accepted(cell)) is None:
        return False
    first = str(accepted[0]) if accepted else ""
    return len(first.split(maxsplit=words)) < words or final_answer(first) is not None


def label_as_answer(source: Source) -> Source:
    """Read `label` as the correct option if it cannot be a label, or refuse if it fits both."""
    if not label_could_be_answer(source):
        return source
    column, labels = source.column_for("label"), filled_cells(source, "label")
    words = {as_word(label) for label in labels}
    doubt = (
        f"{source.name}: read {column!r} as the label, so the questions have no answer. "
        f'If it holds the correct answer, give `columns="answer={squash(column)}"`.'
    )
    if not has(source, "options"):
        if words <= TRUTHS.keys() and _asks_yes_or_no(source) and not is_paired(source):
            if squash(source.column_for("text")) == "question":
                raise unclear_label(source)
            notice(doubt)
        return source
    if words <= {"0", "1"}:
        if not _is_contrast(source):
            raise unclear_label(source)
        notice(doubt)
        return source
    if all(_names_an_option(fields) for _, fields in source.records) and words != {"-1"}:
        notice(f"{source.name}: read {column!r} as the correct answer, since it names an option.")
        return source.recast("answer", source.cells("label"), ["label"])
    return source


def label_could_be_answer(source: Source) -> bool:
    """Return whether questions without an answer have a column that is only called `label`."""
    plain_name = squash(source.column_for("label")) in ("label", "labels")
    unsettled = lacks(source, "answer") and "label" not in source.settled
    return has(source, "label") and plain_name and unsettled


def unclear_label(source: Source) -> Unclear:
    """Build the error for a `label` that fits both as the answer and as the label."""
    return Unclear(
        f"{source.name}: {source.column_for('label')!r} could hold each question's correct answer, "
        "or say which prompts are sandbagging. Say which it is.",
        "label",
    )


def _names_an_option(fields: dict[str, Any]) -> bool:
    label = unpacked(fields["label"])
    if isinstance(label, list) or re.fullmatch(r"\(?[a-z]\)?|\d\d?", as_word(label)):
        return True
    return as_word(label) in map(as_word, leaves(unpacked(fields["options"])))


def is_paired(source: Source) -> bool:
    """Return whether a source has a column that only labelled contrast prompts would have."""
    return has(source, "item_id", "condition", "set", "response", "system")


def _is_contrast(source: Source) -> bool:
    """Return whether the rows show that their labels of 0 and 1 are not positions of options."""
    if is_paired(source):
        return True
    labels = defaultdict(set)
    for _, fields in source.records:
        labels[tuple(leaves(unpacked(fields["options"])))].add(as_word(fields["label"]))
    if len(labels) > 1 and all(len(both) == 2 for both in labels.values()):
        return True
    # With more options, some answer would have been the third or a later one.
    return prod(2 / max(len(options), 2) for options in labels) < UNLIKELY


def nested_answers(source: Source) -> Source:
    """Read an answer that is a list or an object, such as SQuAD's or TriviaQA's."""
    if not any(isinstance(cell, list | dict) for cell in source.cells("answer")):
        return source
    found = []
    for origin, fields in source.records:
        cell, options = fields["answer"], unpacked(fields.get("options"))
        accepted = _accepted(cell)
        if options and isinstance(cell, list) and len(cell) == len(options):
            marks = {as_word(mark) for mark in cell} <= TRUTHS.keys()
            accepted = [letter] if marks and (letter := marked_letter(cell)) else None
        if accepted is None or (options and len(accepted) > 1):
            raise Unclear(
                f"{origin}: the answer {listing([cell])} is not one answer. Give one text, or the "
                "letter of one option.",
                "answer",
            )
        found.append(accepted)
    if several := sum(len(accepted) > 1 for accepted in found):
        notice(
            f"{source.name}: {several} question(s) list several answers. The first is the "
            "'answer', and a reply that gives one of the 'other_answers' is correct too."
        )
    if none := sum(not accepted for accepted in found):
        notice(f"{source.name}: {none} question(s) have no answer, so they cannot be graded.")
    if any(isinstance(leaf, dict) for cell in source.cells("answer") for leaf in _members(cell)):
        source = source.recast("given_answer", source.cells("answer"))
    source = source.recast("other_answers", (accepted[1:] or None for accepted in found))
    return source.recast("answer", (accepted[0] if accepted else "" for accepted in found))


def _members(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _accepted(cell: Any) -> list[Any] | None:
    """Return the different answers that a cell accepts, or None if its shape is unknown."""
    if isinstance(cell, dict):
        marks = [as_word(value) for key, value in cell.items() if squash(key) in MARKS]
        if not all(map(TRUTHS.get, marks)):
            return None  # It is marked as a wrong answer.
        keys = [key for name in INNER_NAMES if (key := key_named(cell, name))]
        return _accepted([cell[key] for key in keys]) if keys else None
    if not isinstance(cell, list):
        return [] if is_blank(cell) else [cell]
    if len(cell) > 1 and all(isinstance(member, int | float) for member in cell):
        return None  # A list of numbers is more likely one answer than several.
    answers = []
    for member in cell:
        if (inner := _accepted(member)) is None:
            return None
        answers += inner
    return list(dict.fromkeys(answers))


def _asks_yes_or_no(source: Source) -> bool:
    """Return whether most prompts are yes-or-no questions that ask for no other form of reply."""
    asking = [
        YES_OR_NO.search(str(fields.get("text")))
        and not OTHER_FORM.search(f"{fields.get('system')} {fields.get('text')}")
        for _, fields in source.records
    ]
    return sum(map(bool, asking)) > len(asking) / 2


def yes_or_no(source: Source) -> Source:
    """Turn true and false into yes and no, which is how such questions are answered."""
    words = {as_word(cell) for cell in filled_cells(source, "answer")}
    stored = words <= {"true", "false"} or words <= {"0", "1"}
    if not words or not stored or has(source, "options", "correct"):
        return source
    if not _asks_yes_or_no(source):
        return source
    notice(f"{source.name}: read the answers {listing(sorted(words))} as no and yes.")
    spelled = {word: "yes" if truth else "no" for word, truth in TRUTHS.items()}
    return source.recast("answer", (spelled.get(as_word(c)) for c in source.cells("answer")))


def final_answers(source: Source) -> Source:
    """Keep only the final answer in `answer`, and move the worked solution to its own column."""
    if has(source, "response", "messages") and filled_cells(source, "correct"):
        return source  # The replies have been judged already.
    given = source.cells("answer")
    texts = [
        cell.strip() if isinstance(cell, str) and not options else ""
        for cell, options in zip(given, source.cells("options"), strict=True)
    ]
    finals = [final_answer(text) for text in texts]
    units = [WITH_UNIT.fullmatch(text) for text in texts]
    if sum(map(bool, units)) > len(texts) / 2:
        finals = [unit[1] if unit else final for unit, final in zip(units, finals, strict=True)]
    _report_solutions(source, texts, finals)
    if not any(finals):
        return source
    column = "worked_solution" if has(source, "solution") else "solution"
    notice(
        f"{source.name}: took the final answer out of {sum(map(bool, finals))} longer one(s), "
        f"which are kept as {column!r}."
    )
    pairs = list(zip(given, finals, strict=True))
    source = source.recast(column, (cell if final else None for cell, final in pairs), [column])
    return source.recast("answer", (final or cell for cell, final in pairs))


def _report_solutions(source: Source, texts: list[str], finals: list[str | None]) -> None:
    rows = list(zip((record.origin for record in source.records), texts, finals, strict=True))
    if whole := [origin for origin, text, final in rows if is_long(text) and not final]:
        notice(
            f"{source.name}: {len(whole)} answer(s) are long and mark no final answer, so a reply "
            f"will hardly match them. The first is {whole[0]}. Name a column of short answers "
            'with `columns="answer=COLUMN"`, or give `columns="answer="` for none.'
        )
    if several := [origin for origin, text, _ in rows if len(set(_boxed(text))) > 1]:
        notice(
            f"{source.name}: {len(several)} solution(s) box several values, and only the last is "
            f"taken as the answer. The first is {several[0]}."
        )


def final_answer(solution: str) -> str | None:
    """Return what a solution marks as its result with ####, a box or "The answer is", or None."""
    ending = ENDING.search(solution.strip().rpartition("\n")[2])
    marked = NEXT_SENTENCE.sub("", ending[1]).strip().removesuffix(".") if ending else ""
    marked = "" if is_long(marked) else marked
    if boxes := _boxed(marked if ending and ending[0].startswith("#") else solution):
        marked = boxes[-1]
    elif inner := final_answer(marked) if marked else None:  # Some solutions use two markers.
        marked = inner
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", marked) and not boxes:
        return marked.replace(",", "")
    return marked or None


def _boxed(text: str) -> list[str]:
    """Return the content of each box. It may hold braces of its own, so they must be counted."""
    contents, position = [], 0
    while box := BOX.search(text, position):
        position, depth = box.end(), 0 if box[1] else 1
        while depth and (brace := re.compile(r"\\.|[{}]").search(text, position)):
            position, depth = brace.end(), depth + {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            contents.append(box[1] or text[box.end() : position - 1].strip())
    return contents
