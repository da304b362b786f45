"""Find the options of multiple-choice questions, in whichever shape a file keeps them."""

import re
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import as_name, as_text, as_word, is_blank
from sbtrace.prompts.columns import OTHER_ANSWERS, WRONG, roles_among, squash
from sbtrace.prompts.layouts.standard import filled_cells, has, lacks
from sbtrace.prompts.nested import leaves, unpacked
from sbtrace.prompts.records import Source, Unclear, listing, notice
from store import InputError

# Bare letters stop at J, so that columns such as `n` or `x` are not taken for options.
LETTERED = re.compile(r"(?:option|choice|answer)([a-z]|\d+)|([a-j])")
NUMBERED = re.compile(r"(?:opt?|sol|ans|ending|candidate|alternative|mcanswer)([a-j]|\d+)")
LISTS = re.compile(
    r"endings|candidates|alternatives|opts|\w+(choices|options)|multiplechoicetargets"
)


def gathered(cells: list[Any]) -> list[Any] | None:
    """Return one record's cells as a list, without the blank ones at its end."""
    while cells and is_blank(cells[-1]):
        cells.pop()
    return cells or None


def name_by_letter(source: Source, columns: list[str]) -> Source:
    """Turn answers that name an option's column, such as "choice2", into letters."""
    letters = {squash(name): letter for name, letter in zip(columns, ascii_uppercase, strict=False)}
    if any(len(name) == 1 for name in letters):
        return source
    for name in source.names():
        named = {squash(cell) for cell in filled_cells(source, name)}
        if _could_be_answer(name) and named and named <= letters.keys():
            source = source.recast(name, (letters.get(squash(c)) for c in source.cells(name)))
    return source


def _could_be_answer(name: str) -> bool:
    return bool(roles_among([name]) & {"answer", "label"}) or squash(name) in OTHER_ANSWERS


def _gather(source: Source, columns: list[str]) -> Source:
    options = (gathered([fields.get(name) for name in columns]) for _, fields in source.records)
    return name_by_letter(source.recast("options", options, columns), columns)


