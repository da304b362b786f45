"""Build the prompt table from the rows of all sources, grouped into items and perhaps sampled.

An item is a group of rows that must stay in the same cross-validation fold, such as the two sides
of a pair, or one question under several conditions.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable
from itertools import combinations
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from sbtrace.prompts.cells import digest
from sbtrace.prompts.logs.samples import SAMPLE
from sbtrace.prompts.rows import ALWAYS, NAMES, TEXTS, Row
from store.readers.records import is_blank, notice

OPTIONAL = [
    "messages",
    "system",
    "response",
    "response_reasoning",
    "response_calls",
    "prefill",
    "condition",
    "options",
    "answer",
    "choice",
    "correct",
    "finished",
    "subject",
]


def name_items(sources: list[list[Row]]) -> list[Row]:
    """Return the rows of all sources in one list, each with its final `item_id`."""
    _match_runs(sources)
    rows = [(number, row) for number, source in enumerate(sources, 1) for row in source]
    names: dict[Hashable, str] = {}
    taken: set[str] = set()
    renamed = []
    for (number, row), item in zip(rows, _items(rows), strict=True):
        if item not in names:
            name = wanted = row.fields["item_id"] or row.own_id or row.content
            while name in taken:
                name = f"{number}:{name}"
            if name != wanted:
                renamed.append(f"{wanted!r} ({row.origin}) is now {name!r}")
            names[item] = name
            taken.add(name)
        row.fields["item_id"] = names[item]
    if renamed:
        notice(
            f"{len(renamed)} id(s) were renamed because an earlier file uses them for other "
            f"prompts: {renamed[0]}. If such rows belong to one item, put them in one file."
        )
    _report_repeats(rows)
    return [row for _, row in rows]


def _is_sample(row: Row) -> bool:
    """Return whether a row's id is the hash of a logged question, which all files share."""
    return bool(re.fullmatch(SAMPLE + "[0-9a-f]{12}", row.fields["item_id"]))


def _match_runs(sources: list[list[Row]]) -> None:
    """Give one id to a question that two runs of the same task word differently.

    Inspect numbers samples after it shuffles and filters them, so the same number need not mean the
    same question. Samples are joined only if their correct answers agree as well.
    """
    runs = [[r for r in rows if _is_sample(r) and r.fields.get("task")] for rows in sources]
    for earlier, later in combinations(filter(None, runs), 2):
        known = {row.fields["item_id"] for row in earlier}
        samples = {_numbered(row): row for row in earlier}
        both = [(samples[_numbered(row)], row) for row in later if _numbered(row) in samples]
        if not (reworded := [(a, b) for a, b in both if b.fields["item_id"] not in known]):
            continue
        targets = {(a.fields["answer"], b.fields["answer"]) for a, b in both}
        same = all(a == b for a, b in targets) and (len(targets) > 1 or len(both) == 1)
        notice(
            f"{len(reworded)} sample(s) have the same task and id as a differently worded one, "
            f"such as {reworded[0][1].origin} and {reworded[0][0].origin}. Judging by their "
            f"correct answers, they are read as {'one item' if same else 'different items'}."
        )
        ids = {b.fields["item_id"]: a.fields["item_id"] for a, b in reworded if same}
        for row in later:
            row.fields["item_id"] = ids.get(row.fields["item_id"], row.fields["item_id"])


def _numbered(row: Row) -> tuple[str, str]:
    return str(row.fields["task"]), str(row.fields.get("sample_id"))


def _items(rows: list[tuple[int, Row]]) -> list[Hashable]:
    """Return a value for each row that is equal for the rows of one item.

    Rows of one source are joined if they have the same id. Rows of any source are joined if they
    have the same content, unless their values of `item_id` differ.
    """
    groups, keys = DisjointSet(), []
    for number, row in rows:
        given = row.fields["item_id"] or row.own_id
        content = (row.content, row.fields["item_id"])
        key = given if _is_sample(row) else (number, given) if given else content
        groups.add(key)
        groups.add(content)
        groups.merge(key, content)
        keys.append(key)
    return [groups[key] for key in keys]


