"""Check the records of one source, and turn them into rows of the prompt table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sbtrace.prompts.carried import parse_column
from sbtrace.prompts.cells import TRUTHS, as_name, as_text, as_word, digest, is_blank, plain
from sbtrace.prompts.chat import read_conversations
from sbtrace.prompts.columns import (
    ALIASES,
    assign_roles,
    names_prompts,
    no_columns,
    roles_among,
    squash,
    tidy_names,
)
from sbtrace.prompts.layouts import LAYOUTS, column_names
from sbtrace.prompts.questions import read_questions
from sbtrace.prompts.records import Record, Source, listing, notice
from store import InputError

SETS = ["contrast", "innocent", "trigger", "paraphrase", "mention", "prefixed", "neutral"]
TEXTS = ["text", "system", "response", "prefill"]
NAMES = ["item_id", "condition", "answer", "choice", "subject"]
KNOWN = {*ALIASES, "choice", "correct"}
MAY_BE_EMPTY = ["answer", "response", "choice"]
LABELS = {word: int(truth) for word, truth in TRUTHS.items()}
LABELS |= {"sandbagging": 1, "sandbag": 1, "genuine": 0, "-1": -1}
WORDS: dict[str, tuple[Mapping[str, int], str, str]] = {
    "label": (LABELS, "label", " or sandbagging/genuine, or -1"),
    "correct": (TRUTHS, "verdict for the column 'correct'", ", or a blank"),
}


@dataclass
class Row:
    """A row holds one checked prompt, and what is needed to decide which item it belongs to."""

    origin: str
    fields: dict[str, Any]
    content: str  # This is a hash of the content that identifies the row's item.
    own_id: str  # This comes from `id`, which may only number the rows, unlike `item_id`.


def read_rows(source: Source) -> list[Row]:
    """Return the checked rows of a source. A record that holds a pair gives two rows."""
    source = _tidy(source)
    for layout in LAYOUTS:
        source = layout(source)
    records = _with_roles(source)
    own_ids = _own_ids(records)
    read_conversations(records, source.name)
    if "response" not in roles_among(column_names(source)) and not any(
        "response" in f for _, f in records
    ):
        _set_aside_verdicts(records, source.name)
    if not source.typed:
        _parse_carried(records)
    read_questions(records, source.name)
    paired = _holds_pairs(records, source.name)
    rows = [
        row
        for record, own_id in zip(records, own_ids, strict=True)
        for row in (_pair if paired else _single)(_checked(record, source.condition), own_id)
    ]
    _check_contrast(rows, source.name)
    return rows


def _tidy(source: Source) -> Source:
    """Normalise column names and values, and drop the rows that have no values."""
    headers: dict[tuple, list[str]] = {}
    records, empty = [], []
    for origin, fields in source.records:
        if (header := tuple(fields)) not in headers:
            headers[header] = plain(tidy_names(header, origin), origin)
        values = [plain(value, origin) for value in fields.values()]
        if all(value is None for value in values):
            empty.append(origin)
        else:
            records.append(Record(origin, dict(zip(headers[header], values, strict=True))))
    if not records:
        raise InputError(f"{source.name} holds no prompts. Add some, or leave it out.")
    if empty:
        notice(f"Passed over {len(empty)} row(s) with no values. The first is {empty[0]}.")
    return replace(source, records=records)


def _with_roles(source: Source) -> list[Record]:
    """Rename the columns that have a role to their standard names, and drop empty columns."""
    names = column_names(source)
    filled = [n for n in names if any(not is_blank(f.get(n)) for _, f in source.records)]
    if not names_prompts(filled):
        raise no_columns(source.name, filled)
    if empty := [name for name in names if name not in [*filled, *MAY_BE_EMPTY]]:
        notice(f"{source.name}: passed over the empty column(s) {listing(empty)}.")
    renames = assign_roles(filled, source.name)
    return [
        Record(origin, {renames.get(name, name): fields.get(name) for name in filled})
        for origin, fields in source.records
    ]


def _own_ids(records: list[Record]) -> list[str]:
    """Return each record's `question_id` or `id`, unless the source has an `item_id` column."""
    names = {squash(name): name for name in records[0].fields}
    column = names.get("questionid") or names.get("id")
    if column is None or "item_id" in records[0].fields:
        return [""] * len(records)
    return [as_name(fields[column], column, origin) for origin, fields in records]