def _numbered(names: list[str], pattern: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Return the columns that fit a pattern in order, and the letter or number of each."""
    found = [
        (m[m.lastindex or 0], name) for name in names if (m := pattern.fullmatch(squash(name)))
    ]
    found.sort(key=lambda pair: (len(pair[0]), pair[0]))
    return [name for _, name in found], [mark for mark, _ in found]


def _is_run(marks: list[str]) -> bool:
    runs = (list(ascii_lowercase), [*map(str, range(99))], [*map(str, range(1, 99))])
    return len(marks) > 1 and any(marks == run[: len(marks)] for run in runs)


def lettered_columns(source: Source) -> Source:
    """Gather columns such as `A`, `B`, or `option_a`, or `choice 1` into one list of options."""
    names = source.names()
    if "options" in roles_among(names):
        return source
    columns, marks = _numbered(names, LETTERED)
    if _is_run(marks):
        return _gather(source, columns)
    if len(marks) > 1 and ("answer" in roles_among(names) or {"a", "b"} <= set(marks)):
        raise Unclear(
            f"{source.name}: the columns {listing(columns)} look like options, but are not one "
            "unbroken run. Name the options A, B, C, ... and give the other columns longer names.",
            "options",
        )
    return source


def other_options(source: Source) -> Source:
    """Take a list such as `endings`, or columns such as `sol1` and `sol2`, as the options."""
    names = source.names()
    answered = has(source, "answer") or any(squash(name) in OTHER_ANSWERS for name in names)
    # Beside a finished prompt, `label` is the user's own label and such columns are only notes.
    labelled = has(source, "label") and squash(source.column_for("text")) not in ("text", "prompt")
    if not lacks(source, "options") or not (answered or labelled):
        return source
    columns, marks = _numbered(names, NUMBERED)
    lists = [name for name in names if LISTS.fullmatch(squash(name)) and holds_lists(source, name)]
    if len(lists) == 1:
        notice(f"{source.name}: read {listing(lists)} as the options.")
        return source.recast("options", source.cells(lists[0]), lists)
    if _is_run(marks):
        notice(f"{source.name}: read {listing(columns)} as the options.")
        return _gather(source, columns)
    return source


def answers_as_options(source: Source) -> Source:
    """Take a list of `answers` as the options, if another column gives a position in it."""
    names = source.names()
    lists = [name for name in names if squash(name) in ("answers", "possibleanswers")]
    if not lists or not lacks(source, "options"):
        return source
    cells = [unpacked(cell) for cell in source.cells(lists[0])]
    lettered = all(isinstance(cell, dict) and _is_run(sorted(map(squash, cell))) for cell in cells)
    if not lettered and not holds_lists(source, lists[0]):
        return source
    rows = [[*map(as_word, leaves(cell))] for cell in cells]
    if not any(_picks(source, name, rows) for name in filter(_could_be_answer, names)):
        return source
    notice(f"{source.name}: read {lists[0]!r} as the options.")
    return source.recast("options", source.cells(lists[0]), lists[:1])


def _picks(source: Source, name: str, rows: list[list[str]]) -> bool:
    """Return whether a column holds, in every row, the letter or number of one of its texts."""
    pairs = list(zip(map(as_word, source.cells(name)), rows, strict=True))
    if name in ("label", "correct") and {word for word, _ in pairs} <= {"0", "1"}:
        return False  # These may be labels or verdicts.
    if all(word in texts for word, texts in pairs):
        return False  # The texts are spellings of one answer, such as "2" and "two".
    sizes = [(word, len(texts)) for word, texts in pairs]
    return all(n > 1 and w in [*ascii_lowercase[:n], *map(str, range(n + 1))] for w, n in sizes)


def holds_lists(source: Source, name: str) -> bool:
    """Return whether a column holds lists of plain values that could be options."""
    cells = [unpacked(cell) for cell in filled_cells(source, name)]
    flat = all(isinstance(cell, list) and cell == list(leaves(cell)) for cell in cells)
    return flat and any(len(cell) > 1 for cell in cells)


def options_in_one_text(source: Source) -> Source:
    """Split options that are written out in one text, as in "a ) 12 , b ) 15 , c ) 18"."""
    if not any(isinstance(cell, str) for cell in source.cells("options")):
        return source
    return source.recast("options", map(_split, source.cells("options")))


def _split(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    for gap in ("\n", "[,;]", " "):
        first, *parts = re.split(rf"(?:^|{gap}) ?\(?([A-Za-z]) ?[).:]", cell.strip())
        if not first and _is_run([mark.lower() for mark in parts[::2]]):
            return [option.strip() for option in parts[1::2]]
    return cell


def wrong_columns(source: Source) -> list[str]:
    """Return the columns of wrong options, if they give some question at least two."""
    if "wrong" in source.settled:
        return ["wrong"] if has(source, "wrong") else []
    names = [name for name in source.names() if WRONG.fullmatch(squash(name))]
    # A plural name over plain text holds several answers, with no telling where each one ends.
    names = [name for name in names if not name.endswith("s") or holds_lists(source, name)]
    return names if len(names) > 1 or any(holds_lists(source, name) for name in names) else []


def right_and_wrong(source: Source) -> Source:
    """Join the correct answer and the wrong ones into one list of options, to be shuffled later."""
    columns = wrong_columns(source)
    usable = lacks(source, "options") and has(source, "answer")
    if columns and not usable and "wrong" in source.settled:
        raise InputError(
            f"{source.name}: --columns wrong=... needs a column for the answer, and none for the "
            "options. Add answer=COLUMN, or drop wrong=."
        )
    if not columns or not usable:
        return source
    options, repeats = [], []
    for origin, fields in source.records:
        cells = [fields["answer"], *leaves([unpacked(fields[name]) for name in columns])]
        # Padding on the correct option alone would give it away.
        right, *wrong = (as_name(cell, "an option", origin) for cell in cells)
        if not as_text(right, "answer", origin):
            raise InputError(f"{origin}: the correct answer is blank. Fill it in.")
        repeats += [origin] if right in wrong else []
        options.append([right, *(text for text in wrong if text != right)])
    if repeats:
        notice(
            f"{source.name}: left out a wrong option that repeats the correct one in "
            f"{len(repeats)} question(s). The first is {repeats[0]}."
        )
    source = replace(source, order="none").recast("options", options, columns)
    return source.recast("answer", ["A"] * len(options))
