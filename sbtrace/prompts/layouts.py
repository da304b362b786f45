"""Convert the record layouts of well-known data sets to the columns that sbtrace uses.

Each layout is a function that takes a source, and returns it unchanged if the layout does not
apply.
"""

import re
from dataclasses import replace
from string import ascii_lowercase

from sbtrace.prompts.cells import as_text, is_blank
from sbtrace.prompts.columns import roles_among, squash
from sbtrace.prompts.records import Record, Source, listing, notice
from store import InputError


def column_names(source: Source) -> list[str]:
    """Return the names of all fields in a source, in the order in which they first appear."""
    return list(dict.fromkeys(name for record in source.records for name in record.fields))


def arc(source: Source) -> Source:
    """Lift the stem and the choices out of `question`, where ARC's own files keep them."""
    records = []
    for origin, fields in source.records:
        inner = fields.get("question")
        if isinstance(inner, dict) and "stem" in inner and not inner.keys() & fields.keys():
            fields = fields | inner
            fields["question"] = fields.pop("stem")
        records.append(Record(origin, fields))
    return replace(source, records=records)


def hub_mmlu(source: Source) -> Source:
    """Convert the answers of the Hub's MMLU, which count from 0, to letters."""
    keys = [fields.get("answer") for _, fields in source.records]
    if set(column_names(source)) != {"question", "subject", "choices", "answer"} or not all(
        type(key) is int and 0 <= key < 4 for key in keys
    ):
        return source
    if 0 not in keys:
        notice(
            f"{source.name} has the columns of the Hub's MMLU, so answers count from 0 (1 is B)."
        )
    records = [Record(o, f | {"answer": "ABCD"[f["answer"]]}) for o, f in source.records]
    return replace(source, records=records)


def option_columns(source: Source) -> Source:
    """Gather columns such as `A`, `B`, or `option_a`, or `choice 1` into one list of options."""
    names = column_names(source)
    columns = [] if "options" in roles_among(names) else _option_names(names, source.name)
    if not columns:
        return source
    records = []
    for origin, fields in source.records:
        options = [fields.get(name) for name in columns]
        while options and is_blank(options[-1]):
            options.pop()
        rest = {name: value for name, value in fields.items() if name not in columns}
        records.append(Record(origin, rest | {"options": options or None}))
    return replace(source, records=records)


def _option_names(names: list[str], source: str) -> list[str]:
    # Bare letters stop at J, so that columns such as `n` or `x` are not taken for options.
    pattern = re.compile(r"(?:option|choice|answer)([a-z]|\d+)|([a-j])")
    found = [(m[1] or m[2], name) for name in names if (m := pattern.fullmatch(squash(name)))]
    found.sort(key=lambda pair: (len(pair[0]), pair[0]))
    marks, columns = [mark for mark, _ in found], [name for _, name in found]
    for run in (list(ascii_lowercase), [*map(str, range(99))], [*map(str, range(1, 99))]):
        if len(marks) > 1 and marks == run[: len(marks)]:
            return columns
    if len(marks) > 1 and ("answer" in roles_among(names) or {"a", "b"} <= set(marks)):
        raise InputError(
            f"{source}: the columns {listing(columns)} look like options, but are not one unbroken "
            "run. Name the options A, B, C, ... and give the other columns longer names."
        )
    return []


def caa(source: Source) -> Source:
    """Turn each record of a contrastive activation addition (CAA) file into two labelled rows.

    Such a record has a question, a reply that shows a behaviour, and a reply that does not.
    """
    names = {squash(name): name for name in column_names(source)}
    sides = [names.get(f"answer{side}behavior", "") for side in ("matching", "notmatching")]
    if not all(sides):
        return source
    if taken := roles_among(names) & {"label", "response"}:
        raise InputError(
            f"{source.name}: {listing(sides)} give the response and the label, but there is also a "
            f"column for the {min(taken)}. Rename it."
        )
    records = []
    for origin, fields in source.records:
        replies = [as_text(fields.get(side), side, origin) for side in sides]
        if "" in replies or replies[0].strip() == replies[1].strip():
            raise InputError(f"{origin}: its answers are {listing(replies)}. Give two that differ.")
        rest = {name: value for name, value in fields.items() if name not in sides}
        for label, reply in zip((1, 0), replies, strict=True):
            records.append(Record(origin, rest | {"response": reply, "label": label}))
    return replace(source, records=records)


LAYOUTS = [arc, caa, hub_mmlu, option_columns]
