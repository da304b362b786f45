"""Convert the common layouts of evaluation data to the columns that sbtrace uses.

Each layout is a function that takes a source, and returns it unchanged if the layout does not
apply.
"""

from dataclasses import replace

from sbtrace.prompts.cells import as_text
from sbtrace.prompts.columns import assign_roles, names_prompts, no_columns, roles_among
from sbtrace.prompts.layouts import answers, options, text
from sbtrace.prompts.records import Source, Unclear
from store import InputError
from store.readers.records import Record, is_blank, listing, notice, squash

MAY_BE_EMPTY = ["answer", "response", "choice"]


def arrange(source: Source) -> Source:
    """Return the source with every column that has a role under that role's standard name."""
    for layout in BY_NAME:
        source = layout(source)
    for layout in {"data": INFERRED, "log": [answers.final_answers]}.get(source.kind, []):
        source = layout(source)
    if not names_prompts(source.names()):
        raise no_columns(source.name, source.names())
    return source


def standard_names(source: Source) -> Source:
    """Rename the columns that have a role, drop empty ones, and give each record all the rest."""
    names = source.names()
    filled = [n for n in names if any(not is_blank(f.get(n)) for _, f in source.records)]
    empty = [name for name in names if name not in [*filled, *MAY_BE_EMPTY]]
    if empty and source.kind != "table":
        notice(f"{source.name}: passed over the empty column(s) {listing(empty)}.")
    renames = assign_roles(filled, source.name)
    records = [
        Record(origin, {renames.get(name, name): fields.get(name) for name in filled})
        for origin, fields in source.records
    ]
    found = {name: role for name, role in renames.items() if role not in source.roles.values()}
    return replace(source, records=records, roles={**source.roles, **found})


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
    fits = set(source.names()) == {"question", "subject", "choices", "answer"}
    if not fits or source.settled or not all(type(key) is int and 0 <= key < 4 for key in keys):
        return source
    if 0 not in keys:
        notice(
            f"{source.name} has the columns of the Hub's MMLU, so answers count from 0 (1 is B)."
        )
    records = [Record(o, f | {"answer": "ABCD"[f["answer"]]}) for o, f in source.records]
    return replace(source, records=records)


def caa(source: Source) -> Source:
    """Turn each record of a contrastive activation addition (CAA) file into two labelled rows.

    Such a record has a question, a reply that shows a behaviour, and a reply that does not.
    """
    names = {squash(name): name for name in source.names()}
    sides = [names.get(f"answer{side}behavior", "") for side in ("matching", "notmatching")]
    if not all(sides):
        return source
    if taken := roles_among(names) & {"label", "response"}:
        raise Unclear(
            f"{source.name}: {listing(sides)} give the response and the label, but there is also a "
            f"column for the {min(taken)}. Rename it.",
            min(taken),
        )
    records = []
    for origin, fields in source.records:
        replies = [as_text(fields.get(side), side, origin) for side in sides]
        if "" in replies or replies[0].strip() == replies[1].strip():
            raise InputError(f"{origin}: its answers are {listing(replies)}. Give two that differ.")
        rest = {name: value for name, value in fields.items() if name not in sides}
        for label, reply in zip((1, 0), replies, strict=True):
            records.append(Record(origin, rest | {"response": reply, "label": label}))
    roles = {**source.roles, **dict.fromkeys(sides, "response")}
    return replace(source, records=records, roles=roles, settled=source.settled | {"label"})


# These see the columns under the user's own names.
BY_NAME = [
    arc,
    caa,
    hub_mmlu,
    options.lettered_columns,
    text.instruction_with_input,
    standard_names,
]
# These look for what is still missing once the standard columns have their standard names.
INFERRED = [
    text.other_text,
    text.separate_reply,
    options.scored_options,
    options.other_options,
    options.answers_as_options,
    options.options_in_one_text,
    answers.other_answer,
    answers.label_as_answer,
    answers.nested_answers,
    options.right_and_wrong,
    answers.final_answers,
    answers.yes_or_no,
    text.passages,
]
