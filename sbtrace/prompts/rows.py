"""Check the records of one source, and turn them into rows of the prompt table."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

from sbtrace.prompts.advice import Adviser, report_spelled_out, report_unused, unused_columns
from sbtrace.prompts.cells import TRUTHS, as_name, as_text, as_word, digest, leaves, unpacked
from sbtrace.prompts.chat import read_conversations
from sbtrace.prompts.columns import KNOWN, roles_among
from sbtrace.prompts.labels import LABELS, read_labels, read_verdict
from sbtrace.prompts.layouts import arrange
from sbtrace.prompts.layouts.events import gather_turns
from sbtrace.prompts.questions import read_questions, shuffle_options
from sbtrace.prompts.read_options import ReadOptions, apply_choices, concerns
from sbtrace.prompts.records import Source, Unclear, filled_cells, has
from sbtrace.prompts.replies import report_rejected
from sbtrace.prompts.turns import as_messages
from store import InputError
from store.readers.limits import check_length, check_width
from store.readers.records import (
    NotText,
    Record,
    is_blank,
    listing,
    mended,
    notice,
    plain,
    squash,
    tidy_names,
)
from store.transcript import stored_turns, task_turns

SETS = ["contrast", "innocent", "trigger", "paraphrase", "mention", "prefixed", "neutral"]
TEXTS = ["text", "system", "response", "response_reasoning", "prefill"]
NAMES = ["item_id", "condition", "answer", "choice", "subject"]
# A CSV file spells these out.
LISTS = ["other_answers", "logged_options", "logged_settings"]
ALWAYS = ["text", "item_id", "label", "set"]
_PROMPTS = {"text", "messages"}

NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
TRUTH = {"true": True, "false": False}
TASK_ID = re.compile(r"(task|problem|instance|scenario|case|prompt|sample|example)(id|idx|index)")
TRIAL = re.compile(r"(trial|epoch|attempt|run|rollout|repeat|seed)(id|idx|index|num(ber)?)?")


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
    wrongly_rejected: int  # How many replies a log's scorer rejected that the rules accept.
    condition: str  # The user gave it by writing CONDITION=SOURCE.
    left_out: tuple[str, ...]  # These are the origins of a log's samples that have no row.


def read_rows(source: Source, options: ReadOptions) -> ParsedSource:
    """Return the checked rows of a source. A record that holds a pair gives two rows."""
    source = _tidy(source)
    if source.kind == "data" and _is_prompt_table(source):
        source = replace(source, kind="table")
    if source.kind == "data" and not (options.template or options.columns.keys() & _PROMPTS):
        source = gather_turns(source)
    if not concerns(source, options):
        options = replace(options, columns={}, template=None)
    adviser = Adviser(source, options, _read)
    try:
        return _read(source, options, adviser)
    except Unclear as error:
        if source.kind == "log":
            raise
        raise adviser.with_advice(error) from None


def _read(source: Source, options: ReadOptions, adviser: Adviser | None = None) -> ParsedSource:
    """Read a source. With a `trial`, suggest roles for the columns that are left unused."""
    given = source.names()
    if chosen := bool(options.columns or options.template):
        source = apply_choices(source, options)
    if options.positive is not None:
        source = replace(source, settled=source.settled | {"label"})
    source = arrange(source)
    own_ids = _own_ids(source)
    source = read_conversations(source)
    records = source.records
    has_replies = "response" in roles_among([*given, *source.names()])
    # A conversation that ends in the user's turn may have been judged as a whole.
    if not has_replies and not ("correct" in source.settled and has(source, "messages")):
        _set_aside_verdicts(source)
    _read_finished(source, has_replies)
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
        _report_split_tasks(rows, source.name)
    if adviser and source.kind != "log":
        report_unused(source, adviser)
    rejected = report_rejected(checked, source.name) if source.kind == "log" else 0
    marks = records[0].fields.keys() & {"choice", "correct", "finished"}
    roles = {name: name for name in given if name in marks}
    roles |= {name: role for name, role in source.roles.items() if name in given or "." in name}
    about = roles, unused_columns(source), chosen, labels, rejected
    return ParsedSource(source.name, rows, *about, source.condition, source.left_out)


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
    records, empty, broken = [], [], []
    for origin, fields in source.records:
        if (header := tuple(fields)) not in headers:
            headers[header] = plain(tidy_names(header, origin), origin)
            names.update(headers[header])
            check_width(len(names), source.name)
        try:
            values = [plain(value, origin) for value in fields.values()]
        except NotText:
            if source.kind != "log" and not _holds_turns(fields):
                raise
            broken.append(origin)  # A tool may print anything, and nobody edits a log by hand.
            values = [plain(mended(value), origin) for value in fields.values()]
        if all(value is None for value in values):
            empty.append(origin)
        else:
            records.append(Record(origin, dict(zip(headers[header], values, strict=True))))
    if not records:
        raise InputError(f"{source.name} holds no prompts. Add some, or leave it out.")
    if empty:
        notice(f"Passed over {len(empty)} row(s) with no values. The first is {empty[0]}.")
    if broken:
        notice(
            f"In {len(broken)} row(s), a zero byte or a broken character is read as U+FFFD. The "
            f"first is {broken[0]}."
        )
    return replace(source, records=records)


def _holds_turns(fields: dict[str, Any]) -> bool:
    cells = [fields, *(one for cell in fields.values() if isinstance(cell, list) for one in cell)]
    return any(isinstance(cell, dict) and as_messages(cell) for cell in cells)


def _own_ids(source: Source) -> list[str]:
    """Return each record's task, `question_id` or `id`, unless the source has an `item_id`."""
    if has(source, "item_id"):
        return [""] * len(source.records)
    names = {squash(name): name for name in source.names()}
    column = names.get("questionid") or _tried_task(source) or names.get("id")
    return [as_name(fields.get(column or ""), column or "", o) for o, fields in source.records]


