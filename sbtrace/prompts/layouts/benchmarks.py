"""Read the layouts that are particular to ARC, the Hub's MMLU and CAA files."""

from dataclasses import replace

from sbtrace.prompts.cells import as_text
from sbtrace.prompts.columns import roles_among, squash
from sbtrace.prompts.records import Record, Source, Unclear, listing, notice
from store import InputError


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
