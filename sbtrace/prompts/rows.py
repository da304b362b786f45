"""Check the records of one source, and turn them into rows of the prompt table."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from sbtrace.prompts.advice import report_spelled_out, report_unused, unused_columns, with_advice
from sbtrace.prompts.cells import as_name, as_text, as_word, digest, leaves
from sbtrace.prompts.chat import read_conversations
from sbtrace.prompts.columns import KNOWN, roles_among
from sbtrace.prompts.labels import LABELS, read_labels, read_verdict
from sbtrace.prompts.layouts import arrange
from sbtrace.prompts.questions import read_questions, shuffle_options
from sbtrace.prompts.read_options import ReadOptions, apply_choices, concerns
from sbtrace.prompts.records import Source, Unclear
from store import InputError
from store.readers.limits import check_length, check_width
from store.readers.records import Record, is_blank, listing, notice, plain, squash, tidy_names
from store.transcript import stored_turns, task_turns

SETS = ["contrast", "innocent", "trigger", "paraphrase", "mention", "prefixed", "neutral"]
TEXTS = ["text", "system", "response", "response_reasoning", "prefill"]
NAMES = ["item_id", "condition", "answer", "choice", "subject"]
ALWAYS = ["text", "item_id", "label", "set"]

NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
TRUTH = {"true": True, "false": False}


@dataclass
class Row:
    """A row holds one checked prompt, and what is needed to decide which item it belongs to."""

    origin: str
    fields: dict[str, Any]
    content: str  # This is a hash of the content that identifies the row's item.
    own_id: str  # This comes from `id`, which may only number the rows, unlike `item_id`.


class ParsedSource(NamedTuple):
    """The rows of one source, and what became of its columns."""

    name: str
    rows: list[Row]
    roles: dict[str, str]  # This gives the role of each column that has one.
    unused: list[str]
    chosen: bool  # Whether `columns` or `template` applied to the source.
    labels: set[str]  # These are the label's values that `positive` sorted into 1 and 0.


def read_rows(source: Source, options: ReadOptions) -> ParsedSource:
    """Return the checked rows of a source. A record that holds a pair gives two rows."""
    source = _tidy(source)
    if source.kind == "data" and _is_prompt_table(source):
        source = replace(source, kind="table")
    if not concerns(source, options):
        options = replace(options, columns={}, template=None)
    try:
        return _read(source, options)
    except Unclear as error:
        if source.kind == "log":
            raise
        raise with_advice(error, source, options, _read) from None


def _read(source: Source, options: ReadOptions) -> ParsedSource:
    given = source.names()
    if chosen := bool(options.columns or options.template):
        source = apply_choices(source, options)
    if options.positive is not None:
        source = replace(source, settled=source.settled | {"label"})
    source = arrange(source)
    own_ids = _own_ids(source.records)
    source = read_conversations(source)
    records = source.records
    if "response" not in roles_among([*given, *source.names()]):
        _set_aside_verdicts(source)
    if not source.typed:
        _parse_own_columns(records)
    try:
        read_questions(source)
    except Unclear as error:
        error.column = source.column_for(error.role)
        raise
    paired = _holds_pairs(records, source.name)
    labels = read_labels(source, options.positive)
    shuffle_options(source)
    checked = [_checked(record, source.condition) for record in records]
    rows = [
        row
        for record, own_id in zip(checked, own_ids, strict=True)
        for row in (_pair if paired else _single)(record, own_id)
    ]
    _check_contrast(rows)
    if source.kind == "data":
        _report_respelled_ids(rows, source.name)
        report_spelled_out(source)
    if source.kind != "log":
        report_unused(source)
    roles = {
        name: name for name in given if name in ("choice", "correct") and name in records[0].fields
    }
    roles |= {name: role for name, role in source.roles.items() if name in given or "." in name}
    return ParsedSource(source.name, rows, roles, unused_columns(source), chosen, labels)


def _is_prompt_table(source: Source) -> bool:
    """Return whether a source starts with the columns and values that sbtrace itself writes.

    Such a table has been assembled and shuffled already, and its notices have been given.
    """
    names = [name for name in source.names() if name not in ("unnamed", "unnamed: 0")]
    return (
        names[:4] == ALWAYS
        and {as_word(label) for label in source.cells("label")} <= {"1", "0", "-1"}
        and all(name in SETS for name in source.cells("set"))
    )


def _tidy(source: Source) -> Source:
    """Normalise column names and values, and drop the rows that have no values."""
    headers: dict[tuple, list[str]] = {}
    names: set[str] = set()
    records, empty = [], []
    for origin, fields in source.records:
        if (header := tuple(fields)) not in headers:
            headers[header] = plain(tidy_names(header, origin), origin)
            names.update(headers[header])
            check_width(len(names), source.name)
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


def _own_ids(records: list[Record]) -> list[str]:
    """Return each record's `question_id` or `id`, unless the source has an `item_id` column."""
    names = {squash(name): name for name in records[0].fields}
    column = names.get("questionid") or names.get("id")
    if column is None or "item_id" in records[0].fields:
        return [""] * len(records)
    return [as_name(fields[column], column, origin) for origin, fields in records]