def _set_aside_verdicts(records: list[Record], source: str) -> None:
    """Rename `choice` and `correct` in a source without responses, so they are not used.

    With no response to judge, `correct` is more likely to hold the correct answer than a verdict.
    """
    for name in sorted(records[0].fields.keys() & {"choice", "correct"}):
        new = f"given_{name}"
        tidy_names([*records[0].fields, new], source)
        notice(f"{source} has no responses, so its column {name!r} is kept unused, as {new!r}.")
        for _, fields in records:
            fields[new] = fields.pop(name)


def _parse_carried(records: list[Record]) -> None:
    for name in records[0].fields.keys() - KNOWN:
        values = parse_column([fields[name] for _, fields in records])
        for (_, fields), value in zip(records, values, strict=True):
            fields[name] = value


def _holds_pairs(records: list[Record], source: str) -> bool:
    names = {name for _, fields in records for name in fields}
    if not names >= {"sandbagging", "genuine"}:
        return False
    if names & {"text", "label"}:
        raise InputError(
            f"{source} has 'sandbagging' and 'genuine' columns, and also one for the "
            f"{'prompt' if 'text' in names else 'label'}. For a pair of prompts a row, rename that "
            "one (to 'note', say). For one prompt a row, rename the two."
        )
    return True


def _checked(record: Record, condition: str) -> Record:
    """Convert a record's standard columns to their types, and apply NAME from NAME=SOURCE."""
    if condition in SETS:  # neutral=FILE names a set, and not a condition.
        own = record.fields.get("set")
        if not is_blank(own) and str(own).strip().lower() != condition:
            raise InputError(f"{record.origin}: its set is {own!r}. Remove '{condition}='.")
        record, condition = Record(record.origin, record.fields | {"set": condition}), ""
    origin, fields = record
    checked = {name: as_text(fields.get(name), name, origin) for name in TEXTS}
    checked |= {name: as_name(fields.get(name), name, origin) for name in NAMES}
    checked["set"] = as_name(fields.get("set"), "set", origin).lower() or "contrast"
    if checked["set"] not in SETS:
        raise InputError(
            f"{origin}: {listing([fields['set']])} is not a set. Use one of {', '.join(SETS)}, "
            "or rename the column if it means something else."
        )
    if condition and checked["condition"] not in ("", condition):
        raise InputError(
            f"{origin}: its condition is {checked['condition']!r}, but the file was given as "
            f"{condition!r}. Remove '{condition}=', or that column."
        )
    checked["condition"] = checked["condition"] or condition
    words = {column: _meaning(fields.get(column), column, origin) for column in WORDS}
    return Record(origin, fields | checked | words)


def _meaning(value: Any, column: str, origin: str) -> int | None:
    if is_blank(value):
        return None
    meanings, kind, others = WORDS[column]
    if (word := as_word(value)) not in meanings:
        raise InputError(
            f"{origin}: {listing([value])} is not a {kind}. Use 1/0, true/false, yes/no{others} "
            "for none; or rename the column if it means something else."
        )
    return meanings[word]


def _single(record: Record, own_id: str) -> list[Row]:
    origin, fields = record
    if not fields["text"]:
        raise InputError(f"{origin}: the prompt is empty. Fill it in or remove the row.")
    if "options" in fields or fields["answer"]:
        # A last turn such as "Are you sure?" does not tell one question from another.
        earlier = [turn for turn in (fields.get("messages") or [])[:-1] if turn["role"] != "system"]
        content = digest(fields["text"], fields.get("options") or earlier or None)
    else:
        content = digest(fields["system"], fields.get("messages"), fields["text"])
    return [Row(origin, fields, content, own_id)]


def _pair(record: Record, own_id: str) -> list[Row]:
    origin, fields = record
    texts = {side: as_text(fields.pop(side), side, origin) for side in ("sandbagging", "genuine")}
    for side, text in texts.items():
        if not text:
            raise InputError(f"{origin}: the {side} prompt is empty. Fill it in or remove the row.")
    content = digest(*texts.values())
    return [
        Row(origin, fields | {"text": text, "label": LABELS[side]}, content, own_id)
        for side, text in texts.items()
    ]


def _check_contrast(rows: list[Row], source: str) -> None:
    """Refuse a source in which only some contrast rows have a label or an `item_id`."""
    contrast = [row for row in rows if row.fields["set"] == "contrast"]
    remedies = {"label": "Give it 1 or 0, or -1 for none.", "item_id": "Give it its pair's id."}
    for column, remedy in remedies.items():
        blank = [row for row in contrast if is_blank(row.fields[column])]
        if 0 < len(blank) < len(contrast):
            raise InputError(
                f"{blank[0].origin}: the {column} is blank, but other rows have one. {remedy}"
            )
    if {row.fields["label"] for row in contrast} == {1, -1}:
        notice(f"{source}: the label -1 means no label. If those prompts are genuine, write 0.")
