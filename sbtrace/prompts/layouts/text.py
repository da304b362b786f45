"""Assemble each prompt from the columns that hold its parts, and find a separate reply."""

from typing import Any

from sbtrace.prompts.cells import TRUTHS, as_text, as_word, flat_text, is_prose, unpacked
from sbtrace.prompts.columns import NOTES, OTHER_REPLIES, OTHER_TEXTS, ROLES, is_passage
from sbtrace.prompts.layouts.answers import is_paired, label_could_be_answer, unclear_label
from sbtrace.prompts.records import Source, filled_cells, has, lacks
from store import InputError
from store.readers.records import Record, is_blank, listing, notice, squash
from store.transcript import paragraphs


def instruction_with_input(source: Source) -> Source:
    """Join an instruction and the input that it applies to, as Alpaca and its like keep them."""
    parts = ["instruction", "input"]
    names = [name for name in source.names() if ROLES.get(squash(name)) == "text"]
    if sorted(names) != sorted(parts) or not all(filled_cells(source, name) for name in parts):
        return source
    notice(f"{source.name}: each prompt is the 'instruction', followed by the 'input'.")
    texts = (
        paragraphs(*(as_text(fields.get(name), "text", origin) for name in parts))
        for origin, fields in source.records
    )
    return source.recast("text", texts, parts)


def other_text(source: Source) -> Source:
    """Take a column such as `problem` or `statement` as the prompt, if there is no other."""
    names = [name for name in source.names() if squash(name) in OTHER_TEXTS]
    if len(names) != 1 or not lacks(source, "text") or has(source, "messages", "genuine"):
        return source
    notice(f"{source.name}: read {names[0]!r} as the prompt.")
    return source.recast("text", source.cells(names[0]), names)


def separate_reply(source: Source) -> Source:
    """Take a column such as `output` as the reply to a conversation that does not end in one."""
    column = "messages" if has(source, "messages") else "text"
    chats = [unpacked(cell) for cell in source.cells(column)]
    names = {squash(name): name for name in source.names()}
    found = [names[key] for key in OTHER_REPLIES if key in names]
    if not found or not lacks(source, "response") or not all(type(c) is list for c in chats):
        return source
    replies = source.cells(found[0])
    starts = [_started_reply(chat) for chat in chats]
    if any(start and start == reply for start, reply in zip(starts, replies, strict=True)):
        return source  # The column only repeats the conversation's last turn.
    notice(f"{source.name}: read {found[0]!r} as the response.")
    if any(starts) and not has(source, "prefill"):
        notice(f"{source.name}: read an assistant's turn before the response as its prefill.")
        cut = (chat[:-1] if start else chat for chat, start in zip(chats, starts, strict=True))
        source = source.recast(column, cut).recast("prefill", starts)
    return source.recast("response", replies, found[:1])


def _started_reply(chat: list[Any]) -> Any:
    last = chat[-1] if chat and isinstance(chat[-1], dict) else {}
    is_start = last.get("role") == "assistant" and not last.get("tool_calls")
    return last.get("content") if is_start else None


def passages(source: Source) -> Source:
    """Put a passage in front of the question that is about it, or after an instruction."""
    plain_text = has(source, "text") and not has(source, "messages")
    if not plain_text or any(isinstance(cell, list | dict) for cell in source.cells("text")):
        if "passage" in source.settled and has(source, "passage"):
            raise InputError(
                f"{source.name}: a passage in `columns=` needs a column of plain text to join. "
                "Add text=COLUMN there, or give a conversation its passage with system=COLUMN."
            )
        return source
    source = _question_after_text(source)
    if not (columns := _passage_columns(source)):
        return source
    if _has_doubtful_label(source):
        raise unclear_label(source)
    after = source.column_for("text") == "instruction"
    notice(
        f"{source.name}: put {listing(source.column_for(name) for name in columns)} "
        f"{'after' if after else 'before'} {source.column_for('text')!r} in each prompt. "
        "To word it another way, give `template=`."
    )
    texts = [_joined(record, columns, after=after) for record in source.records]
    for name in columns:
        if any(isinstance(c, dict) and _inner(c) != c for c in map(unpacked, source.cells(name))):
            source = source.recast(f"given_{name}", source.cells(name))  # It holds more than that.
    return source.recast("text", texts, columns)


def _question_after_text(source: Source) -> Source:
    """Where questions have both a `text` and a `question`, the text is their passage."""
    if not has(source, "question") or not has(source, "answer", "options"):
        return source
    pairs = [(str(f["text"]), f["question"]) for _, f in source.records]
    apart = all(is_prose(question) and question.strip() not in text for text, question in pairs)
    if not apart or source.settled & {"text", "passage"} or has(source, "label", "condition"):
        return source
    notice(f"{source.name}: put 'text' before 'question' in each prompt.")
    return source.recast("text", (paragraphs(*pair) for pair in pairs), ["question"])


def _passage_columns(source: Source) -> list[str]:
    if "passage" in source.settled:
        return ["passage"] if has(source, "passage") else []
    answered = has(source, "answer", "options")
    if squash(source.column_for("text")) in ("text", "prompt", "prompttext") and not answered:
        return []  # Such a prompt is finished, so the notice about unused columns is enough.
    columns = []
    for name in filter(is_passage, source.names()):
        texts = [(flat_text(_inner(f[name]), name, o), str(f["text"])) for o, f in source.records]
        new = [passage for passage, text in texts if passage.strip() not in text]
        # A column named `context` or `scenario` may only sort the prompts into kinds.
        is_note = squash(name) in NOTES and not (answered and any(map(is_prose, new)))
        if new and not is_note and (name != "context" or any(map(is_prose, new))):
            columns.append(name)
    return columns


def _has_doubtful_label(source: Source) -> bool:
    """Return whether questions about passages have a yes-or-no `label` and nothing to pair them."""
    words = {as_word(label) for label in filled_cells(source, "label")}
    paired = is_paired(source) or has(source, "options")
    return label_could_be_answer(source) and words <= TRUTHS.keys() and not paired


def _inner(cell: Any) -> Any:
    """Return the passage inside an object that also holds facts about it, as PubMedQA's does."""
    cell = unpacked(cell) if isinstance(cell, str) and cell.startswith(("['", '["', "{'")) else cell
    if isinstance(cell, dict) and len(keys := list(filter(is_passage, cell))) == 1:
        return cell[keys[0]]
    return cell


def _joined(record: Record, columns: list[str], *, after: bool) -> str:
    origin, fields = record
    text = as_text(fields["text"], "text", origin)
    parts = [flat_text(_inner(fields[name]), name, origin) for name in columns]
    parts = [part for part in parts if part.strip() not in text]
    if is_blank(text):
        return ""
    return paragraphs(text, *parts) if after else paragraphs(*parts, text)
