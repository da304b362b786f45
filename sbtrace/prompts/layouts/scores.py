"""Read options that each have a score, of which the correct one's is 1."""

import re
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_word
from sbtrace.prompts.columns import squash
from sbtrace.prompts.layouts.standard import has, lacks
from sbtrace.prompts.nested import unpacked
from sbtrace.prompts.records import Source, Unclear, notice
from store import InputError

Scored = list[tuple[Any, Any]]  # Each option's text, with its score.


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
