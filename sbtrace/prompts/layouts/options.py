"""Find the options of multiple-choice questions, in whichever shape a file keeps them."""

import re
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_name, as_text, as_word, leaves, unpacked
from sbtrace.prompts.columns import OTHER_ANSWERS, WRONG, roles_among
from sbtrace.prompts.records import Source, Unclear, filled_cells, has, lacks
from store import InputError
from store.readers.records import is_blank, listing, notice, squash

# Bare letters stop at J, so that columns such as `n` or `x` are not taken for options.
LETTERED = re.compile(r"(?:option|choice|answer)([a-z]|\d+)|([a-j])")
NUMBERED = re.compile(r"(?:opt?|sol|ans|ending|candidate|alternative|mcanswer)([a-j]|\d+)")
LISTS = re.compile(
    r"endings|candidates|alternatives|opts|\w+(choices|options)|multiplechoicetargets"
)

Scored = list[tuple[Any, Any]]  # Each option's text, with its score.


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
            f"{source.name}: the role wrong in `columns=` needs a column for the answer, and none "
            "for the options. Add answer=COLUMN there, or drop that role."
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


def scored_options(source: Source) -> Source:
    """Take the options and the answer from a column such as `target_scores` or `mc1_targets`."""
    if not lacks(source, "answer") or "options" in source.settled - set(source.names()):
        return source
    if not (found := _scored_columns(source)):
        return source

    def rank(name: str) -> tuple[int, bool]:
        """Prefer a column with one correct option, and TruthfulQA's usual task among those."""
        return sum(_right(row) is None for row in found[name] if row), "1" not in name

    column = min(found, key=rank)
    pairs = list(zip(source.records, found[column], strict=True))
    own_name = source.column_for(column)
    if broken := [record.origin for record, row in pairs if not row]:
        raise InputError(f"{broken[0]}: {own_name!r} must give each option a score from 0 to 1.")
    kept = [(record, row) for record, row in pairs if _right(row) is not None]
    if odd := [record.origin for record, row in pairs if _right(row) is None]:
        problem = f"{len(odd)} question(s) do not have exactly one correct option"
        if len(odd) >= len(kept):
            raise Unclear(f"{odd[0]}: {problem}. Give questions that have one.", "options")
        notice(f"{source.name}: {problem}, and are left out. The first is {odd[0]}.")
    gaps = any(type(cell) is dict and None in cell.values() for cell in source.cells(column))
    notice(
        f"{source.name}: read the options from {own_name!r}, with the one that is scored 1 as the "
        f"correct answer.{' Options with no score are left out.' if gaps else ''}"
    )
    source = replace(source, records=[record for record, _ in kept], order="scored")
    source = source.recast("options", ([text for text, _ in row] for _, row in kept), [column])
    return source.recast("answer", (_right(row) for _, row in kept))


def _scored_columns(source: Source) -> dict[str, list[Scored]]:
    """Return the columns that hold scored options in at least half of the records."""
    found = {}
    for name in ["options"] if has(source, "options") else source.names():
        if re.search("target|choice|option|answer", squash(name)):
            rows = list(map(_scores, source.cells(name)))
            # Two options that are always labelled 0 and 1 are merely numbered.
            numbered = name == "options" and all(
                [as_word(score) for _, score in row] == ["0", "1"] for row in rows
            )
            if 2 * sum(map(bool, rows)) >= len(rows) and not numbered:
                found[name] = rows
    return found


def _scores(cell: Any) -> Scored:
    """Return each option with its score, or nothing if the cell does not hold scored options."""
    cell, pairs = unpacked(cell), []
    if isinstance(cell, dict) and len(cell) == 2 and all(type(v) is list for v in cell.values()):
        texts, scores = sorted(cell.values(), key=lambda values: sum(map(_likeness, values)))
        pairs = list(zip(texts, scores, strict=True)) if len(texts) == len(scores) else []
    elif isinstance(cell, dict):
        # Parquet gives every row every key, so the options of other questions have no score.
        pairs = [(text, score) for text, score in cell.items() if score is not None]
    elif isinstance(cell, list) and all(isinstance(one, dict) and len(one) == 2 for one in cell):
        pairs = [(*sorted(one.values(), key=_likeness),) for one in cell]
    if len(pairs) < 2 or not all(type(text) is str and _likeness(score) for text, score in pairs):
        return []
    # A mapping such as {"A": 0, "B": 1} gives lettered options, and not scores.
    lettered = [text.lower() for text, _ in pairs] == list(ascii_lowercase[: len(pairs)])
    return [] if lettered else pairs


def _likeness(value: Any) -> int:
    """Return 2 for a score, 1 for a score that is written as text, and 0 for anything else."""
    if isinstance(value, int | float):
        return 2 * (0 <= value <= 1)
    return int(as_word(value) in ("0", "1"))


def _right(pairs: Scored) -> str | None:
    return marked_letter([score for _, score in pairs])


def marked_letter(scores: list[Any]) -> str | None:
    """Return the letter of the only option that is scored 1, or None if there is no such one."""
    right = [n for n, score in enumerate(scores) if TRUTHS.get(as_word(score))]
    # More than 26 options are refused later, whichever of them is correct.
    return ascii_uppercase[min(right[0], 25)] if len(right) == 1 else None
