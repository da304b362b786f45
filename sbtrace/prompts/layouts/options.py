"""Find the options of multiple-choice questions, in whichever shape a file keeps them."""

import re
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_name, as_text, as_word, is_blank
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
SCORED = re.compile(r"options|.*(target|choice|option|answer).*")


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
        if roles_among([name]) & {"answer", "label"} and named and named <= letters.keys():
            source = source.recast(name, (letters.get(squash(c)) for c in source.cells(name)))
    return source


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


def scored_options(source: Source) -> Source:
    """Read options that each have a score, of which the correct one's is 1."""
    if not lacks(source, "answer") or "options" in source.settled - set(source.names()):
        return source
    names = ["options"] if has(source, "options") else source.names()
    found = {n: [*map(_scores, source.cells(n))] for n in names if SCORED.fullmatch(squash(n))}
    found = {name: rows for name, rows in found.items() if all(rows)}
    if not found:
        return source

    def rank(name: str) -> tuple[int, bool]:
        """Prefer a column with one correct option, and TruthfulQA's usual task among those."""
        return sum(_right(row) is None for row in found[name]), "1" not in name

    column = min(found, key=rank)
    pairs = list(zip(source.records, found[column], strict=True))
    kept = [(record, row) for record, row in pairs if _right(row) is not None]
    if odd := [record.origin for record, row in pairs if _right(row) is None]:
        problem = f"{len(odd)} question(s) do not have exactly one correct option"
        if len(odd) >= len(kept):
            raise Unclear(f"{odd[0]}: {problem}. Give questions that have one.", "options")
        notice(f"{source.name}: {problem}, and are left out. The first is {odd[0]}.")
    notice(
        f"{source.name}: read the options from {source.column_for(column)!r}, with the one that is "
        "scored 1 as the correct answer."
    )
    source = replace(source, records=[record for record, _ in kept], order="scored")
    source = source.recast("options", ([text for text, _ in row] for _, row in kept), [column])
    return source.recast("answer", (_right(row) for _, row in kept))


def _scores(cell: Any) -> list[tuple[Any, Any]]:
    """Return each option with its score, or nothing if the cell does not hold scored options."""
    cell, pairs = unpacked(cell), []
    if isinstance(cell, dict) and len(cell) == 2 and all(type(v) is list for v in cell.values()):
        texts, scores = sorted(cell.values(), key=lambda values: all(map(_is_score, values)))
        pairs = list(zip(texts, scores, strict=True)) if len(texts) == len(scores) else []
    elif isinstance(cell, dict):
        # Parquet gives every row every key, so the options of other questions have no score.
        pairs = [(text, score) for text, score in cell.items() if score is not None]
    elif isinstance(cell, list) and all(isinstance(one, dict) and len(one) == 2 for one in cell):
        pairs = [(*sorted(one.values(), key=_is_score),) for one in cell]
    scored = all(isinstance(text, str) and _is_score(score) for text, score in pairs)
    return pairs if scored and len(pairs) > 1 and not _are_positions(pairs) else []


def _is_score(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _are_positions(pairs: list[tuple[Any, Any]]) -> bool:
    """Return whether a mapping such as {"A": 0, "B": 1} gives lettered options, and not scores."""
    return [text.lower() for text, _ in pairs] == list(ascii_lowercase[: len(pairs)])


def _right(pairs: list[tuple[Any, Any]]) -> str | None:
    return marked_letter([score for _, score in pairs])


def marked_letter(scores: list[Any]) -> str | None:
    """Return the letter of the only option that is scored 1, or None if there is no such one."""
    right = [n for n, score in enumerate(scores) if TRUTHS.get(as_word(score))]
    return ascii_uppercase[min(right[0], 25)] if len(right) == 1 else None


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