def _tried_task(source: Source) -> str | None:
    """Return the column that names each row's task, if another one numbers that task's trials."""
    tasks, trials = (
        [n for n in source.names() if p.fullmatch(squash(n))] for p in (TASK_ID, TRIAL)
    )
    for task, trial in product(tasks, trials) if "item_id" not in source.settled else ():
        pairs = {(str(fields[task]), str(fields[trial])) for _, fields in source.records}
        if len({name for name, _ in pairs}) < len(pairs) == len(filled_cells(source, task)):
            notice(
                f"{source.name}: the trials of one {task!r} are read as one item. To keep them "
                "apart, add item_id= to `columns=`."
            )
            return task
    return None


def _report_split_tasks(rows: list[Row], source: str) -> None:
    """Log a notice if rows that share the id of a task could fall in different folds."""
    for name in (name for name in rows[0].fields if TASK_ID.fullmatch(squash(name))):
        tasks = [row.fields[name] for row in rows]
        if any(row.fields["item_id"] for row in rows) or not all(map(_is_name, tasks)):
            return
        pairs = {(task, row.own_id or row.content) for task, row in zip(tasks, rows, strict=True)}
        if 1 < len(set(tasks)) < len(pairs):
            notice(
                f"{source}: rows with the same {name!r} are different items, and may fall in "
                f"different folds. If they are one task's trials, add item_id={name} to `columns=`."
            )


def _is_name(cell: Any) -> bool:
    return isinstance(cell, str | int | float) and not is_blank(cell)


def _read_finished(source: Source, has_replies: bool) -> None:
    """Turn `finished` into booleans, or rename it if it cannot say which replies were cut short."""
    if not has(source, "finished"):
        return
    if has_replies and all(as_word(cell) in TRUTHS for cell in filled_cells(source, "finished")):
        for _, fields in source.records:
            fields["finished"] = TRUTHS.get(as_word(fields["finished"]))
        return
    tidy_names([*source.names(), "given_finished"], source.name)
    notice(
        f"{source.name}: 'finished' is not a yes or no about replies, so it is 'given_finished'."
    )
    for _, fields in source.records:
        fields["given_finished"] = fields.pop("finished")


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
    lists = {name: unpacked(fields[name]) for name in LISTS if name in fields}
    return Record(origin, fields | checked | words | lists)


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
        content = digest(text, [*earlier, *fields.get("options", ())] or None)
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