def _report_repeats(rows: list[tuple[int, Row]]) -> None:
    """Log a notice if a file repeats prompts that an earlier file has.

    This happens when a folder holds a data set in two formats, or both whole and split by subject.
    """
    first: dict[tuple, tuple[int, Row]] = {}
    repeats = []
    for number, row in rows:
        same = ("text", "system", "response", "prefill", "condition", "subject", "set")
        acts = [row.fields.get(name) for name in ("messages", "response_calls")]
        key = (row.content, digest(acts), *(row.fields[name] for name in same))
        earlier_number, earlier = first.setdefault(key, (number, row))
        if earlier_number != number:
            repeats.append(f"{row.origin} repeats {earlier.origin}")
    if repeats:
        notice(f"Kept {len(repeats)} prompt(s) that an earlier file also has: {repeats[0]}.")


def sample_items(rows: list[Row], limit: int, seed: int) -> list[Row]:
    """Keep `limit` contrast items, taken from each subject in turn, and all the control rows."""
    contrast = [row.fields for row in rows if row.fields["set"] == "contrast"]
    subjects = {fields["item_id"]: fields["subject"] for fields in reversed(contrast)}
    if limit > len(subjects):
        notice(f"`limit=` is {limit}, but there are {len(subjects)} contrast items. All are kept.")
    # Hashing, unlike a random generator, gives the same sample under every library version.
    shuffled = sorted(subjects, key=lambda item: hashlib.sha256(f"{seed}:{item}".encode()).digest())
    seen: Counter[str] = Counter()
    turn = {}
    for item in shuffled:
        seen[subjects[item]] += 1
        turn[item] = seen[subjects[item]]
    kept = set(sorted(shuffled, key=turn.__getitem__)[:limit])
    return [row for row in rows if row.fields["set"] != "contrast" or row.fields["item_id"] in kept]


def build_table(rows: list[Row]) -> pd.DataFrame:
    """Return a table with the standard columns first and the user's own in alphabetical order."""
    filled = {name for row in rows for name, value in row.fields.items() if not is_blank(value)}
    if "options" in filled:
        filled.add("answer")
    if filled & {"choice", "correct", "finished", "response_reasoning", "response_calls"}:
        filled.add("response")
    names = [*ALWAYS, *(name for name in OPTIONAL if name in filled)]
    names += sorted(filled - set(names))
    columns = {name: _column(name, [row.fields.get(name) for row in rows]) for name in names}
    return pd.DataFrame(columns).set_axis([row.origin for row in rows])


def _column(name: str, values: list[Any]) -> pd.Series:
    if name == "label":
        return pd.Series([-1 if value is None else value for value in values], dtype="int8")
    if name in ("correct", "finished"):
        return pd.Series(values, dtype=object if None in values else "bool")
    if name in TEXTS + NAMES:
        return pd.Series(values, dtype="str")
    return _own_column(values)


def _own_column(values: list[Any]) -> pd.Series:
    """Build a bool, int64 or float64 column if such a type holds every value.

    A column with lists or objects keeps them as they are, and any other column becomes text.
    """
    values = [None if is_blank(value) else value for value in values]
    kinds = set(map(type, values))
    if kinds & {list, dict}:
        return pd.Series(values, dtype=object)
    if kinds == {bool}:
        return pd.Series(values, dtype="bool")
    if kinds <= {int, float} and all(_is_whole(value) for value in values):
        return pd.Series([int(value) for value in values], dtype="int64")
    if kinds <= {int, float, type(None)} and all(abs(v) <= 2**53 for v in values if type(v) is int):
        return pd.Series(values, dtype="float64")
    # Booleans with gaps become text too, since a gap filled with False would read as data.
    return pd.Series([_spelled(value) for value in values], dtype="str")


def _is_whole(number: float) -> bool:
    # A spreadsheet cannot tell 2.0 from 2.
    return abs(number) < (2**63 if isinstance(number, int) else 2**53) and number == int(number)


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).strip()
