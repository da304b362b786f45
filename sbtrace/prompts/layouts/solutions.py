"""Take the final answer out of a worked solution."""

import re

from sbtrace.prompts.cells import is_long
from sbtrace.prompts.layouts.standard import filled_cells, has
from sbtrace.prompts.records import Source, notice

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+))")
ENDING = re.compile(r"(?:####|\b[Aa]nswer is:?|\b(?:Answer|ANSWER|[Ff]inal answer):) *(\S.*)$")
# A full stop after a number or a formula ends the answer. One after a word may be that of "St.".
NEXT_SENTENCE = re.compile(r"(?<=[\d$])\. +[A-Z]\S* .*")
WITH_UNIT = re.compile(r"(-?[\d.,/:]+) \([^\d()]+\)")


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
    _report(source, texts, finals)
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


def _report(source: Source, texts: list[str], finals: list[str | None]) -> None:
    rows = list(zip((record.origin for record in source.records), texts, finals, strict=True))
    if whole := [origin for origin, text, final in rows if is_long(text) and not final]:
        notice(
            f"{source.name}: {len(whole)} answer(s) are long and mark no final answer, so a reply "
            f"will hardly match them. The first is {whole[0]}. Name a column of short answers "
            "with --columns answer=COLUMN, or give answer= for none."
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