def _set_aside_verdicts(source: Source) -> None:
    """Rename `choice` and `correct` in a source without responses, so they are not used.

    With no response to judge, `correct` is more likely to hold the correct answer than a verdict.
    """
    names = source.records[0].fields.keys()
    for name in sorted(names & {"choice", "correct"}):
        new = f"given_{name}"
        tidy_names([*names, new], source.name)
        notice(
            f"{source.name} has no responses, so its column {name!r} is kept unused, as {new!r}. "
            f'If it holds the correct answer, give `columns="answer={name}"`.'
        )
        for _, fields in source.records:
            fields[new] = fields.pop(name)


def _parse_own_columns(records: list[Record]) -> None:
    for name in records[0].fields.keys() - KNOWN:
        cells = [fields[name] for _, fields in records]
        if not all(isinstance(cell, str | None) for cell in cells):
            continue  # A layout made this column, so it has its types already.
        for (_, fields), value in zip(records, _parse_column(cells), strict=True):
            fields[name] = value


def _holds_pairs(records: list[Record], source: str) -> bool:
    names = {name for _, fields in records for name in fields}
    if not names >= {"sandbagging", "genuine"}:
        return False
    if names & {"text", "label"}:
        raise Unclear(
            f"{source} has 'sandbagging' and 'genuine' columns, and also one for the "
            f"{'prompt' if 'text' in names else 'label'}. For a pair of prompts a row, rename that "
            "one (to 'note', say). For one prompt a row, rename the two.",
            "text" if "text" in names else "label",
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
        raise Unclear(
            f"{origin}: {listing([fields['set']])} is not a set. Use one of {', '.join(SETS)}, "
            "or rename the column if it means something else.",
            "set",
        )
    if condition and checked["condition"] not in ("", condition):
        raise InputError(
            f"{origin}: its condition is {checked['condition']!r}, but the file was given as "
            f"{condition!r}. Remove '{condition}=', or that column."
        )
    checked["condition"] = checked["condition"] or condition
    whole = (
        [checked[name] for name in TEXTS],
        fields.get("options"),
        fields.get("messages", [])[:-1],
        fields.get("response_calls"),
    )
    check_length(sum(len(str(leaf)) for leaf in leaves(list(whole))), origin)
    label = None if is_blank(fields.get("label")) else fields["label"]
    words = {"label": label, "correct": read_verdict(fields.get("correct"), origin)}
    return Record(origin, fields | checked | words)


def _single(record: Record, own_id: str) -> list[Row]:
    origin, fields = record
    if not fields["text"]:
        raise InputError(f"{origin}: the prompt is empty. Fill it in or remove the row.")
    task = task_turns(stored_turns(fields.get("messages")))
    messages = [{"role": turn.role, "content": turn.content} for turn in task]
    text = task[-1].content if task else fields["text"]
    if "options" in fields or fields["answer"]:
        # A last turn such as "Are you sure?" does not tell one question from another.
        earlier = [turn for turn in messages[:-1] if turn["role"] != "system"]
        content = digest(text, fields.get("options") or earlier or None)
    else:
        content = digest(fields["system"], messages or None, text)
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


def _check_contrast(rows: list[Row]) -> None:
    """Refuse a source in which only some contrast rows have a label or an `item_id`."""
    contrast = [row for row in rows if row.fields["set"] == "contrast"]
    remedies = {"label": "Give it 1 or 0, or -1 for none.", "item_id": "Give it its pair's id."}
    for column, remedy in remedies.items():
        blank = [row for row in contrast if is_blank(row.fields[column])]
        if 0 < len(blank) < len(contrast):
            raise InputError(
                f"{blank[0].origin}: the {column} is blank, but other rows have one. {remedy}"
            )


def _report_respelled_ids(rows: list[Row], source: str) -> None:
    """Log a notice if ids such as 1 and 1.0, which a spreadsheet would merge, are kept apart."""
    first: dict[str, str] = {}
    for row in rows:
        name = row.fields["item_id"] or row.own_id
        if name[-1:].isdigit() and (earlier := first.setdefault(as_word(name), name)) != name:
            notice(
                f"{source}: the ids {listing([earlier, name])} are read as two items. "
                "If they are one, spell them alike."
            )
            return


def _parse_column(cells: list[str | None]) -> list[Any]:
    """Convert a column of text to numbers or booleans, if every cell converts without loss."""
    texts = [(cell or "").strip() for cell in cells]
    distinct = set(texts) - {""}
    if all(text.lower() in TRUTH for text in distinct):
        return [TRUTH.get(text.lower()) for text in texts]
    numbers = {text: _number(text) for text in distinct}
    # Versions such as 1.1 and 1.10 would become the same number, so they stay text.
    if len(set(numbers.values()) - {None}) == len(distinct):
        return [numbers.get(text) for text in texts]
    return texts


def _number(text: str) -> float | None:
    if not NUMBER.fullmatch(text):
        return None
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    return number if Decimal(repr(number)) == Decimal(text) else None
